"""The simulator's front end: the real scheduler against modelled servers, in virtual time.

The scheduler is told only what a live router would see: prompt text, scrapes, the first token,
the events so far, usage if clients ask for it, and KV events if the config does. It never sees an
answer's length in advance, or the engine's constants.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from random import Random
from typing import Any

from warmroute.config import Config
from warmroute.core import Endpoint
from warmroute.core.api.faults import Fault
from warmroute.core.api.health_state import State
from warmroute.core.api.kv_events import Event
from warmroute.core.fleet.health import TICK_SECONDS
from warmroute.core.fleet.ranks import with_ranks
from warmroute.report.stats import Record
from warmroute.sim.adapter_catalog import AdapterCatalog
from warmroute.sim.engine import Engine
from warmroute.sim.faults import InjectedFault, Kind
from warmroute.sim.network import Network
from warmroute.sim.reporting_cache import ReportingCache
from warmroute.sim.spec import EngineSpec
from warmroute.sim.turns import Turns
from warmroute.sim.world import BASE_MODEL, Clients, World
from warmroute.workload.item import Item

# The default of --health-interval.
HEALTH_CHECK_SECONDS = 1.0


@dataclass(frozen=True)
class SimulatedServer:
    spec: EngineSpec = field(default_factory=EngineSpec)
    labels: Mapping[str, str] = field(default_factory=dict)
    joins_at: float = 0.0
    dies_at: float = math.inf
    # It has no adapters until the router loads them. If one server starts so, all do.
    starts_empty: bool = False
    # A server of any other model than this one has no adapters.
    base_model: str = BASE_MODEL
    # Data-parallel ranks, each an engine of `spec`. They join, fail and die together.
    ranks: int = 1
    # False is vLLM's --disable-log-stats.
    has_metrics: bool = True


@dataclass(frozen=True)
class Ejection:
    server: str
    at: float
    reason: str
    # No fault had been injected into this server.
    mistaken: bool


class Simulation(World):
    def __init__(
        self,
        config: Config,
        servers: Sequence[SimulatedServer],
        clients: Clients,
        seed: int,
        network: Network | None = None,
        faults: Sequence[InjectedFault] = (),
    ) -> None:
        super().__init__(config, clients, seed, network or Network())
        self._seed = seed
        self.ejections: list[Ejection] = []
        self._scrape_seconds = config.scrape_seconds if config.metrics_source else math.inf
        self._turns = Turns(self)
        self._start_empty = any(server.starts_empty for server in servers)
        self.catalog: AdapterCatalog | None = None
        self._scraped = -1.0
        self._ticking, self._ticks_until, self._checked_at = False, 0.0, 0.0
        self._ejected_at: dict[Endpoint, float] = {}
        self._had_fault: set[Endpoint] = set()
        self._without_metrics: set[Endpoint] = set()
        self._alive: list[Engine[Any]] = []
        ranks = [self._add(number, server) for number, server in enumerate(servers)]
        # In order, so that one fault ends before the next on its server begins.
        for fault in sorted(faults, key=attrgetter("starts_at")):
            for endpoint in ranks[fault.server]:
                self.later(fault.starts_at, partial(self._begin_fault, endpoint, fault))
                if fault.ends_at < math.inf:
                    self.later(fault.ends_at, partial(self._end_fault, endpoint))

    def run(self, items: Sequence[Item], rate: float) -> list[Record]:
        """Until every request has ended. Arrival times are the items' over `rate`."""
        self._register({item.adapter: None for item in items if item.adapter})
        for place, item in enumerate(items):
            self._advance(item.at / rate)
            self._turns.fall_due(place, item)
            if not self._ticking:
                self._ticking = True
                self.later(TICK_SECONDS, self._tick)
        while self._busy():
            self._advance(min([self._next_at(), *(engine.ends_at for engine in self._alive)]))
        self._note_ejections()
        return [self._turns.records[place] for place in range(len(items))]

    def run_until(self, end: float, adapters: Iterable[str] = ()) -> None:
        """For clients that send through `later`. Requests under way at the end stay so."""
        self._register(adapters)
        self._ticks_until = end
        self.later(TICK_SECONDS, self._tick)
        self._advance(end)
        self._note_ejections()

    def _add(self, number: int, server: SimulatedServer) -> Sequence[Endpoint]:
        whole = Endpoint(f"server-{number}", f"http://server-{number}:8000", server.labels).server
        ranks = (with_ranks(whole, range(server.ranks)) if server.ranks > 1 else whole).endpoints
        for endpoint in ranks:
            if server.base_model != BASE_MODEL:
                endpoint.models = {server.base_model: {}}
            if not server.has_metrics:
                self._without_metrics.add(endpoint)
            rng = Random(f"engine {self._seed} {len(self.engines)}")
            self.engines[endpoint] = Engine(server.spec, rng)
            self.later(server.joins_at, partial(self._join, endpoint))
            if server.dies_at < math.inf:
                self.later(server.dies_at, partial(self._die, endpoint))
        return ranks

    def _register(self, adapters: Iterable[str]) -> None:
        if self._start_empty:
            self.catalog = AdapterCatalog(self, adapters)
            return
        models = {BASE_MODEL: {}, **{name: {"parent": BASE_MODEL} for name in adapters}}
        for endpoint in self.engines:
            endpoint.models = endpoint.models or models

    def _busy(self) -> bool:
        return bool(self.jobs or self.dispatcher.admission.waiting or self._turns.waiting)

    def _next_at(self) -> float:
        held = self.dispatcher.admission.timers.next_at
        return min(held, self._timers[0][0]) if self._timers else held

    def _advance(self, until: float) -> None:
        """Up to a moment at which the router decides, with all that it would know by then."""
        queue, timers = self.dispatcher.admission.timers, self._timers
        while True:
            at = max(min(until, self._next_at()), self.now)
            # Of the scrapes since the last decision, only the latest can matter.
            tick = at // self._scrape_seconds if self._scrape_seconds < math.inf else -1.0
            scrape_at = tick * self._scrape_seconds if tick > self._scraped else math.inf
            if not self._run_engines(min(at, scrape_at)):
                continue
            if scrape_at <= at:
                self._scraped = tick
                for endpoint in self.dispatcher.fleet.endpoints.values():
                    self._scrape(endpoint)
                continue
            for engine in self._alive:
                engine.sync(self.now)
            if timers and timers[0][0] <= at:
                heapq.heappop(timers)[2]()
            elif queue.next_at <= at:
                queue.release(self.now)
            else:
                return

    def _run_engines(self, until: float) -> bool:
        """False if it stopped early because something else fell due."""
        while self._alive:
            engine = min(self._alive, key=_ends_at)
            if engine.ends_at > until:
                break
            self.now = engine.ends_at
            first, last = engine.complete()
            for job in first:
                call, leg, _ = job.owner
                if leg in self.jobs:
                    call.first_token(leg, job)
            for job in last:
                call, leg, _ = job.owner
                call.last_token(leg, job)
            if self._next_at() < until:
                return False
        self.now = max(until, self.now)
        return True

    def _join(self, endpoint: Endpoint) -> None:
        fleet, engine = self.dispatcher.fleet, self.engines[endpoint]
        self._alive.append(engine)
        fleet.add(endpoint)
        fleet.passed_check(endpoint, self.now)
        for producer in self.precise:
            producer.caches.begin(endpoint, whole=True)
        if self.precise:
            spec, report = engine.spec, partial(self._report, endpoint)
            engine.cache = ReportingCache(spec.cache_tokens, spec.block_tokens, report)
            if engine.host_cache:
                engine.host_cache.report = report
        if self._scrape_seconds < math.inf:
            self._scrape(endpoint)

    def _scrape(self, endpoint: Endpoint) -> None:
        if endpoint in self._without_metrics:
            return
        engine = self.engines[endpoint]
        engine.sync(self.now)
        metrics = engine.metrics()
        if fault := self.faults.get(endpoint):
            if fault.kind is Kind.DEATH or (fault.kind is Kind.NOT_FOUND and fault.share == 1):
                endpoint.metrics, endpoint.scraped_at = endpoint.metrics.without_load(), None
                return
            metrics.asleep = metrics.cache_discarded = fault.kind is Kind.ASLEEP
        self.dispatcher.fleet.observe(endpoint, metrics, self.now)

    def _tick(self) -> None:
        """It stops while the fleet is idle and whole, so that a quiet hour costs nothing."""
        fleet = self.dispatcher.fleet
        fleet.tick(self.now)
        if self.catalog:
            self.catalog.tick()
        all_in_service = len(fleet.healthy) == len(fleet.endpoints)
        if self.faults or not all_in_service:
            self._note_ejections()
            if self.now >= self._checked_at + HEALTH_CHECK_SECONDS:
                self._check_health()
        self._ticking = self._busy() or not all_in_service or self.now < self._ticks_until
        if self._ticking:
            self.later(TICK_SECONDS, self._tick)

    def _check_health(self) -> None:
        fleet, self._checked_at = self.dispatcher.fleet, self.now
        for endpoint in fleet.endpoints.values():
            if self.has(endpoint, Kind.DEATH):
                fleet.eject(endpoint, Fault.REFUSED.value, cache_lost=True)
            elif not (endpoint.healthy or self.has(endpoint, Kind.SLOW_HEALTH)):
                fleet.passed_check(endpoint, self.now)

    def _note_ejections(self) -> None:
        """The shortest ban lasts several ticks, so none is missed."""
        for endpoint in self.engines:
            health_state = endpoint.health
            if (
                health_state.state is State.EJECTED
                and self._ejected_at.get(endpoint) != health_state.since
            ):
                self._ejected_at[endpoint] = at = health_state.since
                mistaken = endpoint not in self._had_fault
                self.ejections.append(Ejection(endpoint.name, at, endpoint.trouble, mistaken))

    def _begin_fault(self, endpoint: Endpoint, fault: InjectedFault) -> None:
        self.faults[endpoint] = fault
        self._had_fault.add(endpoint)
        if fault.kind is Kind.DEATH:
            if self.catalog:
                self.catalog.died(endpoint)
            self._break_connections(endpoint)
        if fault.kind is Kind.ASLEEP:
            self.engines[endpoint].cache.clear_unused()

    def _end_fault(self, endpoint: Endpoint) -> None:
        if self.faults.pop(endpoint).kind is Kind.DEATH:
            self.engines[endpoint].clear_caches()
        for leg in [leg for leg in self.parked if leg.endpoint is endpoint]:
            del self.parked[leg]
            self.submit(leg)

    def _report(self, endpoint: Endpoint, event: Event) -> None:
        for producer in self.precise if not endpoint.health.removed else ():
            producer.caches.apply(endpoint, [event])

    def _die(self, endpoint: Endpoint) -> None:
        self._alive.remove(self.engines[endpoint])
        self.dispatcher.fleet.remove(endpoint)
        self._break_connections(endpoint)

    def _break_connections(self, endpoint: Endpoint) -> None:
        for leg in list(endpoint.legs):
            if leg in self.jobs:
                self.jobs[leg].owner[0].fail(leg, Fault.BROKEN)


_ends_at = attrgetter("ends_at")
