from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Self

from pydantic import Field, model_validator

from warmroute.core import Cycle, Endpoint, Leg, Outcome, Parameters, PluginMetric, Wiring
from warmroute.core.api import hashing
from warmroute.core.api.cache_match import CacheMatch, longest_hit
from warmroute.core.api.long_prompt import LongPrompt
from warmroute.core.api.request import BYTES_PER_TOKEN
from warmroute.core.fleet.context_limits import listed_limits
from warmroute.plugins.prefix.prefix_index import PrefixIndex
from warmroute.plugins.prefix.source import BY_SERVER, PrefixSource, index_size
from warmroute.plugins.prefix.tokens import TokenEstimate

SMALLEST_BLOCK_TOKENS = 64
# Hashes of one server that a new peer is sent.
SNAPSHOT_HASHES = 100_000
# Only entries of this age test the capacity. A younger one misses for other reasons, such as
# its first request still waiting.
OLD = 0.8
# A server's capacity moves by this factor each time, or the larger while far too high. Guesses.
STEP, LONG_STEP = 1.02, 1.2
# The least and the most of that correction, where the server reports its cache and where not.
# A CPU tier that a server does not list can make it many times larger.
KNOWN_RANGE, UNKNOWN_RANGE = (0.25, 16.0), (0.001, 4.0)
# The estimate of a prompt's tokens may be this many times the real count, as for indented code.
MOST_ESTIMATE_FACTOR = 2
_RAN_NOTHING = (Outcome.UNSENT, Outcome.REJECTED)


