"""Metrics of the servers and their pool, read from the fleet when a page is asked for."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from warmroute.core import Endpoint
from warmroute.core.fleet import Fleet
from warmroute.core.records import State
from warmroute.observe.plugin_metrics import PREFIX, counter, gauge


def _by_name(fleet: Fleet) -> dict[str, list[Endpoint]]:
    """A removed server may share its name with its successor, and a series must not repeat."""
    named = defaultdict(list)
    for endpoint in (*fleet.endpoints.values(), *fleet.leaving):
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


def pool_load(fleet: Fleet, pool: str) -> Iterator[Metric]:
    healthy, named = fleet.healthy, _by_name(fleet)
    yield gauge(PREFIX + "ready_endpoints", "Healthy servers.", ["name"], [([pool], len(healthy))])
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
