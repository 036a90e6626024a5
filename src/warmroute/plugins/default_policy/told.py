"""What a process tells its peers of its estimate for a request."""

from warmroute.core.api.request import MOST_TOKENS

# A placed request's `prompt`, `new`, `prefill` and `queue_seconds`.
PeerEstimate = tuple[int, int, float, float]

# Far beyond any real request. It only keeps a peer's NaN or infinity out of running totals.
_MOST_SECONDS = 1e9


def checked_estimate(told: PeerEstimate) -> PeerEstimate:
    """Raises ValueError or TypeError."""
    prompt, new, prefill, queue_seconds = told
    has_tokens = type(prompt) is int and 0 <= new <= prompt < MOST_TOKENS
    if not (has_tokens and 0.0 <= prefill <= queue_seconds < _MOST_SECONDS):
        raise ValueError
    return told
