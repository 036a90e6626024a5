"""Bounds the search for a model that no server lists.

vLLM's resolver plugins load an unknown adapter on first use, and one server may find files that
another lacks. But most unlisted names are mistyped, and must not cost a request on every server.
"""

import math

from xxhash import xxh3_64_intdigest

# Further tries for all names together: a burst that covers a large fleet once, then this rate.
BURST_TRIES, TRIES_A_SECOND = 64.0, 8.0
# A name that no server found is asked of only one for this long. Its files may yet arrive.
ABSENT_SECONDS = 30.0
MAX_ABSENT = 1024


class NameSearch:
    def __init__(self) -> None:
        self._tries_left, self._counted_at = BURST_TRIES, -math.inf
        # By digest, because a client's name may be of any length.
        self._absent_until: dict[int, float] = {}

    def may_try_another(self, model: str, now: float) -> bool:
        if now < self._absent_until.get(_digest(model), now):
            return False
        earned = (now - self._counted_at) * TRIES_A_SECOND
        self._tries_left, self._counted_at = min(self._tries_left + earned, BURST_TRIES), now
        if self._tries_left < 1:
            return False
        self._tries_left -= 1
        return True

    def found_nowhere(self, model: str, now: float) -> None:
        self._absent_until[_digest(model)] = now + ABSENT_SECONDS
        if len(self._absent_until) > MAX_ABSENT:
            del self._absent_until[next(iter(self._absent_until))]


def _digest(model: str) -> int:
    return xxh3_64_intdigest(model.encode("utf-8", "surrogatepass"))
