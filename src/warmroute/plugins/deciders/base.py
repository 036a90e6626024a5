from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint, Plugin


class Decider(Plugin):
    kind = "decider"

    def splits(self, cycle: Cycle, decoders: Sequence[Endpoint]) -> bool:
        """Whether a stage gets a server of its own.

        `decoders` is the decode pick or, before there is one, every server that it could be.
        """
        raise NotImplementedError
