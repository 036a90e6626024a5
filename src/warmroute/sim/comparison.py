"""Several policies on one workload, over several seeds, on all cores."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from signal import SIG_IGN, SIGINT, signal
from statistics import mean
from typing import Any

from warmroute.sim.experiment import Experiment, Point

FORMAT_VERSION = 1

_base: Experiment


def _start_worker(base: Experiment) -> None:
    global _base
    _base = base
    signal(SIGINT, SIG_IGN)
    # The report lists ejections, and a line for each would bury it.
    logging.getLogger("warmroute.core.health").setLevel(logging.ERROR)
    gc.set_threshold(50_000, 20, 100)


@cache
def _experiment(seed: int) -> Experiment:
    """One for each seed, so that its requests are made once."""
    return replace(_base, seed=seed)


def run_at(config: str, seed: int, rate: float) -> Point:
    return _experiment(seed).run(config, rate)


def find_capacity(
    config: str, seed: int, guess: float, step: float, tail: float | None
) -> tuple[float, list[Point]]:
    return _experiment(seed).capacity(config, guess, step, tail)


@contextmanager
def workers(base: Experiment, jobs: int | None) -> Iterator[ProcessPoolExecutor]:
    """A pool in which `run_at` and `find_capacity` work on `base`."""
    pool = ProcessPoolExecutor(jobs, initializer=_start_worker, initargs=(base,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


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
        ceiling = mean(replace(self.base, seed=seed).ceiling() for seed in self.seeds)
        with workers(self.base, jobs) as pool:
            searches = {} if self.rate else self._search(pool, ceiling, on_step)
            capacities = {name: [c for c, _ in found] for name, found in searches.items()}
            # Where differences show: at the capacity of the typical policy.
            typical = sorted(map(mean, capacities.values()))
            rate = self.rate or float(f"{typical[len(typical) // 2] or ceiling or 1:.3g}")
            pending = {
                name: [pool.submit(run_at, config, seed, rate) for seed in self.seeds]
                for name, config in self.policies.items()
            }
            policies = []
            for name, futures in pending.items():
                runs = []
                for future in futures:
                    runs.append(asdict(future.result()))
                    on_step()
                curves = [[asdict(p) for p in points] for _, points in searches.get(name, [])]
                entry = {"name": name, "capacity": capacities.get(name), "runs": runs}
                policies.append(entry | {"curves": curves})
        return self._head() | {"ceiling": ceiling, "rate": rate, "policies": policies}

    def _search(
        self, pool: ProcessPoolExecutor, ceiling: float, on_step: Callable[[], None]
    ) -> dict[str, list[tuple[float, list[Point]]]]:
        """The first seed starts from the ceiling, and the others from the first's answer."""
        first, *others = self.seeds
        start = 0.9 * ceiling or 1.0
        futures = {
            name: [pool.submit(find_capacity, config, first, start, 1.17, self.tail)]
            for name, config in self.policies.items()
        }
        for name, config in self.policies.items():
            guess = futures[name][0].result()[0] or start
            on_step()
            futures[name] += [
                pool.submit(find_capacity, config, seed, guess, 1.04, self.tail) for seed in others
            ]
        for each in futures.values():
            for future in each[1:]:
                future.result()
                on_step()
        return {name: [future.result() for future in each] for name, each in futures.items()}

    def _head(self) -> dict[str, Any]:
        base, workload = self.base, self.base.workload
        return {
            "version": FORMAT_VERSION,
            "simulated": True,
            "workload": workload.name,
            "servers": len(base.servers),
            "requests": base.requests,
            "seeds": list(self.seeds),
            "ttft_target": workload.ttft_target,
            "tpot_target": workload.tpot_target,
            "router_knows_targets": base.tell_targets,
            "tail_limit": self.tail,
            "faults": [str(fault) for fault in base.faults],
            "client_timeout": base.client_timeout if base.client_timeout < math.inf else None,
        }
