"""Runs the core's queue of waiting requests by the real clock."""

import asyncio
import math
from time import monotonic

from warmroute.core.admission.timers import Queue

# The loop's timers are in whole milliseconds, and one that fires early would spin.
TIMER_STEP_SECONDS = 0.001


class QueueTimer:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._timer: asyncio.TimerHandle | None = None

    def set(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        delay = at - monotonic()
        delay = delay + TIMER_STEP_SECONDS if delay > 0 else 0
        self._timer = asyncio.get_running_loop().call_later(delay, self._release)

    def _release(self) -> None:
        try:
            self._queue.release(monotonic())
        finally:
            if self._queue.next_at < math.inf:
                self.set(self._queue.next_at)
