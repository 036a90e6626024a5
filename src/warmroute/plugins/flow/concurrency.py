from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from warmroute.core import Cycle, Endpoint, Wiring
from warmroute.plugins.flow.detector import ByRole
from warmroute.plugins.producers.inflight_load import InFlightLoad, ReadsInFlightLoad


class Concurrency(ByRole, type="concurrency-detector"):
    """Saturation from the router's own counts, which are never stale.

    In a profile, it keeps the servers under their limits.
    """

    class Params(ReadsInFlightLoad):
        concurrency_mode: Literal["requests", "tokens", "hybrid"] = Field(
            "requests", description="What is counted; hybrid takes the fuller of the two."
        )
        max_concurrency: int = Field(100, gt=0, description="Requests that fill a server.")
        max_token_concurrency: int = Field(
            1_000_000, gt=0, description="In-flight tokens that fill a server."
        )
        headroom: float = Field(0.0, ge=0, description="As a filter, allow this share more.")

    params: Params

    def setup(self, wiring: Wiring) -> None:
        params = self.params
        self._tokens: dict[Endpoint, int] = {}
        self._counts_requests = params.concurrency_mode != "tokens"
        if params.concurrency_mode != "requests":
            self._tokens = wiring.plugin(InFlightLoad, params.in_flight_load_producer_name).tokens
        unused = {"requests": "max_token_concurrency", "tokens": "max_concurrency"}
        if unused.get(params.concurrency_mode) in params.model_fields_set:
            wiring.warn(f"only the limit in {params.concurrency_mode} counts in this mode")

    def load(self, endpoint: Endpoint, now: float) -> float:
        requests = endpoint.in_flight / self.params.max_concurrency * self._counts_requests
        return max(requests, self._tokens.get(endpoint, 0) / self.params.max_token_concurrency)

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        requests, tokens = (
            int(limit * (1 + self.params.headroom))
            for limit in (self.params.max_concurrency, self.params.max_token_concurrency)
        )
        return [
            e
            for e in endpoints
            if e.in_flight * self._counts_requests < requests and self._tokens.get(e, 0) < tokens
        ]
