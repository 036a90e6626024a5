"""Relays a stream's tokens together, by not reading it for a while after each write.

Meanwhile the tokens gather in the kernel, so they cost no wake-up, read or write of their own. A
stream that has nothing when its rest ends is read as soon as it has.
"""

import asyncio
import logging
import math

from warmroute.net.client import WAKE_READ_BYTES, Connection

log = logging.getLogger(__name__)

# Rests that begin within this share of the interval end together, on one timer. If all did, a
# new request would wait for every stream of the router to be read.
SHARED_TIMER_SHARE = 0.1
# Events of this size may have filled a read, together with their framing. If so, more are waiting.
LARGE_READ_BYTES = WAKE_READ_BYTES // 2


class ReadCoalescer:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._loop = asyncio.get_running_loop()
        # The connections of the latest timer, and until when more may join them.
        self._resting: list[Connection] = []
        self._open_until = -math.inf

    def add(self, connection: Connection, read_bytes: int) -> None:
        if read_bytes >= LARGE_READ_BYTES:
            return
        if (now := self._loop.time()) >= self._open_until:
            self._resting, self._open_until = [], now + self._interval * SHARED_TIMER_SHARE
            self._loop.call_later(self._interval, self._wake, self._resting)
        self._resting.append(connection)
        connection.rest()

    def _wake(self, resting: list[Connection]) -> None:
        if resting is self._resting:
            self._open_until = -math.inf
        for connection in resting:
            try:
                connection.wake()
            except Exception:  # The others would rest for ever.
                log.exception("closing a connection after an internal error")
                if connection.transport:
                    connection.transport.abort()
