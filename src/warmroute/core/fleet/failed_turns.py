"""Keeps a client's own retry away from the server that has just failed it.

That server has the prompt cached, so any policy would choose it again, and one failure does not
take a server out of service.
"""

from collections.abc import Iterable, Sequence

from warmroute.core.api.records import Endpoint
from warmroute.core.api.request import Request
from warmroute.core.api.shares import SharedTable
from warmroute.core.fleet.pools import is_covered
from warmroute.core.fleet.retry_budget import prompt_digest

# Longer than the longest wait between two tries of the official clients, which is about 32 s.
REMEMBER_SECONDS = 60.0
MAX_REMEMBERED = 4096

# A team, and a prompt's digest or a session's name.
Key = tuple[str, int | str]


def keys_of(request: Request, knows_who_hung_up: bool = False) -> tuple[Key, ...]:
    """The session's, since Codex retries with what it got added to the prompt.

    The prompt's is needed without a session, and for failures that are not certain.
    """
    is_named = request.session and not request.session_is_provisional
    keys: tuple[Key, ...] = ((request.team, request.session),) if is_named else ()
    if request.prompts and not (is_named and knows_who_hung_up):
        keys = ((request.team, prompt_digest(request)), *keys)
    return keys


class FailedTurns:
    def __init__(self) -> None:
        # Until when, and the ids of the servers.
        self._table = SharedTable[Key, tuple[float, frozenset[str]]](MAX_REMEMBERED)
        self.recent = self._table.entries

    def add(
        self, keys: Iterable[Key], server_ids: frozenset[str], now: float, is_certain: bool
    ) -> None:
        """If the client may just have hung up, only the very same prompt counts as a retry."""
        for key in keys:
            if is_certain or isinstance(key[1], int):
                self._table.put(key[0], key, (now + REMEMBER_SECONDS, server_ids))
        while self.recent:
            oldest, (until, _) = next(iter(self.recent.items()))
            if until > now:
                break
            self._table.pop(oldest)

    def take(self, keys: Iterable[Key], now: float) -> frozenset[str]:
        """The servers that failed this request's earlier tries. They are then forgotten."""
        found = filter(None, map(self._table.pop, keys))
        return frozenset(name for until, server_ids in found if until > now for name in server_ids)


def elsewhere(server_ids: frozenset[str], candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
    """Without those servers, as far as others can do their work."""
    others = [endpoint for endpoint in candidates if endpoint.server.id not in server_ids]
    if not others:
        return candidates
    return [e for e in candidates if e.server.id not in server_ids or not is_covered(e, others)]
