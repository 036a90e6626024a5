from warmroute.core import Cycle, Endpoint, Plugin, Refusal, Wiring
from warmroute.plugins.predictions import ReadsLatency

# llm-d's limit. A server that uses less has next to no work, whatever is predicted.
COLD_KV_USAGE = 0.02


class LatencyAdmitter(Plugin, type="latency-slo-admitter"):
    """Refuse a sheddable request whose latency targets no server is predicted to meet.

    It is let in if any server is idle, or uses under 2% of its KV cache.
    """

    kind = "admitter"
    reads_metrics = True

    class Params(ReadsLatency):
        pass

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._predictions = self.params.predictions(wiring)

    def on_admit(self, cycle: Cycle) -> None:
        request = cycle.request
        if request.priority >= 0 or not (request.ttft_target or request.tpot_target):
            return
        predictions = self._predictions.of(cycle)
        if predictions and not any(p.meets_targets or _is_cold(e) for e, p in predictions.items()):
            message = "No model server would meet the latency targets of this sheddable request."
            raise Refusal(429, "saturated", message, "rejected-saturated")


def _is_cold(endpoint: Endpoint) -> bool:
    usage = endpoint.metrics.kv_usage
    return not endpoint.in_flight or (usage is not None and usage < COLD_KV_USAGE)
