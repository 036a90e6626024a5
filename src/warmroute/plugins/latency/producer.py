from typing import Any

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Wiring
from warmroute.core.api.parameters import ignored
from warmroute.plugins.latency.model import Latency, LatencyModel
from warmroute.plugins.predictions import LatencySource, Prediction
from warmroute.plugins.prefix.source import ReadsBestPrefix

_ONCE = "a request is predicted once, when it is placed"
_NO_MEDIA = "the predictions leave out the media cache"


class PredictedLatency(LatencySource, type="predicted-latency-producer"):
    """Predict a request's TTFT and TPOT on each server, with the default policy's timing model.

    It predicts nothing until some replies have been timed, nor while the model proves wrong.
    """

    reads_targets = True

    class Params(ReadsBestPrefix):
        streaming_mode: bool = Field(
            False, description="If false, TTFT stands for the whole latency, and TPOT is unused."
        )
        slo_buffer_factor: float = Field(1.0, gt=0, description="Multiplies the TPOT target.")
        endpoint_role_label: str = Field(
            "", description="A server on which this label is prefill gets no TPOT."
        )
        predict_in_produce: bool = Field(True, description="If false, it only learns.")
        sampling_mean: Any = ignored(_ONCE)
        max_decode_token_samples_for_prediction: Any = ignored(_ONCE)
        context_ttl: Any = ignored("a request's state ends with the request", "contextTTL")
        in_flight_load_producer_name: Any = ignored("the model keeps its own account of load")
        use_encoder_cache_features: Any = ignored(_NO_MEDIA)
        encoder_cache_match_info_producer_name: Any = ignored(_NO_MEDIA)

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._model = LatencyModel(wiring, self.params.prefix_source(wiring))

    def produce(self, cycle: Cycle) -> dict[Endpoint, Prediction]:
        if not (self.params.predict_in_produce and cycle.request.runs_model):
            return {}
        latencies = self._model.predict(cycle)
        return {e: self._against_targets(cycle, e, latency) for e, latency in latencies.items()}

    def on_picked(self, cycle: Cycle) -> None:
        self.of(cycle)  # The metrics show the pick's prediction, even if no plugin has read it.

    def _against_targets(self, cycle: Cycle, endpoint: Endpoint, latency: Latency) -> Prediction:
        params, request = self.params, cycle.request
        if not params.streaming_mode:
            return Prediction(latency.whole, request.ttft_target - latency.whole, 0.0)
        ttft_headroom = request.ttft_target - latency.ttft
        if endpoint.labels.get(params.endpoint_role_label) == "prefill":
            return Prediction(latency.ttft, ttft_headroom, 0.0)
        target = request.tpot_target
        if target:  # A batch has one pace, so the strictest target in it holds for all.
            others = (leg.cycle.request.tpot_target for leg in endpoint.legs)
            target = min([target, *filter(None, others)])
        tpot_headroom = target * params.slo_buffer_factor - latency.tpot
        return Prediction(latency.ttft, ttft_headroom, tpot_headroom, latency.tpot)
