from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Filter, Wiring
from warmroute.plugins.predictions import ReadsLatency


class HeadroomTier(Filter, type="slo-headroom-tier-filter"):
    """Keep the servers that are predicted to meet both targets. If there are none, keep all."""

    class Params(ReadsLatency):
        epsilon_explore_neg: float = Field(
            0.01, ge=0, le=1, description="The chance of keeping the other servers instead."
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._predictions = self.params.predictions(wiring)

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        if not (predictions := self._predictions.of(cycle)):
            return endpoints
        exploring = cycle.rng.random() < self.params.epsilon_explore_neg
        return [e for e in endpoints if predictions[e].meets_targets != exploring] or endpoints
