"""How teams share whatever is bounded: buffers, retries, tables and logs.

While there is room, anyone may take it. Once there is none, each team is still owed an equal part.
Where room can be taken back, the team that holds the most gives way. Where it cannot, a team within
its part may pass the bound. Without teams there is one holder, and only the bound is left.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from typing import Generic, Protocol, TypeVar

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")


class Shares:
    """How much of one resource each team holds, in any unit."""

    __slots__ = ("capacity", "held", "used")

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        # Only teams that hold some.
        self.held: dict[str, int] = {}

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def add(self, team: str, amount: int) -> None:
        """A negative amount gives some back."""
        self.used += amount
        if held := self.held.pop(team, 0) + amount:
            self.held[team] = held

    def who_gives_way(self, asking: str) -> str:
        """The team that holds the most. In a tie, it is the one that asks for more."""
        held = self.held
        own = held.get(asking, 0)
        if 2 * own >= self.used:
            return asking
        largest = max(held, key=held.__getitem__)
        return largest if held[largest] > own else asking

    def has_room(self, team: str, amount: int) -> bool:
        """For what cannot be taken back. The nth team to come can pass the bound by an nth."""
        return amount <= self.free or self.is_within_part(team, self.capacity, amount)

    def take(self, team: str) -> bool:
        """One more, if `has_room`."""
        if has_room := self.has_room(team, 1):
            self.add(team, 1)
        return has_room

    def is_within_part(self, team: str, whole: int, more: int = 0) -> bool:
        """Whether, with `more`, it holds no more than an equal part of `whole`."""
        teams = len(self.held) + (team not in self.held)
        return (self.held.get(team, 0) + more) * teams <= whole


class Holder(Protocol):
    def give_way(self) -> None:
        """Another team needs the room. It must call `SharedMemory.release` before it returns."""


class SharedMemory(Shares):
    """For what open requests hold. The newest gives way, since it has the least to lose."""

    __slots__ = ("_holders",)

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._holders: dict[str, dict[Holder, None]] = {}

    def charge(self, team: str, holder: Holder, size: int) -> bool:
        """False if the holder must itself give way. It has been charged all the same."""
        if not team:  # Every request comes here, and without teams there is nothing to decide.
            self.used += size
            return self.used <= self.capacity
        self.add(team, size)
        self._holders.setdefault(team, {})[holder] = None
        while self.used > self.capacity:
            if (loser := self.who_gives_way(team)) == team:
                return False
            next(reversed(self._holders[loser])).give_way()
        return True

    def release(self, team: str, holder: Holder, size: int) -> None:
        """`size` is all that it has been charged."""
        if not team:
            self.used -= size
        elif holder in (holders := self._holders.get(team, {})):
            del holders[holder]
            self.add(team, -size)


class SharedTable(Generic[_K, _V]):
    """When it is full, the team that holds the most loses its oldest entry."""

    def __init__(self, capacity: int) -> None:
        # For reading only. The oldest comes first.
        self.entries: dict[_K, _V] = {}
        self.shares = Shares(capacity)
        self._owners: dict[_K, str] = {}
        self._sizes: dict[str, OrderedDict[_K, int]] = {}

    def put(self, team: str, key: _K, value: _V, size: int = 1) -> None:
        """It becomes the team's newest, also if the key was there."""
        self.pop(key)
        self.entries[key], self._owners[key] = value, team
        if team not in self._sizes:
            self._sizes[team] = OrderedDict()
        self._sizes[team][key] = size
        shares = self.shares
        shares.add(team, size)
        while shares.used > shares.capacity:
            self.pop(next(iter(self._sizes[shares.who_gives_way(team)])))

    def owner(self, key: _K) -> str:
        return self._owners[key]

    def pop(self, key: _K) -> _V | None:
        if (team := self._owners.pop(key, None)) is None:
            return None
        self.shares.add(team, -self._sizes[team].pop(key))
        if not self._sizes[team]:
            del self._sizes[team]
        return self.entries.pop(key)


class SharedRing(Generic[_V]):
    """A `SharedTable` without keys, and cheap enough to add to at every request."""

    def __init__(self, capacity: int) -> None:
        self._shares = Shares(capacity)
        self._items: dict[str, deque[_V]] = {}

    def append(self, team: str, item: _V) -> None:
        shares, items = self._shares, self._items
        if team not in items:
            items[team] = deque()
        items[team].append(item)
        if shares.used < shares.capacity:
            shares.add(team, 1)
            return
        loser = shares.who_gives_way(team)
        items[loser].popleft()
        if loser != team:
            shares.add(team, 1)
            shares.add(loser, -1)

    def newest_first(self) -> list[Iterable[_V]]:
        """One run for each team."""
        return [reversed(items) for items in self._items.values()]
