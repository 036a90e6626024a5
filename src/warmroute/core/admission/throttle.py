"""Keeps lower priorities from making a higher one late inside the servers.

Going first in the queue is not enough. A request still waits for the prompts that its engine has
already, and then shares each step with all the others there. How many of those a server can bear
depends on their lengths. So while the servers are too slow for the highest priority's targets, the
lower ones get less of them.
"""

import math
from itertools import islice

from warmroute.core.api.records import Leg, Outcome
from warmroute.core.api.request import Request

# A priority is protected for this long after its latest request.
PROTECT_SECONDS = 60.0
# A target that is out of reach at any load must not shut the lower priorities out.
LEAST_SHARE = 0.2
# The other numbers were chosen on `make bench-overload`. An answer is slow from this share of the
# target, which gives warning before any is missed.
SLOW_FROM = 0.9
# The throttle settles where this share of answers is slow.
SLOW_SHARE = 0.05
# A change shows only after about as many answers as are open. If all of those are slow, the share
# falls by about e to this power.
GAIN = 1.5
# The time between fewer tokens is mostly chance.
FEWEST_TOKENS = 8
# Prompts are piling up once this many streams for each server have waited this share of the TTFT
# target. It is early, since in a flood the next to be sent would wait several times as long.
BACKLOG_STREAMS, BACKLOG_FROM = 2, 0.1
# The share then drops to its least, and rises by this much in each TTFT target's time. Letting
# everyone go at once would make a new backlog before it could be seen.
RAMP_SHARE = 0.1


class PriorityThrottle:
    """For one group of servers."""

    def __init__(self) -> None:
        # Of the usual ceiling on saturation, what lower priorities may use.
        self._share = 1.0
        self._priority = 0
        self._ttft_target = self._tpot_target = 0.0
        self._until = -math.inf
        self._backlog_at = -math.inf
        self._open: set[Request] = set()
        # When each stream that has yet to begin was released, oldest first.
        self._unanswered: dict[Request, float] = {}

    def share_at(self, now: float) -> float:
        if now >= self._until:
            return 1.0
        targets = (now - self._backlog_at) / self._ttft_target if self._ttft_target else math.inf
        return min(self._share, LEAST_SHARE + RAMP_SHARE * targets)

    def share_for(self, priority: int, servers: int, now: float) -> float:
        """For a request that could leave now. It looks for a backlog first."""
        if priority >= self._priority:
            return 1.0
        released_at = next(
            islice(self._unanswered.values(), BACKLOG_STREAMS * servers - 1, None), now
        )
        if 0 < BACKLOG_FROM * self._ttft_target < now - released_at:
            self._backlog_at = now
        return self.share_at(now)

    def released(self, request: Request, now: float) -> None:
        self._open.add(request)
        if request.stream:
            self._unanswered[request] = now
        is_over, has_target = now >= self._until, request.ttft_target or request.tpot_target
        if has_target and (is_over or request.priority >= self._priority):
            if is_over:
                self._share = 1.0
            self._ttft_target, self._tpot_target = request.ttft_target, request.tpot_target
            self._priority, self._until = request.priority, now + PROTECT_SECONDS

    def began(self, request: Request) -> None:
        self._unanswered.pop(request, None)

    def ended(self, request: Request, leg: Leg | None, now: float) -> None:
        """Lower priorities' answers are the samples: they run in the same steps, and are many."""
        if request not in self._open:
            return
        answers = len(self._open)
        self._open.remove(request)
        self.began(request)
        if request.priority >= self._priority or now >= self._until:
            return
        if leg and (tpot := seconds_per_token(leg, now)) is not None:
            excess = (0 < SLOW_FROM * self._tpot_target < tpot) - SLOW_SHARE
            self._share = min(
                max(self._share * math.exp(-GAIN * excess / answers), LEAST_SHARE), 1.0
            )


def seconds_per_token(leg: Leg, now: float) -> float | None:
    tokens = leg.output_tokens
    if leg.outcome is not Outcome.DONE or tokens < FEWEST_TOKENS:
        return None
    began_at = leg.first_token_at
    if began_at is None:  # A whole reply hides its first token, which is taken to be just in time.
        began_at = leg.sent_at + leg.cycle.request.ttft_target
    return (now - began_at) / (tokens - 1)
