"""A request's wait in the router."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol


class Timers(Protocol):
    def schedule(self, hold: Hold, at: float) -> None: ...


class Hold:
    """A plugin's wish to place a request again later. Set it as `cycle.hold`.

    The picker still gives its best pick, which is used if the wish cannot be granted.
    """

    __slots__ = ("_group", "_queue", "_resume", "until")

    def __init__(self, until: float) -> None:
        self.until = until
        self._group: str | None = None
        self._queue: Timers | None = None
        self._resume: Callable[[float], None] | None = None

    @property
    def waiting(self) -> bool:
        return self._resume is not None

    def wake(self) -> None:
        """Place it again as soon as the current event is over. Those woken first go first."""
        if self._queue is not None and self._resume:
            self._queue.schedule(self, -math.inf)
