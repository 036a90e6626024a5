"""The last event of a stream that has failed, in the shape after which that API's clients retry."""

import json
import re
from contextlib import suppress

import msgspec

from warmroute.core import Refusal
from warmroute.wire import errors, sse, verdicts
from warmroute.wire.apis import MESSAGES, RESPONSES, Api

_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,12})')


class _Response(msgspec.Struct):
    id: str


class _Opening(msgspec.Struct):
    response: _Response


_decode_opening = msgspec.json.Decoder(_Opening).decode


def event(refusal: Refusal, api: Api, response_id: str = "", latest: bytes = b"") -> bytes:
    """Only Responses needs the id, and the `latest` events that the client has had."""
    if api.path.startswith("/cohere/"):  # Its streams have no event for errors alone.
        end = {"type": "message-end", "delta": {"error": refusal.message, "finish_reason": "ERROR"}}
        return sse.event(json.dumps(end).encode())
    if api is MESSAGES:
        return _anthropic_error(refusal)
    if has_response_id(api):
        return _response_failed(refusal, response_id, latest)
    return sse.event(errors.body(refusal, api))


def has_response_id(api: Api) -> bool:
    return api.path.startswith(RESPONSES.path)


def response_id_in(events: bytes) -> str:
    """For the first events of a Responses stream. Empty if they do not tell."""
    for payload in sse.payloads(events):
        with suppress(ValueError, RecursionError):
            return _decode_opening(payload).response.id
    return ""


def to_replace(events: bytes, status: int, api: Api) -> Refusal | None:
    """For events that begin with an engine's error: what to say instead, if clients need that.

    vLLM ends Messages with an `internal_error`, after which no client retries.
    """
    if not api.typed_errors or events.startswith(b"event: response.failed"):
        return None
    return errors.from_engine(status, next(sse.payloads(events), b""))


def _may_pass(refusal: Refusal) -> bool:
    """Whether the same request may well succeed if it is sent again."""
    return (refusal.status >= 500 or refusal.status in (408, 429)) and not refusal.is_final


def _anthropic_error(refusal: Refusal) -> bytes:
    """An event has no status, so Claude Code retries only if it finds "type":"overloaded_error"."""
    error = errors.details(refusal, MESSAGES)
    if _may_pass(refusal):
        error["type"] = "overloaded_error"
    return _named({"type": "error", "error": error})


def _response_failed(refusal: Refusal, response_id: str, latest: bytes) -> bytes:
    """Codex goes by the code: it retries the first two, compacts at the third, and else stops."""
    if _may_pass(refusal):
        code = "rate_limit_exceeded" if refusal.status == 429 else "server_error"
    elif verdicts.says_too_long(refusal.message.encode(errors="replace")):
        code = "context_length_exceeded"
    else:
        code = "invalid_prompt"
    numbers = _SEQUENCE_NUMBER.findall(latest)
    response = {"id": response_id, "object": "response", "status": "failed", "output": []}
    return _named(
        {
            "type": "response.failed",
            "sequence_number": int(numbers[-1]) + 1 if numbers else 0,
            "response": response | {"error": {"code": code, "message": refusal.message}},
            # OpenAI's libraries raise for this key. Without it, a loop over the text just ends.
            "error": errors.details(refusal, RESPONSES),
        }
    )


def _named(fields: dict[str, object]) -> bytes:
    data = json.dumps(fields, separators=(",", ":"))
    return f"event: {fields['type']}\n".encode() + sse.event(data.encode())
