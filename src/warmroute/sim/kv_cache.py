"""An engine's KV memory: shared prompt blocks, kept after use until their room is needed."""

from collections import OrderedDict
from collections.abc import Sequence


class KvCache:
    def __init__(self, capacity_tokens: int, block_tokens: int) -> None:
        self.capacity = capacity_tokens
        self.block_tokens = block_tokens
        # Tokens that belong to one sequence alone: a partial last block, and its output.
        self.private = 0
        self._users: dict[int, int] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()

    @property
    def room(self) -> int:
        return self.capacity - len(self._users) * self.block_tokens - self.private

    def leading(self, blocks: Sequence[int]) -> int:
        users, unused = self._users, self._unused
        for index, block in enumerate(blocks):
            if block not in users and block not in unused:
                return index
        return len(blocks)

    def fits(self, blocks: Sequence[int], private: int) -> bool:
        spare = self.room - private
        if len(blocks) * self.block_tokens <= spare:
            return True
        return sum(block not in self._users for block in blocks) * self.block_tokens <= spare

    def take(self, blocks: Sequence[int], private: int) -> None:
        users, unused = self._users, self._unused
        for block in blocks:
            if block in users:
                users[block] += 1
            else:
                users[block] = 1
                unused.pop(block, None)
        self.grow(private)

    def grow(self, tokens: int) -> None:
        self.private += tokens
        unused = self._unused
        room = self.room
        while unused and len(unused) * self.block_tokens > room:
            unused.popitem(last=False)

    def keep(self, prompt: Sequence[int], answer: Sequence[int]) -> None:
        """Cache the blocks that follow a prompt's. Its `release`, next, makes the room."""
        for block in reversed(answer):
            if block not in self._users:
                self._unused[block] = None

    def release(self, blocks: Sequence[int], private: int, computed: int) -> None:
        """Tails become unused first, so they are evicted first. `computed` blocks are kept."""
        self.private -= private
        users, unused = self._users, self._unused
        for index in range(len(blocks) - 1, -1, -1):
            block = blocks[index]
            if users[block] > 1:
                users[block] -= 1
            else:
                del users[block]
                if index < computed:
                    unused[block] = None

    def clear_unused(self) -> None:
        self._unused.clear()
