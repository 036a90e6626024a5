"""A KV cache that says what it stores and evicts, as an engine with KV events does."""

from collections.abc import Callable, Sequence
from itertools import groupby, islice

from warmroute.core.api import hashing
from warmroute.core.api.kv_events import Cleared, Event, Removed, Stored
from warmroute.sim.kv_cache import KvCache


class Blocks(list[int]):
    """The hashes of a prompt's whole blocks, with what a report of them needs."""

    def __init__(self, text: bytes, block_tokens: int, adapter: str, cache_salt: str = "") -> None:
        size = block_tokens * 4
        root = hashing.root(adapter, cache_salt)
        super().__init__(hashing.chain(text, root, size, len(text) // size))
        self.adapter, self.cache_salt = adapter, cache_salt
        self._prompt, self._answer = text, b""
        self._size, self._end = size, self[-1] if self else root

    @property
    def text(self) -> bytes:
        return self._prompt + self._answer

    def forget_text(self) -> None:
        self._prompt = self._answer = b""

    def follow_with(self, answer: bytes) -> list[int]:
        """Adds the answer to the text, and gives the hashes of the blocks that it completes."""
        self._answer = answer
        rest = self._prompt[len(self) * self._size :] + answer
        return hashing.chain(rest, self._end, self._size, len(rest) // self._size)


class ReportingCache(KvCache):
    def __init__(
        self, capacity_tokens: int, block_tokens: int, report: Callable[[Event], None]
    ) -> None:
        super().__init__(capacity_tokens, block_tokens)
        self._report = report

    def take(self, blocks: Sequence[int], private: int) -> None:
        is_new = self._are_new(blocks)
        super().take(blocks, private)
        self._stored(blocks, blocks, is_new)

    def keep(self, prompt: Sequence[int], answer: Sequence[int]) -> None:
        is_new = [False] * len(prompt) + self._are_new(answer)
        super().keep(prompt, answer)
        self._stored(prompt, [*prompt, *answer], is_new)

    def _are_new(self, blocks: Sequence[int]) -> list[bool]:
        return [block not in self._users and block not in self._unused for block in blocks]

    def _stored(self, prompt: Sequence[int], blocks: Sequence[int], is_new: list[bool]) -> None:
        assert isinstance(prompt, Blocks)
        start, size = 0, self.block_tokens
        for new, run in groupby(is_new):
            end = start + len(list(run))
            if new:
                parent, tokens = blocks[start - 1] if start else None, prompt.text
                tokens = tokens[start * size * 4 : end * size * 4]
                names = ("gpu", prompt.adapter, "" if start else prompt.cache_salt)
                self._report(Stored(blocks[start:end], parent, tokens, size, *names))
            start = end

    def grow(self, tokens: int) -> None:
        surplus = len(self._unused) - max(self.room - tokens, 0) // self.block_tokens
        self._removed(list(islice(self._unused, max(surplus, 0))))
        super().grow(tokens)

    def release(self, blocks: Sequence[int], private: int, computed: int) -> None:
        self._removed([block for block in blocks[computed:] if self._users[block] == 1])
        super().release(blocks, private, computed)

    def clear_unused(self) -> None:
        if self._users:
            self._removed(list(self._unused))
        else:
            self._report(Cleared())
        super().clear_unused()

    def _removed(self, blocks: list[int]) -> None:
        if blocks:
            self._report(Removed(blocks))
