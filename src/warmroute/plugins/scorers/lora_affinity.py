from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Parameters, Scorer, Wiring
from warmroute.core.api.parameters import search
from warmroute.core.prediction.adapter_slots import Placement
from warmroute.plugins.producers.lora_placement import LoraPlacement


class LoraAffinity(Scorer, type="lora-affinity-scorer"):
    """Prefer a server that runs the adapter, then one with a free slot, then one that queues it."""

    reads_metrics = True

    class Params(Parameters):
        running_score: float = Field(
            1.0,
            ge=0,
            le=1,
            json_schema_extra=search(0.0, 1.0, only_if_given=True),
            description="The adapter is running.",
        )
        free_slot_score: float = Field(
            0.8,
            ge=0,
            le=1,
            json_schema_extra=search(0.0, 1.0, only_if_given=True),
            description="There is room to load it.",
        )
        waiting_score: float = Field(
            0.6,
            ge=0,
            le=1,
            json_schema_extra=search(0.0, 1.0, only_if_given=True),
            description="No room, but it is queued.",
        )
        full_score: float = Field(
            0.0,
            ge=0,
            le=1,
            json_schema_extra=search(0.0, 1.0, only_if_given=True),
            description="None of these.",
        )
        remember_placements: bool = Field(
            False, description="Count adapters just sent, and idle ones still loaded, as running."
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        remember = self.params.remember_placements
        self._placements = wiring.plugin(LoraPlacement).placements if remember else {}

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        model, placements = cycle.request.adapter or cycle.request.model, self._placements
        return [self._tier(e, model, placements.get(e)) for e in endpoints]

    def _tier(self, endpoint: Endpoint, model: str, placed: Placement | None) -> float:
        metrics = endpoint.metrics
        if model in metrics.running_adapters:
            return self.params.running_score
        # A union, because vLLM lists a busy adapter as both running and waiting.
        busy = metrics.running_adapters | metrics.waiting_adapters
        if placed:
            if model in placed.active or model in placed.loaded:
                return self.params.running_score
            busy = busy.union(placed.active)
        if len(busy) < metrics.max_adapters:
            return self.params.free_slot_score
        if model in metrics.waiting_adapters:
            return self.params.waiting_score
        return self.params.full_score
