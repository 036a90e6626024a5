"""Flow control: while a model's servers are saturated, its requests wait here.

Each group of servers has its own queue and limits, so one model's trouble delays no other.
A config's detector says when servers are saturated. Without one, the priority policy does.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from itertools import count
from typing import Protocol

from warmroute.core.admission.priorities import PriorityPolicy
from warmroute.core.admission.queues import Band, FlowRules, GroupQueue
from warmroute.core.admission.timers import Timers
from warmroute.core.api.flow_plugins import Detector, QueuedRequest
from warmroute.core.api.hold import Hold
from warmroute.core.api.records import Leg
from warmroute.core.api.request import Refusal, Request
from warmroute.core.fleet.fleet import Fleet

# As in llm-d, one request leaves a queue at each arrival and each millisecond. That gives a
# detector which reads scrapes the time to notice.
RELEASE_SECONDS = 0.001
# While nothing may leave. Short beside any TTFT, and a fifth of the wake-ups.
BLOCKED_SECONDS = 0.005
# The same without a detector, and between the looks at running background work: a step or two.
POLICY_SECONDS = 0.02
# Of a detector's ceiling, what background work may use. The rest is there for the others at once,
# even if no background request can be stopped.
BACKGROUND_SHARE = 0.8
# One look tries this many background requests of a tenant, and of all tenants, so that one which
# fits nowhere does not hold up the rest. Each try costs a decision.
MOST_TRIED_OF_TENANT, MOST_TRIED = 4, 12


class Watcher(Protocol):
    """Keeps flow control's metrics. Its clock times flow control's work, and decides nothing."""

    def clock(self) -> float: ...

    def entered(self, request: Request, seconds: float, refused: bool) -> None: ...

    def looked(self, seconds: float) -> None: ...

    def left(self, entry: QueuedRequest, outcome: str) -> None: ...


class FlowControl:
    def __init__(
        self, rules: FlowRules, detector: Detector | None, fleet: Fleet, timers: Timers
    ) -> None:
        # By the name of their group.
        self.queues: dict[str, GroupQueue] = {}
        self.waiting: OrderedDict[Request, QueuedRequest] = OrderedDict()
        self.size = 0
        # For all groups together. Past it, the largest queue loses a request.
        self.max_bytes = math.inf
        self.outcomes: Counter[str] = Counter()
        self.watcher: Watcher | None = None
        self.policy: PriorityPolicy | None = None
        self._fleet, self._pools = fleet, fleet.pools
        self._pools_version = fleet.pools.version
        self._timers = timers
        self._numbers = count()
        # The rank and number of each open request, which it keeps if it has to queue again.
        self._places: dict[Request, tuple[float, int]] = {}
        self._timer = Hold(0.0)
        self.use(rules, detector)

    def use(self, rules: FlowRules, detector: Detector | None) -> None:
        """Those that wait keep their place in their flow."""
        self.rules, self._detector = rules, detector
        for queue in self.queues.values():
            for priority, band in queue.bands.items():
                band.rules = rules.band(priority)
                for flow in band.flows.values():
                    band.rules.fairness.joined(flow)

    def enter(
        self,
        request: Request,
        resume: Callable[[float, Refusal | None], None],
        now: float,
        fits: Callable[[float], bool] | None = None,
    ) -> bool:
        """Whether it has to wait. If not, `resume` has been called.

        `resume` is called exactly once, unless after `leave`.
        """
        began = self._clock()
        self._follow_pools()
        rules, queue = self.rules.band(request.priority), self._queue_of(request.group)
        if not (returning := request in self._places):
            rank = rules.ordering.rank(request, now + rules.ttl)
            self._places[request] = rank, next(self._numbers)
        entry = QueuedRequest(*self._places[request], request, now, resume, returning, fits)
        self.waiting[request] = entry
        self._join(queue, entry)
        self.size += request.size
        seconds, refused = self._clock() - began, False
        # One that gave way has only just been taken off its server, and must not be lost by it.
        if not request.gave_way:
            self._release_one(queue, now)
            if request in self.waiting:
                self._make_room(queue, request, now)
                refused = request not in self.waiting
        if self.watcher:
            self.watcher.entered(request, seconds, refused)
        self._look_again(now, RELEASE_SECONDS)
        return request in self.waiting

    def leave(self, request: Request) -> None:
        if entry := self.waiting.get(request):
            self._remove(entry, "cancelled")

    def first_token(self, request: Request) -> None:
        if queue := self.queues.get(request.group):
            queue.throttle.began(request)

    def stepped_aside(self, request: Request, now: float) -> None:
        """It was let go but is held, so it says nothing about the servers' speed."""
        if queue := self.queues.get(request.group):
            queue.throttle.ended(request, None, now)

    def ended(self, request: Request, leg: Leg | None, now: float) -> None:
        """For every request that has entered. `leg` is its last, if it was sent."""
        self._places.pop(request, None)
        if queue := self.queues.get(request.group):
            queue.throttle.ended(request, leg, now)

    def _queue_of(self, group: str) -> GroupQueue:
        return self.queues.get(group) or self.queues.setdefault(group, GroupQueue(group))

    def _join(self, queue: GroupQueue, entry: QueuedRequest) -> None:
        rules = self.rules.band(entry.request.priority)
        if len((flow := queue.add(entry, rules)).entries) == 1:
            rules.fairness.joined(flow)

    def _follow_pools(self) -> None:
        """Moves those whose group has changed. One whose model has gone waits for it to return."""
        pools = self._pools
        if self._pools_version == pools.version:
            return
        self._pools_version = pools.version
        grown = set()
        for request, entry in self.waiting.items():
            self._fleet.resolve(request)
            name = pools.of(request).name
            if name != request.group and (request.base_model or not request.group):
                old, new = self.queues[request.group], self._queue_of(name)
                old.remove(entry)
                request.group, new.empty_at = name, max(new.empty_at, old.empty_at)
                self._join(new, entry)
                grown.add(new)
        for band in (band for queue in grown for band in queue.bands.values()):
            band.entries = dict(sorted(band.entries.items(), key=lambda item: item[1].queued_at))
        self.queues = {
            name: queue
            for name, queue in self.queues.items()
            if queue.bands or not name or name in pools.by_name
        }

    def _tick(self, now: float) -> None:
        self._follow_pools()
        released = False
        if self._timers.closed:
            self._shut_down(now)
            return
        if self.policy:
            self.policy.relieve(now)
        # Groups may have servers in common, whose room goes to the highest priority.
        busy = [queue for queue in self.queues.values() if queue.bands]
        for queue in sorted(busy, key=lambda queue: -max(queue.bands)):
            self._expire(queue, now)
            if self._release_one(queue, now):
                released = True
            elif self.policy and max(queue.bands, default=-1) >= 0:
                # Background work counts as load, which must not keep the others out.
                self.policy.stop_one(self._pools.healthy(queue.group), now)
        blocked_seconds = BLOCKED_SECONDS if self._detector and self.waiting else POLICY_SECONDS
        self._look_again(now, RELEASE_SECONDS if released else blocked_seconds)

    def _look_again(self, now: float, seconds: float) -> None:
        if self._timers.closed:
            self._shut_down(now)
        elif not self._timer.waiting and (
            self.waiting or (self.policy and self.policy.runs_background)
        ):
            self._timer = Hold(now + seconds)
            self._timers.add(self._timer, self._tick)

    def _shut_down(self, now: float) -> None:
        """Only a config's queue, or background work that has not begun, is ever refused for it."""
        for entry in list(self.waiting.values()):
            request = entry.request
            if not request.gave_way and (self._detector or request.is_background):
                self._refuse(entry, now, 503, "shutting-down", "The router is shutting down.")
            elif request in self.waiting:
                self._remove(entry, "dispatched")
                entry.resume(now, None)

    def _clock(self) -> float:
        return self.watcher.clock() if self.watcher else 0.0

    def _release_one(self, queue: GroupQueue, now: float) -> bool:
        began = self._clock()
        entry = self._next_to_leave(queue, now)
        if self.watcher:
            self.watcher.looked(self._clock() - began)
        if entry is None:
            return False
        self._remove(entry, "dispatched")
        queue.throttle.released(entry.request, now)
        entry.resume(now, None)
        return True

    def _next_to_leave(self, queue: GroupQueue, now: float) -> QueuedRequest | None:
        if not (servers := self._pools.healthy(queue.group)):
            queue.empty_at = now
            return None
        if not queue.bands:
            return None
        priority, rules, policy = max(queue.bands), self.rules, self.policy
        is_background = policy is not None and priority < 0
        if self._detector:
            saturation = self._detector.saturation(servers, now)
            ceiling = rules.limit.ceiling(queue.group, priority, saturation, rules.bands)
            ceiling *= queue.throttle.share_for(priority, len(servers), now)
            if saturation >= ceiling * (BACKGROUND_SHARE if is_background else 1.0):
                return None
        asks_policy = is_background or not self._detector
        if policy and asks_policy and not policy.has_room(priority, servers, now):
            return None
        band = queue.bands[priority]
        if is_background:
            return _first_that_fits(band, now)
        return band.rules.fairness.choose(band.flows).entries[0]

    def _expire(self, queue: GroupQueue, now: float) -> None:
        """Time spent waiting for a first server does not count against the usual TTL."""
        for band in list(queue.bands.values()):
            if not self._pools.healthy(queue.group):
                ttl = self.rules.no_endpoint_ttl
            elif now - queue.empty_at < (ttl := band.rules.ttl):
                continue
            for entry in band.queued_by(now - ttl):
                self._turn_away(entry, now, "ttl-expired", f"The request waited {ttl:g} seconds.")

    def _make_room(self, queue: GroupQueue, newcomer: Request, now: float) -> None:
        """Within the band first, and then at the expense of the lowest priority."""
        band, rules = queue.bands[newcomer.priority], self.rules

        def drop(entry: QueuedRequest) -> None:
            self._turn_away(entry, now, "saturated", "The router's queue is full.")

        if newcomer.size > min(band.rules.max_bytes, rules.max_bytes, self.max_bytes):
            drop(self.waiting[newcomer])
        while (by_size := band.size > band.rules.max_bytes) or (
            len(band.entries) > band.rules.max_requests
        ):
            drop(band.first_to_drop(by_size))
        while (by_size := queue.size > rules.max_bytes) or queue.requests > rules.max_requests:
            drop(queue.first_to_drop(by_size))
        while self.size > self.max_bytes:
            drop(max(self.queues.values(), key=lambda each: each.size).first_to_drop(by_size=True))

    def _turn_away(self, entry: QueuedRequest, now: float, reason: str, message: str) -> None:
        if self._pools.healthy(entry.request.group):
            self._refuse(entry, now, 429, reason, f"The model servers are saturated. {message}")
        else:
            message = f"No server of this model is healthy. {message}"
            self._refuse(entry, now, 503, "no-endpoints", message)

    def _refuse(
        self, entry: QueuedRequest, now: float, status: int, reason: str, message: str
    ) -> None:
        if entry.request in self.waiting:
            self._remove(entry, reason)
            code = reason.replace("-", "_")
            entry.resume(now, Refusal(status, code, message, f"rejected-{reason}"))

    def _remove(self, entry: QueuedRequest, outcome: str) -> None:
        request = entry.request
        del self.waiting[request]
        self.queues[request.group].remove(entry)
        self.size -= request.size
        self.outcomes[outcome] += 1
        if self.watcher:
            self.watcher.left(entry, outcome)


def _first_that_fits(band: Band, now: float) -> QueuedRequest | None:
    flows, tried = dict(band.flows), 0
    while flows and tried < MOST_TRIED:
        flow = flows.pop(band.rules.fairness.choose(flows).tenant)
        for entry in flow.entries[:MOST_TRIED_OF_TENANT]:
            if entry.fits is None or entry.fits(now):
                return entry
            tried += 1
    return None
