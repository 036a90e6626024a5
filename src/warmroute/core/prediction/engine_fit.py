"""Fits an engine's costs for a simulation of it, which must predict loads that were never seen.

The timing model need only be right near the present load. It ties the cost of a sequence to that
of its context, and lets the fixed step follow the load. This fit takes the same samples, gives each
running sequence a cost of its own, and is solved afresh whenever it is asked for.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from operator import mul
from statistics import median
from typing import NamedTuple

from warmroute.core.prediction.timing import (
    FIRST_SPEEDS,
    FIT_MEMORY_SAMPLES,
    SEQUENCE_TOKENS,
    Slowdown,
    Speeds,
    Work,
)

# A first token waits for an unknown part of a step. Beside the usual noise of a tenth, that makes
# its time as uncertain as that of this many steps.
FIRST_TOKEN_DOUBT_STEPS = 10
# A sample that is off by more than this share counts for less, as in Huber's loss.
OUTLIER_ERROR = 0.25
# Each pass weighs the samples anew, and then takes this many steps towards the best fit.
PASSES, STEPS = 3, 8
# A step changes no cost by more than this factor, so that it cannot overshoot far.
LONGEST_STEP = math.log(3)


class EngineCosts(NamedTuple):
    """In seconds, as in `Speeds`, but `context_token` holds nothing for the sequence itself."""

    step: float
    sequence: float
    context_token: float
    prefill_token: float
    prefill_position: float
    adapter_load: float
    latency: float


_FIRST = Speeds(*FIRST_SPEEDS)
# A sequence puts a token through the model in each step, as a prompt does, and then samples one.
# That was 1.2 times a prompt token's cost on an H100, and 1.8 times on a CPU.
_USUAL = EngineCosts(sequence=1.5 * _FIRST.prefill_token, **_FIRST._asdict())
# Where the samples leave a cost open, it keeps its usual proportion to the others. The pull is in
# samples, and acts on logarithms, so that no cost falls to nothing. The fixed step and the latency
# depend least on compute, so they are held most loosely.
_PULLS = EngineCosts(
    step=0.003,
    sequence=0.2,
    context_token=0.05,
    prefill_token=0.2,
    prefill_position=0.05,
    adapter_load=0.02,
    latency=0.001,
)


class EngineFit:
    def __init__(self) -> None:
        self._samples: deque[tuple[Slowdown, Work, float, float]] = deque(maxlen=FIT_MEMORY_SAMPLES)

    def observe(self, pace: Slowdown, work: Work, sequences: float, seconds: float) -> None:
        """`sequences` is how many were decoding meanwhile, on average."""
        if seconds > 0:
            self._samples.append((pace, work, sequences, seconds))

    def costs(self) -> EngineCosts | None:
        """Of the median server. It takes up to 20 ms."""
        *_, costs = self.solving()
        return costs

    def solving(self) -> Iterator[EngineCosts | None]:
        """As `costs`, which comes last, with a None after every few milliseconds of work.

        It fits the samples that there are when it begins.
        """
        if not self._samples:
            yield None
            return
        rows, seconds = self._rows(), [sample[-1] for sample in self._samples]
        yield None
        columns = list(zip(*rows, strict=True))
        scale = median(s / _dot(row, _USUAL) for row, s in zip(rows, seconds, strict=True))
        costs = [scale * cost for cost in _USUAL]
        for _ in range(PASSES):
            yield None
            weights = [_weight(row, costs, s) for row, s in zip(rows, seconds, strict=True)]
            yield None
            weighted = [list(map(mul, column, weights)) for column in columns]
            gram = [[_dot(one, other) for other in columns] for one in weighted]
            moment = [_dot(one, seconds) for one in weighted]
            yield None
            for _ in range(STEPS):
                costs = _improved(costs, gram, moment)
        yield EngineCosts(*costs)

    def _rows(self) -> list[tuple[float, ...]]:
        """The work of each sample as the median server's, in the order of `EngineCosts`."""
        paces = {sample[0] for sample in self._samples}
        decode, prefill = median(p.decode for p in paces), median(p.prefill for p in paces)
        rows: list[tuple[float, ...]] = []
        for pace, work, sequences, _ in self._samples:
            steps, context, tokens, positions, loads, latencies = pace.slowed(work)
            context = max(context - steps * sequences * SEQUENCE_TOKENS, 0.0)
            decoding = (steps / decode, steps * sequences / decode, context / decode)
            rows.append(
                (*decoding, tokens / prefill, positions / prefill, loads / prefill, latencies)
            )
        return rows


def _weight(row: Sequence[float], costs: Sequence[float], seconds: float) -> float:
    """Errors count relative to what was expected. The time taken would favour quick samples."""
    steps, *_, first_tokens = row
    expected, step = _dot(row, costs), _dot(row[:3], costs) / steps
    variance = expected**2 + first_tokens * (FIRST_TOKEN_DOUBT_STEPS * step) ** 2
    error = abs(seconds / expected - 1)
    return OUTLIER_ERROR / max(error, OUTLIER_ERROR) / variance


def _improved(
    costs: Sequence[float], gram: Sequence[Sequence[float]], moment: Sequence[float]
) -> list[float]:
    """One step of Gauss-Newton, on the logarithms of the costs."""
    logs = [math.log(cost / usual) for cost, usual in zip(costs, _USUAL, strict=True)]
    # The hardware's scale is free, so the pull is towards the mean of these.
    shares = [pull / sum(_PULLS) for pull in _PULLS]
    mean, equations = _dot(shares, logs), []
    for i, (cost, row, pull) in enumerate(zip(costs, gram, _PULLS, strict=True)):
        left = [cost * g * c - pull * s for g, c, s in zip(row, costs, shares, strict=True)]
        left[i] += pull
        right = cost * (moment[i] - _dot(row, costs)) - pull * (logs[i] - mean)
        equations.append([*left, right])
    changes = _solved(equations)
    shortened = LONGEST_STEP / max(LONGEST_STEP, *map(abs, changes))
    return [cost * math.exp(shortened * each) for cost, each in zip(costs, changes, strict=True)]


def _solved(equations: list[list[float]]) -> list[float]:
    """By Gauss-Jordan elimination, which is safe as they are positive definite."""
    # Loading numpy for this would cost every worker of the router its memory.
    for i in range(len(equations)):
        pivot = equations[i] = [value / equations[i][i] for value in equations[i]]
        for j, row in enumerate(equations):
            if j != i:
                equations[j] = [value - row[i] * p for value, p in zip(row, pivot, strict=True)]
    return [row[-1] for row in equations]


def _dot(one: Sequence[float], other: Sequence[float]) -> float:
    return float(sum(map(mul, one, other)))
