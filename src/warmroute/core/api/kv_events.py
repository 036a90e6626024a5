"""What an engine says about its KV cache. Blocks are named by the engine's own hashes."""

from collections.abc import Sequence
from typing import NamedTuple

# Tiers have the lower-case names of the events' media. These two are the same for every engine.
GPU, CPU = "gpu", "cpu"


class Stored(NamedTuple):
    hashes: Sequence[int]
    parent: int | None
    # Four little-endian bytes each. Empty if known blocks have reached another tier.
    tokens: bytes
    block_tokens: int
    tier: str = GPU
    adapter: str = ""
    cache_salt: str = ""
    # By block number: anything else that the block's content depends on, such as an image.
    extras: dict[int, bytes] | None = None


class Removed(NamedTuple):
    hashes: Sequence[int]
    tier: str = GPU


class GroupStored(NamedTuple):
    """Blocks of a hybrid model's further KV-cache group. They need not be consecutive."""

    group: int
    hashes: Sequence[int]
    tier: str
    block_tokens: int
    # How many tokens before a hit's end the group must hold. 0 if one block is enough.
    window_tokens: int
    # Whether the event covers the prompt from its first token.
    from_start: bool


class GroupRemoved(NamedTuple):
    group: int
    hashes: Sequence[int]
    tier: str


class Cleared:
    pass


Event = Stored | Removed | GroupStored | GroupRemoved | Cleared
