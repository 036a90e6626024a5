from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint, Scorer, Wiring
from warmroute.plugins.producers.topology import ReadsTopology, Topology

SCORES = (1.0, 0.2, 0.05, 0.02, 0.0)


class TopologyAffinity(Scorer, type="topology-affinity-scorer"):
    """Nearness to the pick of the stage before: host 1, rack 0.2, zone 0.05, region 0.02."""

    class Params(ReadsTopology):
        pass

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._topology = wiring.plugin(Topology, self.params.topology_producer_name)

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        if (peer := cycle.peer) is None:
            return [0.0] * len(endpoints)
        return [SCORES[self._topology.distance(e, peer)] for e in endpoints]
