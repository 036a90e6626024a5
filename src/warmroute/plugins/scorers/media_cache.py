from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Parameters, Scorer, Wiring
from warmroute.plugins.producers.media_cache import MediaCache


class MediaAffinity(Scorer, type="mm-embeddings-cache-scorer"):
    """The share of the request's distinct images, videos and sounds that the server holds."""

    class Params(Parameters):
        producer_name: str = Field(MediaCache.type, description="The media cache to read.")

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._cache = wiring.plugin(MediaCache, self.params.producer_name)

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        digests, held = self._cache.of(cycle), self._cache.held
        return [
            len(held[e].keys() & digests) / len(digests) if digests and e in held else 0.0
            for e in endpoints
        ]
