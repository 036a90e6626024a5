"""Chained block hashes, computed without a Python step per block."""

from functools import lru_cache
from struct import Struct

from xxhash import xxh3_64_intdigest


@lru_cache(maxsize=256)
def _splitter(block_bytes: int, count: int) -> Struct:
    return Struct(f"{block_bytes}s" * count)


def chain(data: bytes, seed: int, block_bytes: int, limit: int) -> list[int]:
    """Hashes of at most `limit` blocks, each seeded by the one before. A partial last counts."""
    size = min(len(data), limit * block_bytes)
    hashes = [seed]
    # map() reads each seed from the list just after extend() has appended it.
    seeds = iter(hashes)
    start = 0
    # In batches, so that a few cached splitters serve every length.
    while count := min((size - start) // block_bytes, 128):
        blocks = _splitter(block_bytes, count).unpack_from(data, start)
        hashes.extend(map(xxh3_64_intdigest, blocks, seeds))
        start += count * block_bytes
    if start < size:
        hashes.append(xxh3_64_intdigest(data[start:], hashes[-1]))
    del hashes[0]
    return hashes


def root(model: str, cache_salt: str) -> int:
    """The seed of a chain. The model's hash seeds the salt's, so the two cannot run together."""
    seed = xxh3_64_intdigest(model.encode("utf-8", "surrogatepass"))
    if cache_salt:
        return xxh3_64_intdigest(cache_salt.encode("utf-8", "surrogatepass"), seed)
    return seed
