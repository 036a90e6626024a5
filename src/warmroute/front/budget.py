"""Bounds the memory that request bodies take, each by itself and all together."""

from warmroute.wire import errors
from warmroute.wire.body import Body


class Budget:
    __slots__ = ("free", "max_body_bytes")

    def __init__(self, total_bytes: int, max_body_bytes: int) -> None:
        self.free = total_bytes
        self.max_body_bytes = max_body_bytes


class HeldBody:
    """One request's body. It counts against the budget until it is released."""

    __slots__ = ("_budget", "charged", "data")

    def __init__(self, budget: Budget) -> None:
        self.data: Body = b""
        self.charged = 0
        self._budget = budget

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
        elif part:
            if not isinstance(self.data, bytearray):
                self.data = bytearray(self.data)
            self.data += part

    def release(self) -> None:
        """Safe to call twice."""
        self._budget.free += self.charged
        self.data, self.charged = b"", 0
