from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Filter, Wiring
from warmroute.plugins.producers.topology import LEVELS, ReadsTopology, Topology


class TopologyAffinity(Filter, type="topology-affinity-filter"):
    """Keep servers near the pick of the stage before; all, if there is none or none is near."""

    class Params(ReadsTopology):
        min_affinity: Literal["host", "rack", "zone", "region"] = Field(
            "host", description="What they must share, unless they share something closer."
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._topology = wiring.plugin(Topology, self.params.topology_producer_name)
        self._farthest = LEVELS.index(self.params.min_affinity)

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        if (peer := cycle.peer) is None:
            return endpoints
        distance = self._topology.distance
        return [e for e in endpoints if distance(e, peer) <= self._farthest] or endpoints
