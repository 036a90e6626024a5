from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Filter, Wiring
from warmroute.core.parameters import ignored, search
from warmroute.plugins.prefix.source import ReadsPrefix
from warmroute.plugins.producers.inflight_load import InFlightLoad, ReadsInFlightLoad


class PrefixCacheAffinity(Filter, type="prefix-cache-affinity-filter"):
    """Keep servers that have most of the prompt cached, unless they are far behind the rest."""

    class Params(ReadsPrefix, ReadsInFlightLoad):
        affinity_threshold: float = Field(
            0.8,
            le=1,
            json_schema_extra=search(0.05, 1.0),
            description="The cached share that makes a server sticky; 0 keeps all.",
        )
        exploration_probability: float = Field(
            0.0, ge=0, le=1, description="The chance of keeping all anyway."
        )
        max_ttft_penalty_ms: float = Field(
            18_000,
            ge=0,
            alias="maxTTFTPenaltyMs",
            json_schema_extra=search(100, 30_000),
            description="Keep all if sticky servers are this much slower; 0 never does.",
        )
        ttft_source: Literal["prefillThroughput"] = Field(
            "prefillThroughput", description="TTFT is tokens in flight over the rate below."
        )
        peak_prefill_throughput: float = Field(15_928, gt=0, description="Tokens a second.")
        latency_prediction_info_producer_name: Any = ignored("there is no latency predictor")

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._prefix = self.params.prefix_source(wiring)
        self._load = wiring.plugin(InFlightLoad, self.params.in_flight_load_producer_name)

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        params = self.params
        if params.affinity_threshold <= 0 or cycle.rng.random() < params.exploration_probability:
            return endpoints
        blocks, total, _, _ = self._prefix.of(cycle)
        sticky = [
            e for e in endpoints if e in blocks and blocks[e] / total >= params.affinity_threshold
        ]
        if not sticky:
            return endpoints
        if params.max_ttft_penalty_ms:
            tokens = self._load.of(cycle)
            behind = min(tokens.get(e, 0) for e in sticky) - min(
                tokens.get(e, 0) for e in endpoints
            )
            if 1000 * behind / params.peak_prefill_throughput > params.max_ttft_penalty_ms:
                return endpoints
        return sticky
