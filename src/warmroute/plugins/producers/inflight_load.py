from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Leg, Parameters, Producer, Wiring
from warmroute.core.api.parameters import ignored
from warmroute.plugins.prefix.source import DEFAULT_NAME, PrefixSource
from warmroute.plugins.prefix.tokens import TokenEstimate


class InFlightLoad(Producer[dict[Endpoint, int]], type="inflight-load-producer"):
    """Count the tokens that were sent to each server and that it has yet to compute."""

    sees_peers = skims_peers = True

    class Params(Parameters):
        add_estimated_output_tokens: bool = Field(
            False, description="Also count likely output, and hold all until the reply ends."
        )
        output_ratio: float = Field(1.5, ge=0, description="Output tokens for each input token.")
        max_estimated_output_tokens: int | None = Field(
            None, ge=0, description="A cap on that estimate."
        )
        prefix_match_info_producer_name: str = Field(
            "", description="The prefix index to read; by default the usual one, if it is in use."
        )
        sync_cross_replica_state: Any = ignored(
            "counts are shared whenever there are workers or --store"
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._estimate = wiring.plugin(TokenEstimate)
        if name := self.params.prefix_match_info_producer_name:
            wiring.plugin(PrefixSource, name)
        self._plugins = wiring.plugins
        # Entries go when they reach zero, so a departed endpoint leaves nothing behind.
        self.tokens: dict[Endpoint, int] = {}
        self.charges: dict[Leg, int] = {}

    def inherit(self, old: Self) -> None:
        self.tokens, self.charges = old.tokens, old.charges

    def produce(self, cycle: Cycle) -> dict[Endpoint, int]:
        return self.tokens

    def costs(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[int]:
        """The tokens that this request would add to each."""
        prompt = self._estimate.of(cycle).total
        output = self._output(prompt, cycle.request.max_output_tokens)
        source = self._plugins.get(self.params.prefix_match_info_producer_name or DEFAULT_NAME)
        if not isinstance(source, PrefixSource):
            return [prompt + output] * len(endpoints)
        blocks, total, size, *_ = source.of(cycle)
        cold = max(prompt, total * size) + output
        return [cold - blocks.get(e, 0) * size for e in endpoints]

    def on_send(self, leg: Leg) -> None:
        self.follow(leg, self.costs(leg.cycle, [leg.endpoint])[0])

    def share(self, leg: Leg) -> int:
        return self.charges.get(leg, 0)

    def follow(self, leg: Leg, data: int) -> None:
        if charge := int(data):
            self.charges[leg] = charge
            self.tokens[leg.endpoint] = self.tokens.get(leg.endpoint, 0) + charge

    def on_first_token(self, leg: Leg) -> None:
        if not self.params.add_estimated_output_tokens:
            self.on_finish(leg)

    def on_finish(self, leg: Leg) -> None:
        if charge := self.charges.pop(leg, 0):
            self.tokens[leg.endpoint] -= charge
            if not self.tokens[leg.endpoint]:
                del self.tokens[leg.endpoint]

    def _output(self, prompt: int, limit: int | None) -> int:
        if not self.params.add_estimated_output_tokens:
            return 0
        guess = int(prompt * self.params.output_ratio + 0.5)
        return min(
            n for n in (guess, limit, self.params.max_estimated_output_tokens) if n is not None
        )


class ReadsInFlightLoad(Parameters):
    in_flight_load_producer_name: str = Field(
        InFlightLoad.type, description="The in-flight token count to read."
    )
