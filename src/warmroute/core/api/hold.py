"""A request's wait in the router."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol

# The router's own reasons for a wait. A plugin may give any other.
FLOW_CONTROL, POLICY, ADAPTER_LOAD = "flow_control", "policy", "adapter_load"
# The default policy's, for a turn that waits for room in a cache.
PAUSED = "paused"
# For background work that waits for room.
BACKGROUND = "background"


class Alarm(Protocol):
    def schedule(self, hold: Hold, at: float) -> None: ...


class Hold:
    """A plugin's wish to place a request again later. Set it as `cycle.hold`.

    The picker still gives its best pick, which is used if the wish cannot be granted.
    `reason` is a word for the records, such as "paused".
    """

    __slots__ = ("_alarm", "_resume", "on_hang_up", "reason", "until")

    def __init__(self, until: float, reason: str = POLICY) -> None:
        self.until = until
        self.reason = reason
        # Called with the time, if the client leaves during the wait.
        self.on_hang_up: Callable[[float], None] | None = None
        self._alarm: Alarm | None = None
        self._resume: Callable[[float], None] | None = None

    @property
    def waiting(self) -> bool:
        return self._resume is not None

    def wake(self) -> None:
        """Place it again as soon as the current event is over. Those woken first go first."""
        if self._alarm is None:  # It has yet to begin.
            self.until = -math.inf
        elif self._resume:
            self._alarm.schedule(self, -math.inf)
