import re
from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from warmroute.core import Cycle, Endpoint, Filter, Parameters

_NAME = r"[\w./-]+"
_TERM = re.compile(
    rf"(?P<absent>!)?\s*(?P<key>{_NAME})"
    r"(?:\s*(?P<sign>==?|!=)\s*(?P<value>[\w.-]*)"
    r"|\s+(?P<word>in|notin)\s*\((?P<values>[\w.,\s-]*)\))?"
)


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


def parse_selector(text: str) -> list[Expression]:
    """From Kubernetes' one-line form."""
    tests = []
    for term in re.split(r",(?![^(]*\))", text):
        found = _TERM.fullmatch(term.strip())
        if not found or (found["absent"] and (found["sign"] or found["word"])):
            raise ValueError("should be a label selector, such as app=vllm,tier in (a,b)")
        values: list[str] = []
        operator = "DoesNotExist" if found["absent"] else "Exists"
        if test := found["sign"] or found["word"]:
            values = [
                value.strip() for value in (found["value"] or found["values"] or "").split(",")
            ]
            operator = "NotIn" if test in ("!=", "notin") else "In"
        tests.append(
            Expression.model_validate({"key": found["key"], "operator": operator, "values": values})
        )
    return tests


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
