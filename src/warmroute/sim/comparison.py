"""Several policies on one workload, over several seeds, on all cores."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from statistics import mean
from typing import Any, NamedTuple

from warmroute.report.capacity import Capacity
from warmroute.sim.experiment import PRECISION, ROUGH_STEP, Experiment, Point
from warmroute.sim.workers import worker_pool

FORMAT_VERSION = 1
# At this share of the ceiling, a fleet has next to no queues.
IDLE_SHARE = 0.01

_base: Experiment


def _start_worker(base: Experiment) -> None:
    global _base
    _base = base
    # The report lists ejections, and a line for each would bury it.
    logging.getLogger("warmroute.core.fleet.health").setLevel(logging.ERROR)


@lru_cache(maxsize=8)
def _experiment(seed: int, requests: int) -> Experiment:
    """Kept, so that its requests are made once."""
    return replace(_base, seed=seed, requests=requests)


def run_at(config: str, seed: int, requests: int, rate: float) -> Point:
    return _experiment(seed, requests).run(config, rate)


def attempt_at(config: str, seed: int, requests: int, rate: float) -> Point | None:
    return _experiment(seed, requests).attempt(config, rate)


class Searched(NamedTuple):
    capacity: Capacity
    points: list[Point]


def find_capacity(
    config: str, seed: int, requests: int, guess: float | None, tail: float | None = None
) -> Searched:
    """A guess is taken to be close. Without one, the search starts from the ceiling."""
    step = PRECISION if guess else ROUGH_STEP
    return Searched(*_experiment(seed, requests).capacity(config, guess, step, tail))


def find_capacities(
    pool: ProcessPoolExecutor,
    guesses: Sequence[tuple[str, float | None]],
    seed: int,
    requests: int,
    tail: float | None = None,
) -> list[Searched]:
    """Of several configs, each with its guess, on runs of one length.

    Runs of unlike lengths would cover unlike parts of a trace. So when one config needs longer
    runs, the others are searched again on those.
    """
    found: dict[int, Searched] = {}
    due = {index: guess for index, (_, guess) in enumerate(guesses)}
    while due:
        futures = {
            index: pool.submit(find_capacity, guesses[index][0], seed, requests, guess, tail)
            for index, guess in due.items()
        }
        found |= {index: future.result() for index, future in futures.items()}
        known = {index: each.capacity for index, each in found.items() if each.capacity.rate}
        requests = steady_length(known.values(), requests)
        due = {index: each.rate for index, each in known.items() if each.length < requests}
    return list(found.values())


def steady_length(capacities: Iterable[Capacity], least: int) -> int:
    """The most requests that any of the established capacities took."""
    return int(max([least, *(each.length for each in capacities if each.rate)]))


def workers(base: Experiment, jobs: int | None) -> AbstractContextManager[ProcessPoolExecutor]:
    """A pool in which the functions above work on `base`."""
    return worker_pool(_start_worker, base, jobs)


@dataclass(frozen=True)
class Comparison:
    base: Experiment
    policies: Mapping[str, str]
    seeds: Sequence[int]
    # Without one, each policy's capacity is searched for.
    rate: float | None = None
    tail: float | None = None

    @property
    def steps(self) -> int:
        return len(self.policies) * len(self.seeds) * (1 if self.rate else 2)

    def run(self, jobs: int | None, on_step: Callable[[], None]) -> dict[str, Any]:
        """The report, fit for JSON."""
        with workers(self.base, jobs) as pool:
            searches = {} if self.rate else self._search(pool, on_step)
            every = [found.capacity for each in searches.values() for found in each]
            requests = steady_length(every, self.base.requests)
            ceiling = mean(
                replace(self.base, seed=seed, requests=requests).ceiling() for seed in self.seeds
            )
            # Where differences show: at the capacity of the typical policy.
            typical = sorted(each.rate for each in every if each.rate) or [ceiling or 1.0]
            if every and all(each.rate == 0 for each in every):
                # Figures of an idle fleet show how far out of reach the targets are.
                typical = [IDLE_SHARE * typical[0]]
            rate = self.rate or self.base.load_near(typical[len(typical) // 2])
            pending = {
                name: [pool.submit(run_at, config, seed, requests, rate) for seed in self.seeds]
                for name, config in self.policies.items()
            }
            policies = []
            for name, futures in pending.items():
                runs = []
                for future in futures:
                    runs.append(asdict(future.result()))
                    on_step()
                policies.append({"name": name, "runs": runs} | _searched(searches.get(name, [])))
        measured = {"requests": requests, "ceiling": ceiling, "rate": rate, "policies": policies}
        return self._head() | measured

    def _search(
        self, pool: ProcessPoolExecutor, on_step: Callable[[], None]
    ) -> dict[str, list[Searched]]:
        """Each seed starts from the rates and the length that the one before found."""
        searches: dict[str, list[Searched]] = {name: [] for name in self.policies}
        requests = self.base.requests
        for seed in self.seeds:
            guesses = [
                (config, searches[name][-1].capacity.rate if searches[name] else None)
                for name, config in self.policies.items()
            ]
            found = find_capacities(pool, guesses, seed, requests, self.tail)
            requests = steady_length((each.capacity for each in found), requests)
            for name, each in zip(self.policies, found, strict=True):
                searches[name].append(each)
                on_step()
        return searches

    def _head(self) -> dict[str, Any]:
        base, workload = self.base, self.base.workload
        return {
            "version": FORMAT_VERSION,
            "simulated": True,
            "workload": workload.name,
            "load_unit": base.load_unit,
            "servers": len(base.servers),
            "ranks": base.servers[0].ranks,
            "seeds": list(self.seeds),
            "ttft_target": workload.ttft_target,
            "tpot_target": workload.tpot_target,
            "router_knows_targets": base.tell_targets,
            "tail_limit": self.tail,
            "faults": [str(fault) for fault in base.faults],
            "client_timeout": base.client_timeout if base.client_timeout < math.inf else None,
        }


def _searched(seeds: Sequence[Searched]) -> dict[str, Any]:
    return {
        "capacity": [each.capacity.rate for each in seeds] or None,
        "capacity_requests": [int(each.capacity.length) for each in seeds],
        "capacity_notes": [each.capacity.note for each in seeds],
        "curves": [[asdict(point) for point in each.points] for each in seeds],
    }
