"""Finds the highest rate that still passes, in few runs."""

from collections.abc import Callable

# The share of requests that must meet their targets.
ATTAINMENT = 0.9


def search(
    margin_at: Callable[[float], float], guess: float, step: float, precision: float, most_runs: int
) -> tuple[float, bool]:
    """The rate at which the margin crosses 0, and whether a failing rate bounds it from above.

    It steps away from the guess until it has a bracket, halves that down to the factor
    `precision`, and interpolates.
    """
    good = bad = None
    rate = guess
    for _ in range(most_runs):
        run = rate, margin_at(rate)
        good, bad = (run, bad) if run[1] >= 0 else (good, run)
        if good and bad:
            if bad[0] / good[0] <= precision * 1.001:
                break
            rate = (good[0] * bad[0]) ** 0.5
        else:
            rate = rate * step if good else rate / step
            step = min(step**1.5, 4.0)
    if not good or not bad:
        return (good[0] if good else 0.0), bad is not None
    return good[0] + good[1] / (good[1] - bad[1]) * (bad[0] - good[0]), True
