"""The order of one tenant's waiting requests. Ties go by arrival."""

import math

from warmroute.core import Request
from warmroute.core.api.flow_plugins import Ordering


class Fcfs(Ordering, type="fcfs-ordering-policy"):
    """First come, first served."""

    def rank(self, request: Request, expires_at: float) -> float:
        return 0.0


class Edf(Ordering, type="edf-ordering-policy"):
    """The first to expire goes first. All requests have one TTL, so that is the oldest."""

    def rank(self, request: Request, expires_at: float) -> float:
        return expires_at


class SloDeadline(Ordering, type="slo-deadline-ordering-policy"):
    """The first to miss its TTFT target goes first. Those without one go last."""

    reads_targets = True

    def rank(self, request: Request, expires_at: float) -> float:
        return request.arrived_at + request.ttft_target if request.ttft_target else math.inf
