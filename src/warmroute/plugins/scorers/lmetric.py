from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Scorer, Wiring
from warmroute.plugins import load
from warmroute.plugins.prefix.source import DEFAULT_NAME, PrefixSource
from warmroute.plugins.producers.inflight_load import InFlightLoad, ReadsInFlightLoad


class LMetric(Scorer, type="lmetric-scorer"):
    """LMetric's cost (arXiv 2603.15202): tokens to prefill times the size of the batch."""

    class Params(ReadsInFlightLoad):
        count_queued: bool = Field(False, description="Include tokens already waiting to prefill.")

    params: Params

    def setup(self, wiring: Wiring) -> None:
        wiring.plugin(PrefixSource, DEFAULT_NAME)
        self._load = wiring.plugin(InFlightLoad, self.params.in_flight_load_producer_name)

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        queued = self._load.of(cycle) if self.params.count_queued else {}
        costs = zip(endpoints, self._load.costs(cycle, endpoints), strict=True)
        return load.lowest_is_best(
            [(queued.get(e, 0) + max(new, 1)) * (e.in_flight + 1) for e, new in costs]
        )
