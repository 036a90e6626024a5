"""Learns how long work takes, from the timing of requests alone.

Any stretch of a busy server's time is the sum of five kinds of work, each at its own price.
The prices are fitted over the whole fleet, and each server has one factor of its own.
"""

from operator import mul
from typing import NamedTuple


class Work(NamedTuple):
    steps: float
    # Context tokens read by those steps.
    context: float
    prefill_tokens: float
    # Prefill tokens times their position, which is what attention costs.
    prefill_area: float
    adapter_loads: float


# Round guesses for a mid-sized model on one GPU, in seconds. A few requests outweigh them.
FIRST_GUESS = Work(0.02, 50e-9, 50e-6, 1e-9, 0.05)
# Samples. The fit forgets, because the mix of traffic changes what a straight line can explain.
MEMORY = 1000
PACE_MEMORY = 40
# The pull towards the first guess, in samples. It settles what the traffic leaves open.
RIDGE = 0.05


class Pace:
    """How much slower than the fleet's prices one server is."""

    __slots__ = ("factor", "samples")

    def __init__(self) -> None:
        self.factor = 1.0
        self.samples = 0


class Speed:
    def __init__(self) -> None:
        self.prices = FIRST_GUESS
        self.samples = 0
        self._batch: list[tuple[Work, float]] = []
        # The scale of the first guess, and each price as a multiple of the scaled guess.
        self._scale = 1.0
        self._multiples = [1.0] * len(FIRST_GUESS)
        self._gram = [[0.0] * len(FIRST_GUESS) for _ in FIRST_GUESS]
        self._moment = [0.0] * len(FIRST_GUESS)

    def observe(self, pace: Pace, work: Work, seconds: float) -> None:
        expected = sum(map(mul, work, self.prices)) * pace.factor
        if seconds <= 0 or expected <= 0:
            return
        self.samples += 1
        ratio = seconds / expected
        if self.samples <= 8:
            # The hardware may be a hundred times off the guess. Find its scale before its shape.
            self._scale *= ratio ** (1 / self.samples)
            self._set_prices()
            return
        pace.samples += 1
        # Clipped, so that a request held up by something unseen does not pass for a slow server.
        ratio = min(max(ratio, 0.4), 1.6)
        pace.factor *= 1 + (ratio - 1) / min(pace.samples + 3, PACE_MEMORY)
        self._batch.append((work, ratio))
        if len(self._batch) >= min(self.samples // 8, 32):
            self._fit()

    def rebase(self, paces: list[Pace]) -> None:
        """Move what all servers have in common into the prices, which new servers start from."""
        if known := sorted(pace.factor for pace in paces if pace.samples):
            middle = known[len(known) // 2]
            self._scale *= middle
            self._set_prices()
            for pace in paces:
                pace.factor = pace.factor / middle if pace.samples else 1.0

    def _fit(self) -> None:
        """Least squares on relative error, with no price below a hundredth of its guess."""
        rows = []
        for work, _ in self._batch:
            expected = sum(map(mul, work, self.prices)) / self._scale
            rows.append([n * guess / expected for n, guess in zip(work, FIRST_GUESS, strict=True)])
        ratios = [ratio for _, ratio in self._batch]
        keep = 1 - len(rows) / min(MEMORY, self.samples / 2)
        self._batch.clear()
        columns = list(zip(*rows, strict=True))
        for i, column in enumerate(columns):
            self._moment[i] = keep * self._moment[i] + sum(map(mul, column, ratios))
            pairs = zip(self._gram[i], columns, strict=True)
            self._gram[i] = [keep * old + sum(map(mul, column, other)) for old, other in pairs]
        multiples = self._multiples
        for _ in range(10):  # Coordinate descent, from the last solution.
            for i, row in enumerate(self._gram):
                pull = self._moment[i] - sum(map(mul, row, multiples)) + RIDGE * (1 - multiples[i])
                multiples[i] = max(0.01, multiples[i] + pull / (row[i] + RIDGE))
        self._set_prices()

    def _set_prices(self) -> None:
        pairs = zip(FIRST_GUESS, self._multiples, strict=True)
        self.prices = Work(*(guess * multiple * self._scale for guess, multiple in pairs))
