"""The holds that wait for a time, soonest first. A front end drives only this one clock."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from itertools import count

from warmroute.core.api.hold import Hold


class Timers:
    def __init__(self) -> None:
        self.next_at = math.inf
        # A front end with a real clock sets this, to move its timer.
        self.on_earlier: Callable[[float], None] | None = None
        self._due: list[tuple[float, int, Hold]] = []
        self._order = count()
        self._releasing = self.closed = False

    def add(self, hold: Hold, resume: Callable[[float], None]) -> None:
        hold._alarm, hold._resume = self, resume
        self.schedule(hold, hold.until)

    def remove(self, hold: Hold) -> None:
        hold._resume = None

    def schedule(self, hold: Hold, at: float) -> None:
        heapq.heappush(self._due, (at, next(self._order), hold))
        if at < self.next_at:
            self.next_at = at
            if self.on_earlier:
                self.on_earlier(at)

    def release(self, now: float) -> None:
        """Call it when `next_at` has come."""
        if self._releasing:
            return
        self._releasing = True
        try:
            due = self._due
            while due and (due[0][0] <= now or self.closed or not due[0][2].waiting):
                hold = heapq.heappop(due)[2]
                if resume := hold._resume:
                    self.remove(hold)
                    resume(now)
            self.next_at = due[0][0] if due else math.inf
        finally:
            self._releasing = False

    def close(self, now: float) -> None:
        """For draining: let everyone go, and hold nobody from now on."""
        self.closed = True
        self.release(now)