class ApproxPrefixCache(PrefixSource, type="approx-prefix-cache-producer"):
    """Estimate each server's prefix cache from the prompts that were sent there."""

    sees_peers = skims_peers = True

    class Params(Parameters):
        auto_tune: bool = Field(
            True,
            description="Size each server's index from the cache and the hits that it reports.",
        )
        block_size_tokens: int = Field(16, description="Tokens a block; raised to at least 64.")
        max_prefix_tokens_to_match: int = Field(
            131_072,
            ge=0,
            description="Only this much of a prompt is matched. Unless it is given, the servers'"
            " context is, if that is longer.",
        )
        max_prefix_blocks_to_match: int = Field(
            2048, ge=0, description="The limit when the one in tokens is 0; 0 for none."
        )
        lru_capacity_per_server: int = Field(
            31_250, gt=0, description="Blocks kept for a server whose cache size is unknown."
        )

        @model_validator(mode="after")
        def _needs_a_block_size(self) -> "ApproxPrefixCache.Params":
            if self.block_size_tokens <= 0 and not self.auto_tune:
                raise ValueError("blockSizeTokens must be above 0 when autoTune is off")
            return self

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self.index: PrefixIndex[Endpoint] = PrefixIndex()
        self._tokens = wiring.plugin(TokenEstimate)
        self.corrections: dict[Endpoint, float] = {}
        # One size for the index's life: a change would orphan every entry.
        self.block_tokens = max(self.params.block_size_tokens, SMALLEST_BLOCK_TOKENS)
        if tokens := self.params.max_prefix_tokens_to_match:
            self._limit = max(1, tokens // self.block_tokens)
        else:
            self._limit = self.params.max_prefix_blocks_to_match or 1 << 62

    def inherit(self, old: Self) -> None:
        if old.block_tokens == self.block_tokens:
            self.index, self.accuracy = old.index, old.accuracy
            self.corrections = old.corrections if self.params.auto_tune else {}

    def produce(self, cycle: Cycle) -> CacheMatch:
        chains, size = self.chains(cycle), self.block_tokens
        tokens = self._tokens.tokens(cycle.request)
        if cycle.request.token_ids:  # Our blocks are bytes of text; readers count real tokens.
            size = max(1, round(size * tokens.total / max(tokens.estimated, 1)))
        if len(chains) == 1:
            chain = chains[0]
            matched = self.index.match(chain)
            deepest = chain[max(matched.values()) - 1] if matched else 0
            if cycle.request.billing_hash:
                matched = self._match_billed(cycle, matched)
            most = longest_hit(tokens.total, next(iter(matched))) if matched else 0
            return CacheMatch(matched, len(chain), size, deepest, None, most)
        blocks: Counter[Endpoint] = Counter()
        for chain in chains:
            blocks.update(self.index.match(chain))
        return CacheMatch(blocks, sum(map(len, chains)), size, most_tokens=tokens.total)

    def on_send(self, leg: Leg) -> None:
        cycle, endpoint = leg.cycle, leg.endpoint
        if not cycle.request.runs_model or leg.stage == "encode":
            return
        self.of(cycle)  # Later hooks must see the match from before this write.
        if leg.is_blind:
            return
        capacity = self.capacity(endpoint)
        chains = self._chains_at(cycle, endpoint)
        writes = [self.index.add(endpoint, chain, capacity) for chain in chains]
        cycle.data[self, endpoint] = writes, self._tokens.tokens(cycle.request).total

    def on_finish(self, leg: Leg) -> None:
        if leg.outcome in _RAN_NOTHING:
            if leg.stage != "encode" and (sent := leg.cycle.data.get((self, leg.endpoint))):
                for write in reversed(sent[0]):
                    self.index.undo(leg.endpoint, write)
        elif leg.usage.cached_tokens is not None and leg.prefills:
            self._check_prediction(leg, leg.usage.prompt_tokens, leg.usage.cached_tokens)

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        self.index.drop(endpoint)
        self.accuracy.pop(endpoint, None)
        self.corrections.pop(endpoint, None)

    def share(self, leg: Leg) -> list[bytes]:
        chains = () if leg.is_blind else self._chains_at(leg.cycle, leg.endpoint)
        return [array("Q", chain).tobytes() for chain in chains]

    def adopt(self, leg: Leg, data: list[bytes]) -> None:
        leg.cycle.request.derived[self] = [array("Q", chain) for chain in data]

    def follow(self, leg: Leg, data: list[bytes]) -> None:
        endpoint, writes = leg.endpoint, []
        for chain in data:
            writes.append(self.index.add(endpoint, array("Q", chain), self.capacity(endpoint)))
        # With no count of tokens, its reply is not checked against a prediction.
        leg.cycle.data[self, endpoint] = writes, 0

    def skim(self, endpoint: Endpoint, data: list[bytes]) -> None:
        for chain in data:
            self.index.add(endpoint, array("Q", chain), self.capacity(endpoint))

    def snapshot(self, endpoint: Endpoint) -> list[bytes]:
        return [chain.tobytes() for chain in self.index.chains(endpoint, SNAPSHOT_HASHES)]

    def restore(self, endpoint: Endpoint, data: list[bytes]) -> None:
        self.skim(endpoint, data)

    def metrics(self, endpoints: Sequence[Endpoint]) -> Iterator[PluginMetric]:
        yield from super().metrics(endpoints)
        yield index_size(sum(map(self.index.blocks, endpoints)))
        yield PluginMetric(
            "warmroute_prefix_capacity_tokens",
            "gauge",
            "Of the estimate.",
            {(e.name,): self.capacity(e) * self.block_tokens for e in endpoints},
            BY_SERVER,
            differs_by_worker=False,
        )

    def capacity(self, endpoint: Endpoint) -> int:
        """In blocks."""
        blocks = self.params.lru_capacity_per_server
        if self.params.auto_tune and endpoint.metrics.cache_tokens:
            tiered = max(endpoint.metrics.host_cache_tokens, endpoint.kv.tiered_tokens)
            if tiered > endpoint.metrics.cache_tokens:
                return tiered // self.block_tokens
            blocks = endpoint.metrics.cache_tokens // self.block_tokens
        return int(blocks * self.corrections.get(endpoint, 1.0))

    def _check_prediction(self, leg: Leg, prompt: int | None, delivered: int) -> None:
        endpoint, sent = leg.endpoint, leg.cycle.data.get((self, leg.endpoint))
        if not (sent and sent[1] and prompt):
            return
        if leg.cycle.request.stored_path:  # The index never saw its history, so it learns nothing.
            if (expected := leg.cycle.request.stored_hit_tokens) is not None:
                self.compare(endpoint, expected, delivered)
            return
        blocks, total, size, *_ = self.of(leg.cycle)
        held = blocks.get(endpoint, 0)
        predicted = min(held * size * prompt // sent[1], prompt)
        if not leg.remote:
            self.compare(endpoint, predicted, delivered)
        if not (self.params.auto_tune and endpoint.healthy):
            return
        # Blocks round both figures, and text is not evenly spread over tokens.
        slack = size + endpoint.metrics.block_tokens + prompt // 8
        if max(predicted, delivered) <= slack:
            return
        factor = self.corrections.get(endpoint, 1.0)
        if factor >= 1.0 and -slack <= predicted - delivered <= slack:
            return
        used, capacity = self.index.blocks(endpoint), self.capacity(endpoint)
        if delivered > predicted + slack and held < total:
            # Unless the index is full, it did not forget this prefix: another router sent it.
            factor *= STEP if used >= capacity else 1.0
        elif predicted > slack and self.index.age(endpoint, sent[0][0]) > OLD:
            if predicted > delivered + slack:
                factor /= LONG_STEP if 2 * used < capacity else STEP
            elif factor < 1.0:
                factor *= STEP
        else:
            return
        least, most = KNOWN_RANGE if endpoint.metrics.cache_tokens else UNKNOWN_RANGE
        self.corrections[endpoint] = min(max(factor, least), most)

    def chains(self, cycle: Cycle) -> Sequence[Sequence[int]]:
        request = cycle.request
        chains: Sequence[Sequence[int]] | None = request.derived.get(self)
        if chains is None:
            root = hashing.root(request.adapter or request.model, request.cache_salt)
            size = self.block_tokens * BYTES_PER_TOKEN
            texts = self._tokens.tokens(request).prompts
            if type(texts) is LongPrompt:
                chains = [texts.chain(root, size)[: self._most_blocks(cycle, texts.size // size)]]
            else:
                chains = [
                    hashing.chain(text, root, size, self._most_blocks(cycle, len(text) // size))
                    for text in texts
                ]
            request.derived[self] = chains
        return chains

    def _chains_at(self, cycle: Cycle, endpoint: Endpoint) -> Sequence[Sequence[int]]:
        """A billing block opens the prompt, so where it is rendered it changes every block."""
        chains, billing = self.chains(cycle), cycle.request.billing_hash
        if billing and cycle.request.renders_billing(endpoint):
            return [list(map(billing.__xor__, chain)) for chain in chains]
        return chains

    def _match_billed(self, cycle: Cycle, matched: dict[Endpoint, int]) -> dict[Endpoint, int]:
        """`matched`, with the servers that render the billing block matched on their own terms."""
        rendering = [each for each in cycle.candidates if cycle.request.renders_billing(each)]
        if not rendering:
            return matched
        billed = self.index.match(self._chains_at(cycle, rendering[0])[0])
        return {e: blocks for e, blocks in matched.items() if e not in rendering} | billed

    def _most_blocks(self, cycle: Cycle, blocks: int) -> int:
        if blocks < self._limit or "max_prefix_tokens_to_match" in self.params.model_fields_set:
            return self._limit
        context = max(listed_limits(each).get("", 0) for each in cycle.candidates)
        return max(self._limit, MOST_ESTIMATE_FACTOR * context // self.block_tokens)
