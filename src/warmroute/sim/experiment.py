"""One policy on one workload: its figures at a rate, and the highest rate that it holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from warmroute.config import load_text
from warmroute.core import hashing
from warmroute.report.capacity import ATTAINMENT, search
from warmroute.report.stats import Record, spread
from warmroute.sim.faults import InjectedFault
from warmroute.sim.kv_cache import KvCache
from warmroute.sim.network import Network
from warmroute.sim.simulation import Clients, Ejection, SimulatedServer, Simulation
from warmroute.workload.catalog import Workload
from warmroute.workload.item import Item

# Caches fill during the first fifth, and the last requests enjoy a fleet that is emptying.
SCORED = (0.2, 0.95)
# The search ends when its bracket is this narrow, and interpolates within it.
PRECISION = 1.04
MOST_RUNS = 16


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
    # Of the whole run, not only its scored part.
    lost: int = 0
    ejections: Sequence[Ejection] = ()


def scored(requests: int) -> slice:
    return slice(int(requests * SCORED[0]), int(requests * SCORED[1]))


def summarize(records: Sequence[Record], workload: Workload, rate: float) -> Point:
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
    )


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
    wait_for_answers: bool = False

    @cached_property
    def items(self) -> list[Item]:
        return self.workload.items(self.requests, self.seed)

    def run(self, config_text: str, rate: float) -> Point:
        workload, length = self.workload, self.items[-1].at / rate
        clients = Clients(
            stream=self.stream,
            timeout=self.client_timeout,
            usage=self.usage,
            wait_for_answers=self.wait_for_answers,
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
        simulation = Simulation(
            load_text(config_text), servers, clients, self.seed, self.network, faults
        )
        records = simulation.run(self.items, rate)
        engines = simulation.engines.values()
        return replace(
            summarize(records, workload, rate),
            adapter_loads=sum(engine.adapter_loads for engine in engines),
            preemptions=sum(engine.preemptions for engine in engines),
            ejections=simulation.ejections,
        )

    def capacity(
        self, config_text: str, guess: float, step: float = 1.25, tail: float | None = None
    ) -> tuple[float, list[Point]]:
        """The highest rate with 90% on target, and the runs that found it, by rate.

        With `tail`, P99 TTFT must also stay within that many targets.
        """

        points: list[Point] = []

        def margin_at(rate: float) -> float:
            points.append(point := self.run(config_text, rate))
            spare = point.attainment - ATTAINMENT
            if tail and (p99 := point.ttft["p99"]):
                spare = min(spare, 0.1 * (1 - p99 / (tail * self.workload.ttft_target)))
            return spare

        found, _ = search(margin_at, guess, step, PRECISION, MOST_RUNS)
        return found, sorted(points, key=lambda point: point.rate)

    def ceiling(self) -> float:
        """The rate at which the work fills the fleet while every step meets the TPOT target.

        It assumes one pooled cache, perfect balance and no limit on adapters.
        """
        spec = self.servers[0].spec
        cache = KvCache(sum(server.spec.cache_tokens for server in self.servers), spec.block_tokens)
        size, requests = spec.block_tokens * 4, []
        for item in self.items:
            text, prompt, output = item.text(), item.prompt_tokens, item.output_tokens
            blocks = hashing.chain(text, hashing.root(item.adapter, ""), size, len(text) // size)
            cached = min(cache.leading(blocks) * spec.block_tokens, prompt - 1)
            cache.take(blocks, 0)
            cache.release(blocks, 0, len(blocks))
            requests.append((cached, prompt, output))
        counted, specs = requests[scored(len(requests))], [server.spec for server in self.servers]
        rates = {each: each.full_rate(counted, self.workload.tpot_target) for each in set(specs)}
        return sum(rates[each] for each in specs)
