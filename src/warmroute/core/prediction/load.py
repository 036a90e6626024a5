"""What the policy's own bookkeeping says about each server, and about each model's servers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from operator import sub
from typing import NamedTuple

from warmroute.core.api.records import Cycle, Endpoint, Leg
from warmroute.core.prediction.adapter_reads import DiskReads, RecentAdapters
from warmroute.core.prediction.engine_fit import EngineFit
from warmroute.core.prediction.self_check import SelfCheck
from warmroute.core.prediction.sessions.cache import SessionCache
from warmroute.core.prediction.sessions.traffic import SessionTraffic
from warmroute.core.prediction.timing import SEQUENCE_TOKENS, Slowdown, TimingModel, Work
from warmroute.core.prediction.traffic import Recent, Traffic

# A prefill that is overdue is expected to take this share of its delay again. A guess.
OVERDUE_SHARE = 0.25
# Without a TPOT target, streams are held to the TPOT that this share of recent ones got, so the
# policy works on their slow tail whatever the hardware.
IMPLIED_TPOT_SHARE = 0.9
# But to no less than this many steps of an empty server: under light load, that is good enough.
IMPLIED_TPOT_STEPS = 4
# The generation counter gives a stream's tokens if scrapes cover this share of its time.
SCRAPED_SHARE = 0.5
# For a server that does not report its cache: more than most have, yet a bound on what is kept.
UNKNOWN_CACHE_TOKENS = 8_000_000
# In `Cycle.data`, for a request of a lower priority that goes where a full pool has room.
FILLS_ROOM = "fills room"


def is_filler(cycle: Cycle) -> bool:
    """Whether it takes what is left, so that less of its kind goes wherever others do."""
    return cycle.request.is_background or FILLS_ROOM in cycle.data


class ModelGroup:
    """The servers of one base model, and what has been learned from them."""

    def __init__(self, timing: TimingModel) -> None:
        self.timing, self.traffic, self.check = timing, Traffic(), SelfCheck()
        self.reads, self.engine_fit = DiskReads(), EngineFit()
        self.sessions = SessionTraffic()
        self.servers: dict[ServerLoad, None] = {}
        # Those that joined after the rest were at work, for as long as they count as new.
        self.newcomers: dict[ServerLoad, None] = {}
        # In seconds. It stands in for a TPOT target that was not given.
        self.implied_tpot = 0.0
        self.update_implied_tpot()

    def update_implied_tpot(self) -> None:
        usual = self.traffic.tpots.quantile(IMPLIED_TPOT_SHARE)
        self.implied_tpot = max(usual, IMPLIED_TPOT_STEPS * self.timing.speeds.step)


class Totals(NamedTuple):
    """A server's running totals. The work between two moments is their difference."""

    at: float
    context_token_seconds: float
    prefill_tokens: float
    prefill_positions: float
    adapter_loads: float
    sequence_seconds: float
    # These two are as of the last scrape.
    generated_tokens: float
    stream_seconds: float


@dataclass(slots=True, init=False, eq=False, repr=False)
class PlacedRequest:
    """One request on a server."""

    leg: Leg
    server: ServerLoad
    lengths: Recent
    # Estimated tokens: all, and those to be computed, with the sum of their positions.
    prompt: int
    new: int
    positions: float
    # Predicted seconds by which its prefill pauses streams, and by which it delays later prefills.
    prefill: float
    queue_seconds: float
    # Predicted until it has come.
    first_token_at: float
    # From when it was sent; 0 if the prediction is not to be checked.
    predicted_ttft: float
    # The misses that its prefill was predicted to cause among other streams.
    harm: float
    # The server's `prefill_seconds` up to and including this request's.
    stalled_before: float
    # Whether it makes its answer here, and so can be harmed.
    decodes: bool
    # Whether we will hear when its prefill ends.
    tells: bool
    # Only if it is a sample: the server's totals when its observed stretch began, the seconds of
    # prefill that were ahead of it, and some running streams with their events by then.
    totals: Totals | None
    overlap: float
    watched: Sequence[tuple[Leg, int]]
    # Only for an adapter. If its load is timed: its band of recency, and the rest of its TTFT.
    load_sample: tuple[int, float] | None


