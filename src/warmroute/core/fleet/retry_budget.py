"""Keeps retries from multiplying an overload."""

from collections.abc import Sequence

from xxhash import xxh3_64

from warmroute.core.api.long_prompt import LongPrompt
from warmroute.core.api.records import Endpoint, Leg
from warmroute.core.api.request import Media, Request
from warmroute.core.api.shares import Shares
from warmroute.core.fleet.misses import is_failing
from warmroute.core.fleet.parties import party_of

# Retries on servers that are themselves failing: a burst of this many, and then one for this many
# new requests. Finagle and Envoy allow a fifth too.
BUDGET_BURST, REQUESTS_PER_RETRY = 20, 5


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

    def allow(self, failed: Leg, others: Sequence[Endpoint], now: float) -> Sequence[Endpoint]:
        """Those of `others` that a retry may go to.

        A server that has not just failed such requests costs nothing, so all the requests of a dead
        server can move at once. In an overload there is no such server for long.
        """
        party, payer = party_of(failed.cycle.request), _payer(failed.cycle.request)
        if sound := [each for each in others if not is_failing(each.health, party, now)]:
            return sound
        if failed.first_token_at is not None:  # A stream that had begun is no part of a flood.
            return others
        if others and self._debts.has_room(payer, REQUESTS_PER_RETRY):
            self._debts.add(payer, REQUESTS_PER_RETRY)
            return others
        return ()


def _payer(request: Request) -> str:
    team, adapter = party_of(request)
    return team or adapter or ""


def prompt_digest(request: Request) -> int:
    digest = xxh3_64(request.model.encode("utf-8", "surrogatepass"))
    for prompt in request.prompts:
        if type(prompt) is LongPrompt:
            digest.update(prompt.digest.to_bytes(8))
            continue
        for part in prompt:
            digest.update(part.digest if isinstance(part, Media) else part)
    return digest.intdigest()
