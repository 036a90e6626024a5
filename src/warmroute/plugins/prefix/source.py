"""What any prefix index tells the plugins that read it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Parameters, PluginMetric, Producer, Wiring
from warmroute.core.api.cache_match import CacheMatch

DEFAULT_NAME = "approx-prefix-cache-producer"
BY_SERVER = ("model_server_endpoint",)

# For each field of `Accuracy`: the end of its metric's name, and the meaning.
_ACCURACY = {
    "requests": ("requests", "Replies that reported their cached tokens."),
    "exact": ("exact_requests", "Those for which the prediction was right to the token."),
    "predicted": ("predicted_tokens", "Cached tokens that the index predicted for them."),
    "delivered": ("delivered_tokens", "Cached tokens that they reported."),
    "error": ("error_tokens", "The sum of the absolute differences."),
}


@dataclass(slots=True)
class Accuracy:
    """One server's cached tokens, as predicted and as its replies reported them."""

    requests: int = 0
    exact: int = 0
    predicted: int = 0
    delivered: int = 0
    error: int = 0


class PrefixSource(Producer[CacheMatch]):
    def __init__(self, name: str, params: Parameters) -> None:
        super().__init__(name, params)
        self.accuracy: dict[Endpoint, Accuracy] = {}

    def of(self, cycle: Cycle) -> CacheMatch:
        """What a rank has cached is of no use to a request that cannot be sent to it."""
        data: dict[object, CacheMatch] = cycle.data
        if self not in data:
            match = self.produce(cycle)
            data[self] = _without(match, cycle.blind_ranks) if cycle.blind_ranks else match
        return data[self]

    def offloaded(self, cycle: Cycle) -> dict[Endpoint, int]:
        """The leading blocks that a peer can pull. Without tiers, all are taken to be."""
        return self.of(cycle).blocks

    def cached_tokens(self, cycle: Cycle) -> dict[Endpoint, int]:
        match = self.of(cycle)
        return {e: match.tokens(blocks) for e, blocks in match.held_blocks.items()}

    def metrics(self, endpoints: Sequence[Endpoint]) -> Iterator[PluginMetric]:
        for field, (name, meaning) in _ACCURACY.items():
            yield PluginMetric(
                f"warmroute_prefix_{name}",
                "counter",
                meaning,
                {(e.name,): getattr(accuracy, field) for e, accuracy in self.accuracy.items()},
                BY_SERVER,
            )

    def compare(self, endpoint: Endpoint, predicted: int, delivered: int) -> None:
        if (accuracy := self.accuracy.get(endpoint)) is None:
            if not endpoint.healthy:  # It may have left for good.
                return
            accuracy = self.accuracy[endpoint] = Accuracy()
        accuracy.requests += 1
        accuracy.exact += predicted == delivered
        accuracy.predicted += predicted
        accuracy.delivered += delivered
        accuracy.error += abs(predicted - delivered)


def _without(match: CacheMatch, endpoints: frozenset[Endpoint]) -> CacheMatch:
    def others(held: Mapping[Endpoint, int]) -> dict[Endpoint, int]:
        return {e: amount for e, amount in held.items() if e not in endpoints}

    tiers = match.tiers and {tier: others(held) for tier, held in match.tiers.items()}
    return match._replace(blocks=others(match.blocks), tiers=tiers)


def index_size(blocks: int) -> PluginMetric:
    name = "llm_d_epp_prefix_indexer_size"
    return PluginMetric(
        name, "gauge", "Blocks in the index.", {(): blocks}, differs_by_worker=False
    )


class ReadsPrefix(Parameters):
    prefix_match_info_producer_name: str = Field(
        DEFAULT_NAME, description="The prefix index to read."
    )

    def prefix_source(self, wiring: Wiring) -> PrefixSource:
        named = "prefix_match_info_producer_name" in self.model_fields_set
        if not named and (precise := _precise(wiring)):
            wiring.warn(f'reads the estimate unless prefixMatchInfoProducerName is "{precise}"')
        return wiring.plugin(PrefixSource, self.prefix_match_info_producer_name or DEFAULT_NAME)


class ReadsBestPrefix(ReadsPrefix):
    prefix_match_info_producer_name: str = Field(
        "", description="The prefix index to read; by default a precise one, if there is one."
    )

    def prefix_source(self, wiring: Wiring) -> PrefixSource:
        name = self.prefix_match_info_producer_name or _precise(wiring) or DEFAULT_NAME
        return wiring.plugin(PrefixSource, name)


def _precise(wiring: Wiring) -> str:
    plugins = wiring.plugins.values()
    return next((p.name for p in plugins if isinstance(p, PrefixSource) and p.precise), "")
