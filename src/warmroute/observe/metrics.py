"""The router's own Prometheus metrics, under llm-d's names, and the page that shows them."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import accumulate, chain
from typing import NamedTuple

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from warmroute.core import Cycle
from warmroute.core.dispatch import Dispatcher
from warmroute.core.sharing import Sharing
from warmroute.observe import fleet_metrics, plugin_metrics, series
from warmroute.observe.line_file import LineFile
from warmroute.observe.log_output import dropped_log_lines
from warmroute.observe.plugin_metrics import PREFIX, by_key, counter, gauge
from warmroute.observe.request_metrics import LAYOUT, SECONDS, ModelStats, RequestMetrics

# The pool label of a router that has no --pool-name.
DEFAULT_POOL = "warmroute"

_DECISION = (0.00002, 0.00005, 0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.1)
_PLANS = ("decode-only", "encode-decode", "prefill-decode", "encode-prefill-decode")


class WorkerMetrics(NamedTuple):
    """The metrics in which workers differ."""

    families: list[Metric]
    requests: list[series.Row]


class _Timings:
    """A histogram without labels."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._total = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._total += seconds

    def family(self, name: str, meaning: str) -> Metric:
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = list(zip(names, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(name, meaning, buckets, self._total)


class Telemetry:
    def __init__(self, dispatcher: Dispatcher, pool_name: str, by_worker: bool) -> None:
        self._pool_name = pool_name or DEFAULT_POOL
        self._by_worker = by_worker
        self.reloads: Counter[str] = Counter()
        self.decision_seconds = _Timings(_DECISION)
        self.retries = 0
        # The files that lines are written to, by name.
        self.outputs: dict[str, LineFile] = {}
        self._plans = [0] * len(_PLANS)
        self._dispatcher = dispatcher
        self._models = RequestMetrics(dispatcher)
        self.continuations: Counter[str] = Counter()
        self.tokenizations: Counter[str] = Counter()
        self.gate_seconds = _Timings(SECONDS)
        self.sharing: Sharing | None = None
        self.store_connected: Callable[[], bool] | None = None
        self._version = version("warmroute")
        self._process = ProcessCollector(registry=None)

    @property
    def requests(self) -> int:
        return self._models.requests

    def model(self, name: str, asked: str = "") -> ModelStats:
        return self._models.of(name, asked)

    def decided(self, cycle: Cycle, now: float) -> None:
        self.decision_seconds.add(now - cycle.now)
        self._plans[bool(cycle.encoders) + 2 * bool(cycle.prefill)] += 1

    def own(self) -> WorkerMetrics:
        found = [*self._decisions(), *plugin_metrics.own(self._dispatcher)]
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
        return WorkerMetrics([*found, *self._process.collect()], self._models.rows())

    async def page(self, workers: Mapping[int, WorkerMetrics]) -> AsyncIterator[bytes]:
        """The text in pieces, with a turn of the event loop between them.

        `workers` has what each worker's `own` gave.
        """
        fleet = self._dispatcher.fleet
        families = _by_worker(workers) if self._by_worker else workers[0].families
        families += [*fleet_metrics.pool_load(fleet, self._pool_name), *fleet_metrics.health(fleet)]
        families += plugin_metrics.common(self._dispatcher)
        families.append(gauge(PREFIX + "info", "The release.", ["version"], [([self._version], 1)]))
        # A thousand servers make these long too, which must not stall the streams.
        start = await asyncio.to_thread(generate_latest, _Fixed(families))
        rows = {
            b',worker="%d"' % number if self._by_worker else b"": each.requests
            for number, each in workers.items()
        }
        return _taking_turns(chain([start], series.pieces(LAYOUT, rows)))

    def _decisions(self) -> Iterator[Metric]:
        name = PREFIX + "scheduler_e2e_duration_seconds"
        yield self.decision_seconds.family(name, "Time to read a request and place it.")
        plans = by_key(dict(zip(_PLANS, self._plans, strict=True)))
        yield counter(PREFIX + "disagg_decision", "Placements.", ["decision_type"], plans)
        yield CounterMetricFamily("warmroute_retries", "Requests sent again.", self.retries)
        if self._dispatcher.gate:
            name = PREFIX + "flow_control_request_queue_duration_seconds"
            yield self.gate_seconds.family(name, "Time at the gate, of requests that went on.")


async def _taking_turns(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        if piece:
            yield piece
        await asyncio.sleep(0)


class _Fixed(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _by_worker(workers: Mapping[int, WorkerMetrics]) -> list[Metric]:
    """Labelled rather than summed: a sum would fall when one worker restarts, and spoil rates."""
    merged: dict[str, Metric] = {}
    for number, each in workers.items():
        for family in each.families:
            into = merged.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            worker = {"worker": str(number)}
            into.samples += [s._replace(labels=s.labels | worker) for s in family.samples]
    return list(merged.values())
