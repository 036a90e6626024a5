from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Scorer, Wiring
from warmroute.core.api.cache_match import CacheMatch
from warmroute.core.api.parameters import search
from warmroute.plugins import load
from warmroute.plugins.prefix.source import ReadsPrefix


class CacheAware(Scorer, type="cache-aware-scorer"):
    """SGLang's and vllm-router's rule: the longest match, unless it is short or load is uneven."""

    class Params(ReadsPrefix):
        cache_threshold: float = Field(
            0.3,
            ge=0,
            le=1,
            json_schema_extra=search(0.0, 0.95),
            description="A match must exceed this share.",
        )
        balance_abs_threshold: int = Field(
            64,
            ge=0,
            json_schema_extra=search(1, 256),
            description="Load is uneven if in-flight counts differ by more than this...",
        )
        balance_rel_threshold: float = Field(
            1.5, ge=1, json_schema_extra=search(1.0, 5.0), description="...and by this factor."
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._prefix = self.params.prefix_source(wiring)

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        return cache_aware_scores(self.params, self._prefix.of(cycle), endpoints)


def cache_aware_scores(
    params: CacheAware.Params, match: CacheMatch, endpoints: Sequence[Endpoint]
) -> list[float]:
    counts: list[float] = [e.in_flight for e in endpoints]
    most, least = max(counts), min(counts)
    uneven = most > max(least + params.balance_abs_threshold, least * params.balance_rel_threshold)
    blocks, total, *_ = match
    hits = [blocks.get(e, 0) for e in endpoints]
    if uneven or max(hits) <= params.cache_threshold * total:
        return load.lowest_is_best(counts)
    # The less busy of two equal matches.
    return load.lowest_is_best([n / (most + 1) - hit for n, hit in zip(counts, hits, strict=True)])
