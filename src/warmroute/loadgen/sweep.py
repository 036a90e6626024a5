"""Searches for a live server's capacity, one stage at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from warmroute.loadgen.schema import MAX_REQUESTS, Stage, Sweep
from warmroute.report import steadiness
from warmroute.report.capacity import ATTAINMENT, Capacity, Limits, Trial, search
from warmroute.report.lifecycle import good
from warmroute.report.results import Rows

# Live stages are slow and noisy, so the search is coarser than the simulator's.
PRECISION = 1.08
# A stage that was not steady is repeated for up to this many times the duration asked for.
MOST_STRETCH = 8


def find_capacity(
    run_stage: Callable[[Stage], Rows], guess: float, sweep: Sweep, targets: Mapping[Any, float]
) -> Capacity:
    def try_at(rate: float, seconds: float) -> Trial:
        count = min(max(1, round(rate * seconds)), MAX_REQUESTS)
        stage = Stage.model_construct(rate=rate, num_requests=count)
        rows = np.sort(run_stage(stage), order="planned")
        # From the planned time, so that a client that fell behind cannot pass for capacity.
        rows["start"] = rows["planned"]
        on_target = good(rows, targets)
        stays = np.where(rows["cause"] == 0, rows["end"] - rows["start"], 0.0)
        columns = (rows["start"].tolist(), stays.tolist(), on_target.tolist())
        steady = steadiness.judge(list(map(steadiness.Visit, *columns)))
        counted = on_target[steadiness.scored(len(rows))] if len(rows) > 1 else on_target
        margin = float(counted.mean()) - ATTAINMENT
        doubt = steady.doubt_of_pass() if margin >= 0 else steady.doubt_of_failure(ATTAINMENT)
        return Trial(margin, doubt)

    limits = Limits(PRECISION, sweep.num_stages, sweep.stage_duration * MOST_STRETCH)
    return search(try_at, guess, 2.0, sweep.stage_duration, limits)
