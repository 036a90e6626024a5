"""An engine's CPU tier, as vLLM's OffloadingConnector keeps it by default.

It takes a copy of every prompt block that is computed, so it duplicates the GPU's cache and the
two capacities do not add. It takes no answers' blocks.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from warmroute.core.api.kv_events import Event, Removed, Stored
from warmroute.sim.spec import EngineSpec

TIER = "cpu"


class HostCache:
    def __init__(self, spec: EngineSpec) -> None:
        self.report: Callable[[Event], None] | None = None
        # Counters, of all restores ever begun.
        self.restored_tokens, self.restore_seconds = 0, 0.0
        self._block_tokens = spec.block_tokens
        self._capacity_blocks = spec.host_cache_tokens // spec.block_tokens
        self._token_seconds = spec.kv_token_bytes / spec.restore_bytes_per_second / spec.speed
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._link_free_at = 0.0

    def match_end(self, blocks: Sequence[int], start: int) -> int:
        """How far the prefix goes here, given that the GPU has the first `start` blocks."""
        held = self._blocks
        return next((at for at in range(start, len(blocks)) if blocks[at] not in held), len(blocks))

    def restore(self, tokens: int, now: float) -> float:
        """When they will be on the GPU. Restores take turns on one link."""
        seconds = tokens * self._token_seconds
        self.restored_tokens += tokens
        self.restore_seconds += seconds
        self._link_free_at = max(self._link_free_at, now) + seconds
        return self._link_free_at

    def store(self, blocks: Sequence[int]) -> None:
        """They become the most recently used, the head last, so that tails are evicted first."""
        held, blocks = self._blocks, blocks[: self._capacity_blocks]
        new = [block for block in blocks if block not in held]
        held.update(dict.fromkeys(new))
        for block in reversed(blocks):
            held.move_to_end(block)
        evicted = [held.popitem(last=False)[0] for _ in range(len(held) - self._capacity_blocks)]
        if self.report and evicted:
            self.report(Removed(evicted, TIER))
        if self.report and new:
            self.report(Stored(new, None, b"", self._block_tokens, TIER))

    def clear(self) -> None:
        if self.report and self._blocks:
            self.report(Removed(list(self._blocks), TIER))
        self._blocks.clear()
