from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint, Filter
from warmroute.plugins import load


class LeastKvCache(Filter, type="least-kv-cache-filter"):
    """Of N servers, keep those whose KV usage is in the lowest Nth of the range."""

    reads_metrics = True

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        usages = load.kv_usage(endpoints)
        limit = min(usages) + (max(usages) - min(usages)) / len(usages)
        return [e for e, usage in zip(endpoints, usages, strict=True) if usage <= limit]
