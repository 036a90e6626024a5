"""A hybrid model's further KV-cache groups, such as its sliding windows or Mamba states.

By default vLLM keeps those only at checkpoints, and a hit must end where every group has what it
needs. An engine's hash names the same prefix in every group, so the block index supplies the keys.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress, count
from operator import not_
from typing import TypeVar

from warmroute.core.api.kv_events import GPU, GroupRemoved, GroupStored

K = TypeVar("K")


class CacheGroup:
    def __init__(self) -> None:
        self._window_tokens = self._block_tokens = 0
        # By tier and engine hash. A block in any tier serves a hit.
        self._copies: Counter[tuple[str, int]] = Counter()
        self._keys: dict[tuple[str, int], int] = {}
        # By key, the number of tiers that have it.
        self._held: Counter[int] = Counter()
        self._new: list[tuple[str, int]] = []

    def __len__(self) -> int:
        return len(self._copies)

    def store(self, event: GroupStored) -> None:
        self._window_tokens = event.window_tokens
        if event.tier == GPU:
            self._block_tokens = max(self._block_tokens, event.block_tokens)
            # A repeated report lists every block up to the hit's end, even those that never were.
            from_start = event.from_start and len(event.hashes) > 1
            if from_start and (GPU, event.hashes[-1]) in self._copies:
                return
        blocks = [(event.tier, engine_hash) for engine_hash in event.hashes]
        self._copies.update(blocks)
        self._new += blocks

    def remove(self, event: GroupRemoved) -> None:
        for engine_hash in event.hashes:
            block = event.tier, engine_hash
            if _take_last(self._copies, block) and block in self._keys:
                _take_last(self._held, self._keys.pop(block))

    def find_keys(self, key_of: Callable[[int], int | None]) -> None:
        """Call it after a batch, in which this group's events may come before the tokens."""
        for block in self._new:
            unnamed = block in self._copies and block not in self._keys
            if unnamed and (key := key_of(block[1])) is not None:
                self._keys[block] = key
                self._held[key] += 1
        self._new.clear()

    def last_hit(self, keys: Sequence[int], end: int, block_tokens: int) -> int:
        """The most of the first `end` blocks after which this group can go on."""
        stride = max(1, self._block_tokens // block_tokens)
        # The next token attends to itself, and to the rest of its window.
        needed = max(1, -(-(self._window_tokens - 1) // (stride * block_tokens)))
        end -= end % stride

        def held_backwards() -> Iterator[bool]:
            return map(self._held.__contains__, map(keys.__getitem__, range(end - 1, -1, -stride)))

        while end:
            end -= stride * next(compress(count(), held_backwards()), end // stride)
            missing = next(compress(range(needed), map(not_, held_backwards())), None)
            if missing is None:
                break
            end -= stride * missing
        return end


def common_hit(
    groups: Collection[CacheGroup], keys: Sequence[int], end: int, block_tokens: int
) -> int:
    """One group's cut may land where another has nothing, so it repeats until all agree."""
    while True:
        before = end
        for group in groups:
            end = group.last_hit(keys, end, block_tokens)
        if end == before:
            return end


def _take_last(counts: Counter[K], name: K) -> bool:
    """Takes one, if there is any. True if none is left."""
    if (left := counts.pop(name, 0) - 1) > 0:
        counts[name] = left
    return left <= 0
