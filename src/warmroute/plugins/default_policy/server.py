"""What the policy's own bookkeeping says about one server."""

from __future__ import annotations

from bisect import bisect
from itertools import islice
from operator import sub

from warmroute.core import Endpoint, Leg
from warmroute.plugins.default_policy.lengths import Lengths
from warmroute.plugins.default_policy.speed import Pace, Work

# Harm is estimated from a sample of this many streams, which bounds a decision's cost.
STREAMS_SAMPLED = 16

# A time, and the totals by then of context * seconds, prefill tokens, their area, adapter loads.
Mark = tuple[float, float, float, float, float]


class PlacedRequest:
    """One request on a server."""

    __slots__ = (
        "alone",
        "area",
        "leg",
        "lengths",
        "mark",
        "new",
        "prompt",
        "server",
        "stalled_before",
        "starts_at",
        "tells",
        "work",
        "worth",
    )

    leg: Leg
    server: ServerLoad
    lengths: Lengths
    # Estimated tokens: all, and those to be computed, with the sum of their positions.
    prompt: int
    new: int
    area: float
    # Predicted seconds of its prefill, and when that ends; once it has, when it did.
    work: float
    starts_at: float
    # The server's `prefill_seconds` up to and including this request's.
    stalled_before: float
    # Less than 1 once it has missed its TTFT target and has no more to lose.
    worth: float
    # Whether we will hear when its prefill ends, and whether it was the only one when sent.
    tells: bool
    alone: bool
    # The server's running totals when its observed stretch began, if it is a sample.
    mark: Mark | None


class ServerLoad:
    __slots__ = (
        "_area_done",
        "_context_seconds",
        "_pending_prompts",
        "_pending_work",
        "_tokens_done",
        "_updated_at",
        "adapter_loads",
        "context",
        "endpoint",
        "foreign",
        "free_at",
        "pace",
        "pending",
        "prefill_seconds",
        "sample_at",
        "stays",
    )

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.pace = Pace()
        self.stays: dict[PlacedRequest, None] = {}
        # Those that have yet to make a token, in the order in which they will.
        self.pending: dict[PlacedRequest, None] = {}
        # When the prefill sent so far will be done.
        self.free_at = 0.0
        # Prompt tokens of all requests here, and of those that other routers sent.
        self.context = self.foreign = 0.0
        self.prefill_seconds = self.sample_at = 0.0
        self.adapter_loads = 0
        self._pending_work = self._pending_prompts = 0.0
        self._tokens_done = self._area_done = self._context_seconds = self._updated_at = 0.0

    def add(self, stay: PlacedRequest, now: float) -> None:
        self.stays[stay] = self.pending[stay] = None
        self.context += stay.prompt
        self._pending_prompts += stay.prompt
        self._pending_work += stay.work
        self.prefill_seconds = stay.stalled_before = self.prefill_seconds + stay.work
        self.free_at = stay.starts_at = (self.free_at if self.free_at > now else now) + stay.work

    def host(self, stay: PlacedRequest, now: float) -> None:
        """Like `add`, for a request that takes no place in the line for prefill."""
        self._tick(now)
        self.stays[stay] = None
        self.context += stay.prompt
        stay.stalled_before, stay.starts_at = self.prefill_seconds, now + stay.work

    def started(self, stay: PlacedRequest, now: float) -> None:
        """Its prefill is over."""
        self._tick(now)
        self._unqueue(stay, now)
        stay.starts_at = now
        self._tokens_done += stay.new
        self._area_done += stay.area

    def remove(self, stay: PlacedRequest, now: float) -> None:
        self._tick(now)
        if stay in self.pending:
            self._unqueue(stay, now)
        del self.stays[stay]
        self.context -= stay.prompt

    def wait(self, now: float) -> float:
        """Seconds until a new prefill could begin, when some is pending."""
        while self.pending:
            first = next(iter(self.pending))
            overdue = now - first.starts_at
            if overdue <= 0 or first.tells:
                # What is late by some time is likely to be later still; a hung server shows so.
                return max(self.free_at - now, overdue / 4, 0.0)
            # A reply that is not streamed never tells, so take the prediction for it.
            self.started(first, max(first.starts_at, self._updated_at))
        return 0.0

    def mark(self, now: float) -> Mark:
        self._tick(now)
        return now, self._context_seconds, self._tokens_done, self._area_done, self.adapter_loads

    def work_since(self, mark: Mark, steps: float, now: float) -> Work:
        seconds, context_seconds, tokens, area, loads = map(sub, self.mark(now), mark)
        context = context_seconds / seconds + self.foreign if seconds else 0.0
        return Work(steps, steps * context, tokens, area, loads)

    def harm(self, now: float, wait: float, work: float, step: float, per_event: float) -> float:
        """How many more of the streams here would miss their TPOT target after `work` seconds
        more of prefill.

        A stalled stream gains on its target with every ordinary step. It misses if it ends
        before the length at which it has caught up.
        """
        stride = -(-len(self.stays) // STREAMS_SAMPLED)
        harm = 0.0
        for stay in islice(reversed(self.stays), 0, None, stride):
            leg = stay.leg
            gain = leg.cycle.request.tpot_target - step
            if gain <= 0 or not stay.worth:
                continue
            if leg.first_token_at is not None and not leg.remote:
                made = leg.progress.events * per_event
                stall = now + wait - leg.first_token_at - made * step
            elif leg.cycle.prefill and stay.tells and leg.first_token_at is None:
                continue  # Its prompt is still elsewhere, and its tokens are not being timed yet.
            else:
                stall = self.prefill_seconds - stay.stalled_before
                made = max(1.0, (now + wait - stay.starts_at - stall) / step)
            needed = (stall + work) / gain
            if needed > made:
                lengths = stay.lengths.ordered
                ended = bisect(lengths, made)
                lost = bisect(lengths, stall / gain, ended)
                harm += (
                    stay.worth * (bisect(lengths, needed, lost) - lost) / (len(lengths) - ended + 1)
                )
        return harm * stride

    def _unqueue(self, stay: PlacedRequest, now: float) -> None:
        was_first = next(iter(self.pending)) is stay
        del self.pending[stay]
        self._pending_prompts -= stay.prompt
        self._pending_work = self._pending_work - stay.work if self.pending else 0.0
        if was_first:
            self.free_at = now + self._pending_work
            if self.pending:
                following = next(iter(self.pending))
                following.starts_at = now + following.work
        else:
            self.free_at -= stay.work

    def _tick(self, now: float) -> None:
        self._context_seconds += (self.context - self._pending_prompts) * (now - self._updated_at)
        self._updated_at = now
