from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Scorer, Wiring
from warmroute.plugins.producers.inflight_load import InFlightLoad, ReadsInFlightLoad

DEFAULT_THRESHOLD = 4_194_304


class TokenLoad(Scorer, type="token-load-scorer"):
    """Prefer few tokens in flight, counting those that this request would add."""

    class Params(ReadsInFlightLoad):
        queue_threshold_tokens: int = Field(
            DEFAULT_THRESHOLD, description="Tokens that score 0; 0 means the default."
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._load = wiring.plugin(InFlightLoad, self.params.in_flight_load_producer_name)
        given = self.params.queue_threshold_tokens
        self._limit = given if given > 0 else DEFAULT_THRESHOLD

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        tokens, limit = self._load.of(cycle), self._limit
        costs = zip(endpoints, self._load.costs(cycle, endpoints), strict=True)
        return [1.0 - min(tokens.get(e, 0) + cost, limit) / limit for e, cost in costs]
