"""Learns how long work takes, from the timing of requests alone.

Any stretch of a busy server's time is the sum of a few kinds of work, each at its own speed. The
speeds are fitted over all servers of a model, and each server has a pace of its own.
"""

from collections.abc import Iterable
from operator import mul
from statistics import fmean, median
from typing import NamedTuple

# A first token waits for the step under way, on average half of it, and then takes its own.
STEPS_TO_FIRST_TOKEN = 1.5
# A sequence lengthens a step as much as this much context. A guess that matters for short prompts.
SEQUENCE_TOKENS = 256
# Idle servers within this factor of the usual speed count as alike. Otherwise the one that was
# timed a little faster would get every request under light load.
ALIKE_FACTOR = 1.25
# Round guesses for a mid-sized model on one GPU, in seconds, in the order of `timing.Speeds`.
# A few requests outweigh them.
FIRST_SPEEDS = (0.02, 50e-9, 50e-6, 1e-9, 0.05, 0.005)
# The pull towards each, in samples. It settles what the traffic leaves open. Fixed latency has
# little to do with the hardware, so its guess counts for next to nothing.
FIRST_SPEEDS_PULL_SAMPLES = (0.05, 0.05, 0.05, 0.05, 0.05, 0.0002)
# No speed is fitted below this share of its guess.
SMALLEST_SPEED_SHARE = 0.01
# The hardware may be a hundred times off the guess. The median of these first samples finds its
# scale, before the fit finds its shape. Nothing is held until then. Cold caches do the most harm
# and give few timings, so waiting for more would cost many misses.
SCALE_SAMPLES = 8
# The fit forgets, because the mix of traffic changes what a straight line can explain.
FIT_MEMORY_SAMPLES, PACE_MEMORY_SAMPLES = 1000, 40
# The fit runs after this many samples, and more often at first, for this many rounds. To save CPU.
FIT_BATCH_SAMPLES, FIT_ROUNDS = 32, 10
# If a whole batch of samples is off by this share on average, the servers have changed, and the
# fit keeps only this share of its memory. A sound fit is off by under 0.2.
STALE_FIT_ERROR, STALE_FIT_KEPT_SHARE = 0.35, 0.5
# A new server's usual speed counts as this many samples.
PACE_PRIOR_SAMPLES = 3
# A sample counts as within these multiples of its prediction, so no odd reply moves much.
SAMPLE_RATIO_RANGE = (0.4, 1.6)
# No server counts as faster than this share of the usual time. GPU generations differ by less.
FASTEST_PACE = 0.2
# A server that is no longer trusted to differ has its pace raised to this power. A guess.
FORGIVE_EXPONENT = 0.8
# Prompt tokens that an engine takes in one step: vLLM's default for a large GPU. The guess counts
# as this many batches, and what is learned stays within the range that engines are run with.
FIRST_BATCH_TOKENS, PRIOR_BATCHES, BATCH_TOKENS_RANGE = 8192, 2, (256, 16384)
# It is learned from this many recent prefills.
BATCH_MEMORY_PREFILLS = 100
# A model that is frozen for a test learns from this many samples first.
SAMPLES_BEFORE_FREEZING = 300


class Speeds(NamedTuple):
    """Seconds for one unit of each kind of work, on a model's median server."""

    # A decode step with nothing in it. With speculative decoding, the time for one token.
    step: float
    # What each token of context in the batch adds to a step.
    context_token: float
    prefill_token: float
    # What each token before it adds to a prefill token, through attention.
    prefill_position: float
    adapter_load: float
    # Part of every TTFT, but no work for the engine: the network, tokenising, a proxy.
    latency: float

    def prefill_seconds(self, cached: float, new: float) -> float:
        return new * (self.prefill_token + self.prefill_position * (cached + new / 2))


class Work(NamedTuple):
    """How much of each kind, in the order of `Speeds`."""

    steps: float
    context_tokens: float
    prefill_tokens: float
    prefill_positions: float
    adapter_loads: float
    latencies: float


class Slowdown:
    """How many times longer than the median one server takes.

    GPU kinds differ more in compute than in memory bandwidth, so there are two factors.
    """

    def __init__(self) -> None:
        self.samples = 0
        # Until it has given a whole answer, nothing that it does quickly counts as speed.
        self.floor = 1.0
        self.set(1.0, 1.0)

    def set(self, decode: float, prefill: float) -> None:
        self.decode, self.prefill = max(decode, self.floor), max(prefill, self.floor)
        self.rounded_decode, self.rounded_prefill = _rounded(self.decode), _rounded(self.prefill)

    def answered(self) -> None:
        self.floor = FASTEST_PACE

    def failed(self) -> None:
        self.floor = 1.0
        self.set(self.decode, self.prefill)

    def forgive(self) -> None:
        self.set(self.decode**FORGIVE_EXPONENT, self.prefill**FORGIVE_EXPONENT)

    def slowed(self, work: Work) -> Work:
        """The work that would take the median server as long."""
        steps, context, tokens, positions, loads, latencies = work
        decode, prefill = self.decode, self.prefill
        return Work(
            steps * decode,
            context * decode,
            tokens * prefill,
            positions * prefill,
            loads * prefill,
            latencies,
        )


def _rounded(factor: float) -> float:
    return 1.0 if 1 / ALIKE_FACTOR < factor < ALIKE_FACTOR else factor


