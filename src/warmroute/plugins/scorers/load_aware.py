from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Parameters, Scorer
from warmroute.core.api.parameters import search
from warmroute.plugins import load

DEFAULT_THRESHOLD = 128


class LoadAware(Scorer, type="load-aware-scorer"):
    """0.5 for an empty queue, falling to 0 at the threshold."""

    reads_metrics = True

    class Params(Parameters):
        threshold: int = Field(
            DEFAULT_THRESHOLD,
            json_schema_extra=search(1, 256),
            description="Waiting requests that score 0; 0 means the default.",
        )

    params: Params

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        limit = self.params.threshold if self.params.threshold > 0 else DEFAULT_THRESHOLD
        return [0.5 * (1.0 - min(queue, limit) / limit) for queue in load.waiting(endpoints)]
