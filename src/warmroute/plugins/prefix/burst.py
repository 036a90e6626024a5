"""Requests that arrive together wait for a short window, and are then placed as one batch."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import Field, model_validator

from warmroute.core import Cycle, Endpoint, Hold, Leg, Parameters, Request, Wiring
from warmroute.core.api import hashing
from warmroute.core.api.cache_match import CacheMatch
from warmroute.core.api.request import BYTES_PER_TOKEN
from warmroute.plugins.prefix.source import PrefixSource
from warmroute.plugins.prefix.tokens import TokenEstimate

# llm-d's limit on the blocks of a prompt, where the config gives none.
MAX_BLOCKS = 2048

Chain = tuple[int, ...]


@dataclass(slots=True)
class _Batch:
    closes_at: float
    chains: dict[Request, Chain] = field(default_factory=dict)
    # None until the window has closed.
    homes: dict[Request, Endpoint] | None = None


class BurstPrefixCache(PrefixSource, type="burst-prefix-cache-producer"):
    """Hold requests for a short window, then steer those that share a prompt to one server.

    It reports a full match on that server, for a `prefix-cache-scorer` that names it.
    """

    class Params(Parameters):
        window_duration_ms: int = Field(100, ge=1, le=10_000, description="The longest wait.")
        max_per_replica: int = Field(
            -1, ge=-1, description="Requests with the same prompt on one server; -1 for all."
        )
        block_size_tokens: int = Field(64, gt=0, description="Tokens a block.")
        max_prefix_tokens_to_match: int = Field(
            0, ge=0, description="Only this much of a prompt is compared; 0 for 2,048 blocks."
        )
        min_colocate_blocks: int = Field(
            0, ge=0, description="Different prompts go together from this many shared blocks."
        )
        max_batch_size: int = Field(
            1000, ge=-1, description="Further requests do not wait; -1 for no limit."
        )
        balance_by: Literal["requests", "tokens"] = Field(
            "requests", description="What is spread evenly over the servers in one window."
        )

        @model_validator(mode="after")
        def _limits_leave_room(self) -> Self:
            if not (self.max_per_replica and self.max_batch_size):
                raise ValueError("maxPerReplica and maxBatchSize must be -1 or above 0")
            if 0 < self.max_prefix_tokens_to_match < self.block_size_tokens:
                raise ValueError("maxPrefixTokensToMatch must be 0 or at least blockSizeTokens")
            return self

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._tokens = wiring.plugin(TokenEstimate)
        # By model, since each has servers of its own.
        self._open: dict[str, _Batch] = {}

    def produce(self, cycle: Cycle) -> CacheMatch:
        request, size = cycle.request, self.params.block_size_tokens
        batch: _Batch | None = request.derived.get(self) or self._join(cycle)
        if batch is None or request not in batch.chains:
            return CacheMatch({}, 0, size)
        blocks = len(batch.chains[request])
        if cycle.now < batch.closes_at:
            cycle.hold = Hold(batch.closes_at)
            return CacheMatch({}, blocks, size)
        if batch.homes is None:
            batch.homes = _assign(batch.chains, cycle.candidates, self.params)
        home = batch.homes.get(request)
        prompt = self._tokens.tokens(request).total
        return CacheMatch({home: blocks} if home else {}, blocks, size, most_tokens=prompt)

    def on_send(self, leg: Leg) -> None:
        if batch := leg.cycle.request.derived.get(self):
            batch.chains.pop(leg.cycle.request, None)
            (batch.homes or {}).pop(leg.cycle.request, None)

    def _join(self, cycle: Cycle) -> _Batch | None:
        request, params = cycle.request, self.params
        if not (cycle.first and request.runs_model and (chain := self._chain(request))):
            return None
        self._open = {model: b for model, b in self._open.items() if cycle.now < b.closes_at}
        closes_at = cycle.now + params.window_duration_ms / 1000
        batch = self._open.setdefault(request.model, _Batch(closes_at))
        if len(batch.chains) == params.max_batch_size:
            return None
        batch.chains[request], request.derived[self] = chain, batch
        return batch

    def _chain(self, request: Request) -> Chain:
        size = self.params.block_size_tokens
        limit = self.params.max_prefix_tokens_to_match // size or MAX_BLOCKS
        root = hashing.root(request.adapter or request.model, request.cache_salt)
        text = b"".join(self._tokens.tokens(request).prompts)
        return tuple(hashing.chain(text, root, size * BYTES_PER_TOKEN, limit))


def _assign(
    chains: dict[Request, Chain], endpoints: Sequence[Endpoint], params: BurstPrefixCache.Params
) -> dict[Request, Endpoint]:
    """A request that shares nothing with another gets no server."""
    groups = _groups(chains, params.min_colocate_blocks)
    by_tokens = params.balance_by == "tokens"
    total = sum(len(chain if by_tokens else members) for chain, members in groups)
    fair_share = total / len(endpoints)
    loads = dict.fromkeys(endpoints, 0)
    blocks: dict[Endpoint, set[int]] = {}
    homes: dict[Request, Endpoint] = {}
    for chain, members in groups:
        most = len(members) if params.max_per_replica < 0 else params.max_per_replica
        shared = {e: _shared_blocks(chain, held) for e, held in blocks.items()}
        pull = {
            e: count
            for e, count in shared.items()
            if 0 < params.min_colocate_blocks <= count and loads[e] < fair_share
        }
        order = sorted(endpoints, key=lambda e: (-pull.get(e, 0), loads[e], e.in_flight))
        for turn, start in enumerate(range(0, len(members), most)):
            home, part = order[turn % len(order)], members[start : start + most]
            homes |= dict.fromkeys(part, home)
            held = blocks.setdefault(home, set())
            loads[home] += len(chain) - _shared_blocks(chain, held) if by_tokens else len(part)
            held.update(chain)
    return homes


def _groups(chains: dict[Request, Chain], least: int) -> list[tuple[Chain, list[Request]]]:
    """Those worth placing: repeated prompts first, and then the longest."""
    groups: dict[Chain, list[Request]] = {}
    for request, chain in chains.items():
        groups.setdefault(chain, []).append(request)
    starts = Counter(chain[least - 1] for chain in groups if 0 < least <= len(chain))
    kept = [
        (chain, members)
        for chain, members in groups.items()
        if len(members) > 1 or (0 < least <= len(chain) and starts[chain[least - 1]] > 1)
    ]
    return sorted(kept, key=lambda group: (len(group[1]) == 1, -len(group[0])))


def _shared_blocks(chain: Chain, held: set[int]) -> int:
    """A block's hash covers all before it, so those that are held come first."""
    return bisect_left(chain, True, key=lambda block: block not in held)
