"""What any prefix index tells the plugins that read it."""

from typing import NamedTuple

from pydantic import Field

from warmroute.core import Endpoint, Parameters, Producer, Wiring

DEFAULT_NAME = "approx-prefix-cache-producer"


class PrefixMatch(NamedTuple):
    # Leading blocks of the prompt that each endpoint holds. Endpoints with none are absent.
    blocks: dict[Endpoint, int]
    total_blocks: int
    block_tokens: int
    # Names the longest prefix that anyone holds; 0 if there is none.
    deepest: int = 0


class PrefixSource(Producer[PrefixMatch]):
    pass


class ReadsPrefix(Parameters):
    prefix_match_info_producer_name: str = Field(
        DEFAULT_NAME, description="The prefix index to read."
    )

    def prefix_source(self, wiring: Wiring) -> PrefixSource:
        return wiring.plugin(PrefixSource, self.prefix_match_info_producer_name or DEFAULT_NAME)
