import logging
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from math import gcd
from typing import Self

from warmroute.core import Cycle, Endpoint, Leg, Outcome, PluginMetric, Wiring
from warmroute.core.api import hashing
from warmroute.core.api.cache_match import ESTIMATED, CacheMatch, weighted_blocks
from warmroute.core.api.kv_events import CPU, GPU
from warmroute.plugins.prefix.approx import ApproxPrefixCache
from warmroute.plugins.prefix.known_caches import KnownCaches
from warmroute.plugins.prefix.precise_params import PreciseParams
from warmroute.plugins.prefix.prefix_index import PrefixIndex
from warmroute.plugins.prefix.source import BY_SERVER, PrefixSource, index_size
from warmroute.plugins.prefix.tokens import TokenEstimate

log = logging.getLogger(__name__)

MAX_SPECULATIVE = 4096
_LOGGED_COUNTS = frozenset(10**n for n in range(12))


class PrecisePrefixCache(PrefixSource, type="precise-prefix-cache-producer"):
    """Know each server's prefix cache from its KV events.

    Where events or a prompt's tokens are missing, the estimate stands in.
    """

    precise = True

    class Params(PreciseParams):
        pass

    params: Params

    def setup(self, wiring: Wiring) -> None:
        indexer, events = self.params.indexer_config, self.params.kv_events_config
        if not (events.dials or events.zmq_endpoint):
            raise ValueError("kvEventsConfig needs zmqEndpoint when discoverPods is false")
        weights = {tier.name.lower(): tier.weight for tier in indexer.kv_cache_backend_configs}
        size = indexer.kv_block_index_config.in_memory_config.size
        self.caches = KnownCaches(weights, size)
        # Requests sent on the estimate, by what was missing.
        self.fallbacks: Counter[str] = Counter()
        wiring.plugin(TokenEstimate)
        self._estimate = wiring.plugin(ApproxPrefixCache)
        self._speculative: PrefixIndex[Leg] = PrefixIndex()
        self._credited: deque[Leg] = deque()

    def inherit(self, old: Self) -> None:
        self.caches, self.fallbacks, self.accuracy = old.caches, old.fallbacks, old.accuracy

    def produce(self, cycle: Cycle) -> CacheMatch:
        request, servers = cycle.request, self.caches.servers
        if not request.token_ids or not (sizes := self._block_sizes()):
            return self._estimate.of(cycle)
        unit = gcd(*sizes)
        total = sum(len(ids) // 4 // unit for ids in request.token_ids)
        tiers: dict[str, Counter[Endpoint]] = defaultdict(Counter)
        deepest = 0
        for size in sizes:
            for chain in self._chains(cycle, size):
                runs, by_tier = self.caches.match(chain, size)
                for tier, matched in by_tier.items():
                    tiers[tier].update({e: blocks * size for e, blocks in matched.items()})
                deepest = chain[max(runs.values()) - 1] if runs else deepest
        unsure = frozenset(e for e in cycle.candidates if e not in servers or not servers[e].whole)
        for endpoint, blocks in self._guesses(cycle, unsure, unit):
            guess, known = min(blocks, total) * unit, sum(each[endpoint] for each in tiers.values())
            # A server that was sent the prompt has also brought it back from its slower tiers.
            if guess >= known and guess > tiers[GPU][endpoint]:
                for each in tiers.values():
                    del each[endpoint]
                tiers[ESTIMATED][endpoint] = guess
        cycle.data[self, "unsure"] = unsure
        cycle.cached_by_tier = tiers = {tier: each for tier, each in tiers.items() if each}
        weighted = weighted_blocks(tiers, self.caches.index.weights, unit)
        return CacheMatch(weighted, total, unit, deepest, tiers)

    def offloaded(self, cycle: Cycle) -> dict[Endpoint, int]:
        """Only what events have shown in CPU memory: a guess would start transfers that fail."""
        unit = self.of(cycle).block_tokens
        found: Counter[Endpoint] = Counter()
        for size in self._block_sizes():
            for chain in self._chains(cycle, size):
                runs = self.caches.index.match_in(CPU, chain)
                found.update({e: run * size // unit for e, run in runs.items()})
        return found

    def on_send(self, leg: Leg) -> None:
        cycle, request = leg.cycle, leg.cycle.request
        if not request.runs_model or leg.stage == "encode" or leg.is_blind:
            return
        match = self.of(cycle)
        if match.tiers is None or leg.endpoint in cycle.data[self, "unsure"]:
            missing = "events" if request.token_ids else "tokens"
            self.fallbacks[missing] += 1
            if (count := self.fallbacks[missing]) in _LOGGED_COUNTS:
                message = "%s: %d request(s) placed on the estimate for want of %s, the last on %s"
                log.warning(message, self.name, count, missing, leg.endpoint.name)
        if match.tiers is not None and self.params.speculative_indexing:
            self._credited.append(leg)
            for chain in self._chains(cycle, match.block_tokens):
                self._speculative.add(leg, chain, match.total_blocks)

    def on_finish(self, leg: Leg) -> None:
        cycle, (prompt, _, delivered) = leg.cycle, leg.usage
        if leg.outcome in (Outcome.UNSENT, Outcome.REJECTED):
            self._speculative.drop(leg)
        unsure, known = cycle.data.get((self, "unsure")), self.caches.servers.get(leg.endpoint)
        if unsure is None or delivered is None or not (known and prompt and leg.prefills):
            return
        if leg.endpoint not in unsure and not leg.is_blind:
            predicted = self.cached_tokens(cycle).get(leg.endpoint, 0)
            # An engine always computes the last token, and so the block that holds it.
            size = known.block_tokens or 1
            self.compare(leg.endpoint, min(predicted, (prompt - 1) // size * size), delivered)

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        self.caches.forget(endpoint)
        self.accuracy.pop(endpoint, None)
        for leg in self._credited:
            if leg.endpoint is endpoint:
                self._speculative.drop(leg)

    def metrics(self, endpoints: Sequence[Endpoint]) -> Iterator[PluginMetric]:
        yield from super().metrics(endpoints)
        yield index_size(self.caches.index.blocks)
        yield PluginMetric(
            "warmroute_prefix_fallbacks",
            "counter",
            "Requests placed on the estimate.",
            {(missing,): count for missing, count in self.fallbacks.items()},
            ["missing"],
        )
        yield PluginMetric(
            "warmroute_kv_events",
            "counter",
            "KV events, and troubles with them.",
            {(kind,): count for kind, count in self.caches.counts.items()},
            ["kind"],
        )
        known = self.caches.servers
        yield PluginMetric(
            "warmroute_prefix_precise",
            "gauge",
            "1 if events give it all.",
            {(e.name,): e in known and known[e].whole for e in endpoints},
            BY_SERVER,
            differs_by_worker=False,
        )

    def _block_sizes(self) -> set[int]:
        """Empty if no events have come. A server that has stored nothing has shown no size."""
        servers = self.caches.servers
        sizes = {known.block_tokens or e.metrics.block_tokens for e, known in servers.items()}
        return sizes - {0} or ({16} if servers else set())

    def _guesses(
        self, cycle: Cycle, unsure: frozenset[Endpoint], unit: int
    ) -> Iterator[tuple[Endpoint, int]]:
        """Blocks that are probably there, though no event has said so."""
        if unsure:
            blocks, _, size, *_ = self._estimate.of(cycle)
            yield from ((e, n * size // unit) for e, n in blocks.items() if e in unsure)
        credited, before = self._credited, cycle.now - self.params.speculative_ttl
        while credited and (credited[0].sent_at <= before or len(credited) > MAX_SPECULATIVE):
            self._speculative.drop(credited.popleft())
        if credited:
            legs: Counter[Leg] = Counter()
            for chain in self._chains(cycle, unit):
                legs.update(self._speculative.match(chain))
            yield from ((leg.endpoint, blocks) for leg, blocks in legs.items())

    def _chains(self, cycle: Cycle, block_tokens: int) -> list[list[int]]:
        request, size = cycle.request, block_tokens * 4
        adapter = self._adapter(cycle)
        chains: list[list[int]] | None = request.derived.get((self, size, adapter))
        if chains is None:
            root = hashing.root(adapter, request.cache_salt)
            chains = request.derived[self, size, adapter] = [
                hashing.chain(ids, root, size, len(ids) // size) for ids in request.token_ids
            ]
        return chains

    def _adapter(self, cycle: Cycle) -> str:
        """Events name only adapters, so the base model is "" under any of its names."""
        request = cycle.request
        if request.base_model or request.adapter:
            return request.adapter
        # Servers that have a list put every name of the base model in it, so this is a new adapter.
        unlisted = any(endpoint.models for endpoint in cycle.candidates)
        return request.model if unlisted or request.model in self.caches.adapters else ""
