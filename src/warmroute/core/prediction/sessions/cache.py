"""Which sessions are in one server's KV cache, and whose turn it is to be evicted.

An engine evicts the blocks that have been unused for longest, from the end of their prompt
backwards. This follows the same rule, a session at a time. The prefix indexes know what is cached,
but not for whom, nor since when it has been idle.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from warmroute.core.api.hold import Hold
from warmroute.core.prediction.sessions.pauses import Spell

# A session still counts as warm if it has lost no more than this share of its own tokens. Searched.
WARM_LOSS_SHARE = 0.2
# Evicted contexts that each server remembers, in case it turns out to have kept them in some tier.
MOST_EVICTED = 512


@dataclass(slots=True, eq=False)
class Session:
    """Turns whose prompts continue each other. A sub-agent, a fork and a compacted context are
    sessions of their own here, whatever their clients call them: each has its own cache."""

    name: str
    # The start of its prompt that other sessions have too, such as tools and a system prompt: a
    # hash of the first block, and the tokens.
    family: int
    shared_tokens: int
    # Its latest prompt, and that with its answer.
    prompt_tokens: int = 0
    tokens: int = 0
    # The server of its latest turn, and that turn's prompt as the server counted it, or 0.
    server: str = ""
    counted_tokens: int = 0
    # The hashes by which its next turn is recognised.
    keys: tuple[int, ...] = ()
    # A key must lie beyond this many tokens, which some other prompt had before it.
    inherited_tokens: int = 0
    context: Context | None = None
    spell: Spell | None = None
    # While a turn of it waits in the router.
    hold: Hold | None = None
    # Whether it was given room. A small one runs without asking for any.
    admitted: bool = False
    # Its latest turn's `Request.billing_hash`, and the turns in a row that missed despite room.
    billing_hash: int = 0
    misses: int = 0

    @property
    def paused(self) -> bool:
        return self.hold is not None and self.hold.waiting

    @property
    def running(self) -> bool:
        return self.context is not None and self.context.idle_since is None

    @property
    def is_warm(self) -> bool:
        kept = self.context.tokens if self.context else 0.0
        return kept >= (1 - WARM_LOSS_SHARE) * self.own_tokens

    @property
    def own_tokens(self) -> int:
        return max(self.tokens - self.shared_tokens, 0)


@dataclass(slots=True, eq=False)
class Context:
    """A session's own tokens in one cache."""

    cache: SessionCache
    # None for tokens that nobody is expected back for, such as those of short requests.
    session: Session | None
    # Those that have not been evicted.
    tokens: float
    family: int = 0
    shared_tokens: int = 0
    # None while a turn runs.
    idle_since: float | None = None


