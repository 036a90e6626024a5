from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Self

from warmroute.core import Wiring
from warmroute.core.api.flow_plugins import UsageLimit


class ReflectiveCeiling(UsageLimit, type="soft-reflective-ceiling-policy"):
    """Slow lower priorities first as the servers fill.

    Of N priorities, the i-th below the highest has the ceiling 1 - i x saturation / (N - 1). Past
    it, a request leaves at one chance in saturation / (1 - saturation).
    """

    def setup(self, wiring: Wiring) -> None:
        # By group, and by the priorities seen there. Only the operator can add to either.
        self._turns: dict[str, Counter[int]] = defaultdict(Counter)

    def inherit(self, old: Self) -> None:
        self._turns = old._turns

    def ceiling(
        self, group: str, priority: int, saturation: float, configured: Iterable[int]
    ) -> float:
        turns = self._turns[group]
        turns[priority] += 0
        ranked = sorted({*turns, *configured}, reverse=True)
        rank = ranked.index(priority)
        if not rank or saturation >= 1 or saturation < 1 - rank * saturation / (len(ranked) - 1):
            return 1.0
        turns[priority] += 1
        period = max(1, round(saturation / (1 - saturation)))
        return 0.0 if turns[priority] % period else 1.0
