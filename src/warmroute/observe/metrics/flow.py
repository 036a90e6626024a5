"""Metrics by model and flow, which is a tenant at a priority. Autoscalers select on these labels.

The gauges cost a request nothing: they are counted from the open requests at each scrape.
"""

from array import array
from collections import Counter
from collections.abc import Iterator
from time import monotonic, perf_counter

from prometheus_client.metrics_core import Metric

from warmroute.core import Request
from warmroute.core.admission.priorities import PriorityPolicy
from warmroute.core.api.flow_plugins import QueuedRequest
from warmroute.core.api.request import DEFAULT_TENANT
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.lifecycle.phases import WAITING
from warmroute.observe.metrics.plugins import OLDER_PREFIX, PREFIX, counter, gauge
from warmroute.observe.metrics.requests import LABELS, SECONDS, RequestMetrics, is_label
from warmroute.observe.metrics.series import (
    OTHER,
    STEP_SECONDS,
    Histogram,
    Layout,
    Number,
    Row,
    Table,
    Timings,
    label_text,
)
from warmroute.plugins.producers.inflight_load import InFlightLoad

# Clients choose their fairness ids, and some send a new one for each session.
MAX_TENANTS = 100
MAX_PRIORITIES = 32
# For each histogram. A series prints about 6 KB.
MAX_SERIES = 1000
# Base models that keep their zeros after their last server has gone.
MAX_REMEMBERED_MODELS = 100

_FLOW = ("fairness_id", "priority")
_USUAL_FLOW = (DEFAULT_TENANT, "0")
# llm-d's words for the ways to leave flow control.
_OUTCOMES = {
    "dispatched": "Dispatched",
    "cancelled": "EvictedContextCancelled",
    "saturated": "RejectedCapacity",
    "ttl-expired": "EvictedTTL",
    "no-endpoints": "RejectedOther",
    "shutting-down": "EvictedOther",
}

# `_gauges` fills these in their order.
GAUGES = Layout()
Number(GAUGES, PREFIX + "request_running", "gauge", "Requests not yet ended.")
for _prefix in (PREFIX, OLDER_PREFIX):
    Number(GAUGES, _prefix + "flow_control_queue_size", "gauge", "Requests waiting here.")
    Number(GAUGES, _prefix + "flow_control_queue_bytes", "gauge", "The size of their bodies.")
_ZEROS = bytes(array("d", [0]) * GAUGES.size)

WAITS, ARRIVALS = Layout(), Layout()
_NAME = PREFIX + "flow_control_request_%s_duration_seconds"
_WAITED = Histogram(WAITS, _NAME % "queue", SECONDS, "Time in flow control's queue.")
_ENQUEUED = Histogram(ARRIVALS, _NAME % "enqueue", STEP_SECONDS, "Time to join the queue.")


