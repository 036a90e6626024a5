"""Compares one model's predictions with outcomes, and says how far they may be relied on."""

from enum import StrEnum
from math import log

from warmroute.core.prediction.traffic import TRAFFIC_MEMORY_REQUESTS

# With fewer on target than this, the targets are out of reach and holding only delays.
ATTAINMENT_TO_HOLD = 0.3
# Predictions are not judged before the model has this many timings.
SAMPLES_TO_TRUST = 30
# Outcomes that an error covers, a second or two of a busy fleet. It starts as so many good ones.
ERROR_MEMORY_OUTCOMES, ERROR_PRIOR_OUTCOMES = 100, 20
# One outcome counts for at most this, a factor of four.
LARGEST_ERROR = 1.4
# Past the first error nothing is held, and a growing share of requests is routed simply; past the
# second, all are. A sound model stays under 0.25 in the simulator, even when overloaded.
DOUBTFUL_ERROR, USELESS_ERROR = 0.45, 0.7
# Likewise for the tokens to prefill. Engines and the index round them to blocks.
CACHE_TOLERANCE_TOKENS = 1024
# Unless at least this share of the predicted harm comes true, nothing is held for it, and it
# counts for less.
HARM_CONFIRMED_SHARE = 0.25
# Requests over which harm is counted. Misses are rare, so it takes many.
HARM_MEMORY_REQUESTS = 1000
# For costing, it starts as this many predicted misses that all came true.
HARM_PRIOR_MISSES = 2


class Mode(StrEnum):
    PREDICTIVE = "predictive"
    # Nothing is held, and some requests are routed by prefix and load alone.
    MIXED = "mixed"
    SIMPLE = "simple"


class SelfCheck:
    def __init__(self) -> None:
        # For each prediction, the running mean of |ln(outcome / prediction)|.
        self.errors = {"ttft": 0.0, "tpot": 0.0, "cache": 0.0}
        self._outcomes = dict.fromkeys(self.errors, ERROR_PRIOR_OUTCOMES)
        # The largest of them, and the share of requests that it sends to simple routing.
        self.error = self.simple_share = 0.0
        # The share of recent requests that met their targets.
        self.attainment = 1.0
        # Recent streams that prefill was predicted to push past their TPOT target, and that it did.
        self._harm_predicted = self._harm_seen = 0.0

    @property
    def mode(self) -> Mode:
        if not self.simple_share:
            return Mode.PREDICTIVE
        return Mode.MIXED if self.simple_share < 1 else Mode.SIMPLE

    @property
    def allows_holding(self) -> bool:
        return not self.simple_share and self.attainment > ATTAINMENT_TO_HOLD

    @property
    def harm_confirmed_share(self) -> float:
        """It starts at 0, so that nothing is held for harm before any has been seen."""
        return min(self._harm_seen / (self._harm_predicted + 1), 1.0)

    @property
    def harm_is_real(self) -> bool:
        return self.harm_confirmed_share >= HARM_CONFIRMED_SHARE

    @property
    def harm_credit(self) -> float:
        """What predicted harm counts for: all of it, until too little of it has come true."""
        share = (self._harm_seen + HARM_PRIOR_MISSES) / (self._harm_predicted + HARM_PRIOR_MISSES)
        return 1.0 if share >= HARM_CONFIRMED_SHARE else (share / HARM_CONFIRMED_SHARE) ** 2

    def compare(self, kind: str, predicted: float, outcome: float) -> None:
        if predicted <= 0 or outcome <= 0:
            return
        errors = self.errors
        error = min(abs(log(outcome / predicted)), LARGEST_ERROR)
        self._outcomes[kind] = count = min(self._outcomes[kind] + 1, ERROR_MEMORY_OUTCOMES)
        errors[kind] += (error - errors[kind]) / count
        self.error = max(errors.values())
        share = (self.error - DOUBTFUL_ERROR) / (USELESS_ERROR - DOUBTFUL_ERROR)
        self.simple_share = min(max(share, 0.0), 1.0)

    def compare_prefill(self, predicted_tokens: float, tokens: float) -> None:
        """Checks the cache hit, by the tokens that it left to prefill."""
        tolerance = CACHE_TOLERANCE_TOKENS
        self.compare("cache", predicted_tokens + tolerance, tokens + tolerance)

    def expect_harm(self, misses: float) -> None:
        self._harm_predicted += misses

    def finished(self, on_target: bool, harmed: bool) -> None:
        """`harmed` means that it missed its TPOT target, and that prefill explains it."""
        keep = 1 - 1 / HARM_MEMORY_REQUESTS
        self._harm_predicted *= keep
        self._harm_seen = self._harm_seen * keep + harmed
        self.attainment += (on_target - self.attainment) / TRAFFIC_MEMORY_REQUESTS
