from collections.abc import Sequence
from typing import Any

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Parameters, Scorer
from warmroute.core.api.parameters import ignored, search


class ActiveRequest(Scorer, type="active-request-scorer"):
    """Prefer few requests in flight, by the router's own count, which is never stale."""

    class Params(Parameters):
        idle_threshold: int = Field(
            0,
            json_schema_extra=search(0, 32),
            description="Up to this many requests still score 1.",
        )
        max_busy_score: float = Field(
            1.0, description="Scales the scores of the others; outside 0 to 1 it means 1."
        )
        request_timeout: Any = ignored("every request is released when it ends")
        in_flight_load_producer_name: Any = ignored("there is one count of requests")

    params: Params

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        counts = [e.in_flight for e in endpoints]
        most, idle = max(counts), max(self.params.idle_threshold, 0)
        if most <= idle:
            return [1.0] * len(counts)
        scale = self.params.max_busy_score
        step = (scale if 0.0 <= scale <= 1.0 else 1.0) / most
        return [1.0 if n <= idle else (most - n) * step for n in counts]
