"""One policy on one workload: its figures at a rate, and the highest rate that it holds."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import ClassVar

from warmroute.config import load_text
from warmroute.core.api import hashing
from warmroute.core.api.request import DEFAULT_MAX_PAUSE_SECONDS
from warmroute.report import words
from warmroute.report.capacity import ATTAINMENT, Capacity, Limits, Trial, scout, search
from warmroute.report.stats import Record, spread
from warmroute.report.steadiness import Steadiness, Visit, judge, scored
from warmroute.sim.faults import InjectedFault
from warmroute.sim.kv_cache import KvCache
from warmroute.sim.network import Network
from warmroute.sim.simulation import Ejection, SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.workload.catalog import Workload
from warmroute.workload.item import Item

# The search ends when its bracket is this narrow, and interpolates within it.
PRECISION = 1.04
MOST_RUNS = 32
# A search's runs have at least this many requests, so that some twenty misses decide it.
LEAST_REQUESTS = 300
# And by default at most this many, which take a minute or two.
MOST_REQUESTS = 200_000
# Good policies reach about this share of the ceiling, give or take the factor.
SHARE_OF_CEILING, ROUGH_STEP = 0.9, 1.17
# With many adapters a policy may reach only a fifteenth of the ceiling. So a search scouts first,
# with runs of this share of the length.
SCOUTING_SHARE = 0.25
# A search ends a run once requests that are already late and still wait are this share of those
# scored. That is half as many again as may miss in the whole run.
HOPELESS_SHARE = 1.5 * (1 - ATTAINMENT)
HOPELESS_CHECKS = 20


class _Hopeless(Exception):
    pass


@dataclass(frozen=True)
class Point:
    rate: float
    attainment: float
    ttft: dict[str, float | None]
    tpot: dict[str, float | None]
    hit_rate: float
    split_share: float
    adapter_loads: int
    preemptions: int
    failed: int
    # Requests a second that ended while requests were still arriving.
    throughput: float
    steadiness: Steadiness
    # Of the whole run, not only its scored part.
    lost: int = 0
    ejections: Sequence[Ejection] = ()


def summarize(
    records: Sequence[Record], workload: Workload, rate: float, due: Sequence[float] = ()
) -> Point:
    """`due` are the planned arrival times. A chat's turns that wait for answers are backlog too."""
    due = due or [record.arrived_at for record in records]
    counted = records[scored(len(records))]
    on_target = sum(r.meets(workload.ttft_target, workload.tpot_target) for r in counted)
    start, end = counted[0].arrived_at, records[-1].arrived_at
    ended = sum(r.finished_at is not None and start <= r.finished_at <= end for r in records)
    return Point(
        rate,
        on_target / len(counted),
        spread([r.ttft for r in counted]),
        spread([r.tpot for r in counted]),
        sum(r.cached_tokens for r in counted) / sum(r.prompt_tokens for r in counted),
        sum(r.split for r in counted) / len(counted),
        adapter_loads=0,
        preemptions=0,
        failed=sum(r.finished_at is None for r in counted),
        throughput=ended / (end - start) if end > start else 0.0,
        lost=sum(r.finished_at is None for r in records),
        steadiness=judge([_visit(r, at, workload) for r, at in zip(records, due, strict=True)]),
    )


def _visit(record: Record, due_at: float, workload: Workload) -> Visit:
    stay = (record.finished_at or due_at) - due_at
    return Visit(due_at, stay, record.meets(workload.ttft_target, workload.tpot_target))


