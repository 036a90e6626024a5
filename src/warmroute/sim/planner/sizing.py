"""The fewest servers of one design that meet the targets."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from warmroute.sim.experiment import SHARE_OF_CEILING
from warmroute.sim.planner.trial import Design, Outcome, Trials

# The next cheaper fleet has one server fewer, or this share fewer if that is more.
RESOLUTION = 0.05
# If this many times the first guess fails too, it is not for the load.
MOST_GROWTH = 32


@dataclass(frozen=True)
class Sized:
    design: Design
    rate: float
    # The smallest fleet that passed, and the largest below it that did not.
    passed: Outcome | None
    failed: Outcome | None


def next_cheaper(servers: int) -> int:
    return servers - max(int(servers * RESOLUTION), 1)


def size(trials: Trials, guess: int | None = None, most: int | None = None) -> Sized:
    """With `most`, one run there decides whether the design is worth a search.

    Long runs of an overloaded fleet are the slowest, so only the failure that decides the answer
    is confirmed by one.
    """
    least = trials.design.least_servers
    start = most or guess or trials.bounds.fewest_servers(trials.rate / SHARE_OF_CEILING)
    start = max(start, least)
    most = most or start * MOST_GROWTH
    outcomes: dict[int, Outcome] = {}

    def run(servers: int) -> Outcome:
        if servers not in outcomes:
            outcomes[servers] = trials.run(servers)
        return outcomes[servers]

    passed, failed = bracket(run, start, least, most)
    while failed and failed.requests_to_confirm:
        outcomes[failed.servers] = failed = trials.confirm(failed)
        if failed.passed:
            passed, failed = bracket(run, failed.servers, least, most)
    return Sized(trials.design, trials.rate, passed, failed)


def bracket(
    run: Callable[[int], Outcome], servers: int, least: int, most: int
) -> tuple[Outcome | None, Outcome | None]:
    """Steps that double until the verdict changes, then bisection."""
    passed = failed = None
    step = max(int(servers * RESOLUTION), 1)
    while least <= servers <= most:
        outcome = run(servers)
        passed, failed = (outcome, failed) if outcome.passed else (passed, outcome)
        if passed and failed:
            if failed.servers >= next_cheaper(passed.servers):
                break
            middle = math.ceil((passed.servers + failed.servers) / 2)
            servers = min(middle, next_cheaper(passed.servers))
        elif servers == (least if passed else most):
            break
        else:
            # A run that had to be ended early was far off.
            step *= 1 if outcome.point or servers < 1 / RESOLUTION / 2 else 2
            servers = max(servers - step, least) if passed else min(servers + step, most)
            step *= 2
    return passed, failed
