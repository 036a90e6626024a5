from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint
from warmroute.plugins.pickers.base import PicksSeveral


class Random(PicksSeveral, type="random-picker"):
    """Any server, whatever its total."""

    def pick(
        self, cycle: Cycle, endpoints: Sequence[Endpoint], totals: Sequence[float]
    ) -> Sequence[Endpoint]:
        count = min(max(self.params.max_num_of_endpoints, 1), len(endpoints))
        return cycle.rng.sample(endpoints, count)
