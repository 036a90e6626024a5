from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint, Scorer
from warmroute.plugins import load


class KvCacheUtilization(Scorer, type="kv-cache-utilization-scorer"):
    """The free share of the KV cache."""

    reads_metrics = True

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        return [1.0 - usage for usage in load.kv_usage(endpoints)]
