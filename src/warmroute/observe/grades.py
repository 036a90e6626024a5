"""One word for how a request went, by which requests are kept, counted and filtered."""

from typing import Literal

from warmroute.core.lifecycle.lifecycle import RequestLifecycle
from warmroute.observe import targets

# "stuck" is still open and already late. "abandoned" was late when its client left, and
# "cancelled" was not. "rejected" is the client's mistake, or its team's limit.
Grade = Literal["open", "stuck", "done", "slow", "failed", "abandoned", "cancelled", "rejected"]

# Without a target, a stream is late once it has gone this long with no first token. A guess at
# what a person in a chat puts up with.
LATE_WITHOUT_TARGET_SECONDS = 5.0


def grade(flight: RequestLifecycle, now: float) -> tuple[Grade, targets.Verdict | None]:
    """With its verdict, which a request without targets lacks. `now` matters while it is open."""
    error, is_open = flight.error, flight.ended_at is None
    if is_open and not flight.request.arrived_at:  # It is still being tokenised.
        return "open", None
    verdict = targets.verdict(flight, now)
    if error and error != "client_closed":
        return "rejected" if targets.is_clients_mistake(flight) else "failed", verdict
    is_late = verdict == "missed" if verdict else _is_late_without_target(flight, now)
    if is_open:
        return "stuck" if is_late else "open", verdict
    if error:
        return "abandoned" if is_late else "cancelled", verdict
    return "slow" if is_late else "done", verdict


def _is_late_without_target(flight: RequestLifecycle, now: float) -> bool:
    """A reply that comes whole may rightly take minutes, so only its wait in the router counts."""
    request, until = flight.request, flight.ended_at or now
    if until - request.arrived_at <= LATE_WITHOUT_TARGET_SECONDS:
        return False
    if request.ttft_target or not request.arrived_at:
        return False
    if request.stream:
        until = targets.first_token_at(flight) or until
    elif flight.attempts:
        until = flight.attempts[0][0].sent_at
    return until - request.arrived_at > LATE_WITHOUT_TARGET_SECONDS
