"""What "on target" means. The metrics and the dashboard both ask here."""

import math
from typing import Literal

from warmroute.core import Outcome
from warmroute.core.lifecycle.lifecycle import RequestLifecycle

Verdict = Literal["met", "missed"]

# Statuses below 500 with which a server admits that it could not cope.
_OVERLOADED = ("408", "429")


def verdict(flight: RequestLifecycle, now: float) -> Verdict | None:
    """How a request did against its latency targets. `now` matters only while it is open.

    It missed if it was late, failed, or was refused for overload. One that is still open has
    missed once it can no longer be on time. None means that it does not count: it has no target,
    the mistake was the client's, the client left in time, or it is too early to say.
    """
    request = flight.request
    if not (request.ttft_target or request.tpot_target) or not request.runs_model:
        return None
    if flight.ended_at is None:
        late = _is_late(flight, now, request.max_output_tokens or math.inf)
        return "missed" if late else None
    if flight.error == "client_closed":
        return "missed" if _gave_up_late(flight, flight.ended_at) else None
    if flight.error:
        return None if is_clients_mistake(flight) else "missed"
    if flight.leg is None or flight.leg.outcome is not Outcome.DONE:
        return None  # Nobody saw the reply.
    return "missed" if _is_late(flight, flight.ended_at, _tokens(flight) or math.inf) else "met"


def _is_late(flight: RequestLifecycle, until: float, tokens: float) -> bool:
    """Whether a reply of so many tokens that ends at `until` is certain to have missed a target."""
    request, first_at = flight.request, first_token_at(flight)
    ttft_target = request.ttft_target or math.inf
    decoding = request.tpot_target * (tokens - 1) if request.tpot_target else math.inf
    if first_at is not None:
        return first_at - request.arrived_at > ttft_target or 0 < decoding < until - first_at
    if request.stream or not request.generates or not flight.attempts:
        return until - request.arrived_at > ttft_target
    # A reply that comes whole shows only how long the router kept it, and how long it took in all.
    held = flight.attempts[0][0].sent_at - request.arrived_at
    return held > ttft_target or until - request.arrived_at > ttft_target + decoding


def _gave_up_late(flight: RequestLifecycle, at: float) -> bool:
    """The client had nothing when its first token was due, or its stream had fallen behind."""
    request = flight.request
    if first_token_at(flight) is None:
        return 0 < request.ttft_target < at - request.arrived_at
    return _is_late(flight, at, max(_tokens(flight), 1) + 1)


def is_clients_mistake(flight: RequestLifecycle) -> bool:
    """The error is a refusal's code, or the status that a server gave."""
    error, leg = flight.error, flight.leg
    if not error.isdigit():
        return flight.refused_for_client
    lost_its_model = error == "404" and leg is not None and leg.fault is not None
    return error.startswith("4") and error not in _OVERLOADED and not lost_its_model


def first_token_at(flight: RequestLifecycle) -> float | None:
    """A stream that was continued began on an earlier server."""
    for legs in flight.attempts:
        if legs[0].first_token_at is not None:
            return legs[0].first_token_at
    return None


def _tokens(flight: RequestLifecycle) -> int:
    leg = flight.sent_leg
    if len(flight.attempts) == 1:
        return leg.output_tokens
    return max(leg.output_tokens, sum(legs[0].progress.events for legs in flight.attempts))
