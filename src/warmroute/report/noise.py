"""How far a figure could be off by chance. Each margin is half of a 95% interval.

Requests of one run are not independent: one queue makes many of them late together. So the
samples here are whole seeds, or long slices of a stage (the method of batch means).
"""

import math
from collections.abc import Sequence
from statistics import stdev

SLICES = 10
# With fewer requests than this in a slice, its figures say nothing.
LEAST_IN_SLICE = 5

# Student's t at 97.5%, by degrees of freedom. Between two entries, the larger value serves.
_T = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 9: 2.26, 19: 2.09}


def margin(samples: Sequence[float]) -> float | None:
    """Of the samples' mean. None if there is only one."""
    if len(samples) < 2:
        return None
    t = _T[max(degrees for degrees in _T if degrees < len(samples))]
    return t * stdev(samples) / math.sqrt(len(samples))


def least_margin(percent: float, requests: int) -> float:
    """Of a share, in points, if its requests were independent (Agresti and Coull).

    It is only a floor, for samples that happen to agree, as when all of them are 100%.
    """
    share = (percent / 100 * requests + 2) / (requests + 4)
    return 196 * math.sqrt(share * (1 - share) / (requests + 4))
