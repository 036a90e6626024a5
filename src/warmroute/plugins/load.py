"""Scraped load with its gaps filled, because unknown is not idle.

A server without fresh metrics counts as the busiest known one, or as the router's own count
if that is higher. With nothing fresh, the router's own counts stand in for everyone.
"""

from collections.abc import Sequence
from typing import cast

from warmroute.core import Endpoint


def waiting(endpoints: Sequence[Endpoint]) -> list[float]:
    return _fill([e.metrics.waiting for e in endpoints], endpoints)


def running(endpoints: Sequence[Endpoint]) -> list[float]:
    return _fill([e.metrics.running for e in endpoints], endpoints)


def kv_usage(endpoints: Sequence[Endpoint]) -> list[float]:
    values = [e.metrics.kv_usage for e in endpoints]
    if None not in values:
        return cast(list[float], values)
    if known := [value for value in values if value is not None]:
        worst = max(known)
        return [worst if value is None else value for value in values]
    most = max(e.in_flight for e in endpoints) + 1
    return [e.in_flight / most for e in endpoints]


def lowest_is_best(values: list[float]) -> list[float]:
    """1 for the lowest, 0 for the highest; 1 for all if they are equal."""
    if values.count(values[0]) == len(values):
        return [1.0] * len(values)
    high = max(values)
    spread = high - min(values)
    return [(high - value) / spread for value in values]


def _fill(values: list[float | None], endpoints: Sequence[Endpoint]) -> list[float]:
    if None not in values:
        return cast(list[float], values)
    worst = max((value for value in values if value is not None), default=0.0)
    return [
        max(worst, e.in_flight) if value is None else value
        for value, e in zip(values, endpoints, strict=True)
    ]
