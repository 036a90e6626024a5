"""Body fields by which one team could get ahead of another, or reach what another left behind."""

from hashlib import sha256

from warmroute.core import Refusal, Request
from warmroute.core.api.long_prompt import LongPrompt
from warmroute.core.api.team import Team
from warmroute.wire import media
from warmroute.wire.apis import Api
from warmroute.wire.body import REMOVED
from warmroute.wire.prompts import Fields

# A priority cannot be clamped: vLLM runs the lowest number first, TensorRT-LLM the highest, and
# SGLang either. SGLang's abort of one `rid` ends every request whose `rid` begins with it.
NOT_FOR_TEAMS = frozenset(
    {"priority", "routing_key", "agent_hierarchy", "rid", "conversation_id", "conversation_params"}
)
# Sessions of SGLang and of SageMaker's library, which anyone who has the id can use or close.
_REFUSED = frozenset({"session_params", "requestType"})
_PROMPT_FIELDS = frozenset({"messages", "input", "content_parts"})


def edits(fields: Fields, api: Api, team: Team, request: Request, salted: bool) -> Fields:
    """The fields to replace. Sets the request's salt to the one that the engine will get.

    Raises Refusal.
    """
    changes = _scoped_media(fields, api, team, request) if salted else {}
    if (holder := api.fields_in) and type(inner := fields.get(holder) or {}) is dict:
        edited = inner | _flat_edits(inner, team, request, salted)
        changes[holder] = {name: value for name, value in edited.items() if value is not REMOVED}
        return changes
    return changes | _flat_edits(fields, team, request, salted)


def _flat_edits(fields: Fields, team: Team, request: Request, salted: bool) -> Fields:
    for name in _REFUSED.intersection(fields):
        if fields[name] is not None:
            message = f"A team cannot use {name}, as the engine does not know whose a session is."
            raise Refusal(403, "session_not_allowed", message)
    changes: Fields = dict.fromkeys(NOT_FOR_TEAMS.intersection(fields), REMOVED)
    if type(session := fields.get("session_id")) is str and session:
        changes["session_id"] = team.scoped(session)
    if salted:
        changes["cache_salt"] = salt = _salt(team, fields.get("cache_salt"))
        request.cache_salt = salt if isinstance(salt, str) else team.cache_salt
    return changes


def _salt(team: Team, own: object) -> str | list[str]:
    """`own` is the client's salt. SGLang also takes a list, with one for each prompt."""
    if own is None:
        return team.cache_salt
    if type(own) is str:
        return _within(team, own)
    if type(own) is list and all(type(each) is str for each in own):
        return [_within(team, each) for each in own]
    raise Refusal(400, "invalid_cache_salt", "cache_salt must be a string.")


def _within(team: Team, name: str) -> str:
    """Hexadecimal, since vLLM limits a salt's length and its characters."""
    if not name:
        return team.cache_salt
    return sha256((team.cache_salt + name).encode("utf-8", "surrogatepass")).hexdigest()


def _scoped_media(fields: Fields, api: Api, team: Team, request: Request) -> Fields:
    """vLLM caches an image under the name that the client gives it, whatever the salt.

    Another team could use the image by that name, or store a different one under it.
    """
    changes: Fields = {}
    for name in _PROMPT_FIELDS.intersection(fields):
        if name == api.turns_field and LongPrompt in map(type, request.prompts):
            continue  # It was found to have none.
        for part in media.named(fields[name]):
            part["uuid"] = _within(team, part["uuid"])
            changes[name] = fields[name]
    match fields.get("features"):
        case {"mm_hashes": dict(by_kind)} as features:
            for kind, names in by_kind.items():
                if type(names) is list:
                    by_kind[kind] = [_within(team, str(name)) for name in names]
            changes["features"] = features
    return changes