class TimingModel:
    def __init__(self, frozen_factor: float | None = None) -> None:
        """With `frozen_factor`, every speed is wrong by it, and learning soon stops."""
        self.frozen_factor = frozen_factor
        self.samples = 0
        # An engine splits a long prefill into batches, and decodes a step with each.
        self.steps_per_prefill_token = 1 / FIRST_BATCH_TOKENS
        self._watched_steps = float(PRIOR_BATCHES)
        self._watched_tokens = float(PRIOR_BATCHES * FIRST_BATCH_TOKENS)
        self._first_scales: list[float] = []
        self._batch: list[tuple[Work, float]] = []
        # The scale of the first guess, and each speed as a multiple of the scaled guess.
        self._scale = 1.0
        self._multiples = [1.0] * len(FIRST_SPEEDS)
        self._gram = [[0.0] * len(FIRST_SPEEDS) for _ in FIRST_SPEEDS]
        self._moment = [0.0] * len(FIRST_SPEEDS)
        self._publish()

    @property
    def frozen(self) -> bool:
        return self.frozen_factor is not None and self.samples >= SAMPLES_BEFORE_FREEZING

    def seconds(self, pace: Slowdown, work: Work) -> float:
        return float(sum(map(mul, pace.slowed(work), self.speeds)))

    def observe(self, pace: Slowdown, work: Work, seconds: float) -> None:
        work = pace.slowed(work)
        parts = Speeds(*map(mul, work, self._fitted))
        expected = sum(parts)
        if seconds <= 0 or expected <= 0 or self.frozen:
            return
        self.samples += 1
        if self.samples <= SCALE_SAMPLES:
            self._first_scales.append(self._scale * seconds / expected)
            self._scale = median(self._first_scales)
            self._publish()
            return
        least, most = SAMPLE_RATIO_RANGE
        ratio = min(max(seconds / expected, least), most)
        # Slow decoding means slow hardware, so it moves both factors. Slow prefill moves its own.
        pace.samples += 1
        decoding = parts.step + parts.context_token
        working = expected - parts.latency
        memory = min(pace.samples + PACE_PRIOR_SAMPLES, PACE_MEMORY_SAMPLES)
        change = (ratio - 1) / memory / expected
        pace.set(pace.decode * (1 + change * decoding), pace.prefill * (1 + change * working))
        self._batch.append((work, ratio))
        if len(self._batch) >= min(self.samples // SCALE_SAMPLES, FIT_BATCH_SAMPLES):
            self._fit()

    def observe_batches(self, tokens: float, steps: float) -> None:
        """Other streams made `steps` tokens while this many were prefilled."""
        if self.frozen:
            return
        keep = 1 - 1 / BATCH_MEMORY_PREFILLS
        self._watched_tokens = keep * self._watched_tokens + tokens
        self._watched_steps = keep * self._watched_steps + steps
        least, most = BATCH_TOKENS_RANGE
        rate = self._watched_steps / self._watched_tokens
        self.steps_per_prefill_token = min(max(rate, 1 / most), 1 / least)

    def rebase(self, paces: Iterable[Slowdown]) -> None:
        """Move what all servers have in common into the speeds, which new servers start from."""
        known = [pace for pace in paces if pace.samples]
        if not known:
            return
        decode = median(pace.decode for pace in known)
        prefill = median(pace.prefill for pace in known)
        for pace in known:
            pace.set(pace.decode / decode, pace.prefill / prefill)
        self._scale *= decode
        # The fit so far is restated in the new units, so that it stays the same fit.
        shifts = (1.0, 1.0, *[prefill / decode] * 3, 1 / decode)
        for i, shift in enumerate(shifts):
            self._multiples[i] *= shift
            self._moment[i] /= shift
            pairs = zip(self._gram[i], shifts, strict=True)
            self._gram[i] = [value / (shift * other) for value, other in pairs]
        self._publish()

    def _fit(self) -> None:
        """Least squares on relative error, by coordinate descent from the last solution."""
        rows = []
        for work, _ in self._batch:
            expected = sum(map(mul, work, self._fitted)) / self._scale
            rows.append([n * guess / expected for n, guess in zip(work, FIRST_SPEEDS, strict=True)])
        ratios = [ratio for _, ratio in self._batch]
        keep = 1 - len(rows) / min(FIT_MEMORY_SAMPLES, self.samples / 2)
        if fmean(abs(ratio - 1) for ratio in ratios) > STALE_FIT_ERROR:
            keep = min(keep, STALE_FIT_KEPT_SHARE)
        self._batch.clear()
        columns = list(zip(*rows, strict=True))
        for i, column in enumerate(columns):
            self._moment[i] = keep * self._moment[i] + sum(map(mul, column, ratios))
            pairs = zip(self._gram[i], columns, strict=True)
            self._gram[i] = [keep * old + sum(map(mul, column, other)) for old, other in pairs]
        multiples = self._multiples
        for _ in range(FIT_ROUNDS):
            for i, (row, pull) in enumerate(
                zip(self._gram, FIRST_SPEEDS_PULL_SAMPLES, strict=True)
            ):
                slope = self._moment[i] - sum(map(mul, row, multiples)) + pull * (1 - multiples[i])
                multiples[i] = max(SMALLEST_SPEED_SHARE, multiples[i] + slope / (row[i] + pull))
        self._publish()

    def _publish(self) -> None:
        pairs = zip(FIRST_SPEEDS, self._multiples, strict=True)
        self._fitted = Speeds(*(guess * multiple * self._scale for guess, multiple in pairs))
        self.speeds = Speeds(*(speed * (self.frozen_factor or 1.0) for speed in self._fitted))
