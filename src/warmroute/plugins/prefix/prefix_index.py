"""Which server holds which prompt prefixes.

Prompts are chains of block hashes, and each hash covers everything before it. The index is a
tree whose nodes are runs of blocks, so its cost follows the number of forks on a prompt's
path rather than the prompt's length.

Invariant: whoever holds a node holds its parent, with a stamp at least as new.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, TypeVar

H = TypeVar("H", bound=Hashable)


@dataclass(slots=True, eq=False, repr=False)
class _Node(Generic[H]):
    hashes: array[int]
    parent: _Node[H] | None
    # Blocks from the start of the prompt to the end of this node.
    end: int
    # The stamp of each holder's latest write through this node.
    holders: dict[H, int]


class _Shelf(Generic[H]):
    """One holder's writes, oldest first, as stamp -> last node."""

    __slots__ = ("blocks", "writes")

    def __init__(self) -> None:
        self.writes: OrderedDict[int, _Node[H]] = OrderedDict()
        self.blocks = 0


# Its stamp, how many of its blocks were held already, and the stamp that the last of those had.
Write = tuple[int, int, int]


class PrefixIndex(Generic[H]):
    def __init__(self) -> None:
        self._by_first_hash: dict[int, _Node[H]] = {}
        self._shelves: dict[H, _Shelf[H]] = {}
        self._stamp = 0
        # The latest match, until the tree changes: a write of the same chain usually follows.
        self._matched: tuple[Sequence[int], list[_Node[H]], int] | None = None

    def blocks(self, holder: H) -> int:
        return shelf.blocks if (shelf := self._shelves.get(holder)) else 0

    def match(self, hashes: Sequence[int]) -> dict[H, int]:
        """How many leading blocks each holder has. Those with none are left out."""
        path, depth = self._walk(hashes)
        self._matched = hashes, path, depth
        matched = dict.fromkeys(path[0].holders, depth) if path else {}
        # An agent's prompt has a node for each of its turns, and nearly all have the same holders.
        for node, after in pairwise(path):
            if len(node.holders) > len(after.holders):
                matched.update(dict.fromkeys(node.holders.keys() - after.holders, node.end))
        return matched

    def add(self, holder: H, hashes: Sequence[int], capacity: int) -> Write:
        """Make the chain the holder's newest, then evict from the tails of its oldest."""
        shelf = self._shelves.get(holder) or self._shelves.setdefault(holder, _Shelf())
        self._stamp = stamp = self._stamp + 1
        matched, self._matched = self._matched, None
        path, depth = matched[1:] if matched and matched[0] is hashes else self._walk(hashes)
        if path and depth < path[-1].end:
            path[-1] = self._split(path[-1], depth)
        # A first hash that is in use elsewhere in the tree is a collision: leave the rest out.
        if depth < len(hashes) and hashes[depth] not in self._by_first_hash:
            parent = path[-1] if path else None
            leaf = _Node(array("Q", hashes[depth:]), parent, len(hashes), {})
            self._by_first_hash[hashes[depth]] = leaf
            path.append(leaf)
        held = last_used = 0
        writes = shelf.writes
        for node in path:
            earlier = node.holders.get(holder)
            if earlier is not None:
                held, last_used = node.end, earlier
                if writes.get(earlier) is node:
                    del writes[earlier]
            node.holders[holder] = stamp
        if path:
            writes[stamp] = path[-1]
            shelf.blocks += path[-1].end - held
        while shelf.blocks > capacity:
            oldest = next(iter(writes))
            self._cut(holder, shelf, oldest, writes[oldest].end - (shelf.blocks - capacity))
        return stamp, held, last_used

    def age(self, holder: H, write: Write) -> float:
        """Of the blocks that it found: 0 if they had just been used, 1 if they were next to go."""
        shelf, (stamp, _, last_used) = self._shelves.get(holder), write
        oldest = next(iter(shelf.writes), stamp) if shelf else stamp
        return (stamp - last_used) / max(stamp - oldest, stamp - last_used)

    def chains(self, holder: H, most_hashes: int) -> list[array[int]]:
        """The holder's newest chains, oldest first: adding them rebuilds its part of the index."""
        found: list[array[int]] = []
        shelf = self._shelves.get(holder)
        for last in reversed(shelf.writes.values()) if shelf else ():
            if (most_hashes := most_hashes - last.end) < 0:
                break
            chain, node = array("Q", last.hashes), last.parent
            while node is not None:
                chain[:0], node = node.hashes, node.parent
            found.append(chain)
        return found[::-1]

    def undo(self, holder: H, write: Write) -> None:
        """Take back the blocks that a write added, except those that a later one has used."""
        shelf, (stamp, held, _) = self._shelves.get(holder), write
        if shelf and stamp in shelf.writes:
            self._cut(holder, shelf, stamp, held)

    def drop(self, holder: H) -> None:
        if shelf := self._shelves.pop(holder, None):
            for stamp in list(shelf.writes):
                self._cut(holder, shelf, stamp, 0)

    def _walk(self, hashes: Sequence[int]) -> tuple[list[_Node[H]], int]:
        """The nodes that the chain enters, and how many of its blocks are in the tree."""
        path: list[_Node[H]] = []
        depth, total, parent = 0, len(hashes), None
        while depth < total:
            node = self._by_first_hash.get(hashes[depth])
            if node is None or node.parent is not parent:
                break
            path.append(node)
            if node.end > total or hashes[node.end - 1] != node.hashes[-1]:
                return path, depth + _shared_length(node.hashes, hashes, depth)
            depth, parent = node.end, node
        return path, depth

    def _split(self, node: _Node[H], depth: int) -> _Node[H]:
        """Give the node's blocks up to `depth` to a new parent, so that writes stay valid."""
        cut = len(node.hashes) - (node.end - depth)
        upper = _Node(node.hashes[:cut], node.parent, depth, node.holders.copy())
        node.hashes, node.parent = node.hashes[cut:], upper
        self._by_first_hash[upper.hashes[0]] = upper
        self._by_first_hash[node.hashes[0]] = node
        return upper

    def _cut(self, holder: H, shelf: _Shelf[H], stamp: int, keep: int) -> None:
        """Shorten a write to `keep` blocks, or to where newer writes share it."""
        self._matched = None
        node: _Node[H] | None = shelf.writes[stamp]
        while node is not None and node.holders.get(holder) == stamp:
            if node.end <= keep:
                shelf.writes[stamp] = node
                return
            if node.end - len(node.hashes) < keep:
                self._split(node, keep)
            del node.holders[holder]
            shelf.blocks -= len(node.hashes)
            if not node.holders:
                self._by_first_hash.pop(node.hashes[0], None)
            node = node.parent
        del shelf.writes[stamp]


def _shared_length(run: Sequence[int], hashes: Sequence[int], offset: int) -> int:
    """Equal hashes imply equal prefixes, so the fork can be found by bisection."""
    low, high = 1, min(len(run), len(hashes) - offset)
    while low < high:
        middle = (low + high + 1) // 2
        if run[middle - 1] == hashes[offset + middle - 1]:
            low = middle
        else:
            high = middle - 1
    return low
