"""When a silent stream is due a keep-alive, and how long a request without them may be paused."""

from time import monotonic

from warmroute.core import Request
from warmroute.core.lifecycle.result import estimate_prompt
from warmroute.front.response import Response

# Claude Code, Codex, opencode and OpenHands give up after 300 s of silence. A tenth of that is left
# for the server's queue.
LONGEST_SILENCE_SECONDS = 270.0
# A guess on the slow side: a large model, on a server that is decoding for others meanwhile.
SLOW_PREFILL_TOKENS_PER_SECOND = 2000


def tick_seconds(interval: float) -> float:
    """For a front end's one timer: often enough that no keep-alive is late, or much too early."""
    return min(interval / 5, 1.0) if interval else 1.0


class KeepAliveTimer:
    """For one reply. It compares counts from tick to tick, so a chunk costs it nothing."""

    __slots__ = ("_events", "_interval", "_quiet_since", "_response")

    def __init__(self, response: Response, interval: float, arrived_at: float) -> None:
        self._response, self._interval = response, interval
        self._events, self._quiet_since = 0, arrived_at

    def is_due(self, tick_seconds: float) -> bool:
        """Call it at each tick. If True, the caller sends a keep-alive, where it can."""
        now, events = monotonic(), self._response.events_relayed
        if events != self._events:
            self._events, self._quiet_since = events, now - tick_seconds
        # The next tick may come late.
        if now + 1.5 * tick_seconds < self._quiet_since + self._interval:
            return False
        self._quiet_since = now
        return True


def longest_silent_pause(request: Request) -> float:
    """In seconds, for a client that hears nothing until the first token."""
    prefill_seconds = estimate_prompt(request) / SLOW_PREFILL_TOKENS_PER_SECOND
    return max(LONGEST_SILENCE_SECONDS - prefill_seconds, 0.0)
