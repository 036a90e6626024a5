"""Whether a running background request can be stopped for others, unseen by its client.

One whose client has seen nothing is repeated later. A stream of text is continued, like one that
was cut. Anything else runs to its end.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from xxhash import xxh3_128_digest

from warmroute.core import Endpoint, Refusal
from warmroute.core.api.shares import SharedTable
from warmroute.front.response import BUFFERING, STREAMING, Response
from warmroute.front.resume import ANY_DEPTH, AskServer
from warmroute.front.routed import RoutedRequest
from warmroute.net.client import FetchError
from warmroute.wire import body, stopping
from warmroute.wire.apis import RESPONSES, Api
from warmroute.wire.engines import dialect_of
from warmroute.wire.transcript import CannotContinue

log = logging.getLogger(__name__)

# For each server. There is one for each model or adapter, and each set of template options.
MAX_REHEARSALS = 256

# Whether a continuation worked, or None if the server did not answer.
Rehearsal = asyncio.Task[bool | None]


class GivingWay:
    """For a transport that holds the connection. Its `drop` does the hanging up."""

    def __init__(self, routed: RoutedRequest, response: Response) -> None:
        self._routed, self._response = routed, response
        self._is_repeatable = routed.api.generates and not _may_have_acted(routed)
        self._has_begun = False
        # None if its stream cannot be stopped.
        self._rehearsal: Rehearsal | None = None
        routed.lifecycle.can_give_way = self._agree

    def reply_began(self, ask: AskServer) -> None:
        """Finds out now whether it could be continued, since that takes its server's answers."""
        had_begun, self._has_begun = self._has_begun, True
        if had_begun or not (resumption := self._response.resumption):
            return
        api, team = self._routed.api, self._routed.request.team
        with suppress(CannotContinue):
            stopping.check_exact(api, fields := resumption.fields())
            stand_in = stopping.stand_in(api, fields)
            self._rehearsal = _rehearsal_at(self._routed.leg.endpoint, team, api, stand_in, ask)

    def _agree(self) -> bool:
        """True commits it. The lifecycle then drops its legs, and sends it again later."""
        response, request = self._response, self._routed.request
        if not response.is_interruptible:
            return False
        if response.state is BUFFERING:
            return self._is_repeatable
        rehearsal, resumption = self._rehearsal, response.resumption
        if not (resumption and rehearsal and _passed(rehearsal)):
            return False
        try:
            if not resumption.step_aside(is_streaming=response.state is STREAMING):
                return False
        except CannotContinue:
            self._rehearsal = None
            return False
        response.await_rest()
        if _able_to_continue not in request.narrowers:
            request.narrowers += (_able_to_continue,)
        return True


def _may_have_acted(routed: RoutedRequest) -> bool:
    if routed.api is not RESPONSES:
        return False
    try:
        return stopping.may_have_acted(body.parse(routed.body.data, ANY_DEPTH))
    except Refusal:  # The body is passed on unread.
        return True


def _able_to_continue(servers: Sequence[Endpoint]) -> Sequence[Endpoint]:
    """In a mixed fleet, another engine would refuse to write the rest."""
    return [e for e in servers if dialect_of(e.metrics.engine).continues_streams] or servers


def _rehearsal_at(
    endpoint: Endpoint, team: str, api: Api, stand_in: bytes, ask: AskServer
) -> Rehearsal:
    """The outcome is kept until the server restarts."""
    if GivingWay not in endpoint.state:
        endpoint.state[GivingWay] = SharedTable(MAX_REHEARSALS)
    known: SharedTable[bytes, Rehearsal] = endpoint.state[GivingWay]
    found = known.entries.get(key := xxh3_128_digest(stand_in))
    if found is None or (found.done() and _outcome(found) is None):
        found = asyncio.create_task(_rehearse(endpoint, api, stand_in, ask))
        known.put(team, key, found)
    return found


async def _rehearse(endpoint: Endpoint, api: Api, stand_in: bytes, ask: AskServer) -> bool | None:
    try:
        rest = stopping.rehearsal(api, stand_in)
        rest.plan(*await ask(endpoint, True, rest, api.path))
    except FetchError:
        return None
    except CannotContinue:
        return False
    except Exception:  # It would otherwise surface in the timer that all waiting requests share.
        log.exception("trying out a continuation failed")
        return False
    return True


def _passed(rehearsal: Rehearsal) -> bool:
    return rehearsal.done() and bool(_outcome(rehearsal))


def _outcome(rehearsal: Rehearsal) -> bool | None:
    return None if rehearsal.cancelled() else rehearsal.result()
