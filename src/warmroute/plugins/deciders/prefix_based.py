from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Wiring
from warmroute.core.api.parameters import search
from warmroute.plugins.deciders.base import Decider
from warmroute.plugins.prefix.source import ReadsBestPrefix
from warmroute.plugins.prefix.tokens import TokenEstimate


class PrefixBased(Decider, type="prefix-based-pd-decider"):
    """Split when enough of the prompt is uncached on the decode pick.

    Under prefill-first there is no pick yet, and the best match among the decode servers counts.
    """

    class Params(ReadsBestPrefix):
        non_cached_tokens: int = Field(
            0,
            ge=0,
            json_schema_extra=search(16, 65_536),
            description="Split from this many uncached tokens; 0 means never.",
        )
        prompt_tokens: int = Field(0, ge=0, description="Never split a shorter prompt.")

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._prefix = self.params.prefix_source(wiring)
        self._tokens = wiring.plugin(TokenEstimate)
        if not self.params.non_cached_tokens:
            wiring.warn("nonCachedTokens is 0, so no request will be split")

    def splits(self, cycle: Cycle, decoders: Sequence[Endpoint]) -> bool:
        prompt = self._tokens.of(cycle).total
        if prompt < self.params.prompt_tokens:
            return False
        match = self._prefix.of(cycle)
        blocks = match.held_blocks
        cached = match.tokens(max((blocks.get(e, 0) for e in decoders), default=0))
        return 0 < self.params.non_cached_tokens <= prompt - cached
