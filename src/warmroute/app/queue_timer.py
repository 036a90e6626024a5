"""Runs admission's timers by the real clock."""

import asyncio
import math
from time import monotonic

from warmroute.core.admission.timers import Timers

# The loop's timers are in whole milliseconds, and one that fires early would spin.
TIMER_STEP_SECONDS = 0.001


class QueueTimer:
    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._timer: asyncio.TimerHandle | None = None

    def set(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        delay = at - monotonic()
        delay = delay + TIMER_STEP_SECONDS if delay > 0 else 0
        self._timer = asyncio.get_running_loop().call_later(delay, self._release)

    def _release(self) -> None:
        try:
            self._timers.release(monotonic())
        finally:
            if self._timers.next_at < math.inf:
                self.set(self._timers.next_at)
