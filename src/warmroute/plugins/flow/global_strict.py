from collections.abc import Mapping

from warmroute.core.api.flow_plugins import Fairness, Flow


class GlobalStrict(Fairness, type="global-strict-fairness-policy"):
    """Only the ordering counts, so tenants are not isolated."""

    def choose(self, flows: Mapping[str, Flow]) -> Flow:
        return min(flows.values(), key=lambda flow: flow.entries[0])
