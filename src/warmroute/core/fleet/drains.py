"""Which servers an operator has drained, each with all its ranks.

An order is kept by the server's id, so it outlives the server's restart and its absence from the
list. Routers exchange all their orders, and for each server the newest wins.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from warmroute.core.api.records import Endpoint
from warmroute.core.fleet.fleet import Fleet

# Several times the largest fleet that one router serves.
MAX_ORDERS = 4096


class Order(NamedTuple):
    # Milliseconds of the wall clock, which is the only one that machines have in common.
    given_at_ms: int
    drained: bool


class Drains:
    def __init__(self, fleet: Fleet) -> None:
        self.orders: dict[str, Order] = {}
        self.on_change: list[Callable[[], None]] = []
        self._fleet = fleet

    def has(self, server_id: str) -> bool:
        order = self.orders.get(server_id)
        return order is not None and order.drained

    def order(self, server_id: str, drained: bool, wall_seconds: float) -> None:
        # Later than the order that it replaces, even if our clock is behind that one's.
        last = self.orders.get(server_id, Order(0, False))
        given_at_ms = max(int(wall_seconds * 1000), last.given_at_ms + 1)
        self.merge({server_id: Order(given_at_ms, drained)})

    def merge(self, orders: Mapping[str, Order]) -> None:
        before = self.orders
        newer = {key: new for key, new in orders.items() if key not in before or new > before[key]}
        if not newer:
            return
        # Past the cap, those that were undone go first, and then the oldest.
        ranked = sorted((before | newer).items(), key=lambda x: (x[1].drained, x[1], x[0]))
        self.orders = dict(ranked[-MAX_ORDERS:])
        for endpoint in list(self._fleet.endpoints.values()):
            key = endpoint.server.id
            if self.orders.get(key) != before.get(key):
                self._fleet.drain(endpoint, self.has(key))
        if self.orders != before:
            for listener in self.on_change:
                listener()

    def joined(self, endpoint: Endpoint) -> None:
        if self.has(endpoint.server.id):
            self._fleet.drain(endpoint, True)
