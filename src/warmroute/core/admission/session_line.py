"""The turns that are paused until there is room for their sessions, and how long they may wait."""

from bisect import insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from statistics import median

from warmroute.core.api.hold import Hold
from warmroute.core.api.records import Endpoint

# Turns with other servers than the first in line may pass it, if they are among this many.
MOST_PASSING = 32
# If this many of a team's latest paused turns hung up, its clients have a timeout. One or two are
# people who changed their minds.
HANG_UPS_TO_LEARN, REMEMBERED_PAUSES = 3, 20
# Its turns then wait this share of what those did, which leaves time for the prefill.
TIMEOUT_SHARE = 0.7
# Clients change, so that limit doubles in this long.
FORGET_SECONDS = 3600.0


@dataclass(slots=True, eq=False)
class PausedTurn:
    # Higher priorities first, and then in order of arrival.
    rank: tuple[int, float]
    deadline: float
    candidates: Sequence[Endpoint]
    hold: Hold | None = None


class Line:
    """One model's paused turns. Large sessions would starve if smaller ones could pass them."""

    def __init__(self) -> None:
        self.turns: list[PausedTurn] = []

    def join(self, turn: PausedTurn) -> None:
        if turn not in self.turns:
            insort(self.turns, turn, key=lambda each: each.rank)

    def leave(self, turn: PausedTurn) -> None:
        """Wakes those that it was keeping from some server."""
        if turn not in self.turns:
            return
        self.turns.remove(turn)
        for each in self.turns[:MOST_PASSING]:
            if each.hold and self.open_to(each):
                each.hold.wake()

    def open_to(self, turn: PausedTurn) -> Sequence[Endpoint]:
        """Its candidates that no turn before it is waiting for."""
        left = turn.candidates
        for earlier in self.turns[:MOST_PASSING]:
            if earlier.rank >= turn.rank:
                return left
            # One that is not waiting has been refused, or flow control has it for now.
            if earlier.hold and earlier.hold.waiting:
                if earlier.candidates is turn.candidates:
                    return ()
                taken = set(earlier.candidates)
                left = [endpoint for endpoint in left if endpoint not in taken]
        return left if len(self.turns) < MOST_PASSING else ()

    def is_overdue(self, seconds_each: float, now: float) -> bool:
        """Whether the first must go now, so that all can go in time at one in `seconds_each`."""
        self.turns = [t for t in self.turns if t.deadline > now or (t.hold and t.hold.waiting)]
        return any(t.deadline - now <= place * seconds_each for place, t in enumerate(self.turns))


class Patience:
    """How long one team's clients wait before they hang up."""

    def __init__(self) -> None:
        # For each paused turn, the seconds after which its client left; None if it stayed.
        self._hang_ups: deque[float | None] = deque(maxlen=REMEMBERED_PAUSES)
        self._limit_seconds, self._learned_at = inf, 0.0

    def seconds(self, now: float) -> float:
        doublings = min((now - self._learned_at) / FORGET_SECONDS, 64.0)
        return float(self._limit_seconds * 2**doublings)

    def stayed(self) -> None:
        self._hang_ups.append(None)

    def hung_up(self, waited_seconds: float, now: float) -> None:
        self._hang_ups.append(waited_seconds)
        waits = [each for each in self._hang_ups if each is not None]
        if len(waits) >= HANG_UPS_TO_LEARN:
            self._limit_seconds, self._learned_at = TIMEOUT_SHARE * median(waits), now
            self._hang_ups.clear()