class FlowMetrics:
    """It is flow control's `Watcher` too."""

    clock = staticmethod(perf_counter)

    def __init__(self, dispatcher: Dispatcher, models: RequestMetrics, pool: str) -> None:
        self._dispatcher, self._models, self._pool = dispatcher, models, pool
        self._tenants, self._priorities = {DEFAULT_TENANT}, {"0"}
        self._base_models: set[str] = set()
        self._waits = Table(WAITS, (*LABELS, *_FLOW, "inference_pool", "outcome"), MAX_SERIES, 2)
        self._arrivals = Table(ARRIVALS, (*_FLOW, "outcome"), MAX_SERIES, 1)
        self._cycles = Timings(STEP_SECONDS)

    def entered(self, request: Request, seconds: float, refused: bool) -> None:
        outcome = "RejectedCapacity" if refused else "NotYetFinalized"
        _ENQUEUED.add(self._arrivals.of((*self._flow(request), outcome), request.team), seconds)

    def looked(self, seconds: float) -> None:
        self._cycles.add(seconds)

    def left(self, entry: QueuedRequest, outcome: str) -> None:
        request = entry.request
        names = self._models.of(request.model, request.client_model, request.team).key
        key = (*names, *self._flow(request), self._pool, _OUTCOMES[outcome])
        _WAITED.add(self._waits.of(key, request.team), monotonic() - entry.queued_at)

    def rows(self) -> dict[str, list[Row]]:
        return {
            GAUGES.name: list(self._gauges()),
            WAITS.name: self._waits.rows(),
            ARRIVALS.name: self._arrivals.rows(),
        }

    def families(self) -> Iterator[Metric]:
        if policy := self._dispatcher.scheduler.priority_policy:
            yield from self._background(policy)
        if flow_control := self._dispatcher.admission.flow_control:
            now, meaning = monotonic(), "Of the ceiling on saturation, what lower priorities get."
            queues = flow_control.queues.items()
            shares = [([name], each.throttle.share_at(now)) for name, each in queues]
            yield gauge("warmroute_low_priority_share", meaning, ["model_name"], shares)
            name = PREFIX + "flow_control_dispatch_cycle_duration_seconds"
            yield self._cycles.family(name, "Time to decide whether a request leaves, and which.")
        if tokens := self._tokens_in_flight():
            labels = ["endpoint_name", "namespace", "producer_name", *_FLOW]
            meaning = "Tokens sent to a server that it has yet to compute."
            yield gauge(PREFIX + "inflight_tokens", meaning, labels, tokens.items())

    def _background(self, policy: PriorityPolicy) -> Iterator[Metric]:
        waiting = self._dispatcher.admission.waiting_by_group(background=True)
        for kind, name, meaning, counts in (
            (gauge, "waiting", "Background requests that wait for room.", waiting),
            (gauge, "running", "Background requests on a server.", policy.running_by_pool()),
            (counter, "gave_way", "Times that one was stopped to make room.", policy.gave_way),
        ):
            pools = dict.fromkeys([*self._dispatcher.fleet.pools.by_name, *counts] or [""])
            rows = [([pool], counts[pool]) for pool in pools]
            yield kind(f"warmroute_background_{name}", meaning, ["model_name"], rows)

    def _flow(self, request: Request) -> tuple[str, str]:
        return (
            _admitted(request.tenant, self._tenants, MAX_TENANTS),
            _admitted(str(request.priority), self._priorities, MAX_PRIORITIES),
        )

    def _gauges(self) -> Iterator[Row]:
        """Every model has a row for the usual flow, so that a query finds 0 and not nothing."""
        usual = self._flow_labels(_USUAL_FLOW)
        for stats in self._models:
            flows: dict[tuple[str, str], list[int]] = {}
            for lifecycle in stats.open:
                counts = flows.setdefault(self._flow(lifecycle.request), [0, 0, 0])
                counts[0] += 1
                if lifecycle.phase is WAITING:
                    counts[1] += 1
                    counts[2] += lifecycle.request.size
            if _USUAL_FLOW not in flows:
                yield Row(stats.labels + usual, _ZEROS, {})
            for flow, (running, *queue) in flows.items():
                cells = bytes(array("d", [running, *queue, *queue]))
                yield Row(stats.labels + self._flow_labels(flow), cells, {})
        for server in self._dispatcher.fleet.healthy:
            for name in server.base_models:
                _admitted(name, self._base_models, MAX_REMEMBERED_MODELS)
        for name in self._base_models or [""]:
            if not self._models.has((name, name)):
                yield Row(label_text(dict.fromkeys(LABELS, name)) + usual, _ZEROS, {})

    def _flow_labels(self, flow: tuple[str, str]) -> bytes:
        labels = dict(zip(_FLOW, flow, strict=True))
        return b"," + label_text(labels | {"inference_pool": self._pool})

    def _tokens_in_flight(self) -> Counter[tuple[str, ...]]:
        """Only this worker's own, so that a sum over workers and replicas is the total."""
        tokens: Counter[tuple[str, ...]] = Counter()
        for producer in self._dispatcher.scheduler.plugins:
            if isinstance(producer, InFlightLoad):
                for server in self._dispatcher.fleet.endpoints.values():
                    tokens[server.name, server.namespace, producer.name, *_USUAL_FLOW] = 0
                for leg, charge in producer.charges.items():
                    if not leg.remote:
                        server, flow = leg.endpoint, self._flow(leg.cycle.request)
                        tokens[server.name, server.namespace, producer.name, *flow] += charge
        return tokens


def _admitted(value: str, known: set[str], most: int) -> str:
    """The first values to come keep their names for good."""
    if value not in known:
        if len(known) >= most or not is_label(value):
            return OTHER
        known.add(value)
    return value
