"""Bounds the search for a model that no server lists.

vLLM's resolver plugins load an unknown adapter on first use, and one server may find files that
another lacks. But most unlisted names are mistyped, and must not cost a request on every server.
"""

import math

from xxhash import xxh3_64_intdigest

from warmroute.core.api.request import Request
from warmroute.core.api.shares import SharedTable

# Further tries for all of a team's names: a burst that covers a large fleet once, then this rate.
BURST_TRIES, TRIES_A_SECOND = 64.0, 8.0
# A name that no server found is asked of only one for this long. Its files may yet arrive.
ABSENT_SECONDS = 30.0
MAX_ABSENT = 1024


class NameSearch:
    def __init__(self) -> None:
        # By team: the tries that it has left, and when those were counted.
        self._tries: dict[str, tuple[float, float]] = {}
        # By digest, because a client's name may be of any length.
        self._absent_until = SharedTable[int, float](MAX_ABSENT)

    def may_try_another(self, request: Request, now: float) -> bool:
        if now < self._absent_until.entries.get(_digest(request.model), now):
            return False
        left, counted_at = self._tries.get(request.team, (BURST_TRIES, -math.inf))
        left = min(left + (now - counted_at) * TRIES_A_SECOND, BURST_TRIES)
        self._tries[request.team] = left - 1 if left >= 1 else left, now
        return left >= 1

    def found_nowhere(self, request: Request, now: float) -> None:
        self._absent_until.put(request.team, _digest(request.model), now + ABSENT_SECONDS)


def _digest(model: str) -> int:
    return xxh3_64_intdigest(model.encode("utf-8", "surrogatepass"))
