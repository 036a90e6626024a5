"""Every wait of a request in the router, whatever its reason.

A request waits in one of two places: in flow control's queues, which are ordered by priority and
tenant, or on the timers, until its `Hold` falls due or is woken. Either way it is counted,
recorded and cancelled here.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from warmroute.core.admission.flow_control import FlowControl
from warmroute.core.admission.priorities import PriorityPolicy
from warmroute.core.admission.queues import FlowRules
from warmroute.core.admission.timers import Timers
from warmroute.core.api.flow_plugins import Detector
from warmroute.core.api.hold import BACKGROUND, FLOW_CONTROL, PAUSED, Hold
from warmroute.core.api.request import Refusal, Request
from warmroute.core.api.shares import Shares
from warmroute.core.fleet.fleet import Fleet

# For each pool: a bound on the work of placing held requests again. Past it, requests go to their
# pick at once, unless their team is within its share.
MAX_HELD = 2048
# A request's record keeps the latest. The router's own reasons come to less than half of this.
MAX_RECORDED_WAITS = 64


@dataclass(slots=True)
class Wait:
    reason: str
    began_at: float
    # When it ends unless something ends it sooner. Flow control's is later while no server is up.
    deadline: float
    ended_at: float | None = None


class Waiter(Protocol):
    """A request's lifecycle."""

    request: Request
    waits: tuple[Wait, ...]
    on_wait: Callable[[Wait], None] | None

    def finds_room(self, now: float) -> bool: ...


class Resume(Protocol):
    def __call__(self, now: float, refusal: Refusal | None = None) -> None:
        """The wait is over. With a refusal, the request may not go on."""


