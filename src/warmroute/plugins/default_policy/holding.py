"""When a request is better off waiting in the router, and who goes next."""

from typing import NamedTuple

from warmroute.core import Cycle, Endpoint, Hold
from warmroute.plugins.default_policy.prices import Prices

# All searched for, like the prices. A TTFT predicted within this share of its target is safe.
ON_TIME = 0.95
# Harm above the first is worth waiting for while there is time; above the second, even after.
HARM_WORTH_A_WAIT, HARM_WORTH_A_MISS = 0.03, 0.45
# In TTFT targets. A freed slot wakes those who want it, so they need not look as often.
LOOK_AGAIN, LOOK_FOR_SLOT = 0.02, 0.25


class _Waiter(NamedTuple):
    hold: Hold
    target: float
    # The last moment at which it can leave and be on time.
    due_at: float
    candidates: frozenset[Endpoint]

    def claim(self, now: float) -> float:
        """1 while it can be on time. After that little, until it is a whole target late."""
        if now < self.due_at:
            return 1.0
        return 1e-3 + ((now - self.due_at) / (ON_TIME * self.target)) ** 4


class Holding:
    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        # Those that wait for an adapter slot.
        self.by_adapter: dict[str, list[_Waiter]] = {}

    def consider(self, cycle: Cycle, ttft: float, harm: float, blocked: bool, adapter: str) -> None:
        """`ttft` and the rest describe the best placement on offer now."""
        prices, request, now = self._prices, cycle.request, cycle.now
        target = request.ttft_target
        used = now - request.arrived_at + ttft
        patience = prices.longest_hold * target - used
        slack = ON_TIME * target - used
        if not blocked and harm <= HARM_WORTH_A_MISS and used <= target:
            # Its own target is worth more than the harm, so it leaves just in time.
            patience = min(patience, slack - target / 100) if harm > HARM_WORTH_A_WAIT else 0.0
        elif not blocked and harm <= HARM_WORTH_A_WAIT:
            return
        if patience <= 0:
            return
        look_again = target * (LOOK_FOR_SLOT if blocked else LOOK_AGAIN)
        cycle.hold = hold = Hold(now + min(patience + target / 200, look_again))
        if blocked:
            due_at = request.arrived_at + target - ttft
            waiter = _Waiter(hold, target, due_at, frozenset(cycle.candidates))
            self.by_adapter[adapter] = [*self._waiters(adapter), waiter]

    def adapter_sent(self, adapter: str) -> None:
        """It has a slot now, which the others that want it can share."""
        for waiter in self.by_adapter.pop(adapter, ()):
            waiter.hold.wake()

    def slot_freed(self, endpoint: Endpoint, now: float) -> None:
        """It goes to the adapter with the most requests that can still be on time. Those that
        cannot count for more as they age, or they would starve."""
        best, chosen = 0.0, ""
        for adapter in list(self.by_adapter):
            waiters = self._waiters(adapter)
            if not waiters:
                del self.by_adapter[adapter]
            elif endpoint in waiters[0].candidates:
                value = sum(waiter.claim(now) for waiter in waiters)
                if value > best:
                    best, chosen = value, adapter
        self.adapter_sent(chosen)

    def _waiters(self, adapter: str) -> list[_Waiter]:
        return [waiter for waiter in self.by_adapter.get(adapter, ()) if waiter.hold.waiting]
