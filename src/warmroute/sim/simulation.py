"""The simulator's front end: the real scheduler against modelled servers, in virtual time.

The scheduler is told only what a live router would see: prompt text, scrapes, the first token,
the count of events so far, usage at the end, and KV events if the config asks for them.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import attrgetter
from random import Random

from warmroute.config import Config
from warmroute.core import Endpoint, Leg, Outcome, Refusal, Request, Usage
from warmroute.core.dispatch import Dispatcher
from warmroute.core.flight import Flight
from warmroute.core.kv_events import Event
from warmroute.report.stats import Record
from warmroute.sim.engine import Engine, Job
from warmroute.sim.network import RACK_LABEL, Network
from warmroute.sim.reporting_cache import Blocks, ReportingCache
from warmroute.sim.spec import EngineSpec
from warmroute.workload.item import Item

BASE_MODEL = "base"
_CRASHED = Refusal(502, "backend_failed", "The model server died.")


@dataclass(frozen=True)
class SimulatedServer:
    spec: EngineSpec = field(default_factory=EngineSpec)
    labels: Mapping[str, str] = field(default_factory=dict)
    joins_at: float = 0.0
    dies_at: float = math.inf


@dataclass(frozen=True)
class Clients:
    """What the router is told about its traffic. Targets are in seconds; 0 is none."""

    ttft_target: float = 0.0
    tpot_target: float = 0.0
    stream: bool = True


class _Call:
    __slots__ = ("flight", "item", "record", "simulation", "text")

    def __init__(self, simulation: Simulation, item: Item, now: float) -> None:
        self.simulation, self.item, self.text = simulation, item, item.text()
        self.record = Record(now, len(self.text) // 4, item.output_tokens, item.adapter)
        clients = simulation.clients
        request = Request(
            model=item.adapter or BASE_MODEL,
            prompts=[[self.text]],
            stream=clients.stream,
            ttft_target=clients.ttft_target,
            tpot_target=clients.tpot_target,
            size=len(self.text),
            priority=item.priority,
            tenant=item.tenant,
            token_ids=[self.text] if simulation.precise else (),
        )
        self.flight = Flight(simulation.dispatcher, request, self)

    def send(self, leg: Leg) -> None:
        simulation, item, text = self.simulation, self.item, self.text
        engine = simulation.engines[leg.endpoint]
        blocks = Blocks(text, engine.spec.block_tokens, item.adapter)
        output = item.output_tokens if leg.stage == "decode" else 1
        job = Job((self, leg), item.adapter, blocks, self.record.prompt_tokens, output)
        simulation.jobs[leg] = job
        if leg.stage == "decode":
            self.record.endpoint, self.record.first_token_at = leg.endpoint.name, None
            if simulation.clients.stream:
                leg.progress = job
        if not leg.endpoint.healthy:  # It died while the prefill ran.
            simulation.later(0, lambda: self.fail(leg, Outcome.UNSENT))
        elif not engine.can_hold(job):
            simulation.later(0, lambda: self.fail(leg, Outcome.REJECTED))
        elif leg.stage == "decode" and (source := leg.cycle.prefill):
            job.prefilled = True
            near = source.labels.get(RACK_LABEL) == leg.endpoint.labels.get(RACK_LABEL)
            seconds = simulation.network.transfer_seconds(engine.uncached_tokens(job), near)
            simulation.later(seconds, lambda: simulation.submit(leg))
        else:
            simulation.submit(leg)

    def drop(self, leg: Leg) -> bool:
        if job := self.simulation.jobs.pop(leg, None):
            self.simulation.engines[leg.endpoint].abort(job, self.simulation.now)
        return True

    def refuse(self, refusal: Refusal) -> None:
        if refusal.code == "plugin_failed":
            raise refusal
        self.record.refusal = refusal.reason or refusal.code

    def fail(self, leg: Leg, outcome: Outcome) -> None:
        self.simulation.jobs.pop(leg, None)
        now = self.simulation.now
        if leg.outcome is not None:
            return
        if leg.stage != "decode":
            self.flight.helped(leg, outcome, now)
        elif outcome is Outcome.REJECTED:
            self.flight.finish(400, now)
        else:
            self.flight.fail(outcome, _CRASHED, now)

    def first_token(self, leg: Leg, job: _Job, now: float) -> None:
        if not job.prefilled:
            self.record.cached_tokens = job.cached_tokens
        if leg.stage == "decode":
            self.record.first_token_at, self.record.split = now, job.prefilled
            if self.simulation.clients.stream:
                self.text = b""
                self.flight.respond(200, now)
                self.flight.first_token(now)

    def finish(self, leg: Leg, job: _Job, now: float) -> None:
        del self.simulation.jobs[leg]
        usage = Usage(job.prompt_tokens, job.output_tokens, self.record.cached_tokens)
        if leg.stage != "decode":
            self.flight.helped(leg, Outcome.DONE, now, usage)
            return
        self.record.finished_at = now
        if not self.simulation.clients.stream:
            self.flight.respond(200, now)
        self.flight.finish(200, now, usage)


_Job = Job[tuple[_Call, Leg]]


class Simulation:
    def __init__(
        self,
        config: Config,
        servers: Sequence[SimulatedServer],
        clients: Clients,
        seed: int,
        network: Network | None = None,
    ) -> None:
        self.clients = clients
        self.now = 0.0
        self.dispatcher = Dispatcher(config.scheduler, Random(f"router {seed}"))
        self.jobs: dict[Leg, _Job] = {}
        self.network = network or Network()
        self.engines: dict[Endpoint, Engine[tuple[_Call, Leg]]] = {}
        self._scrape_seconds = config.scrape_seconds if config.metrics_source else math.inf
        self._scraped = -1.0
        self.precise = config.needs.kv_events
        # Joins, deaths and the ends of transfers.
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        for number, server in enumerate(servers):
            endpoint = Endpoint(f"server-{number}", f"http://server-{number}:8000", server.labels)
            self.engines[endpoint] = Engine(server.spec, Random(f"engine {seed} {number}"))
            self.later(server.joins_at, partial(self._join, endpoint))
            if server.dies_at < math.inf:
                self.later(server.dies_at, partial(self._die, endpoint))
        self._alive: list[Engine[tuple[_Call, Leg]]] = []

    def run(self, items: Sequence[Item], rate: float) -> list[Record]:
        """Until every request has ended. Arrival times are the items' over `rate`."""
        models: dict[str, dict[str, str]] = {BASE_MODEL: {}}
        models |= {item.adapter: {"parent": BASE_MODEL} for item in items if item.adapter}
        for endpoint in self.engines:
            endpoint.models = models
        records = []
        for item in items:
            self._advance(item.at / rate)
            call = _Call(self, item, self.now)
            records.append(call.record)
            call.flight.start(self.now)
        while self.jobs or self.dispatcher.queue.size:
            self._advance(min([self._next_at(), *(engine.ends_at for engine in self._alive)]))
        return records

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), action))

    def submit(self, leg: Leg) -> None:
        if leg in self.jobs:
            self.engines[leg.endpoint].submit(self.jobs[leg], self.now)

    def _next_at(self) -> float:
        held = self.dispatcher.queue.next_at
        return min(held, self._timers[0][0]) if self._timers else held

    def _advance(self, until: float) -> None:
        """Up to a moment at which the router decides, with all that it would know by then."""
        queue, timers = self.dispatcher.queue, self._timers
        while True:
            at = max(min(until, self._next_at()), self.now)
            # Of the scrapes since the last decision, only the latest can matter.
            tick = at // self._scrape_seconds if self._scrape_seconds < math.inf else -1.0
            scrape_at = tick * self._scrape_seconds if tick > self._scraped else math.inf
            if not self._run_engines(min(at, scrape_at)):
                continue
            if scrape_at <= at:
                self._scraped = tick
                for endpoint in self.dispatcher.fleet.healthy:
                    self.dispatcher.fleet.observe(
                        endpoint, self.engines[endpoint].metrics(), self.now
                    )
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
            now = self.now = engine.ends_at
            first, last = engine.complete()
            for job in first:
                call, leg = job.owner
                call.first_token(leg, job, now)
            for job in last:
                call, leg = job.owner
                call.finish(leg, job, now)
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
        if self._scrape_seconds < math.inf:
            fleet.observe(endpoint, engine.metrics(), self.now)

    def _report(self, endpoint: Endpoint, event: Event) -> None:
        for producer in self.precise if endpoint.healthy else ():
            producer.caches.apply(endpoint, [event])

    def _die(self, endpoint: Endpoint) -> None:
        self._alive.remove(self.engines[endpoint])
        self.dispatcher.fleet.remove(endpoint)
        for leg in list(endpoint.legs):
            if leg in self.jobs:
                self.jobs[leg].owner[0].fail(leg, Outcome.BROKEN)


_ends_at = attrgetter("ends_at")
