"""When a request is better off waiting in the router, and what wakes it."""

from itertools import islice
from typing import NamedTuple

from warmroute.core import Cycle, Endpoint, Hold
from warmroute.core.prediction.estimate import Estimate
from warmroute.core.prediction.load import ServerLoad
from warmroute.plugins.default_policy.cost import ON_TIME_SHARE, Costs
from warmroute.plugins.default_policy.harm import expected_harm

# Held requests that one event looks at.
MOST_WAITERS_CHECKED = 4
# Harm above this is worth waiting for while there is time. Searched.
HARM_WORTH_A_WAIT_MISSES = 0.03
# A request that is held for harm leaves when its TTFT would be this share of its target. With 0.5
# the P99 TTFT is a quarter shorter, but two thirds more requests miss their targets on cold caches.
LEAVE_BY_SHARE = 0.8
# A late request stops giving way once its prefill would end within this many TTFT targets, since
# those behind it can then be on time.
HARMLESS_BACKLOG_TARGETS = 0.8
# It also stops once the wait is this many TTFT targets, so that no server runs out of work before
# it is decided again.
SHORT_BACKLOG_TARGETS = 0.25
# Events wake a held request. If none does, it is decided again after this many TTFT targets.
LOOK_AGAIN_TARGETS = 0.25
# For harm, it is this many times its wait so far, if longer. That saves a quarter of the decisions
# under overload, and puts as many requests on target.
LOOK_AGAIN_WAITS = 2.0
# A hold shorter than this many TTFT targets is not worth another decision.
SHORTEST_HOLD_TARGETS = 0.01
# A request's claim on a free slot starts at 1, and grows by this much until it is due. Searched.
URGENT_CLAIM = 2.0
# Once it is late, its claim is back to 1, plus this power of its lateness in targets, so that it
# does not starve. Searched.
LATE_CLAIM_EXPONENT = 4


class _SlotWaiter(NamedTuple):
    hold: Hold
    target: float
    # The last moment at which it can leave and be on time.
    due_at: float
    # The servers whose free slot it would take. It may pass up the rest, to save a read.
    homes: frozenset[Endpoint]

    def claim(self, now: float) -> float:
        """Rising while it can be on time. After that low, until it is a whole target late."""
        if now < self.due_at:
            return 1.0 + URGENT_CLAIM * max(1 - (self.due_at - now) / self.target, 0.0)
        lateness = (now - self.due_at) / (ON_TIME_SHARE * self.target)
        return 1.0 + lateness**LATE_CLAIM_EXPONENT


def give_way(cycle: Cycle, costs: Costs, best: Estimate) -> None:
    """Holds a large request that is late already, while a backlog would make those behind it late.

    An engine prefills in order of arrival, so only the router can let the others pass.
    """
    request, now = cycle.request, cycle.now
    target = request.ttft_target
    ttft = now - request.arrived_at + best.ttft
    if ttft <= target or best.new_tokens < costs.estimator.group.traffic.prefill_tokens:
        return
    backlog = min(
        best.ttft - HARMLESS_BACKLOG_TARGETS * target, best.wait - SHORT_BACKLOG_TARGETS * target
    )
    patience = costs.weights.longest_hold * target - ttft
    if min(backlog, patience) > SHORTEST_HOLD_TARGETS * target:
        cycle.hold = Hold(now + min(patience, LOOK_AGAIN_TARGETS * target))


class Holding:
    def __init__(self) -> None:
        # Those that wait for an adapter slot.
        self.by_adapter: dict[str, list[_SlotWaiter]] = {}
        # Those that wait for streams to get out of harm's way, under each server that could do.
        self.by_server: dict[Endpoint, dict[Hold, Costs]] = {}

    def consider(
        self, cycle: Cycle, costs: Costs, best: Estimate, harm: float, rivals: list[Endpoint]
    ) -> None:
        """`best` is the best placement on offer now, and `rivals` are all that came close."""
        request, now, check = cycle.request, cycle.now, costs.estimator.group.check
        target = request.ttft_target
        ttft = now - request.arrived_at + best.ttft
        patience = costs.weights.longest_hold * target - ttft
        look_again = LOOK_AGAIN_TARGETS * target
        if not best.blocked:
            if harm <= HARM_WORTH_A_WAIT_MISSES or not check.harm_is_real:
                return
            look_again = max(look_again, LOOK_AGAIN_WAITS * (now - request.arrived_at))
            # No request is made late to spare the streams of others.
            patience = min(patience, LEAVE_BY_SHARE * target - ttft)
        if patience < SHORTEST_HOLD_TARGETS * target:
            return
        cycle.hold = hold = Hold(now + min(patience, look_again))
        if best.blocked:
            due_at = request.arrived_at + target - best.ttft
            homes = frozenset(cycle.candidates)
            if costs.avoidable_read() > costs.weights.blocked:
                homes = homes.intersection(s.endpoint for s in costs.worth_waiting_for) or homes
            waiter = _SlotWaiter(hold, target, due_at, homes)
            self.by_adapter[request.adapter] = [*self._slot_waiters(request.adapter), waiter]
        else:
            for server in rivals:
                self._harm_waiters(server)[hold] = costs

    def streams_changed(self, server: ServerLoad, now: float) -> None:
        """Wakes one request that could now go there."""
        waiters = self._harm_waiters(server.endpoint)
        for hold, costs in islice(waiters.items(), MOST_WAITERS_CHECKED):
            harm = expected_harm(costs.estimator.on(server, now), now) if server.placed else 0.0
            if harm <= HARM_WORTH_A_WAIT_MISSES:
                hold.wake()
                del waiters[hold]
                break
        if not waiters:
            del self.by_server[server.endpoint]

    def adapter_sent(self, adapter: str) -> None:
        """It has a slot now, which the others that want it can share."""
        for waiter in self.by_adapter.pop(adapter, ()):
            waiter.hold.wake()

    def slot_freed(self, endpoint: Endpoint, now: float) -> None:
        """It goes to the adapter of the request with the highest claim."""
        best, chosen = 0.0, ""
        for adapter in list(self.by_adapter):
            waiters = self._slot_waiters(adapter)
            if not waiters:
                del self.by_adapter[adapter]
            elif endpoint in waiters[0].homes:
                claim = max(waiter.claim(now) for waiter in waiters)
                if claim > best:
                    best, chosen = claim, adapter
        self.adapter_sent(chosen)

    def _slot_waiters(self, adapter: str) -> list[_SlotWaiter]:
        return [waiter for waiter in self.by_adapter.get(adapter, ()) if waiter.hold.waiting]

    def _harm_waiters(self, server: Endpoint) -> dict[Hold, Costs]:
        known = self.by_server.get(server, {})
        waiters = self.by_server[server] = {h: each for h, each in known.items() if h.waiting}
        return waiters
