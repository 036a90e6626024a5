"""Bounds the memory that request bodies take, each by itself and all together."""

from collections import Counter
from collections.abc import Callable

from warmroute.core.api.shares import SharedMemory, Shares
from warmroute.wire import content_codings, errors
from warmroute.wire.body import Body, with_more

# A group of servers is refused once it holds this many times what is free. One model's flood then
# leaves a quarter for the others, and however many are flooded, something is left.
MOST_TIMES_FREE = 3


class Budget(SharedMemory):
    def __init__(self, total_bytes: int, max_body_bytes: int) -> None:
        super().__init__(total_bytes)
        self.by_group: Counter[str] = Counter()
        self.max_body_bytes = max_body_bytes
        # Background work may wait for hours. With a quarter, it leaves others room to pause in.
        self.background = Shares(total_bytes // 4)

    def has_room_to_pause(self, team: str) -> bool:
        """Asked as each body arrives, it keeps paused ones to half of the total."""
        half = self.capacity // 2
        return self.used <= half or (bool(team) and self.is_within_part(team, half))


class HeldBody:
    """One request's body. It counts against the budget until it is released."""

    __slots__ = (
        "_budget",
        "_data",
        "_group",
        "_is_background",
        "_members",
        "_was_dropped",
        "charged",
        "on_evicted",
        "team",
    )

    def __init__(self, budget: Budget) -> None:
        self._data: Body = b""
        # What `extend` has left to be done.
        self._members = b""
        self.charged = 0
        # Set it before the first `add`.
        self.team = ""
        # Set once a request is under way with it. That must then end, and release the body.
        self.on_evicted: Callable[[], None] | None = None
        self._was_dropped = self._is_background = False
        self._budget = budget
        self._group: str | None = None

    @property
    def data(self) -> Body:
        if self._members:
            self._data, self._members = with_more(self._data, self._members), b""
        return self._data

    @data.setter
    def data(self, data: Body) -> None:
        self._data = data

    def extend(self, members: bytes) -> None:
        """Adds them to the end of its JSON object, or of any that replaces it."""
        self._data, self._members = self.data, members

    def pieces(self) -> tuple[Body | memoryview, ...]:
        """`data`, to be sent. It spares an agent's turn a copy, and a twentieth of its CPU."""
        if self._members and type(self._data) is bytes:
            return memoryview(self._data)[:-1], b",%b}" % self._members
        return (self.data,)

    def add(self, part: bytes) -> None:
        """Raises Refusal past either limit."""
        budget = self._budget
        if self._was_dropped:
            raise errors.buffer_full()
        if self.charged + len(part) > budget.max_body_bytes:
            raise errors.body_too_large(budget.max_body_bytes)
        self.charged += len(part)
        if not budget.charge(self.team, self, len(part)):
            raise errors.buffer_full()
        if not self._data:
            self._data = part
        elif isinstance(self._data, bytearray):
            self._data += part
        elif part:
            self._data = bytearray().join((self._data, part))

    def check_kept(self) -> None:
        """Once it is whole. Raises Refusal if it has had to give way."""
        if self._was_dropped:
            raise errors.buffer_full()

    def unpack(self, coding: bytes) -> None:
        """Once it is whole. Both limits then apply to the plain body. Raises Refusal."""
        if not self.data or content_codings.is_plain(coding):
            return
        packed, budget = self.data, self._budget
        self.release()
        # Other teams may give way, so what is free does not limit a team.
        room = budget.capacity - budget.held.get(self.team, 0) if self.team else budget.free
        self.add(content_codings.unpack(packed, coding, max(min(budget.max_body_bytes, room), 0)))

    def charge_to(self, group: str) -> bool:
        """Once it is whole. False if that group of servers holds its share already.

        A team that has not filled that share itself is still let in.
        """
        budget, team = self._budget, self.team
        is_full = budget.by_group[group] > MOST_TIMES_FREE * (budget.free + self.charged)
        if is_full and not (team and budget.is_within_part(team, budget.by_group[group])):
            return False
        budget.by_group[group] += self.charged
        self._group = group
        return True

    def charge_to_background(self) -> bool:
        """When it first has to wait as background work. False if that holds its share already."""
        if not self._is_background and self._budget.background.has_room(self.team, self.charged):
            self._budget.background.add(self.team, self.charged)
            self._is_background = True
        return self._is_background

    def release(self) -> None:
        """Safe to call twice."""
        self._stop_counting()
        self._data, self._members, self.on_evicted = b"", b"", None

    def give_way(self) -> None:
        self._stop_counting()
        if self.on_evicted:
            self.on_evicted()
        else:
            self.data, self._was_dropped = b"", True

    def _stop_counting(self) -> None:
        if self._group is not None:
            self._budget.by_group[self._group] -= self.charged
            self._group = None
        if self._is_background:
            self._budget.background.add(self.team, -self.charged)
            self._is_background = False
        self._budget.release(self.team, self, self.charged)
        self.charged = 0
