from collections.abc import Iterable

from pydantic import Field

from warmroute.core import Parameters
from warmroute.core.api.flow_plugins import UsageLimit


class StaticLimit(UsageLimit, type="static-usage-limit-policy"):
    """One ceiling for every priority."""

    class Params(Parameters):
        threshold: float = Field(1.0, gt=0, description="Requests wait from this saturation.")

    params: Params

    def ceiling(
        self, group: str, priority: int, saturation: float, configured: Iterable[int]
    ) -> float:
        return self.params.threshold
