from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint
from warmroute.plugins.deciders.base import Decider


class Always(Decider, type="always-disagg-pd-decider"):
    """Split every request."""

    def splits(self, cycle: Cycle, decoders: Sequence[Endpoint]) -> bool:
        return True
