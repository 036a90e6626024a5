"""One request of a workload."""

from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

# A run of tokens: its name and its length. Runs of one name hold the same text.
Segment = tuple[int, int]


class Item(NamedTuple):
    # Seconds from the start.
    at: float
    segments: Sequence[Segment]
    output_tokens: int
    # "" for the base model.
    adapter: str = ""
    # Requests of one conversation share a number, and so an adapter.
    conversation: int | None = None
    # For flow control.
    priority: int = 0
    tenant: str = "default-flow"
    # The name of the run that holds its answer, if a later prompt repeats that.
    answer: int | None = None
    # Its base model, in a simulated fleet that has several.
    base_model: str = ""
    # In a recording: the seconds until its answer ended.
    duration: float = 0.0
    # Unless it is None, the turn waits until the answer before it has ended. With 0, it also waits
    # for its own time. Otherwise it leaves this many seconds after that end, and `at` is when that
    # would be if answers took no time.
    pause: float | None = None

    @property
    def prompt_tokens(self) -> int:
        return sum(tokens for _, tokens in self.segments)

    def text(self) -> bytes:
        """ASCII, four bytes a token, as the simulated servers count them."""
        return b"".join(starmap(_text, self.segments))

    def answer_text(self, draw: float) -> bytes:
        """An answer that no prompt repeats is named by the draw, from 0 to 1."""
        name = int(draw * (1 << 60)) if self.answer is None else self.answer
        return _text(name, self.output_tokens)


def _text(name: int, tokens: int) -> bytes:
    # The multiplier makes neighbouring names differ from the first character.
    phrase = b"%015x " % (name * 0x9E3779B97F4A7C15 % (1 << 60))
    return phrase * (tokens // 4) + phrase[: tokens % 4 * 4]
