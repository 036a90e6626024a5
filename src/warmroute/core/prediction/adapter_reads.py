"""Which adapters a server still has in host memory, and how long it takes to read the others.

Engines report neither. They drop the least recently used, so the router ranks each server's
adapters by recency, and learns from first tokens at which rank loads become slow.
"""

from collections import deque
from itertools import pairwise
from statistics import median

# The ranks, by recency on a server, at which bands of adapters end. Loads are timed for each band.
# They double, so that a few cover the sizes that host memory is given.
RECENCY_BANDS_ADAPTERS = (8, 16, 32, 64, 128, 256)
# A band's load time is the median of its latest timings, once it has a few, to ignore odd ones.
LOAD_MEMORY_SAMPLES, LOAD_SAMPLES_TO_TRUST = 15, 5
# Old adapters must load slower than recent ones by this long, and by this share of the recent ones'
# time, to count as read from disk. Less may be noise of a step or two.
SHORTEST_READ_SECONDS, SHORTEST_READ_SHARE = 0.04, 0.5

_BAND_SIZES = [high - low for low, high in pairwise((0, *RECENCY_BANDS_ADAPTERS))]
# The band of an adapter that the server has never run, or ran before all that are remembered.
UNKNOWN = len(_BAND_SIZES)


class RecentAdapters:
    """One server's adapters, in bands of recency. Band 0 has the latest."""

    def __init__(self) -> None:
        self._band_of: dict[str, int] = {}
        # Each is least recently used first.
        self._bands: list[dict[str, None]] = [{} for _ in _BAND_SIZES]

    def __contains__(self, adapter: str) -> bool:
        return adapter in self._band_of

    def band(self, adapter: str) -> int:
        return self._band_of.get(adapter, UNKNOWN)

    def used(self, adapter: str) -> None:
        if adapter in self._band_of:
            del self._bands[self._band_of[adapter]][adapter]
        for number, (band, size) in enumerate(zip(self._bands, _BAND_SIZES, strict=True)):
            band[adapter], self._band_of[adapter] = None, number
            if len(band) <= size:
                return
            adapter = next(iter(band))
            del band[adapter]
        del self._band_of[adapter]


class DiskReads:
    """What is learned from the loads on one model's servers."""

    def __init__(self) -> None:
        # What a read adds to a copy into a slot. It is 0 unless reads have been seen to take time.
        self.seconds = 0.0
        # Adapters of this band, and of later ones, are on disk.
        self.first_band = UNKNOWN
        self._load_seconds = [deque[float](maxlen=LOAD_MEMORY_SAMPLES) for _ in range(UNKNOWN + 1)]
        self._medians: dict[int, float] = {}

    def observe(self, band: int, load_seconds: float) -> None:
        samples, medians = self._load_seconds[band], self._medians
        samples.append(load_seconds)
        if len(samples) < LOAD_SAMPLES_TO_TRUST:
            return
        medians[band] = median(samples)
        copy = medians[min(medians)]
        read = medians[max(medians)] - copy
        if read < max(SHORTEST_READ_SECONDS, SHORTEST_READ_SHARE * copy):
            self.seconds = 0.0
            return
        self.seconds = read
        # A band without timings counts as in memory, which brings it the requests to time.
        self.first_band = min(each for each in medians if medians[each] > copy + read / 2)
