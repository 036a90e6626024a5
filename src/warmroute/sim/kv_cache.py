"""An engine's KV memory: shared prompt blocks, kept after use until their room is needed."""

from collections import OrderedDict
from collections.abc import Sequence


class KvCache:
    def __init__(self, capacity_tokens: int, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        # The tokens that no sequence holds. Each holds its prompt's whole blocks, which it may
        # share, and private tokens: a partial last block, and its output.
        self.room = capacity_tokens
        self._users: dict[int, int] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()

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
        in_use = len(users)
        for block in blocks:
            if block in users:
                users[block] += 1
            else:
                users[block] = 1
                unused.pop(block, None)
        self.room -= (len(users) - in_use) * self.block_tokens
        self.grow(private)

    def grow(self, tokens: int) -> None:
        self.room -= tokens
        unused, fitting = self._unused, self.room // self.block_tokens
        while len(unused) > fitting and unused:
            unused.popitem(last=False)

    def keep(self, prompt: Sequence[int], answer: Sequence[int]) -> None:
        """Cache the blocks that follow a prompt's. Its `release`, next, makes the room."""
        for block in reversed(answer):
            if block not in self._users:
                self._unused[block] = None

    def release(self, blocks: Sequence[int], private: int, computed: int) -> None:
        """Tails become unused first, so they are evicted first. `computed` blocks are kept."""
        users, unused = self._users, self._unused
        in_use = len(users)
        for index in range(len(blocks) - 1, -1, -1):
            block = blocks[index]
            if users[block] > 1:
                users[block] -= 1
            else:
                del users[block]
                if index < computed:
                    unused[block] = None
        self.room += (in_use - len(users)) * self.block_tokens + private

    def clear_unused(self) -> None:
        self._unused.clear()
