"""What a latency predictor tells the plugins that read it."""

from typing import NamedTuple

from pydantic import Field

from warmroute.core import Endpoint, Parameters, Producer, Wiring


class Prediction(NamedTuple):
    """In seconds. Headroom is the target less the prediction, and no target counts as 0."""

    ttft: float
    ttft_headroom: float
    tpot_headroom: float
    # 0 if it is not predicted.
    tpot: float = 0.0

    @property
    def meets_targets(self) -> bool:
        return self.ttft_headroom >= 0 and self.tpot_headroom >= 0


class LatencySource(Producer[dict[Endpoint, Prediction]]):
    """Gives a prediction for every candidate, or for none."""


class ReadsLatency(Parameters):
    latency_prediction_info_producer_name: str = Field(
        "predicted-latency-producer", description="The predictions to read."
    )

    def predictions(self, wiring: Wiring) -> LatencySource:
        return wiring.plugin(LatencySource, self.latency_prediction_info_producer_name)
