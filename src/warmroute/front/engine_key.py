"""For a router without keys of its own, whose clients bring the engines' key.

The engines cannot check that key for what the router does itself, and vLLM asks for it only on
some of its routes. The router must not open what the key was meant to close.
"""

import secrets
from collections.abc import Mapping, Sequence

from warmroute.config.settings import Settings
from warmroute.core import Endpoint, Refusal, Request
from warmroute.core.fleet.fleet import Fleet
from warmroute.front.keys import wrong_key
from warmroute.wire import apis
from warmroute.wire.engines import dialect_at


class EngineKey:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self._fleet = fleet
        self._key = settings.backend_key.encode()
        # The paths on which vLLM does not ask for it.
        self.unguarded = apis.unguarded(settings.allow_route)
        # False in a sidecar, whose gateway has let the request in and may hold the key.
        self.closes_routes = True

    def check(self, given: Mapping[bytes, bytes]) -> None:
        """Before the router uses the key for a client. Raises Refusal, unless servers are open."""
        if self._key and not self._is_offered(given):
            answers = {server.needs_key for server in self._fleet.endpoints.values()}
            if True in answers or False not in answers:
                raise wrong_key()

    def guard(self, request: Request) -> None:
        """For a request on one of `unguarded`. Raises Refusal."""
        if self._key and not self._is_offered(request.headers):
            raise wrong_key()
        if not self._key and self.closes_routes:
            request.narrowers += (_without_key,)

    def _is_offered(self, given: Mapping[bytes, bytes]) -> bool:
        offered = given.get(b"authorization", b"").partition(b" ")[2].strip()
        return secrets.compare_digest(offered, self._key)


def _without_key(servers: Sequence[Endpoint]) -> Sequence[Endpoint]:
    if found := [e for e in servers if e.needs_key is False or dialect_at(e).guards_every_route]:
        return found
    if not any(server.needs_key for server in servers):
        message = "No server has said yet whether it needs an API key."
        raise Refusal(503, "no_endpoints", message, "rejected-no-endpoints")
    message = (
        "The servers need an API key, and do not check it on this route. "
        "Give the router that key with --backend-key-file, so that it can check it."
    )
    raise Refusal(401, "invalid_api_key", message)
