"""How much of a prompt each endpoint has cached."""

from typing import NamedTuple

from warmroute.core.api.records import Endpoint


class CacheMatch(NamedTuple):
    # Leading blocks of the prompt that each endpoint holds. Endpoints with none are absent.
    blocks: dict[Endpoint, int]
    total_blocks: int
    block_tokens: int
    # Names the longest prefix that anyone holds; 0 if there is none.
    deepest: int = 0
