"""Keeps retries from doing harm: they must not multiply an overload, or spread a crash."""

from collections.abc import Sequence

from xxhash import xxh3_64

from warmroute.core.api.records import Endpoint
from warmroute.core.api.request import Media, Refusal, Request

# Retries on servers that are themselves failing: a burst of this many, and then this many for
# each new request. Finagle and Envoy allow a fifth too.
BUDGET_BURST, BUDGET_PER_REQUEST = 20.0, 0.2
# A server that has been left alone since its last failure may well have recovered.
FAILING_SECONDS = 2.0
# One crash under a request is chance. A second is not.
CRASHES_TO_STOP = 2
# Longer than clients' own retries and an engine's restart together.
QUARANTINE_SECONDS = 600.0
MAX_QUARANTINED = 256


class RetryBudget:
    def __init__(self) -> None:
        self._left = BUDGET_BURST

    def earn(self) -> None:
        if self._left < BUDGET_BURST:
            self._left += BUDGET_PER_REQUEST

    def allow(self, others: Sequence[Endpoint], now: float) -> Sequence[Endpoint]:
        """Those of `others` that a retry may go to.

        A server whose last reply was an answer costs nothing, so all the requests of a dead server
        can move at once. In an overload there is no such server for long.
        """
        if sound := [each for each in others if not _is_failing(each, now)]:
            return sound
        if others and self._left >= 1:
            self._left -= 1
            return others
        return ()


class Quarantine:
    """Remembers prompts under which servers crashed, because clients send them again."""

    def __init__(self) -> None:
        # By digest: until when, and each server with its count of restarts before the crash.
        self.suspects: dict[int, tuple[float, Sequence[tuple[Endpoint, int]]]] = {}

    def add(self, request: Request, crashes: Sequence[tuple[Endpoint, int]], now: float) -> None:
        if request.prompts:
            self.suspects[prompt_digest(request)] = now + QUARANTINE_SECONDS, crashes
        if len(self.suspects) > MAX_QUARANTINED:
            del self.suspects[next(iter(self.suspects))]

    def check(self, request: Request, now: float) -> None:
        """Raises Refusal if the servers that it broke off on have really restarted since."""
        self.suspects = {key: entry for key, entry in self.suspects.items() if entry[0] > now}
        _, crashes = self.suspects.get(prompt_digest(request), (now, ()))
        if crashes and all(endpoint.resets > before for endpoint, before in crashes):
            message = f"This prompt has crashed {len(crashes)} model servers, so it is refused."
            raise Refusal(422, "crashes_servers", message)


def _is_failing(endpoint: Endpoint, now: float) -> bool:
    health_state = endpoint.health
    return health_state.misses_in_a_row > 0 and now - health_state.missed_at < FAILING_SECONDS


def prompt_digest(request: Request) -> int:
    digest = xxh3_64(request.model.encode("utf-8", "surrogatepass"))
    for prompt in request.prompts:
        for part in prompt:
            digest.update(part.digest if isinstance(part, Media) else part)
    return digest.intdigest()
