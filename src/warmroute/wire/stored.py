"""What a request's body says about stored responses, and about work that outlives its reply."""

from warmroute.core import Refusal, Request
from warmroute.core.api.request import BYTES_PER_TOKEN
from warmroute.wire import prompts, sessions, stored_ids
from warmroute.wire.apis import RESPONSES, SGLANG_GENERATE, Api
from warmroute.wire.prompts import Fields
from warmroute.wire.stored_ids import StoredId


def note(fields: Fields, api: Api, request: Request) -> None:
    """Fills in `request`, which already has its team. Raises Refusal."""
    if api is RESPONSES:
        # The engines store a response under this id, in place of any that has it.
        is_named = "request_id" in fields and fields["request_id"] is not None
        if is_named and request.team:
            message = "With a team's key, the router chooses a response's id. Leave out request_id."
            raise Refusal(400, "request_id_not_allowed", message)
        request.needs_stored_id = bool(fields) and not is_named and fields.get("store") is not False
    elif api.stores:
        request.outlives_reply = True
    if api.generates and _asks_for_background(fields, api):
        request.outlives_reply = True
    name = fields.get("previous_response_id")
    if name and (request.team or api.path.startswith(RESPONSES.path)):
        found = stored_ids.read_response(name, request.team) if stored_ids.is_safe(name) else None
        refer_to(request, RESPONSES.path, name, found)
        request.preamble_tokens = sum(map(len, prompts.preamble(fields))) // BYTES_PER_TOKEN
        if found:
            request.chain, request.chain_version = found.chain, found.chain_version
            request.session = request.session or sessions.of_chain(request)


def refer_to(request: Request, collection: str, name: object, found: StoredId | None) -> None:
    """`found` is what the id `name` says, if a router made it for this team. Raises Refusal."""
    if found:
        request.stored_path, request.stored_on = f"{collection}/{found.engine_id}", found.server
    elif request.team:
        raise Refusal(404, "not_found", "This team has stored nothing under that id.")
    elif stored_ids.is_safe(name):
        request.stored_path = f"{collection}/{name}"


def _asks_for_background(fields: Fields, api: Api) -> bool:
    """SGLang's own routes have the field too: they then go on after the client has hung up."""
    if api is not RESPONSES and api.parser != SGLANG_GENERATE.parser:
        return False
    options = fields.get(api.fields_in) if api.fields_in else fields
    # The engines also take 1, "true" and "yes".
    return type(options) is dict and bool(options.get("background"))
