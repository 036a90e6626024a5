"""What any prefix index tells the plugins that read it."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Parameters, Producer, Wiring

DEFAULT_NAME = "approx-prefix-cache-producer"


class PrefixMatch(NamedTuple):
    # Leading blocks of the prompt that each endpoint holds. Endpoints with none are absent.
    blocks: dict[Endpoint, int]
    total_blocks: int
    block_tokens: int
    # Names the longest prefix that anyone holds; 0 if there is none.
    deepest: int = 0


@dataclass(slots=True)
class Accuracy:
    """One server's cached tokens, as predicted and as its replies reported them."""

    requests: int = 0
    exact: int = 0
    predicted: int = 0
    delivered: int = 0
    error: int = 0


class PrefixSource(Producer[PrefixMatch]):
    # It knows the caches, rather than estimating them.
    precise: ClassVar[bool] = False

    def __init__(self, name: str, params: Parameters) -> None:
        super().__init__(name, params)
        self.accuracy: dict[Endpoint, Accuracy] = {}

    def held(self, cycle: Cycle) -> dict[Endpoint, int]:
        """Like the match's `blocks`, but with no discount for slower tiers."""
        return self.of(cycle).blocks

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
