"""Whether the router itself should be sent traffic."""

from warmroute.core.api.records import NOT_CHECKED
from warmroute.core.fleet.fleet import Fleet


class Readiness:
    def __init__(self, fleet: Fleet) -> None:
        self.draining = False
        # Set once it is known which servers there are.
        self.synced = False
        # Set while a new replica is still learning what the others know.
        self.catching_up = False
        self._fleet = fleet

    @property
    def ready(self) -> bool:
        return bool(self._fleet.healthy) and not self.draining

    @property
    def wants_traffic(self) -> bool:
        """For probes. Requests must reach an empty pool's router, or nothing would scale it up."""
        return self.settled and not (self.draining or self.catching_up)

    @property
    def settled(self) -> bool:
        """The servers are known, and one is healthy or else each has been checked."""
        checked = (e.trouble != NOT_CHECKED for e in self._fleet.endpoints.values())
        return self.synced and (bool(self._fleet.healthy) or all(checked))
