"""Finds what limits a fleet: the resource that, when relaxed, lets it do the most with the least.

Sizing the fleet anew for each resource would take several times as long as the plan did. So the
resources race: all try the same fleet and load, and those that fail where another passes drop out.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial

from warmroute.sim.experiment import PRECISION, Experiment
from warmroute.sim.planner.resources import RESOURCES, Resource, Setting
from warmroute.sim.planner.sizing import Sized, bracket, next_cheaper
from warmroute.sim.planner.trial import Design, Outcome

# The race starts at this share of the servers. If time is split evenly between prefill and decode,
# which is the closest case, either gets there when it is twice as fast.
FIRST_SERVER_SHARE = 0.75
# Between resources that save as many servers, the load rises by this factor, and then by its
# square, and so on. It stops after this many loads.
FIRST_LOAD_FACTOR, MOST_LOADS = 1.25, 6

# Runs in a worker, which has the experiment. It takes the resource to relax, the design, the load
# and the number of servers.
Attempt = Callable[[Resource | None, Design, float, int], Outcome]


@dataclass(frozen=True)
class Limit:
    # Several if they did equally well. None if no resource did better than the fleet as it is.
    resources: tuple[Resource, ...]
    # The smallest fleet that passed with the first of them relaxed.
    relaxed: Sized | None = None
    # The highest load at which that fleet was seen to pass. It may carry more.
    load: float = 0.0


def relaxed(resource: Resource | None, base: Experiment, design: Design) -> Setting:
    return (resource and resource.relax(base, design)) or Setting(base, design)


def find_limit(pool: Executor, attempt: Attempt, base: Experiment, sized: Sized) -> Limit:
    """`sized` has a fleet that failed: the next cheaper one, or the largest if none passed."""
    assert sized.failed
    race = _Race(pool, attempt, sized, [r for r in RESOURCES if r.relax(base, sized.design)])
    start = most = sized.failed.servers
    if sized.passed:
        most = next_cheaper(sized.passed.servers)
        start = min(math.ceil(FIRST_SERVER_SHARE * sized.passed.servers), most)
    fewest, _ = bracket(
        partial(race.round, load=sized.rate), start, sized.design.least_servers, most
    )
    if not fewest:
        if not (fewest := sized.passed):
            return Limit(())
        # None saves a server, so to count, one must carry more than the fleet does as it is.
        race.runners.append(None)
    load = race.raise_load(fewest.servers, base.load_near)
    if None in race.runners:
        return Limit(())
    winners = tuple(filter(None, race.runners))
    return Limit(winners, race.fleets.get(winners[0], sized), load)


class _Race:
    def __init__(
        self, pool: Executor, attempt: Attempt, sized: Sized, resources: list[Resource]
    ) -> None:
        self._pool, self._attempt, self._sized = pool, attempt, sized
        # Those still in the race. None is the fleet as it is.
        self.runners: list[Resource | None] = [*resources]
        # For each, the smallest fleet that passed at the planned load.
        self.fleets: dict[Resource | None, Sized] = {}

    def round(self, servers: int, load: float) -> Outcome:
        """It passes if any runner does, and the others then drop out."""
        started = [
            (runner, design, self._pool.submit(self._attempt, runner, design, load, servers))
            for runner in self.runners
            for design in self._designs(runner, servers)
        ]
        ended = [(runner, design, future.result()) for runner, design, future in started]
        passed = {
            runner: Sized(design, load, outcome, None)
            for runner, design, outcome in ended
            if outcome.passed
        }
        if passed:
            self.runners = [*passed]
        if load == self._sized.rate:
            self.fleets |= passed
        return max((outcome for *_, outcome in ended), key=lambda o: (o.passed, bool(o.point)))

    def raise_load(self, servers: int, load_near: Callable[[float], float]) -> float:
        """Until one runner is left, or they cannot be told apart. Gives the last that passed."""
        low, high, factor = self._sized.rate, math.inf, FIRST_LOAD_FACTOR
        for _ in range(MOST_LOADS):
            load = load_near(min(low * factor, math.sqrt(low * high)))
            if len(self.runners) == 1 or high <= low * PRECISION or not low < load < high:
                break
            low, high = (load, high) if self.round(servers, load).passed else (low, load)
            factor *= factor
        return low

    def _designs(self, runner: Resource | None, servers: int) -> Iterator[Design]:
        """A split fleet may shrink evenly, or in the one role that has it easier now."""
        design, planned = self._sized.design, self._sized.passed
        yield design
        if design.prefill_share and planned and runner and runner.role:
            prefill = design.prefill_servers(planned.servers)
            if runner.role == "prefill":
                prefill -= planned.servers - servers
            if 0 < prefill < servers and prefill != design.prefill_servers(servers):
                yield replace(design, prefill_share=prefill / servers)
