"""Which paths are forwarded. Engines also have routes that load adapters or put them to sleep."""

from collections.abc import Iterable
from typing import NamedTuple


class Route(NamedTuple):
    api: str
    runs_model: bool = True
    post_only: bool = True


INFERENCE = {
    b"/v1/completions": Route("completions"),
    b"/v1/chat/completions": Route("chat"),
    b"/v1/responses": Route("responses"),
    b"/v1/embeddings": Route("embeddings"),
    b"/v1/messages": Route("messages"),
    b"/v1/messages/count_tokens": Route("messages", runs_model=False),
    b"/tokenize": Route("tokenize", runs_model=False),
    b"/detokenize": Route("tokenize", runs_model=False),
}

UNREAD = Route("", runs_model=False, post_only=False)
_READ_IF_ALLOWED = {b"/inference/v1/generate": Route("generate")}


def table(allowed: Iterable[str]) -> dict[bytes, Route]:
    """Whole paths only: with prefixes, "/.." would lead to the closed routes."""
    extra = (path.encode().rstrip(b"/") for path in allowed)
    return {path: _READ_IF_ALLOWED.get(path, UNREAD) for path in extra} | INFERENCE
