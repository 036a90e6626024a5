"""The tokens that a request used: its server's count, or a marked estimate where there is none.

A request counts once, however many servers it met. That is the count of the leg that answered,
which covers the prompt after a split, and the whole answer after a continuation.
"""

from typing import NamedTuple

from warmroute.core.api.records import NO_USAGE, Leg, Outcome, Usage
from warmroute.core.api.request import Media, Request
from warmroute.core.fleet.context_limits import BYTES_PER_TOKEN
from warmroute.core.lifecycle.lifecycle import RequestLifecycle

# A guess: an image of 640 by 360 pixels, at Qwen2-VL's 1,024 pixels a token.
MEDIA_TOKENS = 225
# A guess, for a whole answer of which the router could read nothing.
UNSEEN_OUTPUT_TOKENS = 256
_MAY_HAVE_RUN = (Outcome.DONE, Outcome.BROKEN, Outcome.CANCELLED)


class Tokens(NamedTuple):
    prompt: int = 0
    output: int = 0
    # The part of `prompt` that the server had cached. It is never estimated: 0 if not reported.
    cached: int = 0
    # Whether `prompt` or `output` is the router's estimate.
    estimated: bool = False


NO_TOKENS = Tokens()


def tokens_of(flight: RequestLifecycle) -> Tokens:
    """For a flight that has ended. It is worked out when asked for, so it costs nothing unread."""
    request, leg = flight.request, flight.leg
    if leg is None or not request.runs_model or not flight.over:
        return NO_TOKENS
    prompt, output, cached = _reported(leg)
    if not flight.error and prompt is not None and (output is not None or not request.generates):
        return Tokens(prompt, output or 0, cached or 0)
    # The legs whose text the client saw: more than one if the stream was continued.
    heard = [legs[0] for legs in flight.attempts if legs[0].first_token_at is not None]
    if not heard and leg.outcome not in _MAY_HAVE_RUN:
        return NO_TOKENS
    if prompt is None:
        prompt = request.prompt_estimate or _by_size(request)
    # Anthropic's streams open with a count of 0 or 1, and give no other until their end.
    if output is None or output <= 1:
        output = _output_guess(flight, heard)
    return Tokens(prompt, output, cached or 0, estimated=True)


def estimate_prompt(request: Request) -> int:
    """From the size of its prompts, so it must be called before the request forgets them."""
    size = 0
    for prompt in [request.token_ids] if request.token_ids else request.prompts:
        for part in prompt:
            size += MEDIA_TOKENS * BYTES_PER_TOKEN if isinstance(part, Media) else len(part)
    return -(-size // BYTES_PER_TOKEN)


def _reported(leg: Leg) -> Usage:
    """A stream that ended early may have told some counts, which its watcher still has."""
    return getattr(leg.progress, "usage", NO_USAGE) if leg.usage is NO_USAGE else leg.usage


def _by_size(request: Request) -> int:
    """For a body whose prompts were not read. One that generates no text may be a sound."""
    tokens = request.size // BYTES_PER_TOKEN
    return tokens if request.generates else min(tokens, MEDIA_TOKENS)


def _output_guess(flight: RequestLifecycle, heard: list[Leg]) -> int:
    """`max_tokens` is no bound on what was seen, since a request may ask for many answers."""
    request = flight.request
    if request.outlives_reply and request.generates and not (request.stream or flight.error):
        return request.max_output_tokens or UNSEEN_OUTPUT_TOKENS  # It may use them all, unseen.
    if request.generates and not (heard or flight.error or flight.sent_leg.progress.events):
        return min(request.max_output_tokens or UNSEEN_OUTPUT_TOKENS, UNSEEN_OUTPUT_TOKENS)
    return sum(max(leg.estimated_tokens, leg.progress.events) for leg in heard)
