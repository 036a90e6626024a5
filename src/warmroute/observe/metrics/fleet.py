"""Metrics of the servers and their pool, read from the fleet when a page is asked for."""

from collections import defaultdict
from collections.abc import Iterator
from time import monotonic

from prometheus_client.metrics_core import Metric

from warmroute.core import Endpoint
from warmroute.core.api.health_state import State
from warmroute.core.api.records import servers_of
from warmroute.core.fleet.fleet import Fleet
from warmroute.core.fleet.pools import stages
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.observe.metrics.plugins import OLDER_PREFIX, PREFIX, counter, gauge


def _by_name(fleet: Fleet) -> dict[str, list[Endpoint]]:
    """A removed server may share its name with its successor, and a series must not repeat."""
    named = defaultdict(list)
    for endpoint in fleet.known:
        named[endpoint.name].append(endpoint)
    return named


def health(fleet: Fleet) -> Iterator[Metric]:
    named, server = _by_name(fleet), "model_server_endpoint"
    states = [
        ([name, state.value], sum(each.health.state is state for each in same))
        for name, same in named.items()
        for state in State
    ]
    meaning = "1 for the state that a server is in."
    yield gauge("warmroute_endpoint_state", meaning, [server, "state"], states)
    changed = fleet.health.changes
    changes = [([state.value, reason], count) for (state, reason), count in changed.items()]
    meaning = "Times that a server entered a state."
    yield counter("warmroute_endpoint_state_changes", meaning, ["state", "reason"], changes)
    faults = [
        ([name, fault.label], count)
        for name, same in named.items()
        for fault, count in same[0].health.faults.items()
    ]
    meaning = "Attempts that failed on a server."
    yield counter("warmroute_endpoint_faults", meaning, [server, "fault"], faults)


def saturation(dispatcher: Dispatcher, pool: str) -> Iterator[Metric]:
    """The stages have series of their own only if some server does not decode."""
    fleet, detector, now = dispatcher.fleet, dispatcher.scheduler.detector, monotonic()
    rows = [([pool, "effective"], dispatcher.saturation(now))]
    if any("decode" not in stages(each) for each in fleet.endpoints.values()):
        for stage in ("prefill", "decode"):
            able = [each for each in fleet.healthy if stage in stages(each)]
            full = detector.saturation(able, now) if detector and able else float(not able)
            rows.append(([pool, stage], full))
    for prefix in (PREFIX, OLDER_PREFIX):
        name = prefix + "flow_control_pool_saturation"
        yield gauge(name, "1 is full.", ["inference_pool", "stage"], rows)


def groups(dispatcher: Dispatcher) -> Iterator[Metric]:
    found, now, labels = dispatcher.fleet.pools.by_name, monotonic(), ["model_name"]
    ready = [([name], len(servers_of(group.healthy))) for name, group in found.items()]
    yield gauge("warmroute_model_ready_endpoints", "A base model's healthy servers.", labels, ready)
    full = [([name], dispatcher.saturation(now, name)) for name in found]
    yield gauge("warmroute_model_saturation", "Of its servers. 1 is full.", labels, full)


def desired_replicas(dispatcher: Dispatcher) -> Metric:
    meaning = "Servers that the demand needs, for an autoscaler."
    rows = dispatcher.demand.desired().items()
    return gauge("warmroute_desired_replicas", meaning, ["model_name", "role"], rows)


def pool_load(fleet: Fleet, pool: str) -> Iterator[Metric]:
    healthy, named = fleet.healthy, _by_name(fleet)
    ready = [([pool], len(servers_of(healthy)))]
    yield gauge(PREFIX + "ready_endpoints", "Healthy servers.", ["name"], ready)
    for name, attribute in (
        ("average_queue_size", "waiting"),
        ("average_running_requests", "running"),
        ("average_kv_cache_utilization", "kv_usage"),
    ):
        known = [v for e in healthy if (v := getattr(e.metrics, attribute)) is not None]
        rows = [([pool], sum(known) / len(known))] if known else []
        yield gauge(PREFIX + name, "Mean over healthy servers that report it.", ["name"], rows)
    labels = ["name", "model_server_endpoint"]
    waiting = {name: same[0].metrics.waiting for name, same in named.items()}
    queues = [([pool, name], size) for name, size in waiting.items() if size is not None]
    yield gauge(PREFIX + "per_endpoint_queue_size", "Requests waiting in a server.", labels, queues)
    counts = [([pool, name], sum(e.in_flight for e in same)) for name, same in named.items()]
    yield gauge(PREFIX + "inflight_requests", "Requests sent and not yet ended.", labels, counts)
