"""The simulator's front end: the real scheduler against modelled servers, in virtual time.

The scheduler is told only what a live router would see: prompt text, scrapes, the first token,
the count of events so far, and usage at the end.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from random import Random

from warmroute.config import Config
from warmroute.core import Endpoint, Leg, Outcome, Refusal, Request, Usage, hashing
from warmroute.core.dispatch import Dispatcher, Flight
from warmroute.report.stats import Record
from warmroute.sim.engine import Engine, Job
from warmroute.sim.spec import EngineSpec
from warmroute.workload.item import Item

BASE_MODEL = "base"
_CRASHED = Refusal(502, "backend_failed", "The model server died.")


@dataclass(frozen=True)
class Server:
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
        )
        self.flight = Flight(simulation.dispatcher, request, self)

    def send(self, leg: Leg) -> None:
        simulation, item, record = self.simulation, self.item, self.record
        engine = simulation.engines[leg.endpoint]
        size = engine.spec.block_tokens * 4
        blocks = hashing.chain(
            self.text, hashing.root(item.adapter, ""), size, len(self.text) // size
        )
        job = Job(self, item.adapter, blocks, record.prompt_tokens, item.output_tokens)
        record.endpoint, record.first_token_at = leg.endpoint.name, None
        if not engine.can_hold(job):
            self.flight.finish(400, simulation.now)
            return
        if simulation.clients.stream:
            leg.progress = job
        simulation.calls[leg] = self
        engine.submit(job, simulation.now)

    def refuse(self, refusal: Refusal) -> None:
        if refusal.code == "plugin_failed":
            raise refusal

    def first_token(self, job: Job[_Call], now: float) -> None:
        self.record.first_token_at, self.record.cached_tokens = now, job.cached_tokens
        if self.simulation.clients.stream:
            self.text = b""
            self.flight.respond(200, now)
            self.flight.first_token(now)

    def finish(self, job: Job[_Call], now: float) -> None:
        self.record.finished_at = now
        if not self.simulation.clients.stream:
            self.flight.respond(200, now)
        assert self.flight.leg is not None
        del self.simulation.calls[self.flight.leg]
        self.flight.finish(200, now, Usage(job.prompt_tokens, job.output_tokens, job.cached_tokens))


class Simulation:
    def __init__(
        self, config: Config, servers: Sequence[Server], clients: Clients, seed: int
    ) -> None:
        self.clients = clients
        self.now = 0.0
        self.dispatcher = Dispatcher(config.scheduler, Random(f"router {seed}"))
        self.calls: dict[Leg, _Call] = {}
        self.engines: dict[Endpoint, Engine[_Call]] = {}
        self._scrape_seconds = config.scrape_seconds if config.metrics_source else math.inf
        self._scraped = -1.0
        # Joins and deaths, the next last.
        self._changes: list[tuple[float, int, Endpoint]] = []
        for number, server in enumerate(servers):
            endpoint = Endpoint(f"server-{number}", f"http://server-{number}:8000", server.labels)
            self.engines[endpoint] = Engine(server.spec, Random(f"engine {seed} {number}"))
            self._changes.append((server.joins_at, number, endpoint))
            if server.dies_at < math.inf:
                self._changes.append((server.dies_at, len(servers) + number, endpoint))
        self._changes.sort(key=lambda change: change[:2], reverse=True)
        self._alive: list[Engine[_Call]] = []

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
        queue = self.dispatcher.queue
        while self.calls or queue.size:
            self._advance(min([queue.next_at, *(engine.ends_at for engine in self._alive)]))
        return records

    def _advance(self, until: float) -> None:
        """Up to a moment at which the router decides, with all that it would know by then."""
        queue, changes = self.dispatcher.queue, self._changes
        while True:
            at = max(min(until, queue.next_at, changes[-1][0] if changes else until), self.now)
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
            if changes and changes[-1][0] <= at:
                self._change(changes.pop()[2])
            elif queue.next_at <= at:
                queue.release(self.now)
            else:
                return

    def _run_engines(self, until: float) -> bool:
        """False if it stopped early because a held request was woken."""
        queue = self.dispatcher.queue
        while self._alive:
            engine = min(self._alive, key=_ends_at)
            if engine.ends_at > until:
                break
            now = self.now = engine.ends_at
            first, last = engine.complete()
            for job in first:
                job.owner.first_token(job, now)
            for job in last:
                job.owner.finish(job, now)
            if queue.next_at < until:
                return False
        self.now = max(until, self.now)
        return True

    def _change(self, endpoint: Endpoint) -> None:
        fleet, engine = self.dispatcher.fleet, self.engines[endpoint]
        if engine not in self._alive:
            self._alive.append(engine)
            fleet.add(endpoint)
            fleet.passed_check(endpoint, self.now)
            if self._scrape_seconds < math.inf:
                fleet.observe(endpoint, engine.metrics(), self.now)
            return
        self._alive.remove(engine)
        fleet.remove(endpoint)
        for leg in list(endpoint.legs):
            self.calls.pop(leg).flight.fail(Outcome.BROKEN, _CRASHED, self.now)


_ends_at = attrgetter("ends_at")
