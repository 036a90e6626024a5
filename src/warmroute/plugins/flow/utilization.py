from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Duration, Endpoint, Parameters
from warmroute.plugins.flow.detector import ByRole


class Thresholds(Parameters):
    queue_depth_threshold: int = Field(5, gt=0, description="Waiting requests that mean full.")
    kv_cache_util_threshold: float = Field(0.8, gt=0, le=1, description="KV usage that means full.")

    def load(self, endpoint: Endpoint) -> float | None:
        """None if the server reports neither figure."""
        waiting, usage = endpoint.metrics.waiting, endpoint.metrics.kv_usage
        if waiting is None and usage is None:
            return None
        return max(
            (waiting or 0) / self.queue_depth_threshold, (usage or 0) / self.kv_cache_util_threshold
        )


class Utilization(ByRole, type="utilization-detector"):
    """Saturation from scraped queues and KV usage. A server without fresh metrics is full.

    In a profile, it keeps the servers that are not full, or all if there are none.
    """

    reads_metrics = True

    class Params(Thresholds):
        metrics_staleness_threshold: Duration = Field(
            0.2, gt=0, description="Metrics are stale once a scrape is overdue by this much."
        )
        headroom: float = Field(0.0, ge=0, description="As a filter, allow this share more.")

    params: Params

    def load(self, endpoint: Endpoint, now: float) -> float:
        load = self._fresh_load(endpoint, now)
        return 1.0 if load is None else load

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        limit = 1 + self.params.headroom
        loads = ((e, self._fresh_load(e, cycle.now)) for e in endpoints)
        return [e for e, load in loads if load is not None and load < limit] or endpoints

    def _fresh_load(self, endpoint: Endpoint, now: float) -> float | None:
        overdue = now - endpoint.scrape_due_at > self.params.metrics_staleness_threshold
        return None if overdue else self.params.load(endpoint)
