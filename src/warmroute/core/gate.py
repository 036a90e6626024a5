"""Flow control: while the fleet is saturated, requests wait here by priority and tenant."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from warmroute.core.fleet import Fleet
from warmroute.core.flow import Detector, Fairness, Flow, Ordering, Ticket, UsageLimit
from warmroute.core.queue import Hold, Queue
from warmroute.core.request import Refusal, Request

# As in llm-d, one request leaves at each arrival and each millisecond. That gives a detector
# which reads scrapes the time to notice.
RELEASE_SECONDS = 0.001
# While nothing may leave. Short beside any TTFT, and a fifth of the wake-ups.
BLOCKED_SECONDS = 0.005


@dataclass(frozen=True)
class BandRules:
    fairness: Fairness
    ordering: Ordering
    max_requests: float
    max_bytes: float
    ttl: float


@dataclass(frozen=True)
class FlowRules:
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


class Watcher(Protocol):
    """Keeps the gate's metrics. Its clock times the gate's own work, and decides nothing."""

    def clock(self) -> float: ...

    def entered(self, request: Request, seconds: float, refused: bool) -> None: ...

    def looked(self, seconds: float) -> None: ...

    def left(self, ticket: Ticket, outcome: str) -> None: ...


class Band:
    def __init__(self, rules: BandRules) -> None:
        self.rules = rules
        self.flows: dict[str, Flow] = {}
        # Oldest first.
        self.tickets: dict[Request, Ticket] = {}
        self.size = 0

    def first_to_drop(self, by_size: bool) -> Ticket:
        if not self.rules.fairness.shares_room:
            return next(reversed(self.tickets.values()))
        flows = self.flows.values()
        return max(flows, key=lambda flow: flow.size if by_size else len(flow.tickets)).tickets[-1]


class Gate:
    def __init__(self, rules: FlowRules, detector: Detector, fleet: Fleet, queue: Queue) -> None:
        # Only those with something waiting.
        self.bands: dict[int, Band] = {}
        self.waiting: OrderedDict[Request, Ticket] = OrderedDict()
        self.size = 0
        self.outcomes: Counter[str] = Counter()
        self.watcher: Watcher | None = None
        self._fleet = fleet
        self._queue = queue
        self._numbers = count()
        self._timer = Hold(0.0)
        self._empty_at = -math.inf
        self.use(rules, detector)

    def use(self, rules: FlowRules, detector: Detector) -> None:
        """Those that wait keep their place in their flow."""
        self.rules, self.max_bytes, self._detector = rules, rules.max_bytes, detector
        for priority, band in self.bands.items():
            band.rules = rules.band(priority)
            for flow in band.flows.values():
                band.rules.fairness.joined(flow)

    def enter(
        self, request: Request, resume: Callable[[float, Refusal | None], None], now: float
    ) -> None:
        """`resume` is called exactly once, perhaps before this returns, unless after `leave`."""
        began = self._clock()
        rules = self.rules.band(request.priority)
        rank = rules.ordering.rank(request, now + rules.ttl)
        self._add(Ticket(rank, next(self._numbers), request, now, resume), rules)
        seconds, refused = self._clock() - began, False
        self._release_one(now)
        if request in self.waiting:
            self._make_room(request, now)
            refused = request not in self.waiting
        if self.watcher:
            self.watcher.entered(request, seconds, refused)
        self._look_again(now, RELEASE_SECONDS)

    @property
    def timer_is_set(self) -> bool:
        return self._timer.waiting

    def leave(self, request: Request) -> None:
        if ticket := self.waiting.get(request):
            self._remove(ticket, "cancelled")

    def _tick(self, now: float) -> None:
        self._expire(now)
        self._look_again(now, RELEASE_SECONDS if self._release_one(now) else BLOCKED_SECONDS)

    def _look_again(self, now: float, seconds: float) -> None:
        if self._queue.closed:
            for ticket in list(self.waiting.values()):
                self._refuse(ticket, now, 503, "shutting-down", "The router is shutting down.")
        elif self.waiting and not self._timer.waiting:
            self._timer = Hold(now + seconds)
            self._queue.add_timer(self._timer, self._tick)

    def _clock(self) -> float:
        return self.watcher.clock() if self.watcher else 0.0

    def _release_one(self, now: float) -> bool:
        began = self._clock()
        ticket = self._next_to_leave(now)
        if self.watcher:
            self.watcher.looked(self._clock() - began)
        if ticket is None:
            return False
        self._remove(ticket, "dispatched")
        ticket.resume(now, None)
        return True

    def _next_to_leave(self, now: float) -> Ticket | None:
        if not self._fleet.healthy:
            self._empty_at = now
            return None
        if not self.bands:
            return None
        priority = max(self.bands)
        saturation = self._detector.saturation(self._fleet.healthy, now)
        if saturation >= self.rules.limit.ceiling(priority, saturation, self.rules.bands):
            return None
        band = self.bands[priority]
        return band.rules.fairness.choose(band.flows).tickets[0]

    def _expire(self, now: float) -> None:
        """Time spent waiting for a first server does not count against the usual TTL."""
        for band in list(self.bands.values()):
            if not self._fleet.healthy:
                ttl = self.rules.no_endpoint_ttl
            elif now - self._empty_at < (ttl := band.rules.ttl):
                continue
            while band.tickets:
                ticket = next(iter(band.tickets.values()))
                if now - ticket.queued_at < ttl:
                    break
                self._turn_away(ticket, now, "ttl-expired", f"The request waited {ttl:g} seconds.")

    def _make_room(self, newcomer: Request, now: float) -> None:
        """Within the band first, and then at the expense of the lowest priority."""
        band, message = self.bands[newcomer.priority], "The router's queue is full."
        if newcomer.size > min(band.rules.max_bytes, self.max_bytes):
            self._turn_away(self.waiting[newcomer], now, "saturated", message)
        while (by_size := band.size > band.rules.max_bytes) or (
            len(band.tickets) > band.rules.max_requests
        ):
            self._turn_away(band.first_to_drop(by_size), now, "saturated", message)
        while (by_size := self.size > self.max_bytes) or (
            len(self.waiting) > self.rules.max_requests
        ):
            lowest = self.bands[min(self.bands)]
            self._turn_away(lowest.first_to_drop(by_size), now, "saturated", message)

    def _turn_away(self, ticket: Ticket, now: float, reason: str, message: str) -> None:
        if self._fleet.healthy:
            self._refuse(ticket, now, 429, reason, f"The model servers are saturated. {message}")
        else:
            self._refuse(ticket, now, 503, "no-endpoints", f"No model server is healthy. {message}")

    def _refuse(self, ticket: Ticket, now: float, status: int, reason: str, message: str) -> None:
        if ticket.request in self.waiting:
            self._remove(ticket, reason)
            code = reason.replace("-", "_")
            ticket.resume(now, Refusal(status, code, message, f"rejected-{reason}"))

    def _add(self, ticket: Ticket, rules: BandRules) -> None:
        request = ticket.request
        if (band := self.bands.get(request.priority)) is None:
            band = self.bands[request.priority] = Band(rules)
        if (flow := band.flows.get(request.tenant)) is None:
            flow = band.flows[request.tenant] = Flow(request.priority, request.tenant)
            rules.fairness.joined(flow)
        insort(flow.tickets, ticket)
        self.waiting[request] = band.tickets[request] = ticket
        flow.size += request.size
        band.size += request.size
        self.size += request.size

    def _remove(self, ticket: Ticket, outcome: str) -> None:
        request = ticket.request
        band = self.bands[request.priority]
        flow = band.flows[request.tenant]
        del self.waiting[request], band.tickets[request]
        del flow.tickets[bisect_left(flow.tickets, ticket)]
        flow.size -= request.size
        band.size -= request.size
        self.size -= request.size
        if not flow.tickets:
            del band.flows[request.tenant]
        if not band.tickets:
            del self.bands[request.priority]
        self.outcomes[outcome] += 1
        if self.watcher:
            self.watcher.left(ticket, outcome)
