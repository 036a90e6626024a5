"""How much of a prompt each endpoint has cached."""

from collections.abc import Mapping
from typing import NamedTuple

from warmroute.core.api.records import Endpoint
from warmroute.core.api.request import MOST_TOKENS

# The tier of tokens that no KV event has placed.
ESTIMATED = "estimated"


class CacheMatch(NamedTuple):
    # Leading blocks of the prompt that each endpoint holds, with a discount for slower tiers, as
    # llm-d's scorers count them. Endpoints with none are absent.
    blocks: dict[Endpoint, int]
    total_blocks: int
    block_tokens: int
    # Names the longest prefix that anyone holds; 0 if there is none.
    deepest: int = 0
    # Matched tokens, each in the best tier that has it. None if the index knows no tiers.
    tiers: Mapping[str, Mapping[Endpoint, int]] | None = None
    # No hit is longer. An index may count the prompt's last block although it is not full.
    most_tokens: int = MOST_TOKENS

    def tokens(self, blocks: int) -> int:
        """The cached tokens of an endpoint that holds so many of the prompt's blocks."""
        tokens = blocks * self.block_tokens
        return tokens if tokens < self.most_tokens else self.most_tokens

    @property
    def held_blocks(self) -> dict[Endpoint, int]:
        """Like `blocks`, with no discount."""
        if self.tiers is None:
            return self.blocks
        return weighted_blocks(self.tiers, {}, self.block_tokens)


def longest_hit(prompt_tokens: int, holder: Endpoint) -> int:
    """An engine reuses only whole blocks of its own, and always computes the last token."""
    block = holder.metrics.block_tokens
    return max(prompt_tokens - 1, 0) // block * block if block else prompt_tokens


def weighted_blocks(
    tiers: Mapping[str, Mapping[Endpoint, int]], weights: Mapping[str, float], block_tokens: int
) -> dict[Endpoint, int]:
    """A tier without a weight counts in full."""
    worth: dict[Endpoint, float] = {}
    for tier, matched in tiers.items():
        weight = weights.get(tier, 1.0) / block_tokens
        for endpoint, tokens in matched.items():
            worth[endpoint] = worth.get(endpoint, 0.0) + weight * tokens
    # The addition keeps a rounding error from costing a whole block.
    return {e: whole for e, blocks in worth.items() if (whole := int(blocks + 1e-9))}
