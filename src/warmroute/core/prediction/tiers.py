"""How much more than their GPU memory a pool's servers keep cached, and how fast they restore it.

A server may offload its KV cache to CPU memory or disk, and say nothing of that. Sessions that come
back tell: each finds its tokens, or does not, at some depth. Depth is how much has been used since,
in GPU caches, so a server with no other tier keeps what lies within a depth of 1.
"""

from collections import deque

from warmroute.core.prediction.timing import Speeds
from warmroute.core.prediction.traffic import Recent

# Nothing is remembered beyond this depth. CPU tiers are usually two to ten times the GPU's.
MOST_DEPTH = 32.0
# The router's count of a cache's tokens is an estimate, so a shallower hit shows no tier.
LEAST_TIER_DEPTH = 1.25
# Until a miss shows where a tier ends, it is taken to go this many times as deep as any hit.
HOPE_FACTOR = 2.0
# So many turns in a row may look for a tier and learn nothing. After that, no more is assumed.
MOST_BLIND_TRIES = 16
_REMEMBERED_HITS, _REMEMBERED_MISSES = 32, 16
# Until restores are timed, one takes this share of the time to compute: 21 GB/s for an 8B model.
FIRST_RESTORE_SHARE = 0.12
# Without a count of cached tokens, a first token that takes under the first share of the time to
# compute them shows a hit, and one that takes over the second a miss.
HIT_TIME_SHARE, MISS_TIME_SHARE = 0.5, 0.8


class Tiers:
    def __init__(self) -> None:
        # The depth to which the servers are taken to keep tokens.
        self.depth = 1.0
        # Of restores, for each token.
        self.restore_seconds = Recent()
        # Hits go as deep as the first, and misses begin at the second.
        self._deepest_hit, self._doubt_ends = 1.0, MOST_DEPTH
        self._hits: deque[float] = deque(maxlen=_REMEMBERED_HITS)
        self._misses: deque[float] = deque(maxlen=_REMEMBERED_MISSES)
        self._blind_tries = 0
        # Sessions' first prompts, which nobody had cached: their cached and new tokens and seconds.
        self._cold_prefills: deque[tuple[float, float, float]] = deque(maxlen=8)

    def may_keep(self, depth: float) -> bool:
        """Whether it is still worth looking that deep."""
        return depth < self._doubt_ends and self._blind_tries < MOST_BLIND_TRIES

    def restore_time(self, speeds: Speeds, tokens: float) -> float:
        usual = self.restore_seconds.quantile(0.5)
        return usual * tokens or FIRST_RESTORE_SHARE * speeds.prefill_seconds(0, tokens)

    def cold_prefill(self, cached: float, new: float, seconds: float) -> None:
        self._cold_prefills.append((cached, new, seconds))

    def compute_time(self, speeds: Speeds, cached: float, new: float) -> float:
        """By first prompts, since restores that pass for prefills would mislead the timing model.

        It is 0 until one has been timed. A prefill can be delayed but not sped up, so the quicker
        ones count.
        """
        ratios = sorted(s / speeds.prefill_seconds(c, n) for c, n, s in self._cold_prefills)
        return ratios[len(ratios) // 4] * speeds.prefill_seconds(cached, new) if ratios else 0.0

    def hit(self, depth: float) -> None:
        if depth > max(LEAST_TIER_DEPTH, 0.9 * self._deepest_hit):
            self._hits.append(depth)
            self._blind_tries = 0
            self._estimate()

    def missed(self, depth: float) -> None:
        self._misses.append(max(depth, 1.0))
        self._estimate()

    def learned_nothing(self, depth: float) -> None:
        if depth > self._deepest_hit:
            self._blind_tries += 1
            self._estimate()

    def _estimate(self) -> None:
        def mistakes(depth: float) -> int:
            return sum(h > depth for h in self._hits) + sum(m < depth for m in self._misses)

        self._deepest_hit = deepest = min([1.0, *sorted(self._hits)], key=mistakes)
        # One miss may have another cause, such as a prompt that the engine renders anew.
        beyond = sorted(miss for miss in self._misses if miss >= deepest)
        self._doubt_ends = beyond[1] if len(beyond) > 1 else MOST_DEPTH
        self.depth = deepest
        if deepest > 1 and self._blind_tries < MOST_BLIND_TRIES:
            self.depth = min(HOPE_FACTOR * deepest, (deepest + self._doubt_ends) / 2)
