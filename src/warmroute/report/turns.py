"""The figures of a load test's stage of agents, and how they are shown."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from warmroute.report import noise, words
from warmroute.report.results import Rows
from warmroute.report.table import Table, milliseconds

Turns = dict[str, Any]


def summarize(rows: Rows, window: tuple[float, float], steady_from: float = -math.inf) -> Turns:
    """Only turns that finished in the window's steady part add to the rate. Every wait counts."""
    start, end = window
    answered, steady_from = rows[rows["cause"] == 0], max(start, steady_from)
    finished, _ = np.histogram(answered["end"], noise.SLICES, (steady_from, end))
    # A turn that failed, or was not streamed, waited until its end.
    waited_until = np.fmin(rows["first_token"], rows["end"])
    waits = waited_until - rows["start"]
    counted = answered[(answered["end"] <= end) & np.isfinite(answered["cached_tokens"])]
    prompt_tokens = float(counted["prompt_tokens"].sum())
    cached_tokens = float(counted["cached_tokens"].sum())
    return {
        "seconds": end - start,
        "finished": int((answered["end"] <= end).sum()),
        "per_second": int(finished.sum()) / (end - steady_from),
        "per_second_slices": (finished * noise.SLICES / (end - steady_from)).tolist(),
        "cached_share": cached_tokens / prompt_tokens if prompt_tokens else None,
        "mean_wait": float(waits.mean()),
        "longest_wait": float(waits.max()),
        "still_waiting": int((waited_until > end).sum()),
    }


def margin(turns: Turns) -> float | None:
    """Of the turns a second."""
    is_enough = turns["finished"] >= noise.SLICES * noise.LEAST_IN_SLICE
    return noise.margin(turns["per_second_slices"]) if is_enough else None


def sentence(agents: str, turns: Turns) -> str:
    said = f"{agents} finished {words.number(turns['per_second'])} turns a second"
    if (share := turns["cached_share"]) is None:
        return f"{said}. The server did not say how many of their prompt tokens were cached."
    return f"{said}, with {share:.0%} of their prompt tokens cached."


def table(stages: Sequence[tuple[str, Turns]]) -> Table:
    columns = ["stage", "turns /s", "cached", "mean wait ms", "longest wait ms", "still waiting"]
    rows = [
        [
            name,
            words.number(turns["per_second"]),
            "-" if turns["cached_share"] is None else f"{turns['cached_share']:.0%}",
            milliseconds(turns["mean_wait"]),
            milliseconds(turns["longest_wait"]),
            f"{turns['still_waiting']:,}",
        ]
        for name, turns in stages
    ]
    caption = "Waits for a first token include turns that failed, or still waited at the end."
    return Table("Agents' turns", columns, rows, caption)
