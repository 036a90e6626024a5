"""Passes on the plain events in the middle of an answer, and tells the response of them in bulk.

Between two tokens of a stream, its objects drop out of the CPU's caches. So a token costs by the
number of objects that it touches, and here it touches few (docs/benchmarks.md, "Speed tricks").
"""

from warmroute.net.client import Connection
from warmroute.net.outbox import Outbox
from warmroute.proxy.connection import CHUNK, ClientConnection
from warmroute.proxy.read_coalescer import ReadCoalescer
from warmroute.wire.replies import is_plain

# No budget pays for what waits here, so it is bounded: about 16 KB of vLLM's usual events.
MOST_EVENTS, MOST_READ_BYTES = 64, 4 << 10


class PlainRelay:
    """A `Backlog` for a client whose reply is chunked. It is in use until `hand_over`."""

    __slots__ = ("_coalescer", "_outbox", "_pieces", "_reply", "_transport", "events")

    def __init__(
        self,
        reply: Connection,
        client: ClientConnection,
        outbox: Outbox,
        coalescer: ReadCoalescer | None,
    ) -> None:
        self._reply, self._transport, self._outbox = reply, client.transport, outbox
        self._coalescer = coalescer
        self._pieces: list[bytes] = []
        self.events = 0
        reply.shortcut = self

    def took(self, data: bytes) -> bool:
        events, size = self.events + data.count(b"data:"), len(data)
        if not (self.events < events <= MOST_EVENTS and size <= MOST_READ_BYTES and is_plain(data)):
            return False
        self.events = events
        self._pieces.append(data)
        self._outbox.put_tokens(self._transport, CHUNK % (size, data))
        if self._coalescer:
            self._coalescer.add(self._reply, size)
        return True

    def hand_over(self) -> bytes:
        if self._reply.shortcut is self:
            self._reply.shortcut = None
        return b"".join(self._pieces)
