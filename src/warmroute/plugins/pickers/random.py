from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint, Picker
from warmroute.plugins.pickers.params import PickerParams


class Random(Picker, type="random-picker"):
    """Any server, whatever its total."""

    class Params(PickerParams):
        pass

    params: Params

    def pick(
        self, cycle: Cycle, endpoints: Sequence[Endpoint], totals: Sequence[float]
    ) -> Sequence[Endpoint]:
        count = min(max(self.params.max_num_of_endpoints, 1), len(endpoints))
        return cycle.rng.sample(endpoints, count)
