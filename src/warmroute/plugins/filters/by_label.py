from collections.abc import Sequence
from typing import Self

from pydantic import Field, model_validator

from warmroute.core import Cycle, Endpoint, Filter, Parameters


class ByLabel(Filter, type="by-label"):
    """Keep servers by the value of one label."""

    class Params(Parameters):
        label: str = Field(min_length=1, description="The label.")
        valid_values: list[str] = Field(default_factory=list, description="Values to keep.")
        allows_no_label: bool = Field(False, description="Also keep servers without the label.")

        @model_validator(mode="after")
        def _keeps_something(self) -> Self:
            if not self.valid_values and not self.allows_no_label:
                raise ValueError("needs validValues or allowsNoLabel, or it would keep nothing")
            return self

    params: Params

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        label, values = self.params.label, self.params.valid_values
        return [
            e
            for e in endpoints
            if (e.labels[label] in values if label in e.labels else self.params.allows_no_label)
        ]
