from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint
from warmroute.plugins.pickers.base import PicksSeveral


class WeightedRandom(PicksSeveral, type="weighted-random-picker"):
    """A server's chance is in proportion to its total. Totals of 0 or less come last."""

    def pick(
        self, cycle: Cycle, endpoints: Sequence[Endpoint], totals: Sequence[float]
    ) -> Sequence[Endpoint]:
        rng = cycle.rng
        # A race of exponential clocks: the same draw as U^(1/total), without its underflow.
        keys = [(0, rng.expovariate(t)) if t > 0 else (1, rng.random()) for t in totals]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        return [endpoints[i] for i in order[: max(self.params.max_num_of_endpoints, 1)]]
