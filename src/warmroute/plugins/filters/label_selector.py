from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from warmroute.core import Cycle, Endpoint, Filter, Parameters


class Expression(Parameters):
    key: str = Field(min_length=1, description="The label.")
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"] = Field(description="The test.")
    values: list[str] = Field(default_factory=list, description="For In and NotIn.")

    @model_validator(mode="after")
    def _values_fit_the_operator(self) -> Self:
        if bool(self.values) != (self.operator in ("In", "NotIn")):
            raise ValueError(f"{self.operator} {'takes no' if self.values else 'needs'} values")
        return self

    def holds(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class LabelSelector(Filter, type="label-selector-filter"):
    """Keep servers that match a Kubernetes label selector. An empty one keeps all."""

    class Params(Parameters):
        match_labels: dict[str, str] = Field(
            default_factory=dict, description="Labels that must have these values."
        )
        match_expressions: list[Expression] = Field(
            default_factory=list, description="Tests that must all hold."
        )

    params: Params

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        wanted, expressions = self.params.match_labels.items(), self.params.match_expressions
        return [
            e
            for e in endpoints
            if wanted <= e.labels.items() and all(test.holds(e.labels) for test in expressions)
        ]
