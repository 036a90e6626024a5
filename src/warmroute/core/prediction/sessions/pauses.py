"""How long sessions stay idle between their turns, and how many never come back.

No client says that it is done, so a session that has not come back may be over, or only slow.
The Kaplan-Meier estimate allows for both: an idle spell counts for as long as it has lasted.
"""

from bisect import bisect
from collections import deque
from dataclasses import dataclass

# Spells are sampled so that this many cover this long, however busy the fleet is. Agents that wait
# for a person come back after minutes.
SAMPLED_SPELLS, MEMORY_SECONDS = 1024, 1200.0
# The estimate is made again after this many samples, or this share of all so far if that is less.
REFRESH_SPELLS, REFRESH_SHARE = 32, 0.1
# Fewer returns than this tell too little to act on.
LEAST_RETURNS = 6


@dataclass(slots=True)
class Spell:
    """The time from the end of a session's answer to the arrival of its next turn."""

    began_at: float
    ended_at: float | None = None


class Pauses:
    def __init__(self) -> None:
        # The lengths of the spells that ended, in order; and from 0 s and after each of those, the
        # share of sessions that are still idle.
        self.lengths: list[float] = []
        self._still_idle = [1.0]
        self._spells: deque[Spell] = deque(maxlen=SAMPLED_SPELLS)
        self._first_at: float | None = None
        self._news = 0

    @property
    def usual_seconds(self) -> float:
        """The median of the spells that ended."""
        return self.lengths[len(self.lengths) // 2] if self.lengths else 0.0

    def began(self, now: float) -> Spell:
        spell, spells = Spell(now), self._spells
        if self._first_at is None:
            self._first_at = now
        gap = min(now - self._first_at, MEMORY_SECONDS) / SAMPLED_SPELLS
        if not spells or now - spells[-1].began_at >= gap:
            spells.append(spell)
            self._news += 1
        return spell

    def refresh(self, now: float) -> bool:
        """Whether it has made a new estimate."""
        if self._news < min(REFRESH_SPELLS, REFRESH_SHARE * len(self._spells)):
            return False
        self._news = 0
        spells = sorted(
            (now - each.began_at, True)
            if each.ended_at is None
            else (each.ended_at - each.began_at, False)
            for each in self._spells
        )
        lengths, still_idle = [], [1.0]
        for shorter, (length, lasts) in enumerate(spells):
            if not lasts:
                lengths.append(length)
                still_idle.append(still_idle[-1] * (1 - 1 / (len(spells) - shorter + 1)))
        enough = len(lengths) >= LEAST_RETURNS
        self.lengths, self._still_idle = (lengths, still_idle) if enough else ([], [1.0])
        return True

    def still_idle(self, seconds: float) -> float:
        """The share of sessions that have not come back after this long. It is never 0."""
        return self._still_idle[bisect(self.lengths, seconds)]

    def return_chance(self, idle_seconds: float, within_seconds: float) -> float:
        return 1 - self.still_idle(idle_seconds + within_seconds) / self.still_idle(idle_seconds)

    def mean_seconds(self, cut_at: float) -> float:
        """The mean spell, if none counts for more than `cut_at`."""
        ends = [*self.lengths[: bisect(self.lengths, cut_at)], cut_at]
        steps = zip([0.0, *ends], ends, self._still_idle, strict=False)
        return sum((end - start) * share for start, end, share in steps)
