"""vLLM's `stream_interval`: how many tokens a stream's event waits for, after the first token."""

from collections.abc import Mapping
from typing import Any

FIELD = "stream_interval"


def may_set(fields: Mapping[str, Any]) -> bool:
    """Whether the router may choose it, with no other change to what the client gets."""
    get = fields.get
    # Several of vLLM's tool parsers lose a call's arguments if an event has more than one token.
    if FIELD in fields or get("tools"):
        return False
    # Clients of logprobs commonly read one from each event. A completion's 0 still asks for them.
    return get("n") in (None, 1) and (get("logprobs") is None or get("logprobs") is False)
