"""What vllm-router 0.1.17 estimates for Progress-TTL, after its policy.rs and factors.rs."""

import math
from collections import deque
from statistics import NormalDist, fmean
from typing import NamedTuple

from warmroute.core import Parameters

# It tries this many times to live, evenly spaced on a log scale from the shortest.
TTL_CANDIDATES, SHORTEST_TTL_SECONDS = 32, 0.05
# The share of its speed that decoding keeps during a prefill. This is its default.
DECODE_SHARE_IN_PREFILL = 0.15

_normal_cdf = NormalDist().cdf


class Costs(Parameters):
    """The two models that its operator must calibrate."""

    prefill_seconds: float
    prefill_token_seconds: float
    prefill_squared_token_seconds: float
    step_seconds: float
    step_request_seconds: float
    step_context_token_seconds: float

    def miss_seconds(self, tokens):
        """Computing the tokens again, and what that takes from those who decode meanwhile."""
        if tokens <= 0:
            return 0.0
        each = self.prefill_token_seconds + self.prefill_squared_token_seconds * tokens
        return (self.prefill_seconds + each * tokens) * (2 - DECODE_SHARE_IN_PREFILL)

    def decode_rate(self, requests, context_tokens):
        step = self.step_seconds + self.step_request_seconds * requests
        return requests / (step + self.step_context_token_seconds * context_tokens)


class Turn(NamedTuple):
    prompt_tokens: float = 0.0
    output_tokens: float = 0.0
    uncached_tokens: float = 0.0
    seconds: float = 0.0
    rounds_since_expiry: float = 0.0


class Window:
    """One server's latest turns and pauses. Most estimates are 0 until it is full."""

    def __init__(self, size, max_rounds):
        self._size, self._max_rounds = size, max_rounds
        self._turns, self._growths = deque(maxlen=size), deque(maxlen=size)
        self._finish_times, self._pauses = deque(maxlen=size), deque(maxlen=size)
        self.full = False
        self.mean = Turn()
        self.growth_tokens = self.turns_per_second = 0.0
        # How many turns it expects an admitted session to make.
        self.target_rounds = 0

    def add_turn(self, turn, growth_tokens, now):
        self._turns.append(turn)
        self._growths.append(growth_tokens)
        self._finish_times.append(now)
        self.full = len(self._turns) == self._size
        self.mean = Turn(*map(fmean, zip(*self._turns, strict=True)))
        self.growth_tokens = fmean([tokens for tokens in self._growths if tokens] or [0])
        span = now - self._finish_times[0]
        self.turns_per_second = (len(self._turns) - 1) / span if span else 0.0
        if self.full:
            rounds = math.ceil(2 * self.mean.rounds_since_expiry)
            self.target_rounds = min(max(rounds, 1), self._max_rounds)

    def add_pause(self, seconds):
        self._pauses.append(seconds)

    def best_ttl_seconds(self, miss_seconds, max_seconds):
        """The time for which the misses avoided most exceed the time that room stands idle."""
        logs = [math.log(seconds) for seconds in self._pauses if seconds > 0]
        longest = min(max_seconds, miss_seconds)
        if len(self._pauses) < self._size or not logs or longest <= 0:
            return 0.0
        mu = fmean(logs)
        sigma = max(math.sqrt(fmean([(log - mu) ** 2 for log in logs])), 1e-6)
        mean_pause = math.exp(mu + sigma**2 / 2)

        def gain(ttl):
            z = (math.log(ttl) - mu) / sigma
            returned = _normal_cdf(z)
            idle_seconds = mean_pause * _normal_cdf(z - sigma) + ttl * (1 - returned)
            return miss_seconds * returned - idle_seconds

        shortest = min(SHORTEST_TTL_SECONDS, longest)
        ratio = (longest / shortest) ** (1 / (TTL_CANDIDATES - 1))
        best = max((shortest * ratio**step for step in range(TTL_CANDIDATES)), key=gain)
        return best if gain(best) >= 0 else 0.0
