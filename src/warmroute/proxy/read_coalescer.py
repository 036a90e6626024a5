"""Relays a stream's tokens together, by not reading it for a while after each write.

Meanwhile the tokens gather in the kernel, so they cost no wake-up, read or write of their own. All
rests end on one tick, so the event loop wakes once in an interval. A stream that has nothing at the
tick is read as soon as it has.
"""

import asyncio
import logging

from warmroute.net.client import WAKE_READ_BYTES, Connection

log = logging.getLogger(__name__)

# A tick gives way after this many streams, so a new request waits for about a millisecond of it.
STREAMS_PER_TURN = 48
# Events of this size may have filled a read, together with their framing. If so, more are waiting.
LARGE_READ_BYTES = WAKE_READ_BYTES // 2


class ReadCoalescer:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._loop = asyncio.get_running_loop()
        # Until the next tick. Each keeps its place, and so is read at even intervals.
        self._resting: list[Connection] = []

    def add(self, connection: Connection, read_bytes: int) -> None:
        if read_bytes >= LARGE_READ_BYTES:
            return
        if not self._resting:
            self._loop.call_later(self._interval, self._tick)
        self._resting.append(connection)
        connection.rest()

    def _tick(self) -> None:
        due, self._resting = self._resting, []
        self._wake(due, 0)

    def _wake(self, due: list[Connection], start: int) -> None:
        end = start + STREAMS_PER_TURN
        for connection in due[start:end]:
            try:
                connection.wake()
            except Exception:  # The others would rest for ever.
                log.exception("closing a connection after an internal error")
                if connection.transport:
                    connection.transport.abort()
        if end < len(due):
            self._loop.call_soon(self._wake, due, end)
