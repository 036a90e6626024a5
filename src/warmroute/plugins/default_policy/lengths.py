"""Recent answer lengths, kept apart by prompt size: long prompts often get short answers."""

from bisect import bisect_left, insort
from collections import deque

REMEMBERED = 200
# A guess that spans chat's usual range. Real answers push it out.
FIRST_GUESS = (16, 32, 64, 96, 128, 192, 256, 512)


class Lengths:
    __slots__ = ("_recent", "mean", "ordered")

    def __init__(self) -> None:
        self.ordered: list[int] = list(FIRST_GUESS)
        self._recent = deque(self.ordered)
        self.mean = sum(FIRST_GUESS) / len(FIRST_GUESS)

    def add(self, tokens: int) -> None:
        self._recent.append(tokens)
        insort(self.ordered, tokens)
        if len(self._recent) > REMEMBERED:
            del self.ordered[bisect_left(self.ordered, self._recent.popleft())]
        self.mean += (tokens - self.mean) / len(self.ordered)
