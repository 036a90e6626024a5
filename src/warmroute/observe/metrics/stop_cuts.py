"""Notices servers that cut their open requests as they stop, which vLLM does by default."""

import logging

from warmroute.core import Endpoint, Leg, Parameters, Plugin
from warmroute.core.api.faults import Fault
from warmroute.core.api.health_state import State

log = logging.getLogger(__name__)

_CUTS = (Fault.ABORTED, Fault.BROKEN, Fault.EMPTY, Fault.ERROR_EVENT)
# A cut can come before discovery or the health checks show that its server has gone. Both take a
# few seconds.
NOTICE_SECONDS = 10.0


class StopCuts(Plugin):
    """It listens to the ledger, and counts this process's own legs."""

    def __init__(self) -> None:
        super().__init__("stop cuts", Parameters())
        self.total = 0
        # By server: when the first of its recent cuts was, and their number.
        self._recent: dict[Endpoint, tuple[float, int]] = {}

    def on_finish(self, leg: Leg) -> None:
        if leg.fault in _CUTS and not leg.remote and leg.finished_at is not None:
            since, count = self._recent.get(leg.endpoint, (leg.finished_at, 0))
            self._recent[leg.endpoint] = since, count + 1

    def tick(self, now: float) -> None:
        for endpoint, (since, count) in list(self._recent.items()):
            if endpoint.health.state in (State.REMOVED, State.DOWN):
                self.total += count
                log.warning(
                    "%s cut open requests as it stopped: %d. If it was told to stop, give it time"
                    " to finish them, as with vLLM's --shutdown-timeout and a longer grace period.",
                    endpoint.name,
                    count,
                )
            elif now - since < NOTICE_SECONDS:
                continue
            del self._recent[endpoint]
