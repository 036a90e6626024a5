from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Wiring
from warmroute.core.api.request import BYTES_PER_TOKEN
from warmroute.plugins.deciders.base import Decider
from warmroute.plugins.prefix.source import ReadsPrefix
from warmroute.plugins.prefix.tokens import TokenEstimate


class ByteThreshold(Decider, type="byte-threshold-pd-decider"):
    """The rule that early releases of llm-d had inside pd-profile-handler, which counts bytes."""

    class Params(ReadsPrefix):
        threshold: int = Field(
            0, ge=0, description="Split from this many uncached bytes; 0 always."
        )
        hash_block_size: int = Field(64, gt=0, description="This many matched bytes do not count.")

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._prefix = self.params.prefix_source(wiring)
        self._tokens = wiring.plugin(TokenEstimate)

    def splits(self, cycle: Cycle, decoders: Sequence[Endpoint]) -> bool:
        blocks, _, size, *_ = self._prefix.of(cycle)
        prompt = self._tokens.of(cycle).total * BYTES_PER_TOKEN
        matched = max((blocks.get(e, 0) for e in decoders), default=0) * size * BYTES_PER_TOKEN
        cached = max(min(matched, prompt) - self.params.hash_block_size, 0)
        return prompt - cached >= self.params.threshold
