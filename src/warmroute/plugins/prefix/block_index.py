"""Which server holds which KV blocks, in which tier, by the servers' own word.

Engines' hashes cannot be reproduced, so each block also gets a key of ours, chained over its
tokens as a request's are. Engines evict single blocks, so `PrefixIndex`'s runs do not fit here.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, repeat
from struct import Struct
from typing import Generic, TypeVar

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from warmroute.core.api import hashing
from warmroute.core.api.kv_events import CPU, GPU, Removed, Stored

H = TypeVar("H", bound=Hashable)

MAX_TIERS = 8
# llm-d's.
_DEFAULT_WEIGHTS = {GPU: 1.0, CPU: 0.8}
# Any other tier's weight, as a share of CPU memory's. A guess: disks and networks are slower.
_OTHER_TIER_SHARE = 0.5
# A prime, so that hashes with a pattern spread too.
_BUCKETS = 2039
_RECORD = Struct("<8sQ")


def _names(engine_hashes: Iterable[int]) -> Iterator[bytes]:
    return map(xxh3_64_digest, map(int.to_bytes, engine_hashes, repeat(8)))


class _Shelf:
    """One holder's copies in one tier, as engine hash -> our key. A key may be there twice.

    Records are packed into buckets, which takes a sixth of the memory of a dict. A record is named
    by a digest of the engine's hash, so that a name never matches across two records.
    """

    __slots__ = ("_buckets", "spares")

    def __init__(self) -> None:
        self._buckets = [bytearray() for _ in range(_BUCKETS)]
        # By key, its copies beyond the first. Few keys have any.
        self.spares: dict[int, int] = {}

    def add(self, engine_hashes: Sequence[int], keys: Sequence[int]) -> None:
        buckets, records = self._buckets, map(_RECORD.pack, _names(engine_hashes), keys)
        for engine_hash, record in zip(engine_hashes, records, strict=True):
            buckets[engine_hash % _BUCKETS] += record

    def find(self, engine_hash: int) -> int | None:
        bucket = self._buckets[engine_hash % _BUCKETS]
        at = bucket.find(xxh3_64_digest(engine_hash.to_bytes(8)))
        return None if at < 0 else _RECORD.unpack_from(bucket, at)[1]

    def take(self, engine_hashes: Sequence[int]) -> tuple[int, list[int]]:
        """Removes one copy of each. Gives how many it had, and the keys that have no copy left."""
        buckets, spares, spared, gone = self._buckets, self.spares, 0, []
        unpack, size = _RECORD.unpack_from, _RECORD.size
        for engine_hash, name in zip(engine_hashes, _names(engine_hashes), strict=True):
            bucket = buckets[engine_hash % _BUCKETS]
            if (at := bucket.find(name)) >= 0:
                key = unpack(bucket, at)[1]
                del bucket[at : at + size]
                if key not in spares:
                    gone.append(key)
                    continue
                spared += 1
                if left := spares.pop(key) - 1:
                    spares[key] = left
        return spared + len(gone), gone

    def __iter__(self) -> Iterator[int]:
        return (key for bucket in self._buckets for _, key in _RECORD.iter_unpack(bucket))


class BlockIndex(Generic[H]):
    def __init__(self, weights: Mapping[str, float]) -> None:
        self.blocks = 0
        # It gains an entry for each tier that is opened.
        self.weights = {**_DEFAULT_WEIGHTS, **weights}
        # For each tier, best first: key -> a bit for each holder.
        self._tiers: dict[str, dict[int, int]] = {}
        self._bits: dict[H, int] = {}
        self._holders: dict[int, H] = {}
        self._shelves: dict[H, dict[str, _Shelf]] = {}

    def store(self, holder: H, event: Stored) -> bool:
        """False if it builds on a block that is not known, and so was left out."""
        keys = self._keys(holder, event)
        if keys is None or not self._open(holder, event.tier):
            return False
        shelf, masks = self._shelves[holder][event.tier], self._tiers[event.tier]
        bit = self._bits[holder]
        shelf.add(event.hashes, keys)
        for key in keys:
            if not (mask := masks.get(key)):
                # Most blocks have one holder, and then share its number instead of making one.
                masks[key] = bit
            elif mask & bit:
                shelf.spares[key] = shelf.spares.get(key, 0) + 1
            else:
                masks[key] = mask | bit
        self.blocks += len(keys)
        return True

    def remove(self, holder: H, event: Removed) -> bool:
        """False if a block was not known."""
        shelf = self._shelves.get(holder, {}).get(event.tier)
        if shelf is None:
            return False
        found, gone = shelf.take(event.hashes)
        self.blocks -= found
        _clear(self._tiers[event.tier], gone, self._bits[holder])
        return found == len(event.hashes)

    def holds(self, holder: H, tier: str, engine_hashes: Sequence[int]) -> bool:
        shelf = self._shelves.get(holder, {}).get(tier)
        return shelf is not None and None not in map(shelf.find, reversed(engine_hashes))

    def key_of(self, holder: H, engine_hash: int) -> int | None:
        found = (shelf.find(engine_hash) for shelf in self._shelves.get(holder, {}).values())
        return next((key for key in found if key is not None), None)

    def drop(self, holder: H) -> None:
        if bit := self._bits.pop(holder, 0):
            del self._holders[bit]
            for tier, shelf in self._shelves.pop(holder).items():
                keys = list(shelf)
                self.blocks -= len(keys)
                _clear(self._tiers[tier], keys, bit)

    def match(self, keys: Sequence[int]) -> tuple[dict[H, int], dict[str, dict[H, int]]]:
        """Each holder's unbroken run from the first block, and its blocks by their best tier.

        Python steps follow the places where the set of holders changes, not the blocks.
        """
        runs: dict[H, int] = {}
        by_tier: dict[str, dict[H, int]] = {tier: {} for tier in self._tiers}
        if not by_tier:
            return runs, by_tier
        best, *slower = by_tier.values()
        alive, depth = -1, 0
        lookups = [map(masks.get, keys, repeat(0)) for masks in self._tiers.values()]
        for masks, stretch in groupby(zip(*lookups, strict=True)):
            present = 0
            for mask in masks:
                present |= mask
            if depth:
                runs.update(dict.fromkeys(self._named(alive & ~present), depth))
            if not (alive := alive & present):
                break
            length, rest = len(list(stretch)), alive & ~masks[0]
            depth += length
            for mask, blocks in zip(masks[1:], slower, strict=True):
                for holder in self._named(rest & mask):
                    blocks[holder] = blocks.get(holder, 0) + length
                rest &= ~mask
        if depth:
            runs.update(dict.fromkeys(self._named(alive), depth))
        best.update(runs)
        for blocks in slower:
            for holder, count in blocks.items():
                if left := best.pop(holder) - count:
                    best[holder] = left
        return runs, by_tier

    def match_in(self, tier: str, keys: Sequence[int]) -> dict[H, int]:
        """Each holder's unbroken run from the first block, within one tier."""
        masks = self._tiers.get(tier, {})
        runs: dict[H, int] = {}
        alive, depth = -1, 0
        for mask, stretch in groupby(map(masks.get, keys, repeat(0))):
            if not (alive := alive & mask):
                break
            depth += len(list(stretch))
            runs.update(dict.fromkeys(self._named(alive), depth))
        return runs

    def _named(self, mask: int) -> Iterator[H]:
        while mask:
            bit = mask & -mask
            yield self._holders[bit]
            mask ^= bit

    def _keys(self, holder: H, event: Stored) -> Sequence[int] | None:
        # Offloading connectors leave out the salt, images or tokens, which the GPU's event had.
        if event.tier != GPU or not event.tokens:
            found = (self.key_of(holder, engine_hash) for engine_hash in event.hashes)
            known = [key for key in found if key is not None]
            if len(known) == len(event.hashes):
                return known
            if not event.tokens:
                return None
        seed: int | None = hashing.root(event.adapter, event.cache_salt)
        if event.parent is not None:
            seed = self.key_of(holder, event.parent)
        if seed is None:
            return None
        size = event.block_tokens * 4
        if not event.extras:
            return hashing.chain(event.tokens, seed, size, len(event.hashes))
        keys = []
        for number in range(len(event.hashes)):
            block = event.tokens[number * size : (number + 1) * size]
            keys.append(seed := xxh3_64_intdigest(block + event.extras.get(number, b""), seed))
        return keys

    def _open(self, holder: H, tier: str) -> bool:
        if tier not in self._tiers:
            if len(self._tiers) >= MAX_TIERS:
                return False
            tiers = {**self._tiers, tier: {}}
            self.weights.setdefault(tier, self.weights[CPU] * _OTHER_TIER_SHARE)
            best_first = sorted(tiers, key=lambda t: (-self.weights[t], t != GPU, t != CPU))
            self._tiers = {name: tiers[name] for name in best_first}
        if holder not in self._bits:
            used = sum(self._holders)
            self._bits[holder] = bit = ~used & (used + 1)
            self._holders[bit], self._shelves[holder] = holder, {}
        if tier not in self._shelves[holder]:
            self._shelves[holder][tier] = _Shelf()
        return True


def _clear(masks: dict[int, int], keys: Iterable[int], bit: int) -> None:
    others = ~bit
    for key in keys:
        if rest := masks.pop(key, 0) & others:
            masks[key] = rest
