"""What an engine says about its KV cache. Blocks are named by the engine's own hashes."""

from collections.abc import Sequence
from typing import NamedTuple


class Stored(NamedTuple):
    hashes: Sequence[int]
    parent: int | None
    # Four little-endian bytes each. Empty if known blocks have reached another tier.
    tokens: bytes
    block_tokens: int
    tier: str = "gpu"
    adapter: str = ""
    cache_salt: str = ""
    # By block number: anything else that the block's content depends on, such as an image.
    extras: dict[int, bytes] | None = None


class Removed(NamedTuple):
    hashes: Sequence[int]
    tier: str = "gpu"


class Cleared:
    pass


Event = Stored | Removed | Cleared
