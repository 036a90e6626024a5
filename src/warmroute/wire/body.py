"""Reads what routing needs from a request body. Validation is left to the engine."""

import gc
import json
from typing import Any

import msgspec

from warmroute.core import Refusal, Request
from warmroute.wire.apis import UNKNOWN, Api

# Fields that tell an engine which peer to contact. Only the router may set them.
PEER_FIELDS = frozenset(
    {
        "kv_transfer_params",
        "ec_transfer_params",
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
    }
)

_decode = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

Body = bytes | bytearray
Fields = dict[str, Any]


def read(body: Body, api: Api, request: Request, max_depth: int) -> Body:
    """Fill in `request`, and return the body to forward: the same object, if at all possible."""
    fields = _parse_if_json(body, max_depth) if api is UNKNOWN else parse(body, max_depth)
    describe(fields, api, request)
    return body if PEER_FIELDS.isdisjoint(fields) else _without_peers(body)


def describe(fields: Fields, api: Api, request: Request) -> None:
    get = fields.get
    if type(model := get("model")) is str:
        # A lone surrogate could not be written to a log or a page.
        request.model = model if model.isascii() else model.encode("utf-8", "replace").decode()
    if type(salt := get("cache_salt")) is str:
        request.cache_salt = salt
    request.stream = get("stream") is True
    limit = get("max_completion_tokens") or get("max_tokens") or get("max_output_tokens")
    if type(limit) is int and 0 < limit < 1 << 31:
        request.max_output_tokens = limit
    if api.read_prompts:
        request.prompts = api.read_prompts(fields)


def sanitize(body: Body, max_depth: int) -> Body:
    """For a body that routing does not read. It need not be JSON."""
    fields = _parse_if_json(body, max_depth)
    return body if PEER_FIELDS.isdisjoint(fields) else _without_peers(body)


def _parse_if_json(body: Body, max_depth: int) -> Fields:
    try:
        return parse(body, max_depth)
    except Refusal as refusal:
        if refusal.code == "json_too_deep":
            raise
        return {}


def parse(body: Body, max_depth: int) -> Fields:
    try:
        try:
            fields = _decode(body)
        except ValueError:
            # Engines use Python's parser, which also takes NaN, lone surrogates and a BOM.
            fields = json.loads(body)
    except RecursionError:
        raise _too_deep(max_depth) from None
    except ValueError as error:
        at = f" at character {error.pos}" if isinstance(error, json.JSONDecodeError) else ""
        raise Refusal(400, "invalid_json", f"The body is not valid JSON{at}.") from None
    if type(fields) is not dict:
        raise Refusal(400, "invalid_json", "The body must be a JSON object.")
    # The collector's traversal gives a whole level at once, with no Python step per value.
    level = [fields]
    for _ in range(max_depth):
        if not (level := gc.get_referents(*level)):
            return fields
    if any(type(value) in (dict, list) for value in level):
        raise _too_deep(max_depth)
    return fields


def _too_deep(max_depth: int) -> Refusal:
    return Refusal(400, "json_too_deep", f"The body nests deeper than {max_depth} levels.")


def raw_fields(body: Body) -> Fields:
    """An object's fields, left encoded so that they keep their digits and escapes. Else none."""
    try:
        return _decode_fields(body)
    except (ValueError, RecursionError):
        pass
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return {
        key.encode("utf-8", "replace").decode(): msgspec.Raw(json.dumps(value))
        for key, value in (fields.items() if type(fields) is dict else ())
    }


def with_model(body: Body, model: str) -> bytes:
    return msgspec.json.encode(raw_fields(body) | {"model": model})


def _without_peers(body: Body) -> bytes:
    return msgspec.json.encode({k: v for k, v in raw_fields(body).items() if k not in PEER_FIELDS})
