"""Measures how much a step slows as a server's batch grows, for a simulation of that server.

The timing model stays near its first guess of that cost, which suits a GPU and long prompts. Where
the cost is far higher, the model's fixed step follows the present load instead. That is enough to
route by, but a plan must predict a load that was never seen.
"""

from collections import deque
from statistics import median
from typing import NamedTuple

from warmroute.core.prediction.timing import (
    FIT_MEMORY_SAMPLES,
    SMALLEST_SPEED_SHARE,
    Slowdown,
    Speeds,
    TimingModel,
    Work,
)

# A recording's speeds are corrected for crowding if, among this many answers, the most crowded
# third had this many times the context of the emptiest, and steps longer by this share than the fit
# explains. A smaller difference may be noise, which a plan for a higher load would multiply.
CROWDING_LEAST_ANSWERS, CROWDING_LEAST_CONTEXT_FACTOR, CROWDING_LEAST_STEP_SHARE = 45, 1.5, 0.1


class _Steps(NamedTuple):
    """The mean step of one answer, or the median of many answers."""

    context_tokens: float
    # How much longer it took than the timing model says.
    unexplained_seconds: float


class Crowding:
    def __init__(self) -> None:
        self._answers: deque[tuple[Slowdown, Work, float]] = deque(maxlen=FIT_MEMORY_SAMPLES)

    def observe(self, pace: Slowdown, work: Work, seconds: float) -> None:
        self._answers.append((pace, work, seconds))

    def corrected(self, timing: TimingModel) -> Speeds:
        """Compares the emptiest third of the answers with the most crowded third."""
        speeds = timing.speeds
        if len(self._answers) < CROWDING_LEAST_ANSWERS:
            return speeds
        answers = sorted(
            _Steps(
                work.context_tokens / work.steps,
                (seconds - timing.seconds(pace, work)) / work.steps / pace.decode,
            )
            for pace, work, seconds in self._answers
        )
        third = len(answers) // 3
        empty, crowded = _medians(answers[:third]), _medians(answers[-third:])
        slowing = crowded.unexplained_seconds - empty.unexplained_seconds
        if (
            crowded.context_tokens <= CROWDING_LEAST_CONTEXT_FACTOR * empty.context_tokens
            or slowing < CROWDING_LEAST_STEP_SHARE * speeds.step
        ):
            return speeds
        slope = slowing / (crowded.context_tokens - empty.context_tokens)
        step = speeds.step + empty.unexplained_seconds - slope * empty.context_tokens
        return speeds._replace(
            step=max(step, SMALLEST_SPEED_SHARE * speeds.step),
            context_token=speeds.context_token + slope,
        )


def _medians(answers: list[_Steps]) -> _Steps:
    return _Steps(*map(median, zip(*answers, strict=True)))
