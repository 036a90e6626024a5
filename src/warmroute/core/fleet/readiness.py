"""Whether the router itself should be sent traffic."""

from warmroute.core.api.records import NOT_CHECKED
from warmroute.core.fleet.fleet import Fleet


class Readiness:
    def __init__(self, fleet: Fleet) -> None:
        self.draining = False
        # Set once it is known which servers there are.
        self.synced = False
        self._fleet = fleet

    @property
    def ready(self) -> bool:
        return bool(self._fleet.healthy) and not self.draining

    @property
    def settled(self) -> bool:
        """The servers are known, and one is healthy or else each has been checked."""
        checked = (e.trouble != NOT_CHECKED for e in self._fleet.endpoints.values())
        return self.synced and (bool(self._fleet.healthy) or all(checked))
