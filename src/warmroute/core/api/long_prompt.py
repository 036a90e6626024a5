"""A prompt whose start repeats an earlier request's, and so is known by its hashes alone."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xxhash import xxh3_64_intdigest

from warmroute.core.api import hashing
from warmroute.core.api.request import Media, Prompt

# A start's last block is filled by the text that follows it, so that must be as long as a block.
LEAST_REST_BYTES = 2048


@dataclass(slots=True, eq=False)
class Start:
    """The first `size` bytes of a prompt's text. It outlives its request, so it holds no text."""

    size: int = 0
    # By seed and block size: the blocks that cover it, and a hash of what fills up the last.
    chains: dict[tuple[int, int], tuple["array[int]", int]] = field(default_factory=dict)


class LongPrompt(Sequence[bytes]):
    """Text alone, in one part. Its size and its hashes are cheap, but the part is not."""

    def __init__(
        self, start: Start, rest: bytes, next_start: Start, read_text: Callable[[], bytes]
    ) -> None:
        """`next_start` is what the next turn should repeat. `read_text` decodes the whole body."""
        self.size = start.size + len(rest)
        self._start, self._rest, self._next_start = start, rest, next_start
        self._read_text = read_text

    @cached_property
    def text(self) -> bytes:
        return self._read_text() if self._start.size else self._rest

    @cached_property
    def digest(self) -> int:
        return self.chain(0, LEAST_REST_BYTES)[-1] if self.size else 0

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        return [self.text][index]

    def __iter__(self) -> Iterator[bytes]:
        yield self.text

    def chain(self, seed: int, block_bytes: int) -> Sequence[int]:
        """As `hashing.chain` of the whole text."""
        key, text, offset = (seed, block_bytes), self._rest, self._start.size
        blocks, filling = self._start.chains.get(key, (array("Q"), None))
        gap = -offset % block_bytes
        is_known = bool(blocks) and filling == xxh3_64_intdigest(text[:gap])
        if not is_known:
            blocks, text, offset, gap = array("Q"), self.text, 0, 0
        more = hashing.chain(text[gap:], blocks[-1] if blocks else seed, block_bytes, self.size)
        blocks = blocks + array("Q", more)
        end = self._next_start.size
        covering = -(-end // block_bytes)
        is_news = not is_known or self._next_start is not self._start
        if is_news and covering * block_bytes <= self.size:
            filling = xxh3_64_intdigest(text[end - offset : covering * block_bytes - offset])
            self._next_start.chains[key] = blocks[:covering], filling
        return blocks


def media_in(prompts: Iterable[Prompt]) -> Iterator[Media]:
    """A long prompt has none, and going through its parts would decode its whole body."""
    others = (prompt for prompt in prompts if type(prompt) is not LongPrompt)
    return (part for prompt in others for part in prompt if isinstance(part, Media))
