"""How many servers a steady rate of requests needs. `demand.py` says what the rate is.

A server that spends the share `busy` of its time on requests' own work, which is prefill and
reading their context, has the rest for the fixed part of its steps. So a token takes
`step / (1 - busy)`, and a TPOT target or a full KV cache puts a limit on `busy`.
"""

from math import log, sqrt
from typing import NamedTuple

# The margin for chance, in standard deviations of the arrivals during one answer. Fitted to the
# rates at which simulated fleets keep 90% of requests on target.
CHANCE_DEVIATIONS = 1.0
# The share of requests that may wait for prefill for longer than their TTFT target allows.
LATE_SHARE = 0.05
# A target that even an idle server misses must not ask for a fleet without end.
LEAST_BUSY_SHARE, MOST_SPARE_DEVIATIONS = 0.25, 2.0
# Engines stop admitting requests a little before their KV cache is full.
USABLE_MEMORY_SHARE = 0.9


class RequestCost(NamedTuple):
    """What a model's average request takes from its median server."""

    prefill_seconds: float
    # What the cache saved it, on top of that.
    cached_seconds: float
    # What it adds to the steps of its answer, in all.
    decode_seconds: float
    # An empty step.
    step_seconds: float
    # The part of its TTFT that is neither prefill nor waiting.
    latency_seconds: float
    prompt_tokens: float
    answer_tokens: float


class Aim(NamedTuple):
    """Targets are in seconds, and 0 is none. `utilization` stands in for a missing TPOT target."""

    ttft: float
    tpot: float
    utilization: float


def for_prefill(rate: float, cost: RequestCost, aim: Aim) -> float:
    """Servers that are enough for the prompts alone."""
    busy = rate * cost.prefill_seconds
    if not aim.ttft:
        return busy / aim.utilization
    # In a shared queue, the chance of a wait falls exponentially with the servers to spare.
    slack = aim.ttft - cost.latency_seconds - cost.prefill_seconds
    most = MOST_SPARE_DEVIATIONS * sqrt(busy)
    spare = -log(LATE_SHARE) * cost.prefill_seconds / slack if slack > 0 else most
    return busy + min(spare, most)


def for_decode(rate: float, cost: RequestCost, aim: Aim, cache_tokens: float) -> float:
    """Servers that are enough for all of `cost`. A `cache_tokens` of 0 is unknown."""
    busy = rate * (cost.prefill_seconds + cost.decode_seconds)
    if aim.tpot:
        needed = busy / max(1 - cost.step_seconds / aim.tpot, LEAST_BUSY_SHARE)
        together = rate * cost.answer_tokens * aim.tpot
        needed *= 1 + CHANCE_DEVIATIONS / sqrt(max(together, 1))
    else:
        needed = busy / aim.utilization
    if cache_tokens:
        token_steps = cost.answer_tokens * (cost.prompt_tokens + cost.answer_tokens / 2)
        held = rate * token_steps * cost.step_seconds
        needed = max(needed, busy + held / (USABLE_MEMORY_SHARE * cache_tokens))
    return max(needed, for_prefill(rate, cost, aim))
