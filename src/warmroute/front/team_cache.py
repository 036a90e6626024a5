"""Keeps each team's prefix cache to itself.

From `cached_tokens`, or from the time to the first token, a team could otherwise tell what another
has sent. A request carries its team's salt, and goes only to servers that will use it.
"""

from collections.abc import Sequence
from functools import cache, partial

from warmroute.core import Endpoint, Refusal, Request
from warmroute.core.api.team import Team
from warmroute.wire import apis, prompts, team_fields
from warmroute.wire.apis import Api
from warmroute.wire.body import Fields
from warmroute.wire.engines import DIALECTS, dialect_at


def separate(team: Team, api: Api, request: Request, fields: Fields) -> Fields:
    """Gives the fields of the body to replace. Raises Refusal."""
    if not fields:  # No engine runs such a body.
        return {}
    private = api.read_prompts is not None and not team.shares_cache_of(fields.get("model"))
    has_text = api.read_prompts is not prompts.uncached
    if private and has_text:
        request.narrowers += (partial(_salting, _handled_as(api, fields)),)
    elif private and api.name == "audio":
        request.narrowers += (partial(_not_caching, api.path),)
    return team_fields.edits(fields, api, team, request, salted=private and has_text)


def would_be_shared(cause: str) -> Refusal:
    message = (
        f"{cause}, so this team would share its prefix cache with others. "
        "To allow that, set shareCache for the team in the teams file."
    )
    return Refusal(403, "cache_not_private", message)


def _handled_as(api: Api, fields: Fields) -> str:
    """The route whose handler gets the request. SageMaker's one route leads to several."""
    if api.path != "/invocations":
        return api.path
    return apis.CHAT.path if "messages" in fields or "prompt" in fields else "/v1/embeddings"


def _salting(path: str, servers: Sequence[Endpoint]) -> Sequence[Endpoint]:
    known = _salting_engines(path)  # It settles most servers without a call for each.
    found = [
        e
        for e in servers
        if e.metrics.engine in known or _takes_salt(e, path) or e.metrics.caches_prefixes is False
    ]
    if not found:
        raise would_be_shared(f"This model's engine is not known to use a cache salt on {path}")
    return found


@cache
def _salting_engines(path: str) -> frozenset[str]:
    return frozenset(name for name, dialect in DIALECTS.items() if path in dialect.salted_routes)


def _takes_salt(server: Endpoint, path: str) -> bool:
    """An unknown engine may accept the field and ignore it."""
    return path in dialect_at(server).salted_routes


def _not_caching(path: str, servers: Sequence[Endpoint]) -> Sequence[Endpoint]:
    """No engine takes a salt with sound. Most speech models, such as Whisper, need none."""
    if found := [e for e in servers if not e.metrics.caches_prefixes]:
        return found
    raise would_be_shared(f"This model's engine caches prompts and takes no cache salt on {path}")
