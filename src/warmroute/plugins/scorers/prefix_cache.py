from collections.abc import Sequence

from pydantic import Field, model_validator

from warmroute.core import Cycle, Endpoint, Scorer, Wiring
from warmroute.core.api.parameters import search
from warmroute.plugins.prefix.source import ReadsPrefix


class PrefixCache(Scorer, type="prefix-cache-scorer"):
    """The share of the prompt that the server has cached."""

    class Params(ReadsPrefix):
        match_length_weight: float = Field(
            0.0,
            ge=0,
            le=1,
            json_schema_extra=search(0.0, 1.0),
            description="How much the match's length counts, against its share.",
        )
        match_length_scale_tokens: int = Field(8192, description="A length that counts in full.")
        relative: bool = Field(
            False, description="Scale from the shortest match (0) to the longest (1) instead."
        )

        @model_validator(mode="after")
        def _needs_a_scale(self) -> "PrefixCache.Params":
            if self.match_length_weight and self.match_length_scale_tokens <= 0:
                raise ValueError("matchLengthScaleTokens must be above 0")
            return self

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._prefix = self.params.prefix_source(wiring)

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        blocks, total, size, *_ = self._prefix.of(cycle)
        if not blocks:
            return [0.0] * len(endpoints)
        if self.params.relative:
            hits = [blocks[e] for e in endpoints if e in blocks]
            low, high = min(hits, default=0), max(hits, default=0)
            if low == high:
                return [float(e in blocks) for e in endpoints]
            return [(blocks.get(e, low) - low) / (high - low) for e in endpoints]
        weight, scale = self.params.match_length_weight, self.params.match_length_scale_tokens
        if not weight:
            return [blocks[e] / total if e in blocks else 0.0 for e in endpoints]
        return [
            weight * min(1.0, n * size / scale) ** 2 + (1.0 - weight) * n / total
            for n in (blocks.get(e, 0) for e in endpoints)
        ]
