"""Keeps a request's stages on one revision while a DisaggregatedSet rolls out."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from warmroute.core import Cycle, Endpoint, Leg, Parameters, Refusal, Wiring
from warmroute.core.api.parameters import ignored
from warmroute.core.api.plugin import Screener
from warmroute.plugins.filters.label_selector import parse_selector

_PREFIX = "disaggregatedset.x-k8s.io/"
_HEADER_NAME = r"^[A-Za-z0-9_.-]+$"


class Scope(Parameters):
    label_selector: str = Field(
        min_length=1, description="The servers that count, such as app=vllm,tier in (a,b)."
    )
    namespace: str = Field("", description="If given, only servers there count.")

    @field_validator("label_selector")
    @classmethod
    def _parses(cls, text: str) -> str:
        parse_selector(text)
        return text


class Roles(Parameters):
    values: list[str] = Field(default_factory=list, description="The older form of requiredRoles.")


class Gating(Parameters):
    mode: Literal["sum", "max-role", "disabled"] = Field(
        description="Weigh a revision by all its servers, or by those of the largest role."
    )
    required_roles: list[str] = Field(
        default_factory=list, description="A revision needs a healthy server in each."
    )
    require_roles: Roles = Field(default_factory=Roles)
    revision_label_key: str = Field(_PREFIX + "revision", description="Gives a server's revision.")
    role_label_key: str = Field(_PREFIX + "role", description="Gives a server's role.")
    revision_header_name: str = Field(
        "x-llm-d-disagg-revision",
        pattern=_HEADER_NAME,
        description="In a request it pins the revision. In a reply it names it.",
    )
    disable_coordination: Any = ignored("each request draws its own revision")

    @property
    def roles(self) -> list[str]:
        return list(dict.fromkeys(self.required_roles + self.require_roles.values))

    @model_validator(mode="after")
    def _needs_roles(self) -> Self:
        if self.mode != "disabled" and not self.roles:
            raise ValueError(f'mode "{self.mode}" needs requiredRoles')
        return self


class HeaderSelector(Parameters):
    name: str = Field(min_length=1, description="Names it in error messages.")
    header_name: str = Field(pattern=_HEADER_NAME, description="The reply gives the label here.")
    label_key: str = Field(min_length=1, description="The label.")
    mode: Literal["strict", "prefer"] = Field(
        description="With strict, a request with the header goes only where the label matches."
    )


class RolloutScreener(Screener, type="disaggregatedset-rollout-screener"):
    """Draw one revision before any profile runs, so that prefill and decode never mix versions.

    If no revision has a server in every required role, the answer is 503.
    """

    class Params(Parameters):
        scope: Scope
        revision_gating: Gating = Field(
            default_factory=lambda: Gating.model_validate({"mode": "disabled"})
        )
        header_selectors: list[HeaderSelector] = Field(
            default_factory=list, description="Labels that are exchanged in headers."
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        gating = self.params.revision_gating
        self._scope = parse_selector(self.params.scope.label_selector)
        revision = {
            "headerName": gating.revision_header_name,
            "labelKey": gating.revision_label_key,
        }
        self._selectors = [
            HeaderSelector.model_validate({"name": "revision", "mode": "strict", **revision}),
            *self.params.header_selectors,
        ]

    def screen(self, cycle: Cycle) -> Sequence[Endpoint]:
        endpoints, gating = cycle.candidates, self.params.revision_gating
        for selector in self._selectors:
            if selector.mode == "strict" and (wanted := cycle.request.header(selector.header_name)):
                endpoints = [e for e in endpoints if e.labels.get(selector.label_key) == wanted]
                if not endpoints:
                    raise _unavailable(f'No server has the requested "{selector.name}".')
        if gating.mode == "disabled":
            return endpoints
        key = gating.revision_label_key
        offered = {e.labels.get(key) for e in endpoints}
        weights = {r: w for r, w in self._weights(cycle.candidates).items() if r in offered}
        if not (weights or cycle.first or cycle.must_split):
            # A role's last server has just failed it. On one server alone, nothing can mix.
            cycle.may_split = False
            return endpoints
        if not weights:
            raise _unavailable(f"No revision has a server for each of {', '.join(gating.roles)}.")
        (revision,) = cycle.rng.choices(list(weights), list(weights.values()))
        return [e for e in endpoints if e.labels.get(key) == revision]

    def on_response(self, leg: Leg, headers: dict[str, str]) -> None:
        for selector in self._selectors:
            if value := leg.endpoint.labels.get(selector.label_key):
                headers[selector.header_name.lower()] = value

    def _weights(self, endpoints: Sequence[Endpoint]) -> dict[str, int]:
        """Of the revisions that have every role."""
        gating, namespace = self.params.revision_gating, self.params.scope.namespace
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for endpoint in endpoints:
            labels = endpoint.labels
            in_scope = all(test.holds(labels) for test in self._scope)
            revision = labels.get(gating.revision_label_key)
            if revision and in_scope and namespace in ("", endpoint.namespace):
                counts[revision][labels.get(gating.role_label_key, "")] += 1
        roles = gating.roles
        whole = {name: count for name, count in counts.items() if all(count[r] for r in roles)}
        if gating.mode == "max-role":
            roles = [max(roles, key=lambda role: sum(count[role] for count in whole.values()))]
        return {name: sum(count[role] for role in roles) for name, count in whole.items()}


def _unavailable(message: str) -> Refusal:
    return Refusal(503, "no_eligible_endpoint", message, "rejected-no-endpoints")
