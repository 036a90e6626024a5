from collections.abc import Mapping

from warmroute.core import Wiring
from warmroute.core.api.flow_plugins import Fairness, Flow


class RoundRobin(Fairness, type="round-robin-fairness-policy"):
    """Tenants take turns, a request each, in the order of their names."""

    def setup(self, wiring: Wiring) -> None:
        self._last: dict[tuple[str, int], str] = {}

    def choose(self, flows: Mapping[str, Flow]) -> Flow:
        first = flows[min(flows)]
        last = self._last.get((first.group, first.priority), "")
        flow = flows[min((tenant for tenant in flows if tenant > last), default=first.tenant)]
        self._last[flow.group, flow.priority] = flow.tenant
        return flow
