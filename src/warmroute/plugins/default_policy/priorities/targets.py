"""The latency targets that one model's higher priorities have come with."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from warmroute.core import Request
from warmroute.core.admission.throttle import PROTECT_SECONDS

# Teams and objectives give the priorities, so this only bounds what a plugin or a peer could add.
MOST_PRIORITIES = 64
# Lower priorities fill a server until its mean time per token is at most this share of the target.
# The rest is for the spread around the mean. Searched.
MOST_FILL = 0.75
# The share falls by this factor for each answer that misses beside them, and settles where this
# share of answers does. It has a floor, since a target may be missed for other reasons.
FILL_FALL, MISSED_SHARE, LEAST_FILL = 0.98, 0.01, 0.4


class Aim(NamedTuple):
    """What a lower priority must respect. Targets are in seconds, and 0 for none."""

    # False if nothing higher has come lately. The targets are then those to be expected.
    is_contested: bool
    ttft: float
    tpot: float
    fill: float


@dataclass(slots=True)
class _Seen:
    at: float
    # The tightest since `since`, and infinite for none.
    ttft: float
    tpot: float
    since: float


class Targets:
    def __init__(self) -> None:
        self._by_priority: dict[int, _Seen] = {}
        self._fill = MOST_FILL

    def saw(self, request: Request, step_seconds: float, now: float) -> None:
        """A target that an empty server would miss says nothing about how full one may be."""
        ttft = request.ttft_target if request.ttft_target > step_seconds else inf
        tpot = request.tpot_target if request.tpot_target > step_seconds else inf
        seen = self._by_priority.get(request.priority)
        if seen and now - seen.since < PROTECT_SECONDS:
            seen.at, seen.ttft, seen.tpot = now, min(seen.ttft, ttft), min(seen.tpot, tpot)
            if (ttft, tpot) == (seen.ttft, seen.tpot):
                seen.since = now
        elif seen or len(self._by_priority) < MOST_PRIORITIES:
            self._by_priority[request.priority] = _Seen(now, ttft, tpot, now)

    def answered(self, is_missed: bool) -> None:
        """Of a request that shared its server with lower priorities. This corrects the model."""
        self._fill = min(
            max(self._fill * FILL_FALL ** (is_missed - MISSED_SHARE), LEAST_FILL), MOST_FILL
        )

    def above(self, priority: int, now: float) -> Aim:
        """Background work is not protected from other background work."""
        known, above = self._by_priority, max(priority, -1)
        higher = [s for p, s in known.items() if p > above and now - s.at < PROTECT_SECONDS]
        ttft = min((seen.ttft for seen in higher or known.values()), default=inf)
        tpot = min((seen.tpot for seen in higher or known.values()), default=inf)
        return Aim(
            bool(higher), ttft if ttft < inf else 0.0, tpot if tpot < inf else 0.0, self._fill
        )
