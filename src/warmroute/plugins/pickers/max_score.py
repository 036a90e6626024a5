from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint
from warmroute.plugins.pickers.base import PicksSeveral


class MaxScore(PicksSeveral, type="max-score-picker"):
    """The highest total; ties are broken at random."""

    def pick(
        self, cycle: Cycle, endpoints: Sequence[Endpoint], totals: Sequence[float]
    ) -> Sequence[Endpoint]:
        count = self.params.max_num_of_endpoints
        if count > 1:
            order = sorted(range(len(totals)), key=lambda i: (-totals[i], cycle.rng.random()))
            return [endpoints[i] for i in order[:count]]
        best = max(totals)
        index = totals.index(best)
        for _ in range(int(cycle.rng.random() * totals.count(best))):
            index = totals.index(best, index + 1)
        return [endpoints[index]]
