"""Priorities by objective name, and weighted rewrites of model names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple


class Split(NamedTuple):
    models: Sequence[str]
    weights: Sequence[int]


@dataclass(frozen=True)
class Objectives:
    priorities: Mapping[str, int] = field(default_factory=dict)
    # By the model that clients ask for; "" stands for any other.
    rewrites: Mapping[str, Split] = field(default_factory=dict)

    def rewrite(self, model: str, rng: Random) -> str:
        """The model to serve in its place, or "" if no rule matches."""
        split = self.rewrites.get(model) or self.rewrites.get("")
        return rng.choices(split.models, split.weights)[0] if split else ""


def merge(parts: Iterable[Objectives]) -> Objectives:
    """Earlier ones win."""
    priorities: dict[str, int] = {}
    rewrites: dict[str, Split] = {}
    for part in parts:
        priorities, rewrites = {**part.priorities, **priorities}, {**part.rewrites, **rewrites}
    return Objectives(priorities, rewrites)
