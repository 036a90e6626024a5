"""The router's own Prometheus metrics, under llm-d's names.

A request only appends to lists, which are counted in bulk, and prometheus-client only renders
them: its own histograms take a lock and a loop for each observation.
"""

import asyncio
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from operator import add

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from warmroute.core import Cycle, Endpoint, Leg, Outcome
from warmroute.core.dispatch import Dispatcher
from warmroute.core.records import State
from warmroute.core.sharing import Sharing
from warmroute.observe import plugin_metrics
from warmroute.observe.line_file import LineFile
from warmroute.observe.log_output import dropped_log_lines
from warmroute.observe.plugin_metrics import PREFIX, by_key, counter, gauge

# The pool label of a router that has no --pool-name.
DEFAULT_POOL = "warmroute"
MAX_MODELS = 1000
MAX_LABEL_CHARS = 200

_SECONDS = (0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 1, 1.5, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600)
_PER_TOKEN = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 5)
_DECISION = (0.00002, 0.00005, 0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.1)
_BYTES = tuple(4**n for n in range(3, 14))
_TOKENS = tuple(2**n for n in range(3, 21))


class Histogram:
    __slots__ = ("_new", "add", "bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        # Cumulative, as Prometheus has them.
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0
        self._new: list[float] = []
        self.add = self._new.append

    def fold(self) -> None:
        if new := self._new:
            new.sort()
            added = [*(bisect_right(new, bound) for bound in self.bounds), len(new)]
            self.counts = list(map(add, self.counts, added))
            self.total += sum(new)
            new.clear()

    def render(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        names = [*(str(float(bound)) for bound in self.bounds), "+Inf"]
        buckets = list(zip(names, self.counts, strict=True))
        family.add_metric(labels, buckets, self.total)


class ModelStats:
    def __init__(self) -> None:
        self.requests = self.running = 0
        self.folded_at = (0, 0)
        self.errors: Counter[str] = Counter()
        self.duration, self.ttft = Histogram(_SECONDS), Histogram(_SECONDS)
        self.tpot, self.ntpot = Histogram(_PER_TOKEN), Histogram(_PER_TOKEN)
        self.request_bytes, self.response_bytes = Histogram(_BYTES), Histogram(_BYTES)
        self.input, self.output, self.cached = (Histogram(_TOKENS) for _ in range(3))

    def began(self, size: int) -> None:
        self.requests += 1
        self.running += 1
        self.request_bytes.add(size)

    def ended(self, leg: Leg | None, began_at: float, size: int, error: str) -> None:
        self.running -= 1
        if error:
            self.errors[error] += 1
        if leg is None or leg.outcome is not Outcome.DONE or leg.finished_at is None:
            return
        seconds = leg.finished_at - began_at
        self.duration.add(seconds)
        self.response_bytes.add(size)
        prompt, output, cached = leg.usage
        if prompt is not None:
            self.input.add(prompt)
        if cached is not None:
            self.cached.add(cached)
        if output:
            self.output.add(output)
            self.ntpot.add(seconds / output)
        if leg.first_token_at is not None:
            self.ttft.add(leg.first_token_at - began_at)
            if (tokens := output or leg.progress.events) > 1:
                self.tpot.add((leg.finished_at - leg.first_token_at) / (tokens - 1))


_HISTOGRAMS = {
    "duration": ("request_duration_seconds", "From a request's last byte to its reply's."),
    "ttft": ("request_ttft_seconds", "Time to the first token of streamed replies."),
    "tpot": ("request_streaming_tpot_seconds", "Time per token after the first."),
    "ntpot": ("request_ntpot_seconds", "Duration over output tokens."),
    "request_bytes": ("request_size_bytes", "Request bodies."),
    "response_bytes": ("response_size_bytes", "Reply bodies."),
    "input": ("request_input_tokens", "Prompt tokens, as the server reported them."),
    "output": ("request_output_tokens", "Output tokens, as the server reported them."),
    "cached": ("request_cached_tokens", "Prompt tokens that the server had cached."),
}
_PLANS = ("decode-only", "encode-decode", "prefill-decode", "encode-prefill-decode")
_MODEL_LABELS = ["model_name", "target_model_name"]


class Telemetry:
    def __init__(self, dispatcher: Dispatcher, pool_name: str, by_worker: bool) -> None:
        self._pool_name = pool_name or DEFAULT_POOL
        self._by_worker = by_worker
        self.reloads: Counter[str] = Counter()
        self.decision_seconds = Histogram(_DECISION)
        self.retries = 0
        # The files that lines are written to, by name.
        self.outputs: dict[str, LineFile] = {}
        self._plans = [0] * len(_PLANS)
        self._dispatcher = dispatcher
        # By the model that was served, and the one asked for if that differs.
        self._models: dict[tuple[str, str], ModelStats] = {}
        self.continuations: Counter[str] = Counter()
        self.tokenizations: Counter[str] = Counter()
        self.gate_seconds = Histogram(_SECONDS)
        self.sharing: Sharing | None = None
        self.store_connected: Callable[[], bool] | None = None
        self._version = version("warmroute")
        self._process = ProcessCollector(registry=None)

    @property
    def requests(self) -> int:
        return sum(stats.requests for stats in self._models.values())

    def model(self, name: str, asked: str = "") -> ModelStats:
        if stats := self._models.get((name, asked)):
            return stats
        # Made-up names get a tenth of the room, so that they cannot crowd out the real ones.
        dispatcher, key = self._dispatcher, (name, asked)
        real = dispatcher.fleet.lists(name) and (
            not asked or asked in dispatcher.objectives.rewrites
        )
        unfit = any(len(label) > MAX_LABEL_CHARS or not label.isprintable() for label in key)
        if unfit or len(self._models) >= (MAX_MODELS if real else MAX_MODELS // 10):
            key = ("other", "")
        return self._models.get(key) or self._models.setdefault(key, ModelStats())

    def decided(self, cycle: Cycle, now: float) -> None:
        self.decision_seconds.add(now - cycle.now)
        self._plans[bool(cycle.encoders) + 2 * bool(cycle.prefill)] += 1

    def fold(self) -> None:
        """Call it often."""
        self.decision_seconds.fold()
        self.gate_seconds.fold()
        for stats in self._models.values():
            if (state := (stats.requests, stats.running)) != stats.folded_at:
                stats.folded_at = state
                for attribute in _HISTOGRAMS:
                    getattr(stats, attribute).fold()

    def own(self) -> list[Metric]:
        """The metrics in which workers differ."""
        self.fold()
        found = [*self._requests(), *self._decisions(), *plugin_metrics.own(self._dispatcher)]
        if rows := by_key(self.tokenizations):
            meaning = "How prompts got their tokens, or why not."
            found.append(counter("warmroute_tokenizations", meaning, ["outcome"], rows))
        if rows := by_key(self.continuations):
            meaning = "Streams that were cut, by what became of them."
            found.append(counter("warmroute_continuations", meaning, ["outcome"], rows))
        if rows := by_key(self.reloads):
            found.append(counter("warmroute_reloads", "Changes of config.", ["outcome"], rows))
        lost = {name: file.dropped for name, file in self.outputs.items()}
        rows = by_key(lost | {"log": dropped_log_lines()})
        found.append(counter("warmroute_dropped_lines", "Lines that were lost.", ["output"], rows))
        if self.sharing:
            peers = len(self.sharing.peers)
            found.append(GaugeMetricFamily("warmroute_peers", "Other workers and replicas.", peers))
        if self.store_connected:
            state = self.store_connected()
            found.append(GaugeMetricFamily("warmroute_store_connected", "1 or 0.", state))
        return [*found, *self._process.collect()]

    async def page(self, pages: Mapping[int, list[Metric]]) -> bytes:
        """`pages` has what each worker's `own` gave."""
        families = _by_worker(pages) if self._by_worker else pages[0]
        families += [*self._pool(), *self._health(), *plugin_metrics.common(self._dispatcher)]
        families.append(gauge(PREFIX + "info", "The release.", ["version"], [([self._version], 1)]))
        # A thousand models make a long page, which must not stall the streams.
        return await asyncio.to_thread(generate_latest, _Fixed(families))

    def _decisions(self) -> Iterator[Metric]:
        decisions = HistogramMetricFamily(
            PREFIX + "scheduler_e2e_duration_seconds", "Time to read a request and place it."
        )
        self.decision_seconds.render(decisions, [])
        yield decisions
        plans = by_key(dict(zip(_PLANS, self._plans, strict=True)))
        yield counter(PREFIX + "disagg_decision", "Placements.", ["decision_type"], plans)
        yield CounterMetricFamily("warmroute_retries", "Requests sent again.", self.retries)
        if self._dispatcher.gate:
            name = PREFIX + "flow_control_request_queue_duration_seconds"
            waits = HistogramMetricFamily(name, "Time at the gate, of requests that went on.")
            self.gate_seconds.render(waits, [])
            yield waits

    def _requests(self) -> Iterator[Metric]:
        models = [([asked or name, name], s) for (name, asked), s in list(self._models.items())]
        total = CounterMetricFamily(PREFIX + "request", "Requests.", labels=_MODEL_LABELS)
        errors = CounterMetricFamily(
            PREFIX + "request_error", "Requests that failed.", labels=[*_MODEL_LABELS, "error_code"]
        )
        for labels, stats in models:
            total.add_metric(labels, stats.requests)
            for code, count in list(stats.errors.items()):
                errors.add_metric([*labels, code], count)
        yield from (total, errors)
        running = [(labels, stats.running) for labels, stats in models]
        yield gauge(PREFIX + "request_running", "Requests not yet ended.", _MODEL_LABELS, running)
        for attribute, (name, meaning) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(PREFIX + name, meaning, labels=_MODEL_LABELS)
            for labels, stats in models:
                if any((histogram := getattr(stats, attribute)).counts):
                    histogram.render(family, labels)
            yield family

    def _by_name(self) -> dict[str, list[Endpoint]]:
        """A removed server may share its name with its successor, and a series must not repeat."""
        fleet, named = self._dispatcher.fleet, defaultdict(list)
        for endpoint in (*fleet.endpoints.values(), *fleet.leaving):
            named[endpoint.name].append(endpoint)
        return named

    def _health(self) -> Iterator[Metric]:
        named, server = self._by_name(), "model_server_endpoint"
        states = [
            ([name, state.value], sum(each.health.state is state for each in same))
            for name, same in named.items()
            for state in State
        ]
        meaning = "1 for the state that a server is in."
        yield gauge("warmroute_endpoint_state", meaning, [server, "state"], states)
        changed = self._dispatcher.fleet.health.changes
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

    def _pool(self) -> Iterator[Metric]:
        fleet, pool = self._dispatcher.fleet, self._pool_name
        healthy, named = fleet.healthy, self._by_name()
        yield gauge(
            PREFIX + "ready_endpoints", "Healthy servers.", ["name"], [([pool], len(healthy))]
        )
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
        yield gauge(
            PREFIX + "per_endpoint_queue_size", "Requests waiting in a server.", labels, queues
        )
        counts = [([pool, name], sum(e.in_flight for e in same)) for name, same in named.items()]
        yield gauge(
            PREFIX + "inflight_requests", "Requests sent and not yet ended.", labels, counts
        )


class _Fixed(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _by_worker(pages: Mapping[int, list[Metric]]) -> list[Metric]:
    """Labelled rather than summed: a sum would fall when one worker restarts, and spoil rates."""
    merged: dict[str, Metric] = {}
    for number, families in pages.items():
        for family in families:
            into = merged.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            worker = {"worker": str(number)}
            into.samples += [s._replace(labels=s.labels | worker) for s in family.samples]
    return list(merged.values())
