"""Judges whether a run says anything about a rate kept up for ever.

A fleet starts empty, so it absorbs any rate for a while: 3,000 requests sent at once to forty
servers are all on target. The thresholds were chosen so that a run that meets them gives a
capacity within a few percent of what a much longer one gives.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from warmroute.report.words import number

# Caches fill during the first fifth, and the last requests enjoy a fleet that is emptying.
SCORED = (0.2, 0.95)
# So that the unscored first fifth lasts two stays.
LEAST_STAYS = 10
# A backlog that keeps this share of the arrivals means a rate too high by as much.
MOST_GROWTH = 0.02
# With 90% on target overall, one half then has four times the misses of the other.
MOST_DRIFT = 0.12


class Visit(NamedTuple):
    arrived_at: float
    # Seconds until its answer ended; 0 if it failed.
    stay: float
    # 1 or 0.
    on_target: float


class Doubt(NamedTuple):
    reason: str
    # How many times as long a run may remove it.
    longer: float = 2.0
    # It is a sign of overload, so if no run can be longer, the rate counts as too high.
    overload: bool = False


@dataclass(frozen=True)
class Steadiness:
    # The run's length over the stay of a typical request in flight.
    stays: float
    # The share of the arrivals by which the backlog grew.
    growth: float
    # The share on target before the scored part, and in each half of it.
    warm_up: float
    first_half: float
    second_half: float

    def too_short(self) -> Doubt | None:
        if self.stays >= LEAST_STAYS:
            return None
        reason = f"the run lasted only {number(self.stays, 2)} times as long as a request stays"
        return Doubt(reason, LEAST_STAYS / max(self.stays, 1e-3))

    def doubt_of_pass(self) -> Doubt | None:
        """Why a longer run at this rate might fail."""
        if doubt := self.too_short():
            return doubt
        if self.growth > MOST_GROWTH:
            reason = f"the backlog kept growing, by {self.growth:.0%} of the arrivals"
            return Doubt(reason, overload=True)
        if self.first_half - self.second_half > MOST_DRIFT:
            return Doubt(f"the share on target fell {self._halves()}")
        return None

    def doubt_of_failure(self, needed: float) -> Doubt | None:
        """Why a longer run at this rate might pass."""
        if self.second_half >= needed and self.second_half - self.first_half > MOST_DRIFT:
            return Doubt(f"the share on target was still rising, {self._halves()}")
        return None

    def _halves(self) -> str:
        return f"from {self.first_half:.0%} in the first half to {self.second_half:.0%}"


def scored(requests: int) -> slice:
    return slice(int(requests * SCORED[0]), int(requests * SCORED[1]))


def judge(visits: Sequence[Visit]) -> Steadiness:
    """`visits` are a whole run, in order of arrival."""
    counted = visits[scored(len(visits))]
    if len(counted) < 2:
        return Steadiness(0.0, 0.0, 0.0, 0.0, 0.0)
    # Long requests fill the fleet last and hold most of it, so each counts by its own stay.
    total = sum(visit.stay for visit in counted)
    stay = sum(visit.stay**2 for visit in counted) / total if total else 0.0
    first, second = _means(counted[: len(counted) // 2]), _means(counted[len(counted) // 2 :])
    # By Little's law the backlog grows, as a share of the arrivals, as fast as the stay does.
    growth = (second.stay - first.stay) / max(second.arrived_at - first.arrived_at, 1e-9)
    seconds = visits[-1].arrived_at - visits[0].arrived_at
    warm_up = _means(visits[: scored(len(visits)).start or 1]).on_target
    return Steadiness(seconds / max(stay, 1e-9), growth, warm_up, first.on_target, second.on_target)


def _means(visits: Sequence[Visit]) -> Visit:
    return Visit(*map(fmean, zip(*visits, strict=True)))
