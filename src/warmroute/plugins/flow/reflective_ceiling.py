from collections import Counter
from collections.abc import Iterable
from typing import Self

from warmroute.core import Wiring
from warmroute.core.flow import UsageLimit


class ReflectiveCeiling(UsageLimit, type="soft-reflective-ceiling-policy"):
    """Slow lower priorities first as the servers fill.

    Of N priorities, the i-th below the highest has the ceiling 1 - i x saturation / (N - 1). Past
    it, a request leaves at one chance in saturation / (1 - saturation).
    """

    def setup(self, wiring: Wiring) -> None:
        # Its keys are the priorities that have been seen, which only the operator can add to.
        self._turns: Counter[int] = Counter()

    def inherit(self, old: Self) -> None:
        self._turns = old._turns

    def ceiling(self, priority: int, saturation: float, configured: Iterable[int]) -> float:
        self._turns[priority] += 0
        ranked = sorted({*self._turns, *configured}, reverse=True)
        rank = ranked.index(priority)
        if not rank or saturation >= 1 or saturation < 1 - rank * saturation / (len(ranked) - 1):
            return 1.0
        self._turns[priority] += 1
        period = max(1, round(saturation / (1 - saturation)))
        return 0.0 if self._turns[priority] % period else 1.0