class ServerLoad:
    # Without slots, Python 3.11 keeps 30 or more attributes in a dict, which is slower to read.
    __slots__ = (
        "_counter",
        "_filler_prompts",
        "_foreign_requests",
        "_foreign_tokens",
        "_generated_total",
        "_grown_tokens",
        "_pending_prompts",
        "_pending_seconds",
        "_positions_done",
        "_prompts",
        "_scraped_stream_seconds",
        "_starts",
        "_stream_seconds",
        "_token_seconds",
        "_tokens_done",
        "_updated_at",
        "adapter_loads",
        "context",
        "endpoint",
        "free_at",
        "group",
        "kv",
        "least_session_tokens",
        "pace",
        "pending",
        "pending_prefill",
        "placed",
        "prefill_seconds",
        "prefilling_since",
        "recent_adapters",
        "sample_at",
        "sessions",
    )

    def __init__(self, endpoint: Endpoint, group: ModelGroup) -> None:
        self.endpoint, self.kv, self.group = endpoint, endpoint.kv, group
        self.pace = Slowdown()
        self.placed: dict[PlacedRequest, None] = {}
        # Those that have yet to make a token, in the order in which they will.
        self.pending: dict[PlacedRequest, None] = {}
        # When the last of those is due, and the seconds of prefill in them.
        self.free_at = self.pending_prefill = 0.0
        # When `pending` was last empty.
        self.prefilling_since = 0.0
        # The tokens that a step reads: prompts and answers so far, other routers' included.
        self.context = 0.0
        # Predicted, of all requests ever sent.
        self.prefill_seconds = self.sample_at = 0.0
        # In copies into a slot. A read from disk counts as the copies that would take as long.
        self.adapter_loads = 0.0
        self.recent_adapters = RecentAdapters()
        # Shorter prompts are no sessions, but they push sessions out of the cache.
        self.sessions, self.least_session_tokens = SessionCache(), 0
        self._prompts = self._grown_tokens = self._foreign_tokens = self._foreign_requests = 0.0
        self._pending_seconds = self._pending_prompts = self._starts = self._updated_at = 0.0
        self._tokens_done = self._positions_done = self._token_seconds = 0.0
        self._stream_seconds = self._scraped_stream_seconds = self._generated_total = 0.0
        self._counter: float | None = None
        self._filler_prompts = 0

    @property
    def gpu_tokens(self) -> float:
        """Its KV memory in estimated tokens. If that is unknown, nobody is paused for its sake."""
        listed = self.endpoint.metrics.cache_tokens
        return self.group.sessions.capacity(listed or UNKNOWN_CACHE_TOKENS)

    @property
    def tier_depth(self) -> float:
        """How many times that it keeps. A CPU tier repeats the GPU's blocks, so they do not add."""
        metrics = self.endpoint.metrics
        listed = metrics.host_cache_tokens / metrics.cache_tokens if metrics.cache_tokens else 0.0
        return max(listed, 1.0) if listed else self.group.sessions.tiers.depth

    @property
    def session_capacity(self) -> float:
        return self.gpu_tokens * self.tier_depth

    @property
    def filler_context(self) -> float:
        """The part of `context` that only fills what others leave."""
        return self.context * self._filler_prompts / (self._prompts or 1)

    @property
    def has_only_filler(self) -> bool:
        return self._prompts <= self._filler_prompts

    def step_seconds(self, context: float | None = None) -> float:
        """One decode step that reads so many tokens, or else those that it reads now."""
        speeds, tokens = self.group.timing.speeds, self.context if context is None else context
        return (speeds.step + speeds.context_token * tokens) * self.pace.decode

    def add(self, placed: PlacedRequest, now: float, reaches_engine_at: float) -> None:
        self._advance(now)
        if placed.leg.cycle.request.is_background:
            self.sessions.short_tokens += placed.new + self.group.traffic.background_answers.mean
        elif placed.prompt < self.least_session_tokens:
            self.sessions.short_tokens += placed.new + self.group.traffic.answer_tokens
            if self.group.sessions.pauses.lengths:
                self.group.sessions.others.add(placed.prompt, placed.new, placed.lengths.mean)
        if not self.pending:
            self.prefilling_since = now
        self.placed[placed] = self.pending[placed] = None
        self._take(placed, placed.prompt + SEQUENCE_TOKENS)
        self._pending_prompts += placed.prompt + SEQUENCE_TOKENS
        self._pending_seconds += placed.queue_seconds
        self.pending_prefill += placed.prefill
        self.prefill_seconds = placed.stalled_before = self.prefill_seconds + placed.prefill
        begins_at = self.free_at if self.free_at > reaches_engine_at else reaches_engine_at
        self.free_at = placed.first_token_at = begins_at + placed.queue_seconds

    def host(self, placed: PlacedRequest, now: float) -> None:
        """Like `add`, for a request that takes no place in the line for prefill."""
        self._advance(now)
        self.placed[placed] = None
        self._take(placed, placed.prompt + SEQUENCE_TOKENS)
        placed.stalled_before, placed.first_token_at = self.prefill_seconds, now + placed.prefill
        self._starts += placed.first_token_at

    def started(self, placed: PlacedRequest, now: float) -> None:
        """Its prefill is over."""
        self._advance(now)
        self._unqueue(placed, now)
        placed.first_token_at = now
        self._starts += now
        self._tokens_done += placed.new
        self._positions_done += placed.positions

    def count_past_prefill(self, prompt: int, new: int, seconds: float) -> None:
        """Of a request that came and went unseen. It still paused the streams there."""
        self.prefill_seconds += seconds
        self._tokens_done += new
        self._positions_done += new * (prompt - new / 2)

    def remove(self, placed: PlacedRequest, now: float) -> None:
        self._advance(now)
        if placed in self.pending:
            self._unqueue(placed, now)
        else:
            self._starts -= placed.first_token_at
        del self.placed[placed]
        self._take(placed, -placed.prompt - SEQUENCE_TOKENS)
        if self._grown_tokens:
            self._count_answers(now)

    def scraped(self, now: float) -> None:
        metrics = self.endpoint.metrics
        self._advance(now)
        # One either way is only the time that the scrape took.
        others = (metrics.running or 0) + (metrics.waiting or 0) - self.endpoint.in_flight - 1
        self._foreign_requests += (max(others, 0) - self._foreign_requests) / 2
        self._foreign_tokens = self._foreign_requests * self.group.traffic.prompt_tokens
        self._count_answers(now)
        counter, before = metrics.generated_tokens, self._counter
        if counter is not None and before is not None and counter >= before:
            self._generated_total += counter - before
            self._scraped_stream_seconds = self._stream_seconds
        self._counter = counter
        self.kv.reserve((metrics.waiting or 0) * self._prompts / (len(self.placed) or 1))

    def wait(self, at: float, now: float) -> float:
        """Seconds for which a prompt that reaches the engine `at` waits for earlier ones."""
        while self.pending:
            first = next(iter(self.pending))
            overdue = now - first.first_token_at
            if overdue <= 0 or first.tells:
                # What is late by some time is likely to be later still; a hung server shows so.
                return max(self.free_at - at, overdue * OVERDUE_SHARE, 0.0)
            # A reply that is not streamed never tells, so take the prediction for it.
            self.started(first, max(first.first_token_at, self._updated_at))
        return 0.0

    def queued_seconds(self, now: float) -> float:
        """How long the oldest prompt without a first token has been on the server."""
        return now - next(iter(self.pending)).leg.sent_at if self.pending else 0.0

    def memory_wait(self, tokens: int) -> float:
        """Seconds until enough requests have ended to make room, when too little is free."""
        group = self.group
        stay_seconds = group.traffic.answer_tokens * group.traffic.tpots.mean
        share = (tokens - self.kv.free_tokens) / (self.kv.capacity_tokens or inf)
        return stay_seconds * share if self.endpoint.in_flight else 0.0

    def has_on_disk(self, adapter: str) -> bool:
        """Whether it would have to read the adapter, as far as reads are known to take time."""
        reads = self.group.reads
        return reads.seconds > 0 and self.recent_adapters.band(adapter) >= reads.first_band

    def totals(self, now: float) -> Totals:
        self._advance(now)
        return Totals(
            now,
            self._token_seconds,
            self._tokens_done,
            self._positions_done,
            self.adapter_loads,
            self._stream_seconds,
            self._generated_total,
            self._scraped_stream_seconds,
        )

    def work_since(self, start: Totals, steps: float, latencies: int, now: float) -> Work:
        seconds, token_seconds, tokens, positions, loads, *_ = map(sub, self.totals(now), start)
        context = token_seconds / seconds if seconds else 0.0
        return Work(steps, steps * context, tokens, positions, loads, latencies)

    def sequences_since(self, start: Totals) -> float:
        """How many were decoding, on average, until its totals were last taken."""
        seconds = self._updated_at - start.at
        return (self._stream_seconds - start.sequence_seconds) / seconds if seconds > 0 else 0.0

    def tokens_since(self, start: Totals, now: float) -> float:
        """What one stream has made, by the server's generation counter; 0 if that cannot tell.

        All streams of a batch advance together, so each has made its share by time.
        """
        seconds = now - start.at
        stream_seconds = self._scraped_stream_seconds - start.stream_seconds
        if stream_seconds <= seconds * SCRAPED_SHARE:
            return 0.0
        return (self._generated_total - start.generated_tokens) * seconds / stream_seconds

    def _take(self, placed: PlacedRequest, tokens: int) -> None:
        if is_filler(placed.leg.cycle):
            self._filler_prompts += tokens
        self._prompts += tokens
        self.context += tokens
        self.kv.reserve(tokens)

    def _count_answers(self, now: float) -> None:
        """From the streams' ages, which takes no loop over them."""
        streams, tpot = len(self.placed) - len(self.pending), self.group.traffic.tpots.mean
        if not streams:
            self._starts = 0.0
        self._grown_tokens = max(streams * now - self._starts, 0.0) / tpot if tpot else 0.0
        self.context = self._prompts + self._grown_tokens + self._foreign_tokens

    def _unqueue(self, placed: PlacedRequest, now: float) -> None:
        was_first = next(iter(self.pending)) is placed
        del self.pending[placed]
        self._pending_prompts -= placed.prompt + SEQUENCE_TOKENS
        if not self.pending:
            self.free_at, self._pending_seconds, self.pending_prefill = now, 0.0, 0.0
            return
        self._pending_seconds -= placed.queue_seconds
        self.pending_prefill -= placed.prefill
        if was_first:
            following = next(iter(self.pending))
            begins_at = max(now, following.leg.sent_at + self.group.timing.speeds.latency)
            self.free_at = begins_at + self._pending_seconds
            following.first_token_at = begins_at + following.queue_seconds
        else:
            self.free_at -= placed.queue_seconds

    def _advance(self, now: float) -> None:
        if (seconds := now - self._updated_at) > 0:
            streams = len(self.placed) - len(self.pending) + self._foreign_requests
            self._token_seconds += (self.context - self._pending_prompts) * seconds
            self._stream_seconds += streams * seconds
            self._updated_at = now
