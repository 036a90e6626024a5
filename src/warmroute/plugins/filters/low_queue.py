from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Filter, Parameters
from warmroute.core.api.parameters import search
from warmroute.plugins import load


class LowQueue(Filter, type="low-queue-filter"):
    """Keep servers with a short queue. That may be none."""

    reads_metrics = True

    class Params(Parameters):
        threshold: int = Field(
            128, ge=0, json_schema_extra=search(1, 256), description="The most waiting requests."
        )

    params: Params

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        queues = zip(endpoints, load.waiting(endpoints), strict=True)
        return [e for e, queue in queues if queue <= self.params.threshold]
