"""The requests that come for one model: how many, with what targets, and how many will come."""

from collections import deque
from math import exp, inf, sqrt
from statistics import median_low

import msgspec

# A rise counts as a trend only beyond this many standard deviations of chance.
TREND_DEVIATIONS = 2.0
# A burst looks like a steep trend, and is over before the servers come. So the forecast is at
# most this many times the present rate.
MOST_GROWTH = 1.2
# Targets are the median of this many samples, so that one client's headers do not size a fleet.
TARGET_SAMPLES = 31


class Count(msgspec.Struct, array_like=True, gc=False):
    """One router's, since its last tick. Routers send these to each other."""

    arrived: int = 0
    refused: int = 0
    # Of the latest request.
    ttft_target: float = 0.0
    tpot_target: float = 0.0


class Mean:
    """Over time, with older values fading. It is right from its first value on."""

    def __init__(self, memory_seconds: float) -> None:
        self.memory_seconds = memory_seconds
        self.value = self._weight = 0.0

    def add(self, value: float, seconds: float) -> None:
        fresh = 1 - exp(-seconds / self.memory_seconds)
        self._weight += (1 - self._weight) * fresh
        self.value += (value - self.value) * fresh / self._weight


class Arrivals:
    def __init__(self, short_seconds: float, long_seconds: float) -> None:
        self.own = Count()
        self.from_peers = Count()
        # Requests a second, from all routers.
        self.rate, self.refusals = Mean(short_seconds), Mean(short_seconds)
        self.last_at = -inf
        self._older_rate = Mean(long_seconds)
        self._targets: deque[tuple[float, float]] = deque(maxlen=TARGET_SAMPLES)

    def hear(self, count: Count) -> None:
        total = self.from_peers
        total.arrived += max(count.arrived, 0)
        total.refused += max(count.refused, 0)
        total.ttft_target, total.tpot_target = count.ttft_target, count.tpot_target

    def tick(self, now: float, seconds: float) -> Count:
        """Gives this router's own count for those seconds."""
        counts = own, peers = self.own, self.from_peers
        self.own, self.from_peers = Count(), Count()
        for mean in (self.rate, self._older_rate):
            mean.add((own.arrived + peers.arrived) / seconds, seconds)
        self.refusals.add((own.refused + peers.refused) / seconds, seconds)
        for count in counts:
            if count.arrived:
                self.last_at = now
                self._targets.append((count.ttft_target, count.tpot_target))
        return own

    def targets(self) -> tuple[float, float]:
        """TTFT and TPOT."""
        ttfts, tpots = zip(*self._targets or [(0.0, 0.0)], strict=True)
        return median_low(ttfts), median_low(tpots)

    def forecast(self, ahead_seconds: float) -> float:
        """The rate by then. On a slope, each mean lags by its memory, which gives the slope."""
        short, long = self.rate, self._older_rate
        apart = long.memory_seconds - short.memory_seconds
        # The variance of the difference between two such means of one Poisson process.
        spread = 2 * short.memory_seconds * long.memory_seconds
        variance = long.value * apart**2 / (spread * (short.memory_seconds + long.memory_seconds))
        rise = max(short.value - long.value - TREND_DEVIATIONS * sqrt(variance), 0)
        expected = short.value + rise * (ahead_seconds + short.memory_seconds) / apart
        return min(expected, MOST_GROWTH * short.value)
