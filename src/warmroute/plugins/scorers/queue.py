from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint, Scorer
from warmroute.plugins import load


class Queue(Scorer, type="queue-scorer"):
    """1 for the fewest waiting requests, 0 for the most."""

    reads_metrics = True

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        return load.lowest_is_best(load.waiting(endpoints))
