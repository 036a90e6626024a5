"""Reads what routing needs from a request body. Validation is left to the engine."""

import gc
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from warmroute.core import Refusal, Request
from warmroute.core.api.request import Prompt
from warmroute.wire import (
    engines,
    forms,
    peer_fields,
    sessions,
    splitting,
    stored,
    stream_interval,
    system_messages,
    turns,
)
from warmroute.wire.apis import MESSAGES, UNKNOWN, Api
from warmroute.wire.splitting import Rules

_decode = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

Body = bytes | bytearray
Fields = dict[str, Any]
# It sees a body's fields, and gives those to replace. It may raise Refusal.
Check = Callable[[Fields], Fields] | None
# It takes members that are only to be added to the body's end, and sees to that itself.
Extend = Callable[[bytes], None] | None
# As the new value of a field, it takes the field out.
REMOVED = object()


class Decoded(NamedTuple):
    fields: Fields
    prompts: list[Prompt]


def read(
    body: Body,
    api: Api,
    request: Request,
    max_depth: int,
    rules: Rules = splitting.in_vllm,
    check: Check = None,
    decoded: Decoded | None = None,
    extend: Extend = None,
) -> Body:
    """Fill in `request`, and return the body to forward: the same object, if at all possible."""
    prompts = None
    if decoded:
        fields, prompts = decoded
    elif api.takes_form and forms.is_form(body):
        fields = _read_form(body, api, request)
    else:
        fields = _parse_if_json(body, max_depth) if api is UNKNOWN else parse(body, max_depth)
    describe(fields, api, request, prompts)
    _note_ties(fields, api, request, rules)
    return _cleaned(body, fields, api, check, extend)


def describe(
    fields: Fields, api: Api, request: Request, prompts: list[Prompt] | None = None
) -> None:
    get = fields.get
    if type(model := get("model")) is str:
        # A lone surrogate could not be written to a log or a page.
        request.model = model if model.isascii() else model.encode("utf-8", "replace").decode()
    inner = get(api.fields_in) if api.fields_in else None
    options = inner if type(inner) is dict and "lora_path" in inner else fields
    if "lora_path" in options or "lora_request" in options:
        request.adapter_field = _adapter_field(options)
        request.adapter_field_names = _adapter_field_names(options)
        request.has_lora_request = options.get("lora_request") is not None
    if type(salt := get("cache_salt")) is str:
        request.cache_salt = salt
    request.stream = get("stream") is True
    if "stream_options" in fields:
        request.stream_options = fields["stream_options"]
    limit = get("max_completion_tokens") or get("max_tokens") or get("max_output_tokens")
    if api.sampling_field and type(sampling := get(api.sampling_field)) is dict:
        limit = sampling.get(api.max_tokens_field)
    if type(limit) is int and 0 < limit < 1 << 31:
        request.max_output_tokens = limit
    if api.read_prompts:
        request.prompts = prompts or api.read_prompts(fields)
    if request.stream and len(request.prompts) == 1:
        request.may_batch_events = stream_interval.may_set(fields)
    if api is MESSAGES:
        request.billing_hash = system_messages.billing_hash(get("system"))
        request.renders_billing = engines.renders_billing_block
        if system_messages.has_late(get("messages")):
            request.may_move_system = engines.may_move_system_messages


def skim(
    body: Body, api: Api, request: Request, max_depth: int, rules: Rules, check: Check = None
) -> Body:
    """Like `read`, if routing is not to know the model or prompt. The body need not be JSON."""
    fields = _parse_if_json(body, max_depth)
    request.generates = request.generates and bool(fields)
    _note_ties(fields, api, request, rules)
    return _cleaned(body, fields, api, check)


def _note_ties(fields: Fields, api: Api, request: Request, rules: Rules) -> None:
    """What binds the request to one server. A right answer depends on it, whatever the config."""
    if request.generates:
        request.split_obstacle = rules(fields, api)
    request.session = sessions.named(request, fields)
    stored.note(fields, api, request)


def _adapter_field(fields: Fields) -> str:
    """SGLang's `lora_path`, which is a name or one for each prompt, or TensorRT-LLM's."""
    match fields:
        case {"lora_path": str(name)} | {"lora_request": {"lora_name": str(name)}}:
            pass
        case {"lora_path": [str(name), *others]} if all(other == name for other in others):
            pass
        case _:
            return ""
    return name.encode("utf-8", "replace").decode()


def _adapter_field_names(fields: Fields) -> tuple[str, ...]:
    paths, chosen = fields.get("lora_path"), fields.get("lora_request")
    names = [*paths] if type(paths) is list else [paths]
    names.append(chosen.get("lora_name") if type(chosen) is dict else None)
    return tuple({name: None for name in names if type(name) is str and name})


def _read_form(body: Body, api: Api, request: Request) -> Fields:
    try:
        return forms.read(body, request.headers.get(b"content-type", b""))
    except Refusal:
        if api is UNKNOWN:
            return {}
        raise


def _cleaned(body: Body, fields: Fields, api: Api, check: Check, extend: Extend = None) -> Body:
    changes = check(fields) if check else {}
    peer_fields.refuse_nested(fields, api)
    if not peer_fields.NAMES.isdisjoint(fields):
        changes |= dict.fromkeys(peer_fields.NAMES, REMOVED)
    if not changes:
        return body
    if fields.keys().isdisjoint(changes) and body[:2] == b'{"' and body[-1:] == b"}":
        # Such as a team's salt. Adding it at the end spares reading a long prompt a second time.
        members = msgspec.json.encode(changes)[1:-1]
        if extend is None:
            return with_more(body, members)
        extend(members)
        return body
    return edited(body, changes)


def with_more(body: Body | memoryview, members: bytes) -> Body:
    """For an object that has some and ends the body. A bytearray is changed in place."""
    if isinstance(body, bytearray):
        body[-1:] = b",%b}" % members
        return body
    return b"".join((memoryview(body)[:-1], b",%b}" % members))


def _parse_if_json(body: Body, max_depth: int) -> Fields:
    try:
        return parse(body, max_depth)
    except Refusal as refusal:
        if refusal.code == "json_too_deep":
            raise
        return {}


def loads(text: Body) -> Any:
    """Raises ValueError or RecursionError."""
    try:
        return _decode(text)
    except ValueError:
        # Engines use Python's parser, which also takes NaN, lone surrogates and a BOM.
        return json.loads(text)


def parse(body: Body, max_depth: int) -> Fields:
    try:
        fields = loads(body)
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
    if forms.is_form(body):
        return forms.with_model(body, model)
    return msgspec.json.encode(raw_fields(body) | {"model": model})


def with_system_messages_inlined(body: Body, max_depth: int) -> Body:
    """For a body of the Messages API. The same object, if it has none in mid-conversation."""
    fields = _parse_if_json(body, max_depth)
    if not system_messages.has_late(messages := fields.get("messages", [])):
        return body
    inlined = msgspec.Raw(turns.as_json(system_messages.inlined(messages)))
    return msgspec.json.encode(raw_fields(body) | {"messages": inlined})


def edited(body: Body, changes: Fields) -> bytes:
    fields = raw_fields(body)
    for name, value in changes.items():
        if value is REMOVED:
            fields.pop(name, None)
        else:  # Python's encoder, which can write all that its parser has read.
            fields[name] = msgspec.Raw(json.dumps(value))
    return msgspec.json.encode(fields)
