"""Keeps lower priorities from slowing down the answers of higher ones.

Going first gets a request its first token in time. After that it shares each step of its engine
with all the others there, and how many of those a server can bear depends on their prompts. So
while answers come too slowly for the highest priority, the lower ones get less of the servers.
"""

import math

from warmroute.core.records import Leg, Outcome
from warmroute.core.request import Request

# A priority is protected for this long after its latest request.
PROTECT_SECONDS = 60.0
# A target that is out of reach at any load must not shut the lower priorities out.
LEAST_SHARE = 0.3
# The next three were chosen on `make bench-overload`. An answer is slow from this share of the
# target, which gives warning before any is missed.
SLOW_FROM = 0.9
# The brake settles where this share of answers is slow.
SLOW_SHARE = 0.05
# A change shows only after about as many answers as are open. If all of those are slow, the share
# falls by about e to this power.
GAIN = 1.0
# The time between fewer tokens is mostly chance.
FEWEST_TOKENS = 8


class Brake:
    """For one group of servers."""

    def __init__(self) -> None:
        # Of the usual ceiling on saturation, what lower priorities may use.
        self._share = 1.0
        self._priority = 0
        self._tpot_target = 0.0
        self._until = -math.inf
        self._open: set[Request] = set()

    def share_at(self, now: float) -> float:
        return self._share if now < self._until else 1.0

    def share_for(self, priority: int, now: float) -> float:
        return self.share_at(now) if priority < self._priority else 1.0

    def released(self, request: Request, now: float) -> None:
        self._open.add(request)
        is_over = now >= self._until
        if request.tpot_target and (is_over or request.priority >= self._priority):
            if is_over:
                self._share = 1.0
            self._priority, self._tpot_target = request.priority, request.tpot_target
            self._until = now + PROTECT_SECONDS

    def ended(self, request: Request, leg: Leg | None, now: float) -> None:
        """Lower priorities' answers are the samples: they run in the same steps, and are many."""
        if request not in self._open:
            return
        answers = len(self._open)
        self._open.remove(request)
        if request.priority >= self._priority or now >= self._until:
            return
        if leg and (tpot := _seconds_per_token(leg, now)) is not None:
            excess = (tpot > SLOW_FROM * self._tpot_target) - SLOW_SHARE
            self._share = min(
                max(self._share * math.exp(-GAIN * excess / answers), LEAST_SHARE), 1.0
            )


def _seconds_per_token(leg: Leg, now: float) -> float | None:
    tokens = leg.output_tokens
    if leg.outcome is not Outcome.DONE or tokens < FEWEST_TOKENS:
        return None
    began_at = leg.first_token_at
    if began_at is None:  # A whole reply hides its first token, which is taken to be just in time.
        began_at = leg.sent_at + leg.cycle.request.ttft_target
    return (now - began_at) / (tokens - 1)
