"""What a router can tell of a streamed answer under way: its events, but never its tokens."""

from typing import Any

from warmroute.sim.engine import Job


class Stream:
    """A leg's `progress`."""

    __slots__ = ("_job", "_per_event")

    def __init__(self, job: Job[Any], tokens_per_event: float) -> None:
        self._job, self._per_event = job, tokens_per_event

    @property
    def events(self) -> int:
        """The first token is an event of its own, and the last event takes what is left."""
        made = self._job.tokens
        if self._per_event == 1 or not made:
            return made
        whole, rest = divmod(made - 1, self._per_event)
        return 1 + int(whole) + (rest > 0 and made == self._job.output_tokens)


def tokens_sent(job: Job[Any], tokens_per_event: float) -> int:
    """Those that have left the server. The rest wait for their event to fill."""
    made = job.tokens
    if made in (0, job.output_tokens):
        return made
    return 1 + int((made - 1) // tokens_per_event * tokens_per_event)
