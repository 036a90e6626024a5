from typing import Self

from warmroute.core import Cycle, Endpoint, Leg, Outcome, Producer, Wiring
from warmroute.core.prediction.adapter_slots import Placement

# For a server that reports no limit: only a bound on memory.
MOST_REMEMBERED = 64


class LoraPlacement(Producer[dict[Endpoint, Placement]], type="lora-placement-producer"):
    """Remember where adapters were sent. vLLM reports only those at work, and a scrape late."""

    sees_peers = skims_peers = True
    placements: dict[Endpoint, Placement]

    def setup(self, wiring: Wiring) -> None:
        self.placements = {}

    def inherit(self, old: Self) -> None:
        self.placements = old.placements

    def produce(self, cycle: Cycle) -> dict[Endpoint, Placement]:
        return self.placements

    def on_send(self, leg: Leg) -> None:
        request, endpoint = leg.cycle.request, leg.endpoint
        if not request.adapter or not request.runs_model:
            return
        if leg.stage == "encode":
            return
        placement = self.placements.get(endpoint) or self.placements.setdefault(
            endpoint, Placement()
        )
        placement.active[request.adapter] = placement.active.get(request.adapter, 0) + 1
        leg.cycle.data[self, endpoint] = placement

    def on_finish(self, leg: Leg) -> None:
        placement: Placement | None = leg.cycle.data.get((self, leg.endpoint))
        if placement is None or leg.stage == "encode":
            return
        adapter, active, loaded = leg.cycle.request.adapter, placement.active, placement.loaded
        active[adapter] -= 1
        if not active[adapter]:
            del active[adapter]
        if leg.outcome not in (Outcome.UNSENT, Outcome.REJECTED):
            loaded.pop(adapter, None)
            loaded[adapter] = None
        slots = leg.endpoint.metrics.max_adapters or MOST_REMEMBERED
        idle = [name for name in loaded if name not in active]
        for name in idle[: max(0, len(idle) + len(active) - slots)]:
            del loaded[name]

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        self.placements.pop(endpoint, None)

    def describe(self, endpoint: Endpoint) -> dict[str, object]:
        if (placement := self.placements.get(endpoint)) is None:
            return {}
        return {"adapters": {**dict.fromkeys(placement.loaded, 0), **placement.active}}

    def snapshot(self, endpoint: Endpoint) -> list[str]:
        return list(placement.loaded) if (placement := self.placements.get(endpoint)) else []

    def restore(self, endpoint: Endpoint, data: list[str]) -> None:
        placement = self.placements.setdefault(endpoint, Placement())
        placement.loaded = placement.loaded or dict.fromkeys(data[-MOST_REMEMBERED:])
