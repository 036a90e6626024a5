"""Stops a prompt that crashes servers, also when its client sends it again.

An engine that dies breaks its connections, or first answers 500 or an error event, as vLLM does.
So no reply tells a crash from a plain failure. Only the server's going down soon after does.
"""

from collections.abc import Sequence
from typing import NamedTuple

from warmroute.core.api.faults import Fault
from warmroute.core.api.records import Endpoint, Leg, Server
from warmroute.core.api.request import Refusal, Request
from warmroute.core.api.shares import SharedTable
from warmroute.core.fleet import misses, outliers
from warmroute.core.fleet.health import TICK_SECONDS
from warmroute.core.fleet.pools import peers_of
from warmroute.core.fleet.retry_budget import prompt_digest

# One crash under a request is chance. A second is not.
CRASHES_TO_STOP = 2
# vLLM exits within 5 s of its engine's death. Its failing health checks show that sooner.
DYING_SECONDS = 6.0
# Longer than clients' own retries and an engine's restart together.
QUARANTINE_SECONDS = 600.0
MAX_QUARANTINED, MAX_STRIKES_KEPT = 256, 8

_FAULTS_OF_A_CRASH = (Fault.BROKEN, Fault.SERVER_ERROR, Fault.ERROR_EVENT)

# A team and a prompt's digest. The cause may lie in a parameter, which other teams do not send.
Key = tuple[str, int]


class Strike(NamedTuple):
    """A failure that may have been a crash."""

    endpoint: Endpoint
    sent_at: float
    failed_at: float
    # Nothing was known against the server when the request was sent.
    was_sound: bool

    @property
    def died_at(self) -> float | None:
        # A death has the time of the tick before it.
        first, last = self.sent_at - TICK_SECONDS, self.failed_at + DYING_SECONDS
        return next((at for at in self.endpoint.health.deaths if first <= at <= last), None)

    def may_be_dying(self, now: float) -> bool:
        has_answered = self.endpoint.health.answered_at > self.failed_at
        is_open = self.died_at is None and now < self.failed_at + DYING_SECONDS
        return is_open and self.was_sound and not has_answered


def strike_of(leg: Leg, fault: Fault, healthy: Sequence[Endpoint], now: float) -> Strike | None:
    """A crash fails the server's other requests too, perhaps first, so those say nothing."""
    if fault not in _FAULTS_OF_A_CRASH or leg.first_token_at is not None:
        return None
    endpoint, sent_at = leg.endpoint, leg.sent_at
    had_missed = misses.had_missed(endpoint.health, leg.cycle.request.team, sent_at)
    was_doubted = had_missed or outliers.had_failed(endpoint, peers_of(endpoint, healthy), sent_at)
    return Strike(endpoint, sent_at, now, not was_doubted)


def key_of(request: Request) -> Key | None:
    return (request.team, prompt_digest(request)) if request.prompts else None


def must_stop(strikes: Sequence[Strike]) -> bool:
    """For one request's retries, which cannot wait to see whether the servers die."""
    counted = sum(strike.was_sound or strike.died_at is not None for strike in strikes)
    return counted >= CRASHES_TO_STOP


class Quarantine:
    def __init__(self) -> None:
        # The strikes of prompts that got no answer, oldest first.
        self._table = SharedTable[Key | None, Sequence[Strike]](MAX_QUARANTINED)
        self.suspects = self._table.entries

    def add(self, key: Key, strikes: Sequence[Strike], now: float) -> None:
        kept = [strike for strike in self.suspects.get(key, ()) if _still_counts(strike, now)]
        self._table.put(key[0], key, [*kept, *strikes][-MAX_STRIKES_KEPT:])

    def clear(self, key: Key) -> None:
        """A server has begun to answer it."""
        self._table.pop(key)

    def check(self, request: Request, now: float) -> None:
        """Raises Refusal if servers have really died under its prompt."""
        for key, strikes in list(self.suspects.items()):
            if not any(_still_counts(strike, now) for strike in strikes):
                self._table.pop(key)
        crashes = len(_crashes(self.suspects.get(key_of(request), ())))
        if crashes >= CRASHES_TO_STOP:
            message = f"This prompt has crashed {crashes} model servers, so it is refused."
            raise Refusal(422, "crashes_servers", message)

    def confine(
        self, key: Key | None, candidates: Sequence[Endpoint], now: float
    ) -> Sequence[Endpoint]:
        """Until it is known whether they died, it may go only to the servers that it failed on.

        It can do no more harm there. Raises Refusal if none of them is in service.
        """
        strikes = self.suspects.get(key, ())
        dying = {strike.endpoint.server for strike in strikes if strike.may_be_dying(now)}
        if len(dying) + len(_crashes(strikes)) < CRASHES_TO_STOP:
            return candidates
        if allowed := [endpoint for endpoint in candidates if endpoint.server in dying]:
            return allowed
        message = "This prompt may have crashed model servers. Try again in a few seconds."
        raise Refusal(503, "backend_failed", message)


def _crashes(strikes: Sequence[Strike]) -> set[tuple[Server, float]]:
    """A dying server may fail a prompt several times."""
    deaths = ((strike.endpoint.server, strike.died_at) for strike in strikes)
    return {(server, at) for server, at in deaths if at is not None}


def _still_counts(strike: Strike, now: float) -> bool:
    seconds = DYING_SECONDS if strike.died_at is None else QUARANTINE_SECONDS
    return now < strike.failed_at + seconds
