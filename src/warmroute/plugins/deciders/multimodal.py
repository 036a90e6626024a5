from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint, Wiring
from warmroute.plugins.deciders.base import Decider
from warmroute.plugins.prefix.tokens import TokenEstimate


class Multimodal(Decider, type="always-disagg-multimodal-decider"):
    """Split requests that hold images, video or sound."""

    def setup(self, wiring: Wiring) -> None:
        self._tokens = wiring.plugin(TokenEstimate)

    def splits(self, cycle: Cycle, decoders: Sequence[Endpoint]) -> bool:
        return self._tokens.of(cycle).media > 0
