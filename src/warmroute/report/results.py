"""What a load test measured, compact enough for millions of requests."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import inf, nan
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from warmroute.report.capacity import Capacity

# Who counted a request's output tokens.
BY_SERVER, BY_TOKENIZER, BY_EVENTS = range(3)
MAX_BACKENDS = 1000
MESSAGES_KEPT = 5

Rows = NDArray[Any]


class Row(msgspec.Struct, gc=False):
    """One request. Times are on the monotonic clock, and NaN is unknown."""

    stage: int
    adapter: str
    planned: float
    start: float
    request_bytes: int
    backend: str = ""
    # Empty for a success.
    cause: str = ""
    first_token: float = nan
    last_token: float = nan
    end: float = nan
    prompt_tokens: float = nan
    output_tokens: float = 0
    cached_tokens: float = nan
    counted_by: int = BY_SERVER
    # The tokens that had come by `first_token`. The time that they took was not seen.
    opening_tokens: float = 1
    message: str = ""


# Names are stored as their place in a list.
_COLUMNS = Row.__struct_fields__[:-1]
_DTYPE = np.dtype([(name, np.float64) for name in _COLUMNS])


class StageInfo(NamedTuple):
    rate: float | None
    concurrency: int


class Gaps:
    """Times between tokens. There are too many to keep, so percentiles are good to 0.25%."""

    _STEP, _SHORTEST = 1.005, 1e-6

    def __init__(self) -> None:
        self.bins: Counter[int] = Counter()
        self.total, self.low, self.high = 0.0, inf, 0.0

    def add(self, gaps: Sequence[float]) -> None:
        if gaps:
            values = np.array(gaps)
            scaled = np.log(np.maximum(values / self._SHORTEST, 1)) / np.log(self._STEP)
            bins, counts = np.unique(scaled.round().astype(int), return_counts=True)
            self.bins.update(dict(zip(bins.tolist(), counts.tolist(), strict=True)))
            self.total += float(values.sum())
            self.low, self.high = (
                min(self.low, float(values.min())),
                max(self.high, float(values.max())),
            )

    def merge(self, other: Gaps) -> None:
        self.bins.update(other.bins)
        self.total += other.total
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)

    def percentiles(self, percents: Sequence[float]) -> list[float]:
        bins = sorted(self.bins)
        ends = np.cumsum([self.bins[each] for each in bins])
        places = np.searchsorted(ends, np.array(percents) / 100 * (ends[-1] - 1), side="right")
        middles = (self._SHORTEST * self._STEP ** bins[p] if bins[p] else 0.0 for p in places)
        return [min(max(middle, self.low), self.high) for middle in middles]


class Results:
    def __init__(self) -> None:
        self.stages: list[StageInfo] = []
        # Of each stage of agents: from when all were at work, after any warm-up, to its end.
        self.windows: dict[int, tuple[float, float]] = {}
        self.adapters: dict[str, int] = {}
        self.backends: dict[str, int] = {"": 0}
        self.causes: dict[str, int] = {"": 0}
        # A few examples for each cause, with the numbers of their adapters.
        self.messages: dict[tuple[int, int], dict[str, None]] = defaultdict(dict)
        self.gaps: dict[tuple[int, int, int], Gaps] = defaultdict(Gaps)
        self.stopped_by = ""
        # From a sweep.
        self.capacity: Capacity | None = None
        self._numbers = array("d")

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            adapter, backend = self._place(row.adapter, row.backend)
            cause = self.causes.setdefault(row.cause, len(self.causes))
            if row.message and len(examples := self.messages[cause, adapter]) < MESSAGES_KEPT:
                examples[row.message] = None
            values = msgspec.structs.astuple(row)
            self._numbers.extend((row.stage, adapter, *values[2:5], backend, cause, *values[7:-1]))

    def add_gaps(self, stage: int, gaps: Mapping[tuple[str, str], Gaps]) -> None:
        for names, each in gaps.items():
            self.gaps[stage, *self._place(*names)].merge(each)

    def table(self) -> Rows:
        """A view with a named column for each field of `Row`. Drop it before adding more."""
        return np.frombuffer(self._numbers, _DTYPE)

    def _place(self, adapter: str, backend: str) -> tuple[int, int]:
        if backend not in self.backends and len(self.backends) > MAX_BACKENDS:
            backend = "other"
        return (
            self.adapters.setdefault(adapter, len(self.adapters)),
            self.backends.setdefault(backend, len(self.backends)),
        )
