"""Shares of traffic for each adapter, dealt out exactly."""

import math
import re
from collections.abc import Mapping, Sequence
from random import Random

from warmroute.workload.generated import zipf_weights


def parse(text: str) -> dict[str, float]:
    """From "a=0.7,b=0.3" or "a=70%,b=30%". Raises ValueError."""
    pairs = []
    for part in filter(str.strip, re.split("[,;]", text)):
        name, _, share = (piece.strip() for piece in part.rpartition("="))
        try:
            value = float(share.removesuffix("%")) / (100 if share.endswith("%") else 1)
        except ValueError:
            name = ""
        if not name:
            raise ValueError(f'"{part.strip()}" should be NAME=SHARE, such as a=0.7')
        pairs.append((name, value))
    return normalized(pairs)


def normalized(pairs: Sequence[tuple[str, float]]) -> dict[str, float]:
    """Shares may total 1 or 100, give or take the rounding of three thirds to 0.33."""
    shares: dict[str, float] = {}
    for name, share in pairs:
        if name in shares:
            raise ValueError(f'"{name}" is given twice')
        if not 0 <= share < math.inf:
            raise ValueError(f'the share of "{name}" must be 0 or more')
        shares[name] = share
    total = math.fsum(shares.values())
    if not any(abs(total / whole - 1) <= 0.0101 for whole in (1, 100)):
        raise ValueError(f"the shares total {total:g}, but must total 1 or 100%")
    return {name: share / total for name, share in shares.items()}


def zipf(names: Sequence[str], exponent: float) -> dict[str, float]:
    weights = zipf_weights(len(names), exponent)
    total = sum(weights)
    return {name: weight / total for name, weight in zip(names, weights, strict=True)}


def counts(shares: Mapping[str, float], total: int) -> dict[str, int]:
    """Each within one of its share."""
    found = {name: int(share * total) for name, share in shares.items()}
    by_remainder = sorted(shares, key=lambda name: found[name] - shares[name] * total)
    for name in by_remainder[: total - sum(found.values())]:
        found[name] += 1
    return found


def deal(shares: Mapping[str, float], total: int, rng: Random) -> list[str]:
    names = [name for name, times in counts(shares, total).items() for _ in range(times)]
    rng.shuffle(names)
    return names
