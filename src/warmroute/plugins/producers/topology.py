from pydantic import Field

from warmroute.core import Endpoint, Parameters, Producer, Wiring

LEVELS = ("host", "rack", "zone", "region")
APART = len(LEVELS)


class Topology(Producer[None], type="topology-extractor"):
    """Say which endpoint labels hold a server's place. Each level is compared alone."""

    class Params(Parameters):
        hostname: str = Field("kubernetes.io/hostname", description="The host's label.")
        rack: str = Field("topology.kubernetes.io/rack", description="The rack's.")
        zone: str = Field("topology.kubernetes.io/zone", description="The zone's.")
        region: str = Field("topology.kubernetes.io/region", description="The region's.")

    params: Params

    def setup(self, wiring: Wiring) -> None:
        params = self.params
        self._labels = (params.hostname, params.rack, params.zone, params.region)

    def distance(self, one: Endpoint, other: Endpoint) -> int:
        """The index in LEVELS of the closest level that they share, or APART."""
        for level, label in enumerate(self._labels):
            if (place := one.labels.get(label)) and place == other.labels.get(label):
                return level
        return APART


class ReadsTopology(Parameters):
    topology_producer_name: str = Field(Topology.type, description="The labels to go by.")
