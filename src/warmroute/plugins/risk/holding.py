"""When a request is better off waiting in the router, and who goes next."""

from typing import NamedTuple

from warmroute.core import Cycle, Endpoint, Hold
from warmroute.plugins.risk.prices import Prices
from warmroute.plugins.risk.server import Server


class _Waiter(NamedTuple):
    hold: Hold
    arrived_at: float
    target: float
    # The last moment at which it can leave and be on time.
    due_at: float
    candidates: frozenset[Endpoint]


class Holding:
    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._by_adapter: dict[str, list[_Waiter]] = {}

    def consider(
        self, cycle: Cycle, server: Server, ttft: float, harm: float, blocked: bool, adapter: str
    ) -> None:
        """`ttft` and the rest describe the best placement on offer now."""
        prices, request, now = self._prices, cycle.request, cycle.now
        target = request.ttft_target
        used = now - request.arrived_at + ttft
        patience = prices.longest_hold * target - used
        slack = prices.x_jit * target - used
        if not blocked and harm <= prices.x_give_up and used <= target:
            # Its own target is worth more than the harm, so it leaves just in time.
            patience = min(patience, slack - target / 100) if harm > prices.x_hold_harm else 0.0
        elif not blocked and harm <= prices.x_hold_harm:
            return
        if patience <= 0:
            return
        # A freed slot wakes those who want it, so they need not look as often.
        look_again = target * (0.25 if blocked and adapter else prices.x_poll)
        cycle.hold = hold = Hold(now + min(patience + target / 200, look_again))
        if blocked and adapter:
            due_at = request.arrived_at + target - ttft
            waiter = _Waiter(hold, request.arrived_at, target, due_at, frozenset(cycle.candidates))
            self._by_adapter[adapter] = [*self._waiters(adapter), waiter]

    def adapter_sent(self, adapter: str) -> None:
        """It has a slot now, which the others that want it can share."""
        for waiter in self._by_adapter.pop(adapter, ()):
            waiter.hold.wake()

    def slot_freed(self, endpoint: Endpoint, now: float) -> None:
        """It goes to the adapter with the most requests that can still be on time. Those that
        cannot count for more as they age, or they would starve."""
        best, chosen = 0.0, ""
        for adapter in list(self._by_adapter):
            waiters = self._waiters(adapter)
            if not waiters:
                del self._by_adapter[adapter]
            elif endpoint in waiters[0].candidates:
                value = sum(
                    1.0
                    if now < w.due_at
                    else self._prices.x_aging * (now - w.due_at) / w.target + 1e-3
                    for w in waiters
                )
                if value > best:
                    best, chosen = value, adapter
        self.adapter_sent(chosen)

    @property
    def wants_slots(self) -> bool:
        return bool(self._by_adapter)

    def _waiters(self, adapter: str) -> list[_Waiter]:
        return [waiter for waiter in self._by_adapter.get(adapter, ()) if waiter.hold.waiting]
