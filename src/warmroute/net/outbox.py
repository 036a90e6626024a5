"""Sends the writes of one turn of the event loop together, at its end.

A write runs the kernel's whole TCP path, which evicts the interpreter from the CPU's caches.
Python runs faster in one stretch than between writes.
"""

import asyncio
from collections.abc import Sequence

from warmroute.net.loop_batch import LoopBatch

# A large write goes at once, so that backpressure is felt before more is read.
LARGE_BYTES = 8192

Piece = bytes | bytearray | memoryview


class Outbox:
    def __init__(self) -> None:
        self._writes: list[tuple[asyncio.Transport, Sequence[Piece]]] = []
        self.turn = LoopBatch()

    def put(self, transport: asyncio.Transport, *pieces: bytes | bytearray) -> None:
        if not self._writes:
            self.turn.writing.add(self.flush)
        self._writes.append((transport, pieces))
        if len(pieces[-1]) > LARGE_BYTES:
            self.flush()

    def put_request(self, transport: asyncio.Transport, pieces: Sequence[Piece]) -> None:
        """However large it is, it waits for the others, since it is in memory already."""
        if not self._writes:
            self.turn.writing.add(self.flush)
        self._writes.append((transport, pieces))

    def put_tokens(self, transport: asyncio.Transport, data: bytes) -> None:
        """For the middle of a stream. It waits only if it might overtake another write."""
        if self._writes:
            self.put(transport, data)
        elif not transport.is_closing():
            transport.write(data)

    def flush(self) -> None:
        """Call it before closing a transport that may have writes here."""
        writes, self._writes = self._writes, []
        for transport, pieces in writes:
            if not transport.is_closing():
                transport.writelines(pieces)
