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
# The router's count of a cache's tokens is an estimate, so a hit shallower than the first tells
# nothing, and only one beyond the second overrules earlier misses.
LEAST_HIT_DEPTH, LEAST_TIER_DEPTH = 1.08, 1.25
# A fork keeps its parent's tokens on the GPU, so a tier takes this many hits that no miss denies.
HITS_TO_BELIEVE = 3
# Until misses show where a tier ends, it is taken to go this many times as deep as any hit.
HOPE_FACTOR = 1.3
# After that, a hit or a miss that the estimate did not expect moves it this share of the way.
HIT_STEP, MISS_STEP = 0.005, 0.3
# It aims this far short of the misses, since a cache that is a little too full loses every session.
SAFE_SHARE = 0.85
# So many turns in a row may look for a tier and learn nothing. After that, no more is assumed.
MOST_BLIND_TRIES = 16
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
        # The same by a server's own counters, which are better. 0 if none has any.
        self.listed_restore_seconds = 0.0
        # The depths of the two shallowest misses near the tier's end. One alone may have another
        # cause, such as a prompt that the engine renders anew.
        self._misses = [MOST_DEPTH, MOST_DEPTH]
        self._deepest_hit = 1.0
        self._first_hits: list[float] = []
        self._blind_tries = 0
        # Sessions' first prompts, which nobody had cached: their cached and new tokens and seconds.
        self._cold_prefills: deque[tuple[float, float, float]] = deque(maxlen=8)

    def may_keep(self, depth: float) -> bool:
        """Whether it is still worth looking that deep."""
        is_known = self.depth >= LEAST_TIER_DEPTH and self._misses[1] < MOST_DEPTH
        return not is_known and depth < self._misses[1] and self._blind_tries < MOST_BLIND_TRIES

    def restore_time(self, speeds: Speeds, tokens: float) -> float:
        usual = self.listed_restore_seconds or self.restore_seconds.quantile(0.5)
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
        if depth < LEAST_HIT_DEPTH:
            return
        self._blind_tries = 0
        if self.depth < LEAST_TIER_DEPTH and len(self._first_hits) < HITS_TO_BELIEVE - 1:
            self._first_hits.append(depth)
            return
        if self.depth < LEAST_TIER_DEPTH < depth and depth > self._misses[1]:  # A tier was added.
            self._misses = [MOST_DEPTH, MOST_DEPTH]
        self._deepest_hit = max(self._deepest_hit, depth)
        hope = min(HOPE_FACTOR * depth, SAFE_SHARE * self._misses[1])
        step = HIT_STEP * (depth / SAFE_SHARE - self.depth)
        self.depth = max(self.depth, hope, min(self.depth + step, MOST_DEPTH))

    def missed(self, depth: float) -> None:
        self._first_hits = [each for each in self._first_hits if each < depth]
        if depth > self.depth / 2:
            self._misses = sorted([*self._misses, depth])[:2]
        if (safe := max(SAFE_SHARE * depth, 1.0)) < self.depth:
            self.depth += MISS_STEP * (safe - self.depth)

    def learned_nothing(self, depth: float) -> None:
        if depth > self._deepest_hit:
            self._blind_tries += 1
        if self._blind_tries >= MOST_BLIND_TRIES:
            self.depth = min(self.depth, self._deepest_hit)
