"""What happened in a stage that its rows do not show, and the report's notes on that."""

from collections import Counter
from collections.abc import Iterator, Mapping
from enum import Enum, auto

from warmroute.report import words


class Count(Enum):
    TOO_LONG = auto()
    # Of turns in real conversations.
    HELD = auto()
    TRIMMED = auto()
    FAILED_TURN = auto()
    # By an agent, after its last retry.
    ABANDONED_SESSION = auto()


class Tally(Counter[Count]):
    pass


def notes(stages: Mapping[int, Tally]) -> Iterator[str]:
    total = sum(stages.values(), Counter[Count]())
    if count := total[Count.HELD]:
        where = words.stages([number for number, tally in stages.items() if tally[Count.HELD]])
        yield (
            f"In {where}, {count:,} turns left after their scheduled time, as their user"
            " was still waiting or thinking. The load was lighter than the rate says;"
            " more users would keep it up."
        )
    if count := total[Count.TOO_LONG]:
        yield (
            f"{count:,} requests were refused as longer than the context that the server lists."
            " They are left out of every figure, and do not count as failures."
        )
    if count := total[Count.FAILED_TURN]:
        yield f"{count:,} turns got no whole answer. Their conversations went on without them."
    if count := total[Count.ABANDONED_SESSION]:
        yield f"{count:,} sessions were given up, as every retry of a turn failed."
    if count := total[Count.TRIMMED]:
        yield f"{count:,} turns had their history or system prompt cut to fit the context."
