"""Narrows a request's servers to those on which it can run at all."""

from collections.abc import Container, Sequence
from functools import lru_cache
from hashlib import sha256

from warmroute.core.adapters import Controller
from warmroute.core.api.records import Endpoint, Server
from warmroute.core.api.request import (
    MAX_NAME_CHARS,
    Refusal,
    Request,
    model_not_found,
    model_unavailable,
)
from warmroute.core.fleet.fleet import Fleet
from warmroute.core.fleet.pools import stages


def narrow(
    fleet: Fleet, adapters: Controller | None, request: Request, outgrown_tokens: float, now: float
) -> Sequence[Endpoint]:
    """The healthy servers for the request, never empty. Raises Refusal.

    `outgrown_tokens` is the largest context limit that an engine has found too short for it.
    """
    found = fleet.candidates(request.model)
    if request.subset is not None:
        found = _in_subset(request.subset, found)
    found = honouring(fleet, request, found)
    for narrower in request.narrowers:
        if len(kept := narrower(found)) < len(found):
            found = kept
    if request.catalog_name and adapters:
        found = adapters.eligible(request, found, now)
    if request.stored_path and (server := holder(fleet, request)):
        return only(server, found)
    if request.split_obstacle and not request.decoders_prefill:
        found = whole(request, found)
    limits = fleet.context_limits
    return limits.narrow(request, found, outgrown_tokens) if limits.uneven else found


def _in_subset(subset: Container[str], candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
    if allowed := [e for e in candidates if e.address in subset or e.host.strip("[]") in subset]:
        return allowed
    message = "No healthy server is in the gateway's subset."
    raise Refusal(503, "no_endpoints", message, "rejected-no-endpoints")


def honouring(fleet: Fleet, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
    """Those that would not answer with other weights than it names. Raises Refusal."""
    honours, model = fleet.honours, request.model
    names_adapter = request.adapter or request.adapter_field_names
    is_plain = not model or (fleet.servers_list(model) and not fleet.has_unread_lists)
    if honours is None or (is_plain and not names_adapter):
        return candidates
    if len(request.adapter) > MAX_NAME_CHARS and not fleet.lists(request.adapter):
        # Plugins remember the adapters that were sent to a server, by name.
        raise model_not_found(request.client_model or model)
    has_lists = fleet.has_lists
    if found := [each for each in candidates if honours(each, request, has_lists)]:
        return found
    asked, name = request.client_model or model, request.adapter or model
    listing = [each for each in fleet.endpoints.values() if name in (each.models or ())]
    if fleet.has_left(model) or any(honours(each, request, has_lists) for each in listing):
        raise model_unavailable(asked)
    if any(each.models is None and each.needs_key for each in candidates):
        message = (
            "The router cannot tell which server has this model, since a list of models needs "
            "a key. Give the router that key with --backend-key-file."
        )
        raise Refusal(503, "model_unavailable", message, "rejected-no-endpoints")
    if not (request.adapter_field_names or fleet.lists(request.adapter)):
        raise model_not_found(asked)
    message = "No server of this model would apply the request's adapter on this route."
    raise Refusal(400, "adapter_not_supported", message)


@lru_cache(maxsize=1 << 14)  # More than any fleet has servers.
def tag(server_id: str) -> str:
    """Stands for a server in an id that a client gets. It is the same in every router."""
    return sha256(server_id.encode()).hexdigest()[:12]


def holder(fleet: Fleet, request: Request) -> Server | None:
    """The server with what the request refers to. None if it is unknown or has left the fleet."""
    servers = (endpoint.server for endpoint in fleet.endpoints.values())
    return next((server for server in servers if tag(server.id) == request.stored_on), None)


def only(server: Server, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
    """For a `holder`. Raises Refusal."""
    if ranks := [endpoint for endpoint in candidates if endpoint.server is server]:
        return ranks
    if server.healthy:
        message = "The server that has stored this response cannot serve this request's model."
        raise Refusal(409, "stored_elsewhere", message)
    message = "The server that has stored this response is not in service."
    raise Refusal(503, "stored_unavailable", message)


def whole(request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
    """For a request that cannot be split, where decode servers cannot compute a prompt."""
    if all("decode" in stages(each) for each in candidates):  # This fleet splits nothing.
        return candidates
    if found := [each for each in candidates if stages(each) >= {"prefill", "decode"}]:
        return found
    raise cannot_split(request)


def cannot_split(request: Request) -> Refusal:
    message = (
        f"Because of {request.split_obstacle}, this request cannot be split between a prefill "
        "and a decode server, and no server here runs both."
    )
    return Refusal(400, "cannot_split", message)
