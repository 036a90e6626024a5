"""Applies servers' KV events to the block index, and tracks whose picture is whole."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from warmroute.core import Endpoint
from warmroute.core.api.kv_events import GPU, Event, GroupRemoved, GroupStored, Removed, Stored
from warmroute.plugins.prefix.block_index import BlockIndex
from warmroute.plugins.prefix.cache_groups import CacheGroup, common_hit

log = logging.getLogger(__name__)

MAX_ADAPTERS = 10_000
# Odd, with its bits well mixed, so that the names made from one hash meet no others.
_HASH_STEP = 0x9E3779B97F4A7C15


@dataclass(slots=True)
class Known:
    # Nothing was missed since its cache was last empty.
    whole: bool
    block_tokens: int = 0
    # Whether that size is the GPU's. Until the GPU has stored a block, another tier's stands in.
    sized_by_gpu: bool = False
    # Tokens stored since an event last named a block that is not known.
    clean_tokens: int = 0
    # Whether an event was taken for a repeated report.
    has_repeated: bool = False
    # By tier, the GPU blocks in one of its chunks, where that is more than one.
    chunk_blocks: dict[str, int] = field(default_factory=dict)
    groups: defaultdict[int, CacheGroup] = field(default_factory=lambda: defaultdict(CacheGroup))


class KnownCaches:
    def __init__(self, weights: Mapping[str, float], max_blocks: int) -> None:
        self.index: BlockIndex[Endpoint] = BlockIndex(weights)
        self.servers: dict[Endpoint, Known] = {}
        self.adapters: set[str] = set()
        self.counts: Counter[str] = Counter()
        self._max_blocks = max_blocks

    def begin(self, endpoint: Endpoint, *, whole: bool) -> None:
        """Start afresh: from the server's first event if `whole`, or else after missing some."""
        self.index.drop(endpoint)
        self.servers[endpoint] = Known(whole)

    def forget(self, endpoint: Endpoint) -> None:
        self.index.drop(endpoint)
        self.servers.pop(endpoint, None)

    def apply(self, endpoint: Endpoint, events: Iterable[Event]) -> None:
        known = self.servers[endpoint]
        for event in events:
            if isinstance(event, Stored):
                self._store(endpoint, known, event)
            elif isinstance(event, Removed):
                self._remove(endpoint, known, event)
            elif isinstance(event, GroupStored):
                known.groups[event.group].store(event)
            elif isinstance(event, GroupRemoved):
                if event.group in known.groups:
                    known.groups[event.group].remove(event)
            else:
                self.counts["cleared"] += 1
                self.begin(endpoint, whole=True)
                known = self.servers[endpoint]
        blocks = self.index.blocks
        for group in known.groups.values():
            group.find_keys(partial(self.index.key_of, endpoint))
            blocks += len(group)
        if known.groups and not known.block_tokens:
            known.whole = False  # With no full attention, no event says which tokens a block has.
        if blocks > self._max_blocks:
            log.warning("%s: forgetting its blocks, as the precise index is full", endpoint.name)
            self.begin(endpoint, whole=False)

    def match(
        self, keys: Sequence[int], block_tokens: int
    ) -> tuple[dict[Endpoint, int], dict[str, dict[Endpoint, int]]]:
        """As `BlockIndex.match`, but a run ends where every KV-cache group allows a hit."""
        runs, by_tier = self.index.match(keys)
        shorter: dict[int, dict[str, dict[Endpoint, int]]] = {}
        for endpoint in [e for e in runs if self.servers[e].groups]:
            groups = self.servers[endpoint].groups.values()
            end = common_hit(groups, keys, runs[endpoint], block_tokens)
            if end == runs[endpoint]:
                continue
            tiers = [tier for tier, matched in by_tier.items() if matched.pop(endpoint, 0)]
            if not end:
                del runs[endpoint]
                continue
            runs[endpoint] = end
            if len(tiers) == 1:
                by_tier[tiers[0]][endpoint] = end
                continue
            if end not in shorter:
                shorter[end] = self.index.match(keys[:end])[1]
            for tier in tiers:
                if blocks := shorter[end][tier].get(endpoint):
                    by_tier[tier][endpoint] = blocks
        return runs, by_tier

    def _store(self, endpoint: Endpoint, known: Known, event: Stored) -> None:
        if event.adapter and len(self.adapters) < MAX_ADAPTERS:
            self.adapters.add(event.adapter)
        if event.tier == GPU:
            self._store_on_gpu(endpoint, known, event)
        else:
            self._store_offloaded(endpoint, known, event)

    def _store_on_gpu(self, endpoint: Endpoint, known: Known, event: Stored) -> None:
        if self._is_repeated(endpoint, event):
            self.counts["repeated"] += 1
            known.has_repeated = True
        elif not self._add(endpoint, event):
            known.clean_tokens = 0
            # What passed for a repeated report was a second copy, and it has outlived the first.
            if known.has_repeated:
                known.whole = False
        elif event.tokens:
            # The largest, because SGLang gives a short last page its own size.
            if event.block_tokens > known.block_tokens or not known.sized_by_gpu:
                known.block_tokens, known.sized_by_gpu = event.block_tokens, True
            known.clean_tokens += len(event.tokens) // 4
            # By now, the blocks that were missed have been evicted or are not in use.
            if known.clean_tokens >= (endpoint.metrics.cache_tokens or math.inf):
                known.whole = True

    def _is_repeated(self, endpoint: Endpoint, event: Stored) -> bool:
        """Under `kv_cache_report_mode: full`, vLLM announces a hit's blocks as if they were new.

        Real copies follow a hit, and so have a parent, or else come with new blocks. The usual
        exception is a prompt of one block, which is always computed again.
        """
        from_start = event.parent is None and len(event.hashes) > 1
        return from_start and self.index.holds(endpoint, GPU, event.hashes)

    def _store_offloaded(self, endpoint: Endpoint, known: Known, event: Stored) -> None:
        size, blocks = known.block_tokens, 1
        if event.tokens and not known.sized_by_gpu:
            known.block_tokens = max(size, event.block_tokens)
        elif event.tokens and event.block_tokens > size and not event.extras:
            # LMCache's chunks span many blocks. Only a prompt's last may end inside one.
            blocks = event.block_tokens // size
            if event.block_tokens % size == 0 or len(event.hashes) == 1:
                event = event._replace(hashes=_split(event.hashes, blocks), block_tokens=size)
        if self._add(endpoint, event) and blocks > known.chunk_blocks.get(event.tier, 1):
            known.chunk_blocks[event.tier] = blocks

    def _add(self, endpoint: Endpoint, event: Stored) -> bool:
        added = self.index.store(endpoint, event)
        self.counts["stored" if added else "orphan"] += 1
        return added

    def _remove(self, endpoint: Endpoint, known: Known, event: Removed) -> None:
        self.counts["removed"] += 1
        if blocks := known.chunk_blocks.get(event.tier):
            event = Removed(_split(event.hashes, blocks), event.tier)
        if not self.index.remove(endpoint, event) and event.tier == GPU:
            known.clean_tokens = 0


def _split(chunk_hashes: Sequence[int], blocks: int) -> list[int]:
    """A hash for each block of each chunk. The last keeps the chunk's, as the next one's parent."""
    steps = range(blocks - 1, -1, -1)
    return [(each + step * _HASH_STEP) % 2**64 for each in chunk_hashes for step in steps]
