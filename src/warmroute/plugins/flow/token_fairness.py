from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import Field

from warmroute.core import Leg, Outcome, Parameters, Wiring
from warmroute.core.api.flow_plugins import Fairness, Flow
from warmroute.plugins.prefix.tokens import TokenEstimate

# Beyond this, the tenant that has been quiet for longest is forgotten, and its debt with it.
MAX_ACCOUNTS = 50_000
# Until a tenant's first answer. Each charge is corrected when its request ends.
FIRST_ANSWER_GUESS = 256


@dataclass(slots=True)
class _Account:
    served: float = 0.0
    answer: float = FIRST_ANSWER_GUESS


class TokenFairness(Fairness, type="token-fairness-policy"):
    """The tenant that has been served the fewest tokens goes next (arXiv 2401.00588).

    Being idle earns no credit. When the band is full, its longest flow loses a request.
    """

    shares_room = True

    class Params(Parameters):
        input_weight: float = Field(1.0, ge=0, description="The charge for a prompt token.")
        output_weight: float = Field(1.0, ge=0, description="The charge for an output token.")

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._tokens = wiring.plugin(TokenEstimate)
        self._accounts: OrderedDict[tuple[str, int, str], _Account] = OrderedDict()
        # By group and priority: the most that a tenant had been served when it was chosen.
        self._level: dict[tuple[str, int], float] = {}

    def inherit(self, old: Self) -> None:
        self._accounts, self._level = old._accounts, old._level

    def joined(self, flow: Flow) -> None:
        account = self._account(flow)
        account.served = max(account.served, self._level.get((flow.group, flow.priority), 0.0))

    def choose(self, flows: Mapping[str, Flow]) -> Flow:
        flow = min(flows.values(), key=lambda flow: self._account(flow).served)
        level = self._level.get((flow.group, flow.priority), 0.0)
        self._level[flow.group, flow.priority] = max(level, self._account(flow).served)
        return flow

    def on_send(self, leg: Leg) -> None:
        request = leg.cycle.request
        account = self._accounts.get((request.group, request.priority, request.tenant))
        if account and leg.stage == "decode" and request.runs_model:
            prompt = self._tokens.tokens(request).total
            answer = min(account.answer, request.max_output_tokens or account.answer)
            leg.cycle.data[self] = account, prompt, self._charge(prompt, answer)
            account.served += self._charge(prompt, answer)

    def on_finish(self, leg: Leg) -> None:
        if leg.stage != "decode" or self not in leg.cycle.data:
            return
        account, prompt, charged = leg.cycle.data.pop(self)
        answer = leg.usage.output_tokens or leg.progress.events
        if leg.outcome in (Outcome.UNSENT, Outcome.REJECTED):
            account.served -= charged
        elif answer:
            account.served += self._charge(leg.usage.prompt_tokens or prompt, answer) - charged
            account.answer += (answer - account.answer) / 8

    def _charge(self, prompt: float, answer: float) -> float:
        return prompt * self.params.input_weight + answer * self.params.output_weight

    def _account(self, flow: Flow) -> _Account:
        key, accounts = (flow.group, flow.priority, flow.tenant), self._accounts
        if key in accounts:
            accounts.move_to_end(key)
        else:
            accounts[key] = _Account(self._level.get((flow.group, flow.priority), 0.0))
            if len(accounts) > MAX_ACCOUNTS:
                accounts.popitem(last=False)
        return accounts[key]
