from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Filter, Parameters
from warmroute.plugins import load

Metric = Literal["active-requests", "running-requests", "waiting-queue", "kv-cache-utilization"]

_READERS: dict[Metric, Callable[[Sequence[Endpoint]], Sequence[float]]] = {
    "active-requests": lambda endpoints: [e.in_flight for e in endpoints],
    "running-requests": load.running,
    "waiting-queue": load.waiting,
    "kv-cache-utilization": load.kv_usage,
}


class Condition(Parameters):
    metric: Metric = Field(description="What is measured.")
    max_value: float = Field(ge=0, description="The most that is allowed.")


class Utilization(Filter, type="utilization-filter"):
    """Keep servers that meet every condition."""

    reads_metrics = True

    class Params(Parameters):
        conditions: list[Condition] = Field(min_length=1)
        fallback_on_empty: bool = Field(False, description="Keep all rather than none.")

    params: Params

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        over = {
            endpoint
            for condition in self.params.conditions
            for endpoint, value in zip(
                endpoints, _READERS[condition.metric](endpoints), strict=True
            )
            if value > condition.max_value
        }
        kept = [e for e in endpoints if e not in over]
        return endpoints if not kept and self.params.fallback_on_empty else kept
