"""Keeps retries from doing harm: they must not multiply an overload, or spread a crash."""

from collections.abc import Sequence

from xxhash import xxh3_64

from warmroute.core.api.records import Endpoint
from warmroute.core.api.request import Media, Refusal, Request
from warmroute.core.api.shares import Shares
from warmroute.core.fleet.misses import is_failing
from warmroute.core.fleet.parties import party_of

# Retries on servers that are themselves failing: a burst of this many, and then one for this many
# new requests. Finagle and Envoy allow a fifth too.
BUDGET_BURST, REQUESTS_PER_RETRY = 20, 5
# One crash under a request is chance. A second is not.
CRASHES_TO_STOP = 2
# Longer than clients' own retries and an engine's restart together.
QUARANTINE_SECONDS = 600.0
MAX_QUARANTINED = 256


class RetryBudget:
    """Teams share it. Without teams, adapters do."""

    def __init__(self) -> None:
        # The new requests that each has yet to send, to pay for its retries.
        self._debts = Shares(BUDGET_BURST * REQUESTS_PER_RETRY)

    def earn(self, request: Request) -> None:
        """A request pays its own team's debt first."""
        if (debts := self._debts).used:
            payer = _payer(request)
            debts.add(payer if payer in debts.held else debts.who_gives_way(payer), -1)

    def allow(self, request: Request, others: Sequence[Endpoint], now: float) -> Sequence[Endpoint]:
        """Those of `others` that a retry may go to.

        A server that has not just failed such requests costs nothing, so all the requests of a dead
        server can move at once. In an overload there is no such server for long.
        """
        party, payer = party_of(request), _payer(request)
        if sound := [each for each in others if not is_failing(each.health, party, now)]:
            return sound
        if others and self._debts.has_room(payer, REQUESTS_PER_RETRY):
            self._debts.add(payer, REQUESTS_PER_RETRY)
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


def _payer(request: Request) -> str:
    team, adapter = party_of(request)
    return team or adapter or ""


def prompt_digest(request: Request) -> int:
    digest = xxh3_64(request.model.encode("utf-8", "surrogatepass"))
    for prompt in request.prompts:
        for part in prompt:
            digest.update(part.digest if isinstance(part, Media) else part)
    return digest.intdigest()
