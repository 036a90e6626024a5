"""What all requests share: the scheduler, the fleet and its ledger, and admission."""

from __future__ import annotations

from random import Random
from typing import NamedTuple

from warmroute.core.adapters import Controller
from warmroute.core.admission.admission import Admission
from warmroute.core.admission.objectives import Objectives
from warmroute.core.admission.team_limits import TeamLimits
from warmroute.core.autoscaling.demand import Demand
from warmroute.core.fleet.failed_turns import FailedTurns
from warmroute.core.fleet.fleet import Fleet
from warmroute.core.fleet.ledger import Ledger
from warmroute.core.lifecycle.quarantine import Quarantine
from warmroute.core.scheduling.name_search import NameSearch
from warmroute.core.scheduling.scheduler import Scheduler


class Handoff(NamedTuple):
    """How a prefill's result reaches the decode server."""

    # Both legs are sent at once, and the servers meet by themselves.
    concurrent: bool = False
    # A decode server can compute the prompt itself.
    local_fallback: bool = True
    # Only the decode leg is sent; a sidecar there runs the others.
    delegated: bool = False


class Dispatcher:
    def __init__(
        self, scheduler: Scheduler, rng: Random, retries: int = 2, handoff: Handoff | None = None
    ) -> None:
        self.rng = rng
        self.retries = retries
        self.handoff = handoff or Handoff()
        self.ledger = Ledger()
        self.fleet = Fleet(self.ledger)
        self.admission = Admission(self.fleet)
        self.demand = Demand(self.fleet)
        self.quarantine = Quarantine()
        self.failed_turns = FailedTurns()
        self.name_search = NameSearch()
        self.team_limits = TeamLimits()
        self.objectives = Objectives()
        # Set, before the first request, if there is a catalog of adapters.
        self.adapters: Controller | None = None
        self.use(scheduler)

    def use(self, scheduler: Scheduler) -> None:
        """For requests from now on."""
        self.scheduler = scheduler
        self.ledger.use(scheduler.plugins)
        self.admission.use(scheduler.flow_rules, scheduler.detector, scheduler.priority_policy)

    def saturation(self, now: float, group: str = "") -> float:
        """Of one group of servers, or else of the whole fleet."""
        detector, healthy = self.scheduler.detector, self.fleet.pools.healthy(group)
        return detector.saturation(healthy, now) if detector and healthy else float(not healthy)