@dataclass(frozen=True)
class Experiment:
    workload: Workload
    # `joins_at` and `dies_at` are fractions of the run here, so that they hold at any rate.
    servers: Sequence[SimulatedServer]
    requests: int
    seed: int
    tell_targets: bool = True
    stream: bool = True
    network: Network = field(default_factory=Network)
    # Their times are fractions of the run too.
    faults: Sequence[InjectedFault] = ()
    client_timeout: float = math.inf
    usage: bool = True
    cached_tokens: bool = True
    wait_for_answers: bool = False
    max_pause: float = DEFAULT_MAX_PAUSE_SECONDS
    # A search lengthens its runs until they are steady, but not past this.
    most_requests: int = MOST_REQUESTS

    # What its rates and capacities count.
    load_unit: ClassVar[str] = words.REQUESTS_A_SECOND

    def load_near(self, rate: float) -> float:
        """One that is easy to read and to give again."""
        return float(f"{rate:.3g}")

    @cached_property
    def items(self) -> list[Item]:
        return self.workload.items(self.requests, self.seed)

    def run(self, config_text: str, rate: float) -> Point:
        return self.record(config_text, rate)[0]

    def record(self, config_text: str, rate: float) -> tuple[Point, list[Record]]:
        return self._finish(self._simulation(config_text, rate), rate)

    def attempt(self, config_text: str, rate: float) -> Point | None:
        """As `run`, but None as soon as the run is sure to fail. Overload is slow to simulate."""
        simulation = self._simulation(config_text, rate)
        for check in range(1, HOPELESS_CHECKS):
            at = self.items[len(self.items) * check // HOPELESS_CHECKS].at / rate
            simulation.later(at, partial(self._end_if_hopeless, simulation, rate))
        try:
            return self._finish(simulation, rate)[0]
        except _Hopeless:
            return None

    def trial(self, point: Point | None, tail: float | None = None) -> Trial:
        """With `tail`, P99 TTFT must also stay within that many targets."""
        if point is None:
            return Trial(-ATTAINMENT)
        margin = point.attainment - ATTAINMENT
        if tail and (p99 := point.ttft["p99"]):
            margin = min(margin, (1 - ATTAINMENT) * (1 - p99 / (tail * self.workload.ttft_target)))
        steady = point.steadiness
        if self.faults or any(s.joins_at or s.dies_at < math.inf for s in self.servers):
            # The halves of such a run are meant to differ.
            return Trial(margin, steady.too_short() if margin >= 0 else None)
        doubt = steady.doubt_of_pass() if margin >= 0 else steady.doubt_of_failure(ATTAINMENT)
        return Trial(margin, doubt)

    def capacity(
        self,
        config_text: str,
        guess: float | None = None,
        step: float = ROUGH_STEP,
        tail: float | None = None,
        at_guess: Point | None = None,
    ) -> tuple[Capacity, list[Point]]:
        """The highest rate with 90% on target, and the whole runs of the final length, by rate.

        The capacity's `length` is the number of requests that a steady run took. The guess
        comes from the ceiling if none is given. `at_guess` is a run already made there.
        """
        longest = max(self.most_requests, self.requests)
        current, points = self, list[Point]()

        def try_at(rate: float, requests: float) -> Trial:
            nonlocal current
            if requests != current.requests:
                current = replace(self, requests=int(requests))
                points.clear()
            made = at_guess if current is self and rate == guess else None
            if point := made or current.attempt(config_text, rate):
                points.append(point)
            return self.trial(point, tail)

        guess = guess or self._first_guess(config_text, tail)
        requests = min(max(self.requests, LEAST_REQUESTS), longest)
        found = search(try_at, guess, step, requests, Limits(PRECISION, MOST_RUNS, longest))
        return found, sorted(points, key=attrgetter("rate"))

    def _first_guess(self, config_text: str, tail: float | None) -> float:
        guess = SHARE_OF_CEILING * self.ceiling() or 1.0
        short = replace(self, requests=int(SCOUTING_SHARE * self.requests))
        if short.requests < LEAST_REQUESTS:
            return guess
        return scout(lambda rate: short.trial(short.attempt(config_text, rate), tail).margin, guess)

    def _simulation(self, config_text: str, rate: float) -> Simulation:
        return self.simulation(config_text, self.items[-1].at / rate)

    def simulation(self, config_text: str, length: float) -> Simulation:
        """For a run of `length` seconds."""
        workload = self.workload
        clients = Clients(
            stream=self.stream,
            timeout=self.client_timeout,
            usage=self.usage,
            cached_tokens=self.cached_tokens,
            wait_for_answers=self.wait_for_answers,
            max_pause=self.max_pause,
        )
        if self.tell_targets:
            clients = replace(
                clients, ttft_target=workload.ttft_target, tpot_target=workload.tpot_target
            )
        servers = [
            replace(s, joins_at=s.joins_at * length, dies_at=s.dies_at * length or s.dies_at)
            for s in self.servers
        ]
        faults = [fault.stretched(length) for fault in self.faults]
        return Simulation(load_text(config_text), servers, clients, self.seed, self.network, faults)

    def _finish(self, simulation: Simulation, rate: float) -> tuple[Point, list[Record]]:
        records = simulation.run(self.items, rate)
        engines = simulation.engines.values()
        point = replace(
            summarize(records, self.workload, rate, [item.at / rate for item in self.items]),
            adapter_loads=sum(engine.adapter_loads for engine in engines),
            preemptions=sum(engine.preemptions for engine in engines),
            ejections=simulation.ejections,
        )
        return point, records

    def _end_if_hopeless(self, simulation: Simulation, rate: float) -> None:
        def arrived_by(seconds: float) -> int:
            return bisect_right(self.items, seconds * rate, key=attrgetter("at"))

        counted, arrived = scored(len(self.items)), arrived_by(simulation.now)
        waiting = sum(engine.waiting for engine in simulation.engines.values())
        waiting = min(waiting + simulation.dispatcher.admission.waiting, arrived - counted.start)
        late = waiting - (arrived - arrived_by(simulation.now - self.workload.ttft_target))
        if late > HOPELESS_SHARE * (counted.stop - counted.start):
            raise _Hopeless

    @property
    def engine_specs(self) -> list[EngineSpec]:
        """One for each rank of each server."""
        return [server.spec for server in self.servers for _ in range(server.ranks)]

    def ceiling(self) -> float:
        """The rate at which the work fills the fleet while every step meets the TPOT target.

        It assumes one pooled cache, perfect balance and no limit on adapters.
        """
        spec = self.servers[0].spec
        cache = KvCache(sum(each.kept_tokens for each in self.engine_specs), spec.block_tokens)
        size, requests = spec.block_tokens * 4, []
        for item in self.items:
            text, prompt, output = item.text(), item.prompt_tokens, item.output_tokens
            blocks = hashing.chain(text, hashing.root(item.adapter, ""), size, len(text) // size)
            cached = min(cache.leading(blocks) * spec.block_tokens, prompt - 1)
            cache.take(blocks, 0)
            cache.release(blocks, 0, len(blocks))
            requests.append((cached, prompt, output))
        counted, specs = requests[scored(len(requests))], self.engine_specs
        rates = {each: each.full_rate(counted, self.workload.tpot_target) for each in set(specs)}
        return sum(rates[each] for each in specs)
