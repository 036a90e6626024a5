"""Bounds the memory that request bodies take, each by itself and all together."""

from collections import Counter

from warmroute.wire import content_codings, errors
from warmroute.wire.body import Body

# A group of servers is refused once it holds this many times what is free. One model's flood then
# leaves a quarter for the others, and however many are flooded, something is left.
MOST_TIMES_FREE = 3


class Budget:
    def __init__(self, total_bytes: int, max_body_bytes: int) -> None:
        self.free = self.total_bytes = total_bytes
        self.by_group: Counter[str] = Counter()
        self.max_body_bytes = max_body_bytes

    @property
    def has_room_to_pause(self) -> bool:
        """Asked as each body arrives, it keeps paused ones to half of the total."""
        return 2 * self.free >= self.total_bytes


class HeldBody:
    """One request's body. It counts against the budget until it is released."""

    __slots__ = ("_budget", "_group", "charged", "data")

    def __init__(self, budget: Budget) -> None:
        self.data: Body = b""
        self.charged = 0
        self._budget = budget
        self._group: str | None = None

    def add(self, part: bytes) -> None:
        """Raises Refusal past either limit."""
        budget = self._budget
        budget.free -= len(part)
        self.charged += len(part)
        if self.charged > budget.max_body_bytes:
            raise errors.body_too_large(budget.max_body_bytes)
        if budget.free < 0:
            raise errors.buffer_full()
        if not self.data:
            self.data = part
        elif isinstance(self.data, bytearray):
            self.data += part
        elif part:
            self.data = bytearray().join((self.data, part))

    def unpack(self, coding: bytes) -> None:
        """Once it is whole. Both limits then apply to the plain body. Raises Refusal."""
        if not self.data or content_codings.is_plain(coding):
            return
        packed, budget = self.data, self._budget
        self.release()
        room = max(min(budget.max_body_bytes, budget.free), 0)
        self.add(content_codings.unpack(packed, coding, room))

    def charge_to(self, group: str) -> bool:
        """Once it is whole. False if that group of servers holds its share already."""
        budget = self._budget
        if budget.by_group[group] > MOST_TIMES_FREE * (budget.free + self.charged):
            return False
        budget.by_group[group] += self.charged
        self._group = group
        return True

    def release(self) -> None:
        """Safe to call twice."""
        if self._group is not None:
            self._budget.by_group[self._group] -= self.charged
            self._group = None
        self._budget.free += self.charged
        self.data, self.charged = b"", 0
