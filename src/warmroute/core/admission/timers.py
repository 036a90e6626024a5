"""The router's one queue: requests that are better off waiting here than in a server."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Callable
from itertools import count

from warmroute.core.api.hold import Hold

# For each group of servers: a bound on the work of re-placing them. Past it, requests go to their
# pick at once.
MAX_HELD = 2048


class Queue:
    def __init__(self) -> None:
        self.size = 0
        # The requests among them, by their group of servers.
        self.held: Counter[str] = Counter()
        self.next_at = math.inf
        # A front end with a real clock sets this, to move its timer.
        self.on_earlier: Callable[[float], None] | None = None
        self._due: list[tuple[float, int, Hold]] = []
        self._order = count()
        self._releasing = self.closed = False

    def has_room(self, group: str) -> bool:
        return not self.closed and self.held[group] < MAX_HELD

    def add(self, hold: Hold, resume: Callable[[float], None], now: float, group: str = "") -> bool:
        if not (self.has_room(group) and now < hold.until < math.inf):
            return False
        self.add_timer(hold, resume, group)
        return True

    def add_timer(
        self, hold: Hold, resume: Callable[[float], None], group: str | None = None
    ) -> None:
        """Never refused. The flow-control gate has one of no group, for all that wait at it."""
        hold._queue, hold._resume, hold._group = self, resume, group
        if group is not None:
            self.held[group] += 1
        self.size += 1
        self.schedule(hold, hold.until)

    def remove(self, hold: Hold) -> None:
        if hold._resume:
            hold._resume = None
            self.size -= 1
            if hold._group is not None:
                self.held[hold._group] -= 1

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
