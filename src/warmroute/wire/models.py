"""The /v1/models list."""

from typing import Any

import msgspec

MAX_MODELS = 10_000


class _Listing(msgspec.Struct):
    data: list[Any]


def read(body: bytes) -> dict[str, dict[str, Any]] | None:
    """Entries by name, or None if this is not a model list."""
    try:
        entries = msgspec.json.decode(body, type=_Listing).data[:MAX_MODELS]
    except (ValueError, RecursionError):
        return None
    return {e["id"]: e for e in entries if type(e) is dict and type(e.get("id")) is str}
