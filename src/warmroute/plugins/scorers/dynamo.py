from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Leg, Scorer, Wiring
from warmroute.core.api.parameters import search
from warmroute.plugins import load
from warmroute.plugins.prefix.source import DEFAULT_NAME, PrefixSource
from warmroute.plugins.prefix.tokens import TokenEstimate
from warmroute.plugins.producers.inflight_load import InFlightLoad, ReadsInFlightLoad


class Dynamo(Scorer, type="dynamo-scorer"):
    """NVIDIA Dynamo's cost: weighted tokens still to prefill, plus the prompts in flight."""

    class Params(ReadsInFlightLoad):
        overlap_score_weight: float = Field(
            1.0, ge=0, json_schema_extra=search(0.3, 300), description="The weight on prefill."
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        wiring.plugin(PrefixSource, DEFAULT_NAME)
        self._load = wiring.plugin(InFlightLoad, self.params.in_flight_load_producer_name)
        self._tokens = wiring.plugin(TokenEstimate)

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        queued, weight = self._load.of(cycle), self.params.overlap_score_weight
        costs = zip(endpoints, self._load.costs(cycle, endpoints), strict=True)
        return load.lowest_is_best(
            [weight * (queued.get(e, 0) + new) + e.state.get(self, 0) for e, new in costs]
        )

    def on_send(self, leg: Leg) -> None:
        state = leg.endpoint.state
        tokens = leg.cycle.data[self] = self._tokens.of(leg.cycle).total
        state[self] = state.get(self, 0) + tokens

    def on_finish(self, leg: Leg) -> None:
        state = leg.endpoint.state
        state[self] = max(0, state.get(self, 0) - leg.cycle.data[self])
