from collections import OrderedDict
from collections.abc import Sequence
from typing import Self

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Leg, Outcome, Parameters, Producer, Wiring
from warmroute.core.api.long_prompt import media_in

# llm-d's guess at the size of one item's embedding.
ITEM_MIB = 2


class MediaCache(Producer[Sequence[bytes]], type="mm-embeddings-cache-producer"):
    """Estimate which images, videos and sounds each server has encoded and still holds."""

    sees_peers = True

    class Params(Parameters):
        cache_size_in_mb_per_server: int = Field(
            4096,
            ge=0,
            alias="cacheSizeInMBPerServer",
            description="A server holds one item for each 2 MiB. 0 stands for the default.",
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        size = self.params.cache_size_in_mb_per_server or self.Params().cache_size_in_mb_per_server
        self._capacity = max(1, size // ITEM_MIB)
        # Each server's digests, least recently used first.
        self.held: dict[Endpoint, OrderedDict[bytes, None]] = {}

    def inherit(self, old: Self) -> None:
        self.held = old.held

    def produce(self, cycle: Cycle) -> Sequence[bytes]:
        """The digests of the request's distinct items."""
        return list(dict.fromkeys(item.digest for item in media_in(cycle.request.prompts)))

    def on_send(self, leg: Leg) -> None:
        if leg.is_blind or not (leg.cycle.request.runs_model and (digests := self.of(leg.cycle))):
            return
        held = self.held.setdefault(leg.endpoint, OrderedDict())
        leg.cycle.data[self, leg.endpoint] = [each for each in digests if each not in held]
        for digest in digests:
            held[digest] = None
            held.move_to_end(digest)
        while len(held) > self._capacity:
            held.popitem(last=False)

    def on_finish(self, leg: Leg) -> None:
        added = leg.cycle.data.pop((self, leg.endpoint), ())
        ran_nothing = leg.outcome in (Outcome.UNSENT, Outcome.REJECTED)
        if ran_nothing and (held := self.held.get(leg.endpoint)):
            for digest in added:
                held.pop(digest, None)

    def on_endpoint_reset(self, endpoint: Endpoint) -> None:
        self.held.pop(endpoint, None)

    def share(self, leg: Leg) -> Sequence[bytes]:
        return self.of(leg.cycle)[-self._capacity :]

    def adopt(self, leg: Leg, data: list[bytes]) -> None:
        leg.cycle.data[self] = data
