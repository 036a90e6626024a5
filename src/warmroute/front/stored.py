"""Gives stored responses and videos their ids, and finds them again by those ids.

`wire/stored_ids.py` says what an id holds, and why only one team can use it.
"""

import asyncio
import secrets
from types import MappingProxyType
from typing import NamedTuple

from warmroute.backends.stored_search import StoredSearch
from warmroute.core import Refusal, Request
from warmroute.core.api.records import Server
from warmroute.core.api.team import Team
from warmroute.core.scheduling import candidates
from warmroute.front.keys import Keys
from warmroute.wire import apis, sessions, stored, stored_ids
from warmroute.wire.apis import RESPONSES, Api
from warmroute.wire.body import Body, edited
from warmroute.wire.reply_edits import Renames, replacing
from warmroute.wire.stored_ids import StoredId


class Naming(NamedTuple):
    """What changes in a request about something stored, and in its reply."""

    # For the engine, if it is not the client's.
    target: bytes = b""
    renames: Renames = MappingProxyType({})
    # Set if the reply tells of a new video.
    video_secret: bytes | None = None

    def in_reply(self, server: Server, asked: str) -> Renames:
        """`asked` is the client's name for the model, if the engine was given another."""
        if (secret := self.video_secret) is None:
            return self.renames
        tag = candidates.tag(server.id)
        return {"id": lambda name: stored_ids.for_video(StoredId(name, tag, asked), secret)}


NO_NAMING = Naming()


def with_new_id(body: Body, request: Request, server: Server | None, asked: str) -> Body:
    """For each attempt at a response. `server` is None if a gateway may choose another."""
    tag, nonce = (
        candidates.tag(server.id) if server else "",
        secrets.token_bytes(stored_ids.NONCE_BYTES),
    )
    name = stored_ids.for_response(request, nonce, tag, asked)
    return edited(body, {"request_id": name})


class StoredObjects:
    def __init__(self, search: StoredSearch, keys: Keys | None, backend_key: str) -> None:
        self._search, self._keys, self._backend_key = search, keys, backend_key.encode()

    def read(self, api: Api, target: bytes, request: Request, team: Team) -> Naming:
        """Call it once the body has been read. Raises Refusal."""
        if api.stores and api is not RESPONSES:
            return Naming(video_secret=self._secret(team.key_digest if team.name else b""))
        if request.needs_stored_id and not request.chain:
            _open_chain(request)
        if "{id}" not in api.path:
            return NO_NAMING
        collection, _, name = apis.stored_at(api, target).rpartition("/")
        if collection == RESPONSES.path:
            found = stored_ids.read_response(name, team.name)
        else:
            digests = self._keys.digests_of(team.name) if self._keys and team.name else [b""]
            found = stored_ids.read_video(name, map(self._secret, digests))
        stored.refer_to(request, collection, name, found)
        return _naming(api, target, name, found) if found else NO_NAMING

    async def find(self, request: Request, after: asyncio.Task[None] | None) -> None:
        """For an id that names none of the fleet's servers."""
        if after:
            await after
        if endpoint := await self._search.find(request):
            request.stored_on = candidates.tag(endpoint.server.id)

    def _secret(self, key_digest: bytes) -> bytes:
        """No team knows the backend key, so even the engine's id is of no use to another team."""
        if key_digest and not self._backend_key:
            message = (
                "Without a secret of its own, the router cannot keep teams' videos apart. "
                "Give it a backend key: any long random text, if the servers need none."
            )
            raise Refusal(403, "video_not_private", message)
        return key_digest + self._backend_key if key_digest else b""


def _open_chain(request: Request) -> None:
    """After any rewrite, which must go by the prompt, in case the client resends its history."""
    request.chain = secrets.token_bytes(stored_ids.CHAIN_BYTES)
    if not request.session:
        request.session, request.session_is_provisional = sessions.of_chain(request), True


def _naming(api: Api, target: bytes, name: str, found: StoredId) -> Naming:
    renames = {}
    if not api.raw_reply:
        if found.engine_id != name:
            renames["id"] = replacing(found.engine_id, name)
        if found.model:
            renames["model"] = lambda _: found.model
    return Naming(target.replace(name.encode(), found.engine_id.encode(), 1), renames)
