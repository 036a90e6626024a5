"""Applies servers' KV events to the block index, and tracks whose picture is whole."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from warmroute.core import Endpoint
from warmroute.core.api.kv_events import Event, Removed, Stored
from warmroute.plugins.prefix.block_index import BlockIndex

log = logging.getLogger(__name__)

MAX_ADAPTERS = 10_000


@dataclass(slots=True)
class Known:
    # Nothing was missed since its cache was last empty.
    whole: bool
    block_tokens: int = 0
    # Tokens stored since an event last named a block that is not known.
    clean_tokens: int = 0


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
        for event in events:
            known = self.servers[endpoint]
            if isinstance(event, Stored):
                self._store(endpoint, known, event)
            elif isinstance(event, Removed):
                self.counts["removed"] += 1
                if not self.index.remove(endpoint, event):
                    known.clean_tokens = 0
            else:
                self.counts["cleared"] += 1
                self.begin(endpoint, whole=True)
        if self.index.blocks > self._max_blocks:
            log.warning("%s: forgetting its blocks, as the precise index is full", endpoint.name)
            self.begin(endpoint, whole=False)

    def _store(self, endpoint: Endpoint, known: Known, event: Stored) -> None:
        if event.adapter and len(self.adapters) < MAX_ADAPTERS:
            self.adapters.add(event.adapter)
        if not self.index.store(endpoint, event):
            self.counts["orphan"] += 1
            known.clean_tokens = 0
            return
        self.counts["stored"] += 1
        if event.tokens:
            # The largest, because SGLang gives a short last page its own size.
            known.block_tokens = max(known.block_tokens, event.block_tokens)
            known.clean_tokens += len(event.tokens) // 4
            # By now, the blocks that were missed have been evicted or are not in use.
            if known.clean_tokens >= (endpoint.metrics.cache_tokens or math.inf):
                known.whole = True
