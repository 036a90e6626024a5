"""Samples a config's distributions. The same key gives the same value."""

import math
from random import Random

from warmroute.loadgen.schema_base import Amount, Distribution


def draw(lengths: Distribution, *key: object) -> int:
    return round(draw_amount(lengths, *key))


def draw_amount(law: Distribution, *key: object) -> float:
    mean, kind = law.mean, law.type
    if kind == "fixed":
        # Only bounds that were written: by default they would turn a count of 1 into 10.
        given = law.model_fields_set
        at_least = max(mean, law.min) if "min" in given else mean
        return min(at_least, law.max) if "max" in given else at_least
    rng = Random(repr(key))
    spread = law.std_dev if law.variance is None else math.sqrt(law.variance)
    if kind == "uniform":
        value = (rng.uniform if isinstance(law, Amount) else rng.randint)(law.min, law.max)
    elif kind == "poisson":
        value = _poisson(mean, rng)
    elif kind == "lognormal" and mean:
        variance = math.log1p((spread / mean) ** 2)
        value = rng.lognormvariate(math.log(mean) - variance / 2, math.sqrt(variance))
    else:
        lean = law.skew / math.hypot(1, law.skew) if kind == "skew_normal" else 0.0
        unit = lean * abs(rng.gauss(0, 1)) + math.sqrt(1 - lean**2) * rng.gauss(0, 1)
        value = mean + spread * unit
    return min(max(value, law.min), law.max)


def _poisson(mean: float, rng: Random) -> float:
    if mean > 100:
        return rng.gauss(mean, math.sqrt(mean))
    count, elapsed = 0, rng.expovariate(1)
    while elapsed < mean:
        count, elapsed = count + 1, elapsed + rng.expovariate(1)
    return count
