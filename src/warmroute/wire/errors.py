"""Refusals in the shapes that API clients understand."""

import json

from warmroute.core import Refusal
from warmroute.wire.apis import MESSAGES, Api

# OpenAI's and Anthropic's libraries obey it.
DO_NOT_RETRY = {"x-should-retry": "false"}
# Anthropic's type for each status that has one of its own.
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    504: "timeout_error",
}


def body(refusal: Refusal, api: Api | None = None) -> bytes:
    """OpenAI's shape. Anthropic's clients read the same, given a top-level type."""
    typed = {"type": "error"} if api and api.typed_errors else {}
    return json.dumps({**typed, "error": details(refusal, api)}).encode()


def details(refusal: Refusal, api: Api | None) -> dict[str, object]:
    kind = _type(refusal.status, api)
    return {"message": refusal.message, "type": kind, "param": None, "code": refusal.code}


def from_engine(status: int, data: bytes) -> Refusal:
    """An engine's error reply, for a client that can now only be told in an event."""
    try:
        told = json.loads(data)
    except (ValueError, RecursionError):
        told = None
    match told:
        # OpenAI's and Anthropic's shapes, SGLang's, and FastAPI's.
        case {"error": {"message": str(message)} | str(message)}:
            pass
        case {"message": str(message)} | {"detail": str(message)}:
            pass
        case _:
            message = f"The model server answered with status {status}."
    return Refusal(status, str(status), message)


def headers(refusal: Refusal) -> dict[str, str]:
    found = {"x-llm-d-request-dropped-reason": refusal.reason} if refusal.reason else {}
    if refusal.status == 401:
        return {"www-authenticate": "Bearer"}
    if refusal.status in (429, 503):
        found["retry-after"] = str(refusal.retry_after_seconds)
    return found | DO_NOT_RETRY if refusal.is_final else found


def id_headers(request_id: str, api: Api | None) -> dict[str, str]:
    """What names the request in its reply. Anthropic's clients look under another name."""
    found = {"x-request-id": request_id}
    return found | {"request-id": request_id} if _is_anthropic(api) else found


def body_too_large(limit: int) -> Refusal:
    return Refusal(413, "body_too_large", f"The body exceeds {limit:,} bytes.")


def buffer_full() -> Refusal:
    message = "The router is holding too many request bodies. Try again shortly."
    return Refusal(429, "router_busy", message, "rejected-saturated")


def _is_anthropic(api: Api | None) -> bool:
    return api is not None and api.parser == MESSAGES.parser


def _type(status: int, api: Api | None) -> str:
    if status == 429:
        return "rate_limit_error"
    if _is_anthropic(api):
        other = "api_error" if status >= 500 else "invalid_request_error"
        return _ANTHROPIC_TYPES.get(status, other)
    return "server_error" if status >= 500 else "invalid_request_error"
