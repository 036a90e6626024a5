"""Turns prompts known by their block hashes into a few runs of tokens each."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warmroute.workload.item import Segment


class _Prompt(NamedTuple):
    segments: Sequence[Segment]
    blocks: int
    tokens: int


class PromptRuns:
    """A hash stands for its block and all before it. So threads may interleave, fork and rewind."""

    def __init__(self, block_tokens: int, names: Iterator[int]) -> None:
        self._block_tokens, self._names = block_tokens, names
        self._first_with: dict[int, _Prompt] = {}

    def add(
        self, hashes: Sequence[int], tokens: int, opening: Sequence[Segment] = ()
    ) -> list[Segment]:
        """A prompt that shares no block with an earlier one begins with `opening`, if it fits."""
        hashes = hashes[: tokens // self._block_tokens]
        known = bisect_left(hashes, True, key=lambda each: each not in self._first_with)
        if known:
            earlier = self._first_with[hashes[known - 1]]
            # A prompt that repeats every whole block of another is taken to repeat its end too.
            repeats_all = known == earlier.blocks and tokens >= earlier.tokens
            shared = earlier.tokens if repeats_all else known * self._block_tokens
            segments = _start(earlier.segments, shared)
        else:
            segments = list(opening) if _tokens(opening) <= tokens else []
        if new := tokens - _tokens(segments):
            segments.append((next(self._names), new))
        self._first_with |= dict.fromkeys(hashes[known:], _Prompt(segments, len(hashes), tokens))
        return segments


def _tokens(segments: Sequence[Segment]) -> int:
    return sum(tokens for _, tokens in segments)


def _start(segments: Sequence[Segment], tokens: int) -> list[Segment]:
    start = []
    for segment in segments:
        if tokens <= 0:
            break
        start.append(segment if segment[1] <= tokens else (segment[0], tokens))
        tokens -= segment[1]
    return start
