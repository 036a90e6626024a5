from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint, Picker, Wiring


class RoundRobin(Picker, type="round-robin-picker"):
    """The server that has waited longest for a pick, whatever its total. A baseline."""

    def setup(self, wiring: Wiring) -> None:
        self._turn = 0

    def pick(
        self, cycle: Cycle, endpoints: Sequence[Endpoint], totals: Sequence[float]
    ) -> Sequence[Endpoint]:
        picked = min(endpoints, key=lambda e: e.state.get(self, 0))
        self._turn = picked.state[self] = self._turn + 1
        return [picked]
