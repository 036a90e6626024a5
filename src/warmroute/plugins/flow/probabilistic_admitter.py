from pydantic import Field

from warmroute.core import Cycle, Plugin, Refusal
from warmroute.plugins.flow.utilization import Thresholds


class ProbabilisticAdmitter(Plugin, type="probabilistic-admitter"):
    """Refuse a sheddable request with the chance k x saturation^power."""

    kind = "admitter"
    reads_metrics = True

    class Params(Thresholds):
        k: float = Field(300.0, ge=0, description="The factor.")
        power: float = Field(5.0, gt=0, le=20, description="The exponent.")

    params: Params

    def on_admit(self, cycle: Cycle) -> None:
        if cycle.request.priority >= 0:
            return
        loads = [self.params.load(endpoint) for endpoint in cycle.candidates]
        saturation = sum(1.0 if load is None else load for load in loads) / len(loads)
        if cycle.rng.random() < self.params.k * min(saturation, 1e9) ** self.params.power:
            message = "The model servers are busy, and this request is sheddable."
            raise Refusal(429, "saturated", message, "rejected-saturated")
