from collections.abc import Sequence
from typing import Any

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Leg, Scorer, Wiring
from warmroute.core.api.parameters import ignored
from warmroute.plugins.prefix.source import ReadsPrefix


class NoHitLru(Scorer, type="no-hit-lru-scorer"):
    """Deal out prompts that nobody has cached in turn, so that caches fill evenly."""

    class Params(ReadsPrefix):
        lru_size: int = Field(1024, gt=0, description="Endpoints remembered.")
        prefix_plugin_type: Any = ignored("use prefixMatchInfoProducerName")
        prefix_plugin_name: Any = ignored("use prefixMatchInfoProducerName")

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._prefix = self.params.prefix_source(wiring)
        self._used: dict[Endpoint, None] = {}  # oldest first

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        cold = cycle.data[self] = self._prefix.of(cycle).blocks.keys().isdisjoint(endpoints)
        if not cold:
            return [0.5] * len(endpoints)
        if len(endpoints) == 1:
            return [1.0]
        order = [e for e in endpoints if e not in self._used] + list(self._used)
        ranks = {endpoint: rank for rank, endpoint in enumerate(order)}
        return [max(0.0, 1.0 - ranks[e] / (len(endpoints) - 1)) for e in endpoints]

    def on_send(self, leg: Leg) -> None:
        if leg.cycle.data.get(self) and leg.stage != "encode":
            self._used.pop(leg.endpoint, None)
            self._used[leg.endpoint] = None
            if len(self._used) > self.params.lru_size:
                del self._used[next(iter(self._used))]

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        self._used.pop(endpoint, None)
