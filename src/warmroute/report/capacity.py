"""Finds the highest rate that still passes, in few runs, or says why it found none."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from warmroute.report.steadiness import Doubt
from warmroute.report.words import number

# The share of requests that must meet their targets.
ATTAINMENT = 0.9
# A plan's one run must pass by this much, so that runs on other seeds pass too.
SEED_MARGIN = 0.02
# The furthest that one step goes from the last rate.
LONGEST_STEP = 4.0
# Two runs this close to the mark lie on a gentle slope, which interpolates well from further off.
GENTLE_MARGIN = 0.05
# If a rate this far below the guess fails, it is not for the load.
LOWEST_SHARE = 1e-3
# Short runs misjudge a capacity by tens of percent, so it is no use to scout more finely.
SCOUTING_STEP, SCOUTING_PRECISION, SCOUTING_RUNS = 2.0, 1.2, 8


class Trial(NamedTuple):
    # The share on target less ATTAINMENT.
    margin: float
    # Why a longer run might give the other verdict.
    doubt: Doubt | None = None


@dataclass(frozen=True)
class Capacity:
    # None if it was not established, and 0 if no load is light enough. `note` then says why.
    rate: float | None
    # Of the last run, in the caller's unit.
    length: float
    note: str = ""


@dataclass(frozen=True)
class Limits:
    # The search ends when a passing and a failing rate are within this factor.
    precision: float
    most_runs: int
    longest: float


class _Run(NamedTuple):
    rate: float
    trial: Trial

    @property
    def headroom(self) -> float:
        """Misses grow about exponentially with the rate, so their logarithm is interpolated.

        One point is added to both shares, so that a run with no miss has a logarithm.
        """
        allowed = 1 - ATTAINMENT + 0.01
        return math.log(allowed / (allowed - self.trial.margin))


def search(
    try_at: Callable[[float, float], Trial],
    guess: float,
    step: float,
    length: float,
    limits: Limits,
) -> Capacity:
    """`try_at` runs at a rate for a length. `step` is the factor by which the guess may be off.

    A figure lies between a passing and a failing run of one length, with no doubt on either.
    A doubt starts the search again from that rate, with the length doubled as often as it needs.
    """
    good = bad = last = None
    rate = guess
    for _ in range(limits.most_runs):
        run = _Run(rate, try_at(rate, length))
        if length >= limits.longest and run.trial.doubt and run.trial.doubt.overload:
            run = _Run(rate, Trial(-ATTAINMENT))
        good, bad = (run, bad) if run.trial.margin >= 0 else (good, run)
        closed = good and bad and _closed(good, bad, limits.precision)
        doubted = run if run is good and run.trial.doubt else bad if closed else None
        if doubted and (doubt := doubted.trial.doubt):
            if length >= limits.longest:
                return Capacity(None, length, f"at {number(doubted.rate)}/s {doubt.reason}")
            length = min(length * 2 ** math.ceil(math.log2(doubt.longer)), limits.longest)
            rate, step = doubted.rate, limits.precision if bad else step
            good = bad = last = None
        elif good and bad:
            if closed:
                return Capacity(_crossing(good, bad), length)
            rate = _between(good, bad, limits.precision)
        elif rate < guess * LOWEST_SHARE:
            note = f"even at {number(rate)}/s too few requests were on target"
            return Capacity(0.0, length, note)
        else:
            rate = _beyond(last, run, step, limits.precision)
            last, step = run, min(step**2, LONGEST_STEP)
    return Capacity(None, length, _what_is_known(good, bad))


def scout(margin_at: Callable[[float], float], guess: float) -> float:
    """A better guess, if this one is far too high, from runs that are too short to be steady.

    Such runs err both ways: an empty fleet absorbs them, and its caches are cold. So the guess
    stands unless they fail a whole step below it.
    """
    try_at = cache(lambda rate, _: Trial(margin_at(rate)))
    if try_at(guess / SCOUTING_STEP, 1).margin >= 0:
        return guess
    limits = Limits(SCOUTING_PRECISION, SCOUTING_RUNS, longest=1)
    return search(try_at, guess, SCOUTING_STEP, 1, limits).rate or guess


def _closed(good: _Run, bad: _Run, precision: float) -> bool:
    gentle = max(good.trial.margin, -bad.trial.margin) <= GENTLE_MARGIN
    return bad.rate / good.rate <= precision ** (2 if gentle else 1) * 1.001


def _crossing(one: _Run, other: _Run) -> float:
    share = one.headroom / (one.headroom - other.headroom)
    return one.rate * math.pow(other.rate / one.rate, share)


def _between(good: _Run, bad: _Run, precision: float) -> float:
    """Near the crossing, but far enough from both ends to narrow the bracket well."""
    inset = max(precision, (bad.rate / good.rate) ** 0.25)
    low, high = sorted((good.rate * inset, bad.rate / inset))
    return min(max(_crossing(good, bad), low), high)


def _beyond(last: _Run | None, run: _Run, step: float, precision: float) -> float:
    """A step on, or less if the last two runs point to a nearer crossing."""
    if last and (closer := abs(last.headroom) - abs(run.headroom)) > 0:
        ahead = abs(math.log(run.rate / last.rate) * run.headroom) / closer
        # A little past it, so that the next run falls on the other side.
        past = ahead + math.log(precision) / 2
        step = max(math.exp(min(past, math.log(step))), precision)
    return run.rate * step if run.trial.margin >= 0 else run.rate / step


def _what_is_known(good: _Run | None, bad: _Run | None) -> str:
    if good and bad:
        low, high = number(good.rate), number(bad.rate)
        return f"the search ran out of runs between {low}/s and {high}/s"
    if good:
        return f"every rate tried passed, up to {number(good.rate)}/s"
    if bad:
        return f"every rate tried failed, down to {number(bad.rate)}/s"
    return "the search ran out of runs before one was steady"
