"""Keeps what a stream's continuation would need, within bounds, and parses none of it.

This memory is apart from the budget for bodies that await a reply. When it runs out, streams lose
the chance to be continued, and no request is refused.
"""

import zlib
from collections.abc import Sequence

from warmroute.wire.body import Body
from warmroute.wire.transcript import CannotContinue

# Events are packed in blocks of this size. They repeat all but a few bytes of each other, so a
# block shrinks many times over even at zlib's fastest level.
BLOCK_BYTES = 32 << 10
# Before packing. At the 250 bytes that vLLM sends for a token, it is over 250,000 tokens.
MAX_STREAM_BYTES = 64 << 20


class NotKept(CannotContinue):
    """The router has let go of the stream."""


class MemoryBudget:
    """The memory that all kept streams share."""

    __slots__ = ("free",)

    def __init__(self, total_bytes: int) -> None:
        self.free = total_bytes


class ReplayBuffer:
    """One request's body and token ids, and the events that its client has been sent."""

    __slots__ = (
        "_blocks",
        "_body",
        "_charged",
        "_lost",
        "_recent",
        "_room",
        "_size",
        "_space",
        "latest",
        "token_ids",
    )

    def __init__(self, room: MemoryBudget, body: Body, token_ids: Sequence[bytes] = ()) -> None:
        self._room, self._body = room, body
        self.token_ids = token_ids
        self._blocks: list[bytes] = []
        self._recent: list[bytes] = []
        # What is left of the block that `_recent` fills. It is paid for in advance.
        self._space = BLOCK_BYTES
        self._size = self._charged = 0
        # Why nothing is kept any more.
        self._lost = ""
        # What was added last, even if nothing else is kept.
        self.latest = b""
        self._charge(len(body) + sum(map(len, token_ids)) + BLOCK_BYTES)

    def add(self, events: bytes) -> None:
        self.latest = events
        self._recent.append(events)
        self._space -= len(events)
        if self._space < 0:
            self._pack()

    def read(self) -> tuple[Body, bytes]:
        """The body and the events. Raises NotKept."""
        if self._lost:
            raise NotKept(self._lost)
        return self._body, b"".join([*map(zlib.decompress, self._blocks), *self._recent])

    def release(self, why: str = "it has ended") -> None:
        """Safe to call twice."""
        self._lost = self._lost or why
        self._room.free += self._charged
        self._body, self._blocks, self._recent, self._charged = b"", [], [], 0
        self.token_ids = ()

    def _pack(self) -> None:
        recent, self._recent = self._recent, []
        self._size += BLOCK_BYTES - self._space
        self._space = BLOCK_BYTES
        if self._size > MAX_STREAM_BYTES:
            self.release("the answer is too long to keep")
        if not self._lost:
            self._blocks.append(zlib.compress(b"".join(recent), 1))
            self._charge(len(self._blocks[-1]))

    def _charge(self, size: int) -> None:
        self._room.free -= size
        self._charged += size
        if self._room.free < 0:
            self.release("the router had no room to keep it (--max-continuation-bytes)")