class Admission:
    def __init__(self, fleet: Fleet) -> None:
        self.timers = Timers()
        # None while the config does not switch it on.
        self.flow_control: FlowControl | None = None
        # The queues. A priority policy uses them too, and they outlive being switched off.
        self.last_flow_control: FlowControl | None = None
        # The highest that the teams and objectives give, or that a request has had.
        self.top_priority = 0
        self._expected: dict[str, int] = {}
        self._policy: PriorityPolicy | None = None
        self._fleet = fleet
        # Each request that waits now, and how to take it out of the place where it does.
        self._open: dict[Request, tuple[Wait, Callable[[], None]]] = {}
        # Those on the timers, by pool.
        self._held = defaultdict[str, Shares](partial(Shares, MAX_HELD))

    def use(
        self,
        rules: FlowRules | None,
        detector: Detector | None,
        policy: PriorityPolicy | None,
    ) -> None:
        """For requests from now on. Flow control that is switched off still lets its own go."""
        self._policy, queues = policy, self.last_flow_control
        if not (rules and detector):
            rules, detector = policy.rules if policy else None, None
        if queues and rules:
            queues.use(rules, detector)
        elif rules:
            queues = self.last_flow_control = FlowControl(rules, detector, self._fleet, self.timers)
        if queues:
            queues.policy = policy
        self.flow_control = queues if detector else None

    @property
    def orders_priorities(self) -> bool:
        return bool(self.flow_control or self._policy)

    def expect_priority(self, source: str, highest: int) -> None:
        """So that a flood of a lower one waits here even if it comes first."""
        self._expected[source] = highest
        self.top_priority = max(0, *self._expected.values())

    def classify(self, request: Request) -> None:
        """At its arrival. Background work is never late, so it has no TTFT target."""
        if request.priority > self.top_priority:
            self.top_priority = request.priority
        elif request.priority < 0 and self._policy and request.runs_model:
            request.is_background, request.ttft_target = True, 0.0

    def must_queue(self, request: Request) -> bool:
        if self.flow_control:
            return request.runs_model
        if request.priority >= self.top_priority or not (self._policy and request.runs_model):
            return False
        return request.is_background or bool(self._fleet.pools.healthy(request.group))

    @property
    def waiting(self) -> int:
        return len(self._open)

    def waiting_by_group(self, background: bool = False) -> Counter[str]:
        """Either the background work, or all the rest."""
        return Counter(each.group for each in self._open if each.is_background is background)

    def paused_by_group(self) -> Counter[str]:
        waits = self._open.items()
        return Counter(request.group for request, (wait, _) in waits if wait.reason == PAUSED)

    def has_room(self, request: Request) -> bool:
        return not self.timers.closed and self._held[request.group].has_room(request.team, 1)

    def may_hold(self, request: Request, hold: Hold, now: float) -> bool:
        return self.has_room(request) and now < hold.until < math.inf and not hold.waiting

    def queue(self, waiter: Waiter, resume: Resume, now: float) -> None:
        """Until flow control lets it go. If that is at once, it has not waited."""
        request, queues = waiter.request, self.last_flow_control
        if queues is None or not (request.gave_way or self.must_queue(request)):
            resume(now)
            return
        fits = waiter.finds_room if request.is_background else None
        if queues.enter(request, partial(self._let_go, request, resume), now, fits):
            ttl = math.inf if request.gave_way else queues.rules.band(request.priority).ttl
            wait = Wait(BACKGROUND if request.is_background else FLOW_CONTROL, now, now + ttl)
            self._begin(waiter, wait, partial(queues.leave, request))

    def take_back(self, waiter: Waiter, resume: Resume, now: float) -> None:
        """It has given way, and waits in its old place, ahead of all that came after it."""
        if self.last_flow_control:
            self.last_flow_control.stepped_aside(waiter.request, now)
        self.queue(waiter, resume, now)

    def hold(self, waiter: Waiter, hold: Hold, resume: Resume, now: float) -> None:
        """A wait with no server reserved.

        Flow control gives the request's room to the next one meanwhile. So afterwards it goes
        through flow control again, in its old place, or it would pass the ceiling on saturation
        and the higher priorities that have come since.
        """

        def queue_again(now: float) -> None:
            if self.timers.closed:  # A router that is stopping sends those that it has admitted.
                resume(now)
            else:
                self.queue(waiter, resume, now)

        if self.last_flow_control:
            self.last_flow_control.stepped_aside(waiter.request, now)
        self.wait(waiter, hold, queue_again, now)

    def wait(self, waiter: Waiter, hold: Hold, resume: Callable[[float], None], now: float) -> None:
        """Until `hold` falls due or is woken. It is never refused."""
        request, held = waiter.request, self._held[waiter.request.group]

        def leave() -> None:
            if hold.waiting and hold.on_hang_up:
                hold.on_hang_up(wait.ended_at or now)
            self.timers.remove(hold)
            held.add(request.team, -1)

        def due(now: float) -> None:
            self.cancel(request, now)
            resume(now)

        held.add(request.team, 1)
        self.timers.add(hold, due)
        wait = Wait(hold.reason, now, max(hold.until, now))
        last = waiter.waits[-1] if waiter.waits else None
        if last and last.reason == wait.reason == PAUSED and last.ended_at == now:
            # It has only looked for room, which a long pause does hundreds of times.
            wait.began_at, waiter.waits = last.began_at, waiter.waits[:-1]
        self._begin(waiter, wait, leave)

    def cancel(self, request: Request, now: float) -> None:
        if opened := self._open.pop(request, None):
            wait, leave = opened
            wait.ended_at = now
            leave()

    def _begin(self, waiter: Waiter, wait: Wait, leave: Callable[[], None]) -> None:
        self._open[waiter.request] = wait, leave
        waiter.waits = (*waiter.waits, wait)[-MAX_RECORDED_WAITS:]
        if waiter.on_wait:
            waiter.on_wait(wait)

    def _let_go(
        self, request: Request, resume: Resume, now: float, refusal: Refusal | None
    ) -> None:
        if opened := self._open.pop(request, None):
            opened[0].ended_at = now
        resume(now, refusal)
