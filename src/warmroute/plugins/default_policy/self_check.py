"""Compares one model's predictions with outcomes, and says how far they may be relied on."""

from enum import StrEnum
from math import log

from warmroute.plugins.default_policy.parameters import (
    ATTAINMENT_TO_HOLD,
    ATTAINMENT_TO_SACRIFICE,
    CACHE_TOLERANCE_TOKENS,
    DOUBTFUL_ERROR,
    ERROR_MEMORY_OUTCOMES,
    ERROR_PRIOR_OUTCOMES,
    HARM_CONFIRMED_SHARE,
    HARM_MEMORY_REQUESTS,
    HARM_PRIOR_MISSES,
    LARGEST_ERROR,
    TRAFFIC_MEMORY_REQUESTS,
    USELESS_ERROR,
)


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
    def pressed(self) -> bool:
        """Whether so many miss their targets that one request may be made late for others."""
        return self.attainment < ATTAINMENT_TO_SACRIFICE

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