@dataclass(eq=False)
class SessionCache:
    running_turns: int = 0
    running_tokens: float = 0.0
    # The shared tokens of the running sessions, counted for each of them.
    _running_shared_tokens: int = 0
    # Computed for short requests, and not yet counted in `idle`.
    short_tokens: float = 0.0
    # Next to be evicted first.
    idle: OrderedDict[Context, None] = field(default_factory=OrderedDict)
    # The latest turn to give a first token: when it was sent, and when that came.
    last_prefill: tuple[float, float] = (0.0, 0.0)
    last_finish_at: float = 0.0
    # How many tokens each lost, the latest last.
    _evicted: OrderedDict[Context, float] = field(default_factory=OrderedDict)
    _capacity: float = inf
    _idle_tokens: float = 0.0
    # For each family of prompts: how many contexts share how many tokens.
    _families: dict[int, dict[int, int]] = field(default_factory=dict)
    _shared_tokens: int = 0

    @property
    def tokens(self) -> float:
        return self.running_tokens + self._idle_tokens + self._shared_tokens + self.short_tokens

    @property
    def repeated_tokens(self) -> int:
        """Those that the running prompts have in common, beyond the one copy that is kept."""
        return max(self._running_shared_tokens - self._shared_tokens, 0)

    def shared(self, family: int) -> int:
        return max(self._families.get(family, ()), default=0)

    def kept(self, session: Session) -> float:
        """The tokens from the start of its prompt that it would find here."""
        context = session.context
        own = context.tokens if context and context.cache is self else 0.0
        return min(self.shared(session.family), session.shared_tokens) + own

    def tokens_ahead(self, context: Context) -> float:
        """Those that would be evicted after an idle context. Infinite if it is forgotten."""
        ahead = self.tokens - self._idle_tokens
        for each in reversed(self.idle):
            if each is context:
                return ahead
            ahead += each.tokens
        for each, tokens in reversed(self._evicted.items()):
            if each is context:
                return ahead
            ahead += tokens
        return inf

    def start(self, session: Session, capacity: float) -> Context:
        """A turn of `session.tokens` has been sent here."""
        if old := session.context:
            old.session = None
            self._evicted.pop(old, None)
            if old in self.idle:
                self._remove(old)
        context = Context(self, session, session.own_tokens, session.family, session.shared_tokens)
        session.context = context
        self.running_turns += 1
        self.running_tokens += context.tokens
        self._running_shared_tokens += context.shared_tokens
        self._count_family(context, 1)
        self.evict(capacity)
        return context

    def finish(self, context: Context, tokens: float, now: float) -> None:
        """It leaves this many in the cache."""
        self._count_short_requests(now)
        self.running_turns -= 1
        self.last_finish_at = now
        self.running_tokens -= context.tokens
        self._running_shared_tokens -= context.shared_tokens
        context.tokens, context.idle_since = tokens, now
        self._idle_tokens += tokens
        self.idle[context] = None

    def add_oldest(self, context: Context) -> None:
        """An idle one that was not counted here, and that is the next to be evicted."""
        self.idle[context] = None
        self.idle.move_to_end(context, last=False)
        self._idle_tokens += context.tokens
        self._count_family(context, 1)

    def evict(self, capacity: float) -> None:
        if capacity > self._capacity:
            self._take_back(min(capacity - self._capacity, capacity - self.tokens))
        self._capacity = capacity
        while self.idle and (excess := self.tokens - capacity) >= 1:
            oldest = next(iter(self.idle))
            self._evicted[oldest] = self._evicted.get(oldest, 0.0) + min(excess, oldest.tokens)
            if len(self._evicted) > MOST_EVICTED:
                self._evicted.popitem(last=False)
            if excess >= oldest.tokens:
                self._remove(oldest)
            else:
                oldest.tokens -= excess
                self._idle_tokens -= excess
        if not self.idle:
            self.short_tokens = min(self.short_tokens, capacity)

    def victims(
        self, tokens: float, spared: Session | None = None
    ) -> Iterator[tuple[Context, float]]:
        """Who would lose how many, if this many had to be evicted."""
        for context in self.idle:
            if tokens <= 0:
                return
            if spared is None or context.session is not spared:
                yield context, min(context.tokens, tokens)
                tokens -= context.tokens

    def _take_back(self, room: float) -> None:
        """The cache is larger than was thought, so the latest to be evicted are still there."""
        while self._evicted and room >= 1:
            context, lost = self._evicted.popitem()
            if context not in self.idle:
                self.add_oldest(context)
            back = min(lost, room)
            context.tokens += back
            self._idle_tokens += back
            room -= back
            if back < lost:
                self._evicted[context] = lost - back

    def _count_short_requests(self, now: float) -> None:
        if tokens := self.short_tokens:
            self.idle[Context(self, None, tokens, idle_since=now)] = None
            self._idle_tokens += tokens
            self.short_tokens = 0.0

    def _remove(self, context: Context) -> None:
        del self.idle[context]
        self._idle_tokens -= context.tokens
        context.tokens = 0.0
        self._count_family(context, -1)

    def _count_family(self, context: Context, change: int) -> None:
        if not context.shared_tokens:
            return
        family, before = context.family, self.shared(context.family)
        sharers = self._families.setdefault(family, {})
        if (count := sharers.pop(context.shared_tokens, 0) + change) > 0:
            sharers[context.shared_tokens] = count
        elif not sharers:
            del self._families[family]
        self._shared_tokens += self.shared(family) - before
