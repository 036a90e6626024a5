"""Refusals in the shapes that API clients understand."""

import json

from warmroute.core import Refusal
from warmroute.wire.apis import Api


def body(refusal: Refusal, api: Api | None = None) -> bytes:
    """OpenAI's shape. Anthropic's clients read the same, given a top-level type."""
    if refusal.status == 429:
        kind = "rate_limit_error"
    else:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    error = {"message": refusal.message, "type": kind, "param": None, "code": refusal.code}
    typed = {"type": "error"} if api and api.typed_errors else {}
    return json.dumps({**typed, "error": error}).encode()


def event(refusal: Refusal, api: Api) -> bytes:
    """The last event of a broken stream."""
    name = b"event: error\n" if api.typed_errors else b""
    return b"%bdata: %b\n\n" % (name, body(refusal, api))


def headers(refusal: Refusal) -> dict[str, str]:
    found = {"x-llm-d-request-dropped-reason": refusal.reason} if refusal.reason else {}
    if refusal.status == 401:
        return {"www-authenticate": "Bearer"}
    if refusal.status in (429, 503):
        found["retry-after"] = str(refusal.retry_after_seconds)
    return found


def body_too_large(limit: int) -> Refusal:
    return Refusal(413, "body_too_large", f"The body exceeds {limit:,} bytes.")


def buffer_full() -> Refusal:
    message = "The router is holding too many request bodies. Try again shortly."
    return Refusal(429, "router_busy", message, "rejected-saturated")
