"""Chooses a sweep's rates: by a search for capacity, or without targets, up to saturation."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from warmroute.loadgen.schema import MAX_REQUESTS, Stage, Sweep
from warmroute.report import steadiness
from warmroute.report.capacity import ATTAINMENT, Capacity, Limits, Trial, search
from warmroute.report.lifecycle import good
from warmroute.report.results import Rows
from warmroute.report.window import whole_stage

# Live stages are slow and noisy, so the search is coarser than the simulator's.
PRECISION = 1.08
# A stage that was not steady is repeated for up to this many times the duration asked for.
MOST_STRETCH = 8
SEARCH_STAGES = 16
# As in inference-perf.
SATURATION_STAGES = 5
# Several times vLLM's default batch, so that a few servers always have a queue.
PROBE_CLIENTS = 1000
# Answers of one length end together, so that a shorter window would show a rate that never lasts.
PROBE_WINDOWS, SHORTEST_WINDOW_SECONDS = 10, 1.0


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

    limits = Limits(
        PRECISION, sweep.num_stages or SEARCH_STAGES, sweep.stage_duration * MOST_STRETCH
    )
    return search(try_at, guess, 2.0, sweep.stage_duration, limits)


def probe(sweep: Sweep) -> Stage:
    clients = min(sweep.num_requests, PROBE_CLIENTS)
    return Stage(num_requests=sweep.num_requests, concurrency_level=clients)


def saturation(rows: Rows, sweep: Sweep) -> float | None:
    """Answers a second during the probe. None if too few came to tell."""
    answered = rows[rows["cause"] == 0]
    if len(answered) < 2:
        return None
    whole = whole_stage(answered)
    count = min(max(int(whole.seconds / SHORTEST_WINDOW_SECONDS), 1), PROBE_WINDOWS)
    edges = np.linspace(whole.start, whole.end, count + 1)
    windows = (whole._replace(start=start, end=end) for start, end in pairwise(edges))
    rates = np.array([window.shares(answered).sum() / window.seconds for window in windows])
    return float(np.percentile(rates[rates > 0], sweep.saturation_percentile))


def stages_up_to(top: float, sweep: Sweep) -> list[Stage]:
    """From one request a second, as in inference-perf. Geometric steps shrink towards the top."""
    count = sweep.num_stages or SATURATION_STAGES
    low = min(1.0, top / count) if count > 1 else top
    if sweep.type == "linear":
        rates = np.linspace(low, top, count)
    else:
        rates = low + top - np.geomspace(top, low, count)
    sizes = np.clip(np.round(rates * sweep.stage_duration), 1, MAX_REQUESTS)
    return [
        Stage.model_construct(rate=float(rate), num_requests=int(size))
        for rate, size in zip(rates, sizes, strict=True)
    ]
