"""What is kept of open streams, so that another server can continue them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from warmroute.core.api.shares import SharedMemory, Shares
from warmroute.front.pacing import Pacer
from warmroute.wire.body import Body
from warmroute.wire.content_codings import zstd
from warmroute.wire.transcript import CannotContinue

# Events are packed in blocks of this size. They repeat all but a few bytes of each other, so a
# block shrinks many times over even at a fast level. zlib would take twice as long.
BLOCK_BYTES = 32 << 10
# Before packing. At the 250 bytes that vLLM sends for a token, it is over 250,000 tokens.
MAX_STREAM_BYTES = 64 << 20
# Of the streams that are being continued at once. Until its new reply begins, each body is held
# about five times over: parsed, in the questions to /tokenize, and in the next request.
CONTINUED_BODY_BYTES = 32 << 20
_NO_ROOM = "the router had no room to keep it (--max-continuation-bytes)"


class NotKept(CannotContinue):
    """The router has let go of the stream."""


class MemoryBudget(SharedMemory):
    """What all kept streams share, apart from the budget for bodies that await a reply.

    When it runs out, streams lose the chance to be continued, and no request is refused.
    """

    def __init__(self, total_bytes: int) -> None:
        super().__init__(total_bytes)
        # All the streams of a server are cut at once. They are parsed one at a time.
        self.parsing, self.continuing = Pacer(1), Pacer(CONTINUED_BODY_BYTES)
        # Those that gave way cannot be let go, so most of the room is kept for the others.
        self.pinned = Shares(total_bytes // 4)


class ReplayBuffer:
    """One request's body and token ids, and the events that its client has been sent, unparsed."""

    __slots__ = (
        "_blocks",
        "_body",
        "_charged",
        "_lost",
        "_memory",
        "_pinned",
        "_recent",
        "_size",
        "_space",
        "_team",
        "before_read",
        "latest",
        "token_ids",
    )

    def __init__(
        self, memory: MemoryBudget, body: Body, token_ids: Sequence[bytes] = (), team: str = ""
    ) -> None:
        self._memory, self._body, self._team = memory, body, team
        self.token_ids = token_ids
        self._blocks: list[bytes] = []
        self._recent: list[bytes] = []
        # What is left of the block that `_recent` fills. It is paid for in advance.
        self._space = BLOCK_BYTES
        self._size = self._charged = self._pinned = 0
        # Why nothing is kept any more.
        self._lost = ""
        # What was added last, even if nothing else is kept.
        self.latest = b""
        # Set while there are events that have been sent and not yet added. It adds them.
        self.before_read: Callable[[], None] | None = None
        self._charge(len(body) + sum(map(len, token_ids)) + BLOCK_BYTES)

    @property
    def can_be_pinned(self) -> bool:
        return bool(self._pinned) or self._memory.pinned.has_room(self._team, self._charged)

    def pin(self) -> None:
        """No other team can take its room from now on, since the answer would be lost with it."""
        memory = self._memory
        memory.release(self._payer, self, self._charged)
        memory.pinned.add(self._team, self._charged - self._pinned)
        self._pinned = self._charged
        memory.charge(self._payer, self, self._charged)

    def add(self, events: bytes) -> None:
        self.latest = events
        self._recent.append(events)
        self._space -= len(events)
        if self._space < 0:
            self._pack()

    def body(self) -> Body:
        """Like the other ways to read it, this raises NotKept."""
        self._check_kept()
        return self._body

    def blocks(self) -> Iterator[bytes]:
        """All the events, unpacked a block at a time."""
        self._check_kept()
        return chain(map(zstd.decompress, self._blocks[:]), [b"".join(self._recent)])

    def ending(self) -> bytes:
        """The last events. One with a finish reason is followed only by the usage and [DONE]."""
        self._check_kept()
        return b"".join([*map(zstd.decompress, self._blocks[-2:]), *self._recent])

    def give_way(self) -> None:
        self.release(_NO_ROOM)

    def release(self, why: str = "it has ended") -> None:
        """Safe to call twice."""
        self._lost = self._lost or why
        self._memory.release(self._payer, self, self._charged)
        if self._pinned:
            self._memory.pinned.add(self._team, -self._pinned)
            self._pinned = 0
        self._body, self._blocks, self._recent, self._charged = b"", [], [], 0
        self.token_ids = ()

    @property
    def _payer(self) -> str:
        """Room that is charged to no team is never taken back."""
        return "" if self._pinned else self._team

    def _check_kept(self) -> None:
        if self.before_read:
            self.before_read()
        if self._lost:
            raise NotKept(self._lost)

    def _pack(self) -> None:
        recent, self._recent = self._recent, []
        self._size += BLOCK_BYTES - self._space
        self._space = BLOCK_BYTES
        if self._size > MAX_STREAM_BYTES:
            self.release("the answer is too long to keep")
        if not self._lost:
            self._blocks.append(zstd.compress(b"".join(recent), 1))
            self._charge(len(self._blocks[-1]))

    def _charge(self, size: int) -> None:
        self._charged += size
        if not self._memory.charge(self._payer, self, size):
            self.give_way()
