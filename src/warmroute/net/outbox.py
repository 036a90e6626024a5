"""Sends the writes of one turn of the event loop together, at its end.

A write runs the kernel's whole TCP path, which evicts the interpreter from the CPU's caches.
Python runs faster in one stretch than between writes.
"""

import asyncio
import math
from collections.abc import Sequence
from time import monotonic

from warmroute.net.loop_batch import LoopBatch

# A large write goes at once, so that backpressure is felt before more is read.
LARGE_BYTES = 8192
# A router is busy from 3,000 tokens a second. With fewer, most tokens are alone in their turn.
BUSY_TOKENS, BUSY_SECONDS = 300, 0.1


class Outbox:
    def __init__(self) -> None:
        self._writes: list[tuple[asyncio.Transport, Sequence[bytes | bytearray]]] = []
        self.turn = LoopBatch()
        self._tokens_counted = 0
        self._counting_since = -math.inf
        self._is_busy = False

    def put(self, transport: asyncio.Transport, *pieces: bytes | bytearray) -> None:
        if not self._writes:
            self.turn.writing.add(self.flush)
        self._writes.append((transport, pieces))
        if len(pieces[-1]) > LARGE_BYTES:
            self.flush()

    def put_request(
        self, transport: asyncio.Transport, head: bytes, body: bytes | bytearray
    ) -> None:
        """However large it is, it waits for the others, since it is in memory already."""
        if not self._writes:
            self.turn.writing.add(self.flush)
        self._writes.append((transport, (head, body)))

    def put_tokens(self, transport: asyncio.Transport, data: bytes) -> None:
        """For the middle of a stream. On a quiet router, no other write is likely to join it."""
        self._tokens_counted += 1
        if self._tokens_counted == BUSY_TOKENS:
            now = monotonic()
            self._is_busy = now - self._counting_since < BUSY_SECONDS
            self._tokens_counted, self._counting_since = 0, now
        if len(data) > LARGE_BYTES:
            self.put(transport, data)
        elif self._is_busy or self._writes:
            if not self._writes:
                self.turn.writing.add(self.flush)
            self._writes.append((transport, (data,)))
        elif not transport.is_closing():
            transport.write(data)

    def flush(self) -> None:
        """Call it before closing a transport that may have writes here."""
        writes, self._writes = self._writes, []
        for transport, pieces in writes:
            if not transport.is_closing():
                transport.writelines(pieces)
