"""The router's own Prometheus metrics, under llm-d's names, and the page that shows them."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from warmroute.core import Leg
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.sync.state_sync import StateSync
from warmroute.observe.logs import LineFile, dropped_log_lines
from warmroute.observe.metrics import (
    fleet,
    flow,
    plugins,
    scheduling,
    series,
    servers,
)
from warmroute.observe.metrics.plugins import PREFIX, by_key, counter, gauge
from warmroute.observe.metrics.requests import LAYOUT, ModelStats, RequestMetrics
from warmroute.observe.metrics.sessions import SessionMetrics
from warmroute.observe.metrics.stop_cuts import StopCuts
from warmroute.observe.metrics.usage import UsageMetrics

# The pool label of a router that has no --pool-name.
DEFAULT_POOL = "warmroute"

_LAYOUTS = (
    LAYOUT,
    servers.LAYOUT,
    flow.GAUGES,
    flow.WAITS,
    flow.ARRIVALS,
    scheduling.ATTEMPTS,
    scheduling.PLUGINS,
    scheduling.PREDICTIONS,
)
_PLANS = ("decode-only", "encode-decode", "prefill-decode", "encode-prefill-decode")


class WorkerMetrics(NamedTuple):
    """The metrics in which workers differ."""

    families: list[Metric]
    # By the name of their layout.
    rows: dict[str, list[series.Row]]


@dataclass(kw_only=True)
class Sources:
    """What other parts of the router keep up to date, and the metrics only read."""

    reloads: Counter[str]
    # Watched files that are not in force as they stand: what each holds, and why not.
    refused_files: Mapping[Path, tuple[str, str]]
    # By source and extractor: pages of servers that did not come, or were not understood.
    poll_errors: Counter[tuple[str, str]]
    extract_errors: Counter[tuple[str, str]]
    sharing: StateSync | None = None
    store_connected: Callable[[], bool] | None = None


class Telemetry:
    def __init__(
        self, dispatcher: Dispatcher, pool_name: str, by_worker: bool, sources: Sources
    ) -> None:
        self.sources = sources
        self._pool_name = pool_name or DEFAULT_POOL
        self._by_worker = by_worker
        self.decision_seconds = series.Timings(series.STEP_SECONDS)
        self.retries = 0
        # The files that lines are written to, by name.
        self.outputs: dict[str, LineFile] = {}
        self._plans = [0] * len(_PLANS)
        self._dispatcher = dispatcher
        self._models = RequestMetrics(dispatcher)
        self.usage = UsageMetrics()
        self.sessions = SessionMetrics(dispatcher)
        self.continuations: Counter[str] = Counter()
        self.tokenizations: Counter[str] = Counter()
        self.scheduling = scheduling.SchedulingMetrics()
        self.servers = servers.ServerMetrics(dispatcher.fleet)
        dispatcher.ledger.listen(self.servers)
        self.stop_cuts = StopCuts()
        dispatcher.ledger.listen(self.stop_cuts)
        self._flows = flow.FlowMetrics(dispatcher, self._models, self._pool_name)
        # A gateway's calls, by gRPC's name for how they ended.
        self.streams: Counter[str] = Counter()
        self._version = version("warmroute")
        self._process = ProcessCollector(registry=None)

    def model(self, name: str, asked: str = "", team: str = "") -> ModelStats:
        return self._models.of(name, asked, team)

    def follow_config(self) -> None:
        self.scheduling.watch(self._dispatcher.scheduler)
        if flow_control := self._dispatcher.admission.flow_control:
            flow_control.watcher = self._flows

    def decided(self, leg: Leg, stats: ModelStats, now: float) -> None:
        cycle = leg.cycle
        self.scheduling.placed(leg, stats)
        self.decision_seconds.add(now - cycle.now)
        self._plans[bool(cycle.encoders) + 2 * bool(cycle.prefill)] += 1

    def own(self) -> WorkerMetrics:
        found = [*self._decisions(), *plugins.own(self._dispatcher)]
        found += [*self._flows.families(), *self._errors()]
        found += [*self.usage.families(), *self.sessions.own()]
        if rows := by_key(self.tokenizations):
            meaning = "How prompts got their tokens, or why not."
            found.append(counter("warmroute_tokenizations", meaning, ["outcome"], rows))
        if rows := by_key(self.continuations):
            meaning = "Streams that were cut, by what became of them."
            found.append(counter("warmroute_continuations", meaning, ["outcome"], rows))
        if rows := by_key(self.sources.reloads):
            found.append(counter("warmroute_reloads", "Changes of config.", ["outcome"], rows))
        if rows := by_key({what: 1 for what, _ in self.sources.refused_files.values()}):
            meaning = "1 while a watched file is not in force as it stands."
            found.append(gauge("warmroute_file_refused", meaning, ["file"], rows))
        meaning = "Attempts that a server cut as it stopped."
        found.append(CounterMetricFamily("warmroute_stop_cuts", meaning, self.stop_cuts.total))
        lost = {name: file.dropped for name, file in self.outputs.items()}
        rows = by_key(lost | {"log": dropped_log_lines()})
        found.append(counter("warmroute_dropped_lines", "Lines that were lost.", ["output"], rows))
        if self.sources.sharing:
            peers = len(self.sources.sharing.peers)
            found.append(GaugeMetricFamily("warmroute_peers", "Other workers and replicas.", peers))
        if self.sources.store_connected:
            state = self.sources.store_connected()
            found.append(GaugeMetricFamily("warmroute_store_connected", "1 or 0.", state))
        by_layout = {LAYOUT.name: self._models.rows()} | self._flows.rows() | self.scheduling.rows()
        by_layout[servers.LAYOUT.name] = self.servers.rows()
        return WorkerMetrics([*found, *self._process.collect()], by_layout)

    async def page(self, workers: Mapping[int, WorkerMetrics]) -> AsyncIterator[bytes]:
        """The text in pieces, with a turn of the event loop between them.

        `workers` has what each worker's `own` gave.
        """
        dispatcher, pool = self._dispatcher, self._pool_name
        families = _by_worker(workers) if self._by_worker else workers[0].families
        families += [*fleet.pool_load(dispatcher.fleet, pool), *fleet.health(dispatcher.fleet)]
        families += fleet.saturation(dispatcher, pool)
        families += [*fleet.groups(dispatcher), *self.servers.families()]
        families += [fleet.desired_replicas(dispatcher), self.sessions.common()]
        families += plugins.common(dispatcher)
        families.append(gauge(PREFIX + "info", "The release.", ["version"], [([self._version], 1)]))
        # A thousand servers make these long too, which must not stall the streams.
        start = await asyncio.to_thread(generate_latest, _Fixed(families))
        rows = {
            b',worker="%d"' % number if self._by_worker else b"": each.rows
            for number, each in workers.items()
        }
        rest = (
            series.pieces(layout, {more: each[layout.name] for more, each in rows.items()})
            for layout in _LAYOUTS
        )
        return _taking_turns(chain([start], *rest))

    def _decisions(self) -> Iterator[Metric]:
        name = PREFIX + "scheduler_e2e_duration_seconds"
        yield self.decision_seconds.family(name, "Time to read a request and place it.")
        plans = by_key(dict(zip(_PLANS, self._plans, strict=True)))
        yield counter(PREFIX + "disagg_decision", "Placements.", ["decision_type"], plans)
        yield CounterMetricFamily("warmroute_retries", "Requests sent again.", self.retries)

    def _errors(self) -> Iterator[Metric]:
        name, labels = PREFIX + "datalayer_%s_errors", ["source_type", "extractor_type"]
        polls = [([source], count) for (source, _), count in self.sources.poll_errors.items()]
        yield counter(name % "poll", "Pages that a server did not give.", labels[:1], polls)
        extracts = self.sources.extract_errors.items()
        yield counter(name % "extract", "Pages that were not understood.", labels, extracts)
        if rows := by_key(self.streams):
            yield counter(PREFIX + "extproc_streams", "A gateway's calls.", ["code"], rows)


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
