"""A workload's requests once it has settled, and the hits that ideal caches would give them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from statistics import fmean, median

from warmroute.core.api import hashing
from warmroute.report.capacity import SEED_MARGIN
from warmroute.report.steadiness import scored
from warmroute.sim.kv_cache import KvCache
from warmroute.sim.planner.traffic import growing_requests
from warmroute.workload.catalog import Workload
from warmroute.workload.item import Item

# Enough for the hit rate of the built-in workloads to settle.
SAMPLE_REQUESTS = 6000
# Coarse blocks keep the replay quick. They cost a hit rate a point or two.
SAMPLE_BLOCK_TOKENS = 256
# The run that outlasts cold caches is found to within this many requests.
WARM_UP_STEP_REQUESTS = 100
# A plan asks for the same sample and replay at nearly every run. This many are kept.
KEPT_SAMPLES, KEPT_REPLAYS = 4, 16


@dataclass(frozen=True)
class Sample:
    # It holds lists, which have no hash.
    workload: Workload = field(hash=False)
    seed: int

    @property
    def items(self) -> list[Item]:
        return _items(self)

    def with_hits(self, caches: int, tokens: int, block_tokens: int) -> list[tuple[int, int, int]]:
        """The scored requests, each as its cached, prompt and output tokens.

        They go in turn to `caches` caches, each of `tokens`.
        """
        return _replay(self, caches, tokens, max(block_tokens, self._block_tokens))

    def requests_to_warm_up(self) -> int:
        """The shortest run whose scored part has hardly more first sights than a long one has.

        The first prompt with an opening or an adapter finds it on no server. More servers do not
        help that, so a run that is made of such prompts fails at any size.
        """
        keys = [(i.adapter, *(name for name, _ in i.segments[:1])) for i in self.items]
        first_places: dict[object, int] = {}
        is_first = [first_places.setdefault(key, n) == n for n, key in enumerate(keys)]
        most_share = fmean(is_first[len(keys) // 2 :]) + SEED_MARGIN
        lengths = range(WARM_UP_STEP_REQUESTS, len(keys), WARM_UP_STEP_REQUESTS)
        return next((n for n in lengths if fmean(is_first[scored(n)]) <= most_share), len(keys))

    @cached_property
    def _block_tokens(self) -> int:
        """Short prompts need the engine's own blocks, or they would have no hits."""
        return min(int(median(item.prompt_tokens for item in self.items)) // 8, SAMPLE_BLOCK_TOKENS)


@lru_cache(KEPT_SAMPLES)
def _items(sample: Sample) -> list[Item]:
    return sample.workload.items(SAMPLE_REQUESTS, sample.seed, growing_requests(sample.workload))


@lru_cache(KEPT_SAMPLES)
def _blocks(sample: Sample, block_tokens: int) -> list[Sequence[int]]:
    size = block_tokens * 4
    return [
        hashing.chain(text := item.text(), hashing.root(item.adapter, ""), size, len(text))[
            : len(text) // size
        ]
        for item in sample.items
    ]


@lru_cache(KEPT_REPLAYS)
def _replay(sample: Sample, count: int, tokens: int, size: int) -> list[tuple[int, int, int]]:
    caches: dict[int, KvCache] = defaultdict(lambda: KvCache(tokens, size))
    requests = []
    for place, (item, blocks) in enumerate(zip(sample.items, _blocks(sample, size), strict=True)):
        cache, prompt = caches[place % count], item.prompt_tokens
        cached = min(cache.leading(blocks) * size, prompt - 1)
        if prompt < tokens:
            cache.take(blocks, 0)
            cache.release(blocks, 0, len(blocks))
        requests.append((cached, prompt, item.output_tokens))
    return requests[scored(len(requests))]
