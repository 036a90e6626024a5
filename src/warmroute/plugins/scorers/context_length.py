import re
from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Filter, Parameters, Scorer, Wiring
from warmroute.plugins.prefix.tokens import TokenEstimate

_RANGE = re.compile(r"\s*(\d{1,12})\s*-\s*(\d{1,12})\s*")


class ContextLength(Scorer, Filter, type="context-length-aware"):
    """Prefer servers whose label, such as 0-8192, is a narrow range around the prompt's tokens."""

    class Params(Parameters):
        label: str = Field(
            "llm-d.ai/context-length-range", min_length=1, description="The label to read."
        )
        enable_filtering: bool = Field(
            False, description="Also drop servers whose range misses the prompt or is malformed."
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._tokens = wiring.plugin(TokenEstimate)

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        if not self.params.enable_filtering:
            return endpoints
        scores = self.score(cycle, endpoints)
        return [e for e, score in zip(endpoints, scores, strict=True) if score > 0.3]

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        tokens = self._tokens.of(cycle).total
        return [_score(e.labels.get(self.params.label), tokens) for e in endpoints]


def _score(label: str | None, tokens: int) -> float:
    """Above 0.3 for a range that holds the prompt and for no label, and below it otherwise."""
    if label is None:
        return 0.5
    found = _RANGE.fullmatch(label)
    if not found or (low := int(found[1])) > (high := int(found[2])):
        return 0.0
    if not low <= tokens <= high:
        return 0.3 / (1 + max(low - tokens, tokens - high) / 1000)
    if not (width := high - low):
        return 1.0
    return 0.3 + 0.7 * (0.7 / (1 + width / 10_000) + 0.3 * (high - tokens) / width)
