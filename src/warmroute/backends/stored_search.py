"""Asks the servers which of them has a stored response or video whose id does not say."""

import asyncio
from collections.abc import Iterator, Mapping

from warmroute.core import Endpoint, Request
from warmroute.core.fleet.pools import stages
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.net.client import FetchError, Origin, fetch

# For one request, so that a made-up id cannot open a connection to every server at once.
ASKED_AT_ONCE = 8
_CREDENTIALS = (b"authorization", b"x-api-key")


class StoredSearch:
    def __init__(
        self, dispatcher: Dispatcher, origins: Mapping[Endpoint, Origin], timeout: float
    ) -> None:
        self._dispatcher, self._origins, self._timeout = dispatcher, origins, timeout

    async def find(self, request: Request) -> Endpoint | None:
        """If none has it, any server can give the client its 404."""
        servers = {e.server: e for e in self._dispatcher.fleet.healthy}
        unasked = (endpoint for endpoint in servers.values() if "decode" in stages(endpoint))
        askers = [asyncio.create_task(self._ask(request, unasked)) for _ in range(ASKED_AT_ONCE)]
        try:
            for asker in asyncio.as_completed(askers):
                if endpoint := await asker:
                    return endpoint
            return None
        finally:
            for each in askers:
                each.cancel()

    async def _ask(self, request: Request, unasked: Iterator[Endpoint]) -> Endpoint | None:
        given, path = request.headers, request.stored_path.encode()
        lines = b"".join(b"%b: %b\r\n" % (n, given[n]) for n in _CREDENTIALS if n in given)
        for endpoint in unasked:
            if origin := self._origins.get(endpoint):
                try:
                    status, _ = await fetch(origin, path, lines, self._timeout)
                except FetchError:
                    continue
                if status == 200:
                    return endpoint
        return None
