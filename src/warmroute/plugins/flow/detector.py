"""What the saturation detectors share."""

from collections.abc import Sequence

from warmroute.core import Endpoint, Filter
from warmroute.core.api.flow_plugins import Detector
from warmroute.plugins.filters.role import Decode, Prefill


class ByRole(Detector, Filter):
    """Servers are as saturated as the fuller of their prefill and decode servers."""

    def saturation(self, endpoints: Sequence[Endpoint], now: float) -> float:
        groups = Prefill.among(endpoints), Decode.among(endpoints)
        return max(
            (sum(self.load(e, now) for e in group) / len(group) for group in groups if group),
            default=1.0,
        )

    def load(self, endpoint: Endpoint, now: float) -> float:
        """1 means full."""
        raise NotImplementedError
