"""The requests that wait in flow control for one group of servers, by priority and tenant."""

import math
from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from warmroute.core.admission.throttle import PriorityThrottle
from warmroute.core.api.flow_plugins import Fairness, Flow, Ordering, QueuedRequest, UsageLimit
from warmroute.core.api.request import Request


@dataclass(frozen=True)
class BandRules:
    fairness: Fairness
    ordering: Ordering
    max_requests: float
    max_bytes: float
    ttl: float


@dataclass(frozen=True)
class FlowRules:
    """Its limits hold for each group of servers."""

    limit: UsageLimit
    bands: Mapping[int, BandRules]
    # For priorities that `bands` lacks.
    other_band: BandRules
    other_negative_band: BandRules
    max_requests: float
    max_bytes: float
    no_endpoint_ttl: float

    def band(self, priority: int) -> BandRules:
        other = self.other_band if priority >= 0 else self.other_negative_band
        return self.bands.get(priority, other)


class Band:
    def __init__(self, rules: BandRules) -> None:
        self.rules = rules
        self.flows: dict[str, Flow] = {}
        # Oldest first.
        self.entries: dict[Request, QueuedRequest] = {}
        self.size = 0

    def queued_by(self, at: float) -> list[QueuedRequest]:
        """Apart from those that gave way, whose clients are not to notice."""
        old = takewhile(lambda entry: entry.queued_at <= at, self.entries.values())
        return [entry for entry in old if not entry.request.gave_way]

    def first_to_drop(self, by_size: bool) -> QueuedRequest:
        if not self.rules.fairness.shares_room:
            entries = self.entries.values()
            newcomers = (each for each in reversed(entries) if not each.returning)
            return next(newcomers, None) or next(reversed(entries))
        flows = self.flows.values()
        return max(flows, key=lambda flow: flow.size if by_size else len(flow.entries)).entries[-1]


class GroupQueue:
    def __init__(self, group: str) -> None:
        self.group = group
        # Only those with something waiting.
        self.bands: dict[int, Band] = {}
        self.requests = self.size = 0
        # When it was last seen to have no healthy server.
        self.empty_at = -math.inf
        self.throttle = PriorityThrottle()

    def add(self, entry: QueuedRequest, rules: BandRules) -> Flow:
        request = entry.request
        if (band := self.bands.get(request.priority)) is None:
            band = self.bands[request.priority] = Band(rules)
        if (flow := band.flows.get(request.tenant)) is None:
            flow = band.flows[request.tenant] = Flow(request.priority, request.tenant, self.group)
        insort(flow.entries, entry)
        band.entries[request] = entry
        flow.size += request.size
        band.size += request.size
        self.size += request.size
        self.requests += 1
        return flow

    def remove(self, entry: QueuedRequest) -> None:
        request = entry.request
        band = self.bands[request.priority]
        flow = band.flows[request.tenant]
        del band.entries[request]
        del flow.entries[bisect_left(flow.entries, entry)]
        flow.size -= request.size
        band.size -= request.size
        self.size -= request.size
        self.requests -= 1
        if not flow.entries:
            del band.flows[request.tenant]
        if not band.entries:
            del self.bands[request.priority]

    def first_to_drop(self, by_size: bool) -> QueuedRequest:
        return self.bands[min(self.bands)].first_to_drop(by_size)
