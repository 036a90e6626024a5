"""The part of a load test's stage over which its rates are measured.

A server starts a stage empty, and goes on answering after the last request has left. A rate over
the whole stage is therefore too low, by about an answer's time over the stage's length.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmroute.report.results import Rows

# This many of the first answers show how long one takes before a queue has built up. A guess.
FIRST_ANSWERS = 20
# A shorter window than this share of an answer's time would show a phase of the answers.
LEAST_ANSWER_SHARE = 0.5


class Window(NamedTuple):
    start: float
    end: float
    # How long the stage's first answers took.
    answer_seconds: float
    # If not, the stage was too short to have a steady part, and this is all of it.
    is_steady: bool

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def shares(self, rows: Rows) -> NDArray[np.float64]:
        """How much of each answer was written within it, so that answers in step do not bunch."""
        ends = rows["end"]
        # An answer that was not streamed may have spent most of its time in a queue.
        guessed = np.maximum(rows["start"], ends - self.answer_seconds)
        begins = np.where(np.isnan(rows["first_token"]), guessed, rows["first_token"])
        inside = np.maximum(np.minimum(ends, self.end) - np.maximum(begins, self.start), 0)
        whole = ((self.start < ends) & (ends <= self.end)).astype(np.float64)
        shares: NDArray[np.float64] = np.divide(inside, ends - begins, whole, where=ends > begins)
        return shares


def whole_stage(rows: Rows) -> Window:
    answered = rows["cause"] == 0
    first = np.argsort(rows["start"][answered], kind="stable")[:FIRST_ANSWERS]
    latencies = (rows["end"] - rows["start"])[answered][first]
    answer_seconds = float(np.percentile(latencies, 90)) if len(first) else 0.0
    return Window(float(rows["start"].min()), float(rows["end"].max()), answer_seconds, False)


def steady_part(rows: Rows, agents_at_work: tuple[float, float] | None = None) -> Window:
    """From when the first answers have ended until the last request leaves."""
    whole = whole_stage(rows)
    filled_at = whole.start + whole.answer_seconds
    if agents_at_work:
        start, end = max(filled_at, agents_at_work[0]), agents_at_work[1]
    else:
        # From one send to another, or a light load would have a gap too many or too few.
        end = float(rows["start"].max())
        start = float(rows["start"].min(where=rows["start"] >= filled_at, initial=end))
    if end - start > LEAST_ANSWER_SHARE * whole.answer_seconds:
        return Window(start, end, whole.answer_seconds, True)
    # Turns that end after the agents' time is up never count.
    if agents_at_work and agents_at_work[0] < end:
        return whole._replace(start=agents_at_work[0], end=end)
    return whole
