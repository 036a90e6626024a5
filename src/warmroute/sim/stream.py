"""What a router can tell of a streamed answer under way: events and bytes, but never tokens."""

from itertools import accumulate
from random import Random
from typing import Any

from warmroute.sim.engine import Job

# One of vLLM's chat chunks without its text, from "data:" to the blank line.
EVENT_FRAME_BYTES = 245
# Assumed: tokens of 1 to 9 bytes with a mean of 4, the usual figure for English.
_SIZE_WEIGHTS = (18, 12, 15, 18, 13, 9, 7, 5, 3)
# Answers differ too, from code and figures (3 bytes a token) to plain prose (5). Also assumed.
_LEAST_SCALE, _MOST_SCALE = 0.75, 1.25
_CYCLE = 4096
_BYTES_BEFORE = [0, *accumulate(Random(0).choices(range(1, 10), _SIZE_WEIGHTS, k=_CYCLE))]


class Stream:
    """A leg's `progress`. `style`, from 0 to 1, picks the answer's text."""

    __slots__ = ("_job", "_per_event", "_style")

    def __init__(self, job: Job[Any], tokens_per_event: float, style: float) -> None:
        self._job, self._per_event, self._style = job, tokens_per_event, style

    @property
    def events(self) -> int:
        """The first token is an event of its own, and the last event takes what is left."""
        made = self._job.tokens
        if self._per_event == 1 or not made:
            return made
        whole, rest = divmod(made - 1, self._per_event)
        return 1 + int(whole) + (rest > 0 and made == self._job.output_tokens)

    @property
    def text_bytes(self) -> int:
        """Of the generated text in those events."""
        start = int(self._style * _CYCLE * _CYCLE) % _CYCLE
        laps, end = divmod(start + tokens_sent(self._job, self._per_event), _CYCLE)
        size = laps * _BYTES_BEFORE[-1] + _BYTES_BEFORE[end] - _BYTES_BEFORE[start]
        return round(size * (_LEAST_SCALE + (_MOST_SCALE - _LEAST_SCALE) * self._style))

    @property
    def relayed_bytes(self) -> int:
        return self.events * EVENT_FRAME_BYTES + self.text_bytes


def tokens_sent(job: Job[Any], tokens_per_event: float) -> int:
    """Those that have left the server. The rest wait for their event to fill."""
    made = job.tokens
    if made in (0, job.output_tokens):
        return made
    return 1 + int((made - 1) // tokens_per_event * tokens_per_event)
