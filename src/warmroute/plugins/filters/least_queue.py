from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint, Filter
from warmroute.plugins import load


class LeastQueue(Filter, type="least-queue-filter"):
    """Of N servers, keep those whose queue is in the lowest Nth of the range."""

    reads_metrics = True

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        queues = load.waiting(endpoints)
        limit = min(queues) + (max(queues) - min(queues)) // len(queues)
        return [e for e, queue in zip(endpoints, queues, strict=True) if queue <= limit]
