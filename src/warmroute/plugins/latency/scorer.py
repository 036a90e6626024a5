from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Scorer, Wiring
from warmroute.plugins import load
from warmroute.plugins.predictions import Prediction, ReadsLatency
from warmroute.plugins.prefix.source import ReadsPrefix

# llm-d scores in this many steps. The worst of a tier gets one, so a weighted draw can pick it.
STEPS = 100
# Headrooms that are closer than this are equal.
SAME_SECONDS = 1e-9


class LatencyScorer(Scorer, type="latency-scorer"):
    """Score by predicted headroom. Only the best tier of servers scores above 0.

    The tiers are: meeting both targets, idle, missing only TPOT, only TTFT, and both.
    """

    reads_metrics = True

    class Params(ReadsLatency, ReadsPrefix):
        ttft_weight: float = Field(0.8, ge=0, description="For TTFT headroom.")
        tpot_weight: float = Field(0.2, ge=0, description="For TPOT headroom.")
        headroom_selection_strategy: Literal["least", "most"] = Field(
            "least", description="The headroom that wins. Among misses, the smallest wins."
        )
        composite_kv_weight: float = Field(
            1.0, ge=0, alias="compositeKVWeight", description="Without predictions: free KV cache."
        )
        composite_queue_weight: float = Field(
            1.0, ge=0, description="Without predictions: a short queue."
        )
        composite_prefix_weight: float = Field(
            1.0, ge=0, description="Without predictions: the cached share of the prompt."
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._predictions = self.params.predictions(wiring)
        self._prefix = self.params.prefix_source(wiring)

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        if not (predictions := self._predictions.of(cycle)):
            return self._without_predictions(cycle, endpoints)
        tiers = [_tier(e, predictions[e]) for e in endpoints]
        best = min(tiers)
        scored = {e: predictions[e] for e, t in zip(endpoints, tiers, strict=True) if t == best}
        most = best == 0 and self.params.headroom_selection_strategy == "most"
        scores = {
            endpoint: (int(STEPS * (room if most else 1 - room)) + 1) / (STEPS + 1)
            for endpoint, room in self._blend(scored).items()
        }
        return [scores.get(endpoint, 0.0) for endpoint in endpoints]

    def _blend(self, predictions: Mapping[Endpoint, Prediction]) -> dict[Endpoint, float]:
        """From 0 for the headroom nearest to zero to 1. What all have alike does not count."""
        ttfts = _scaled([abs(each.ttft_headroom) for each in predictions.values()])
        tpots = _scaled([abs(each.tpot_headroom) for each in predictions.values()])
        ttft_weight, tpot_weight = self.params.ttft_weight, self.params.tpot_weight
        weighted = ((ttft_weight or float(not tpot_weight), ttfts), (tpot_weight, tpots))
        parts = [(weight, values) for weight, values in weighted if weight and values]
        if not parts:
            return dict.fromkeys(predictions, 0.5)
        total = sum(weight for weight, _ in parts)
        return {
            endpoint: sum(weight * values[i] for weight, values in parts) / total
            for i, endpoint in enumerate(predictions)
        }

    def _without_predictions(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        params = self.params
        for_queue, for_prefix = params.composite_queue_weight, params.composite_prefix_weight
        for_kv = params.composite_kv_weight or float(not (for_queue or for_prefix))
        blocks, total_blocks, *_ = self._prefix.of(cycle)
        queues = load.waiting(endpoints)
        longest = max(queues) or 1.0
        return [
            (
                for_kv * (1 - usage)
                + for_queue * (1 - queue / longest)
                + for_prefix * blocks.get(endpoint, 0) / (total_blocks or 1)
            )
            / (for_kv + for_queue + for_prefix)
            for endpoint, usage, queue in zip(
                endpoints, load.kv_usage(endpoints), queues, strict=True
            )
        ]


def _tier(endpoint: Endpoint, prediction: Prediction) -> int:
    if prediction.meets_targets:
        return 0
    if not endpoint.in_flight:
        return 1
    return 1 + (prediction.tpot_headroom < 0) + 2 * (prediction.ttft_headroom < 0)


def _scaled(values: list[float]) -> list[float]:
    """From 0 to 1. Empty if they are all the same."""
    low = min(values)
    spread = max(values) - low
    return [(value - low) / spread for value in values] if spread > SAME_SECONDS else []
