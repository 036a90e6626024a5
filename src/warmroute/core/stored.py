"""Which server holds each stored response. Engines keep them in one process's memory."""

from collections import OrderedDict
from collections.abc import Callable

import msgspec

# About 25 MB. A forgotten one costs a search of the servers, and a team can no longer reach it.
MAX_STORED = 100_000


class Owner(msgspec.Struct, array_like=True, gc=False):
    """Peers are sent it as it is, so a new field must come last and have a default."""

    # Such as /v1/responses/resp_1.
    path: str
    endpoint_id: str
    # The team that may reach it. Empty without a teams file.
    team: str = ""


class Stored:
    def __init__(self) -> None:
        # Told of what this process learns, and not of what it hears from peers.
        self.on_add: Callable[[Owner], None] = lambda _: None
        self._owners: OrderedDict[str, Owner] = OrderedDict()

    def owner(self, path: str) -> Owner | None:
        if found := self._owners.get(path):
            self._owners.move_to_end(path)
        return found

    def of_teams(self) -> list[Owner]:
        """Oldest first. No search of the servers could tell whose these are."""
        return [owner for owner in self._owners.values() if owner.team]

    def add(self, owner: Owner) -> None:
        self.hear(owner)
        self.on_add(owner)

    def hear(self, owner: Owner) -> None:
        self._owners[owner.path] = owner
        if len(self._owners) > MAX_STORED:
            self._owners.popitem(last=False)
