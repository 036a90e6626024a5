import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Literal, NamedTuple, Self

from pydantic import Field

from warmroute.core import Leg, Outcome, Parameters, Wiring
from warmroute.core.api.flow_plugins import Fairness, Flow
from warmroute.plugins.flow.token_fairness import MAX_ACCOUNTS
from warmroute.plugins.load import lowest_is_best
from warmroute.plugins.prefix.tokens import TokenEstimate

# llm-d's charge for an output token, in input tokens.
OUTPUT_WEIGHT = 2


class _Service(NamedTuple):
    tokens: float
    # When its last request ended.
    at: float


class ProgramFairness(Fairness, type="program-aware-fairness"):
    """The tenant that has lately been served least goes next, with some regard for waiting time.

    Service is input tokens plus twice the output tokens. It is counted when a request ends.
    """

    class Params(Parameters):
        strategy: Literal["las"] = Field("las", description="Least attained service.")
        las_weight_service: float = Field(0.8, ge=0, description="For having been served least.")
        las_weight_head_wait: float = Field(0.2, ge=0, description="For having waited longest.")
        las_half_life_seconds: float = Field(
            60.0, ge=0, description="Past service halves in this time; 0 keeps it whole."
        )
        eviction_ttl_seconds: float = Field(
            3600.0, ge=0, description="A tenant that is idle this long is forgotten; 0 never is."
        )
        eviction_sweep_seconds: float = Field(
            300.0, gt=0, description="How often idle tenants are looked for."
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._tokens = wiring.plugin(TokenEstimate)
        # By tenant, the longest idle first.
        self._served: OrderedDict[str, _Service] = OrderedDict()
        self._swept_at = self._now = 0.0

    def inherit(self, old: Self) -> None:
        self._served = old._served

    def choose(self, flows: Mapping[str, Flow]) -> Flow:
        """Both terms are scaled between the flows, so any recent time will do for now."""
        since = [flow.entries[0].queued_at for flow in flows.values()]
        self._advance(max(since))
        served = [self._service(tenant) for tenant in flows]
        for_service, for_wait = self.params.las_weight_service, self.params.las_weight_head_wait
        scores = [
            for_service * service + for_wait * wait
            for service, wait in zip(lowest_is_best(served), lowest_is_best(since), strict=True)
        ]
        return list(flows.values())[scores.index(max(scores))]

    def on_send(self, leg: Leg) -> None:
        if leg.stage == "decode" and leg.cycle.request.runs_model:
            leg.cycle.data[self] = self._tokens.tokens(leg.cycle.request).total

    def on_finish(self, leg: Leg) -> None:
        ran = leg.stage == "decode" and leg.outcome not in (Outcome.UNSENT, Outcome.REJECTED)
        if not ran or self not in leg.cycle.data:
            return
        self._advance(leg.finished_at or 0.0)
        tenant, usage = leg.cycle.request.tenant, leg.usage
        charge = usage.prompt_tokens or leg.cycle.data[self]
        charge += OUTPUT_WEIGHT * (usage.output_tokens or leg.progress.events)
        self._served[tenant] = _Service(self._service(tenant) + charge, self._now)
        self._served.move_to_end(tenant)
        if len(self._served) > MAX_ACCOUNTS:
            self._served.popitem(last=False)

    def _service(self, tenant: str) -> float:
        tokens, at = self._served.get(tenant, (0.0, self._now))
        half_life = self.params.las_half_life_seconds
        return tokens * math.pow(0.5, max(self._now - at, 0) / half_life) if half_life else tokens

    def _advance(self, now: float) -> None:
        self._now = now = max(now, self._now)
        ttl, served = self.params.eviction_ttl_seconds, self._served
        if ttl and now - self._swept_at >= self.params.eviction_sweep_seconds:
            self._swept_at = now
            while served and now - next(iter(served.values())).at > ttl:
                served.popitem(last=False)
