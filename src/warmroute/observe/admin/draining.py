"""What `warmroute drain` asks of the metrics port: to drain a server, and how far that has come."""

from collections.abc import Callable
from time import time

from warmroute.core import Endpoint, Refusal
from warmroute.core.api.records import servers_of
from warmroute.core.fleet.drains import Drains
from warmroute.core.fleet.fleet import Fleet
from warmroute.core.fleet.pools import BOTH, role_of, uncovered
from warmroute.core.sync.state_sync import StateSync
from warmroute.observe.requests.request_log import Facts

# Enough to show how servers are named.
_NAMES_SHOWN = 8


class Draining:
    def __init__(
        self,
        fleet: Fleet,
        drains: Drains,
        sharing: StateSync | None,
        store_connected: Callable[[], bool] | None,
    ) -> None:
        self.sharing, self.store_connected = sharing, store_connected
        self._fleet, self._drains = fleet, drains

    def absent(self) -> list[str]:
        """Drained servers that are not listed now, and will still be drained if they return."""
        drains, listed = self._drains, servers_of(self._fleet.endpoints.values())
        return [key for key in drains.orders if drains.has(key) and key not in listed]

    def order(self, name: str, drained: bool) -> Facts:
        """Raises Refusal."""
        key = self._find(name)
        server, warnings = servers_of(self._fleet.healthy).get(key), []
        if drained and server and (lost := self._only_home_of(server.endpoints[0])):
            warnings.append(f"it is the last server in service for {', '.join(lost)}")
        if self.store_connected and not self.store_connected():
            warnings.append("the store is unreachable, so other replicas will hear of this late")
        self._drains.order(key, drained, time())
        return self.progress(key) | {"warnings": warnings}

    def progress(self, name: str) -> Facts:
        """Raises Refusal."""
        key = self._find(name)
        found = [each for each in self._fleet.known if each.server.id == key]
        counts = [n for e in found for n in (e.metrics.running, e.metrics.waiting) if n is not None]
        order, peers = self._drains.orders.get(key), self.sharing.peers if self.sharing else {}
        return {
            "id": key,
            "drained": self._drains.has(key),
            "state": found[0].health.state.value if found else None,
            "in_flight": sum(each.in_flight for each in found),
            "in_engine": int(sum(counts)) if counts else None,
            "unconfirmed_peers": sum(peer.drains.get(key) != order for peer in peers.values()),
            "store_connected": self.store_connected() if self.store_connected else None,
        }

    def _find(self, name: str) -> str:
        listed = list(servers_of(self._fleet.known))
        if name in listed or name in self._drains.orders:
            return name
        for keys in (listed, self._drains.orders):
            found = sorted({key for key in keys if key.partition("/")[2] == name})
            if len(found) == 1:
                return found[0]
            if found:
                message = f'Several servers are named "{name}". Say which: {", ".join(found)}.'
                raise Refusal(409, "ambiguous_server", message)
        names = [each.name for each in servers_of(self._fleet.known).values()]
        shown = ", ".join(names[:_NAMES_SHOWN]) or "none"
        more = ", and more in /debug/endpoints" * (len(names) > _NAMES_SHOWN)
        message = f'No server is named "{name}". The router has {shown}{more}.'
        raise Refusal(404, "unknown_server", message)

    def _only_home_of(self, endpoint: Endpoint) -> list[str]:
        """Its models and adapters for which no other server could run one of its stages."""
        others = [each for each in self._fleet.healthy if each.server is not endpoint.server]
        lost, role = uncovered(endpoint, endpoint.models or (), others), role_of(endpoint)
        return [(name or "any model") + f" (as {role})" * (role != BOTH) for name in lost]
