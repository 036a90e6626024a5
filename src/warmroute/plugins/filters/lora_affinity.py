from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Filter, Parameters
from warmroute.core.api.parameters import search


class LoraAffinity(Filter, type="lora-affinity-filter"):
    """Keep the servers that have the adapter or, now and then, those with room for it."""

    reads_metrics = True

    class Params(Parameters):
        threshold: float = Field(
            0.999,
            ge=0,
            le=1,
            json_schema_extra=search(0.5, 1.0),
            description="The chance of keeping those that have it.",
        )

    params: Params

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        name = cycle.request.adapter or cycle.request.model
        warm, roomy = [], []
        for endpoint in endpoints:
            metrics = endpoint.metrics
            busy = metrics.running_adapters | metrics.waiting_adapters
            if name in busy:
                warm.append(endpoint)
            # vLLM reports no limit before its first step, or without LoRA. That is not "full".
            elif len(busy) < metrics.max_adapters or not metrics.max_adapters:
                roomy.append(endpoint)
        if warm and roomy:
            return warm if cycle.rng.random() < self.params.threshold else roomy
        return warm or roomy
