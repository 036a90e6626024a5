from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Filter, Wiring
from warmroute.core.api.parameters import search
from warmroute.plugins.predictions import ReadsLatency
from warmroute.plugins.prefix.source import ReadsPrefix
from warmroute.plugins.producers.inflight_load import InFlightLoad, ReadsInFlightLoad


class PrefixCacheAffinity(Filter, type="prefix-cache-affinity-filter"):
    """Keep servers that have most of the prompt cached, unless they are far behind the rest."""

    class Params(ReadsLatency, ReadsPrefix, ReadsInFlightLoad):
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
        ttft_source: Literal["prefillThroughput", "latencyPredictor"] = Field(
            "prefillThroughput",
            description="TTFT is tokens in flight over the rate below, or else predicted. The rate"
            " stands in while there are no predictions.",
        )
        peak_prefill_throughput: float = Field(15_928, gt=0, description="Tokens a second.")

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._prefix = self.params.prefix_source(wiring)
        self._load = wiring.plugin(InFlightLoad, self.params.in_flight_load_producer_name)
        self._predictions = None
        if self.params.ttft_source == "latencyPredictor":
            self._predictions = self.params.predictions(wiring)
        elif "latency_prediction_info_producer_name" in self.params.model_fields_set:
            wiring.warn("latencyPredictionInfoProducerName has no effect with this ttftSource")

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        params = self.params
        if params.affinity_threshold <= 0 or cycle.rng.random() < params.exploration_probability:
            return endpoints
        blocks, total, *_ = self._prefix.of(cycle)
        sticky = [
            e for e in endpoints if e in blocks and blocks[e] / total >= params.affinity_threshold
        ]
        if not sticky:
            return endpoints
        most_ms = params.max_ttft_penalty_ms
        if most_ms and 1000 * self._seconds_behind(cycle, sticky, endpoints) > most_ms:
            return endpoints
        return sticky

    def _seconds_behind(
        self, cycle: Cycle, sticky: Sequence[Endpoint], endpoints: Sequence[Endpoint]
    ) -> float:
        """How much later the best sticky server's first token would come than the best of all."""
        if self._predictions and (predicted := self._predictions.of(cycle)):
            best = min(predicted[e].ttft for e in endpoints)
            return min(predicted[e].ttft for e in sticky) - best
        tokens = self._load.of(cycle)
        behind = min(tokens.get(e, 0) for e in sticky) - min(tokens.get(e, 0) for e in endpoints)
        return behind / self.params.peak_prefill_throughput
