"""Priorities by objective name, and weighted rewrites of model names."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xxhash import xxh3_64_intdigest


class Split(NamedTuple):
    models: Sequence[str]
    weights: Sequence[int]

    def among(self, usable: Callable[[str], bool]) -> "Split | None":
        """The targets that have a weight and are usable, or None if there are none."""
        kept = {m: w for m, w in zip(self.models, self.weights, strict=True) if w and usable(m)}
        return Split(list(kept), list(kept.values())) if kept else None

    def pick(self, conversation: int) -> str:
        """By weighted rendezvous hashing of a 64-bit key, so every process picks the same.

        A target's score depends on no other target. So when one gains weight, conversations move
        only to it, and when one is left out, only its own move.
        """
        scores = [
            w / _draw(m, conversation) for m, w in zip(self.models, self.weights, strict=True)
        ]
        return self.models[scores.index(max(scores))]


def _draw(model: str, conversation: int) -> float:
    """Exponentially distributed, and above 0: with 52 bits, the fraction never rounds to 1."""
    name = model.encode("utf-8", "surrogatepass")
    bits = xxh3_64_intdigest(conversation.to_bytes(8) + name) >> 12
    return -math.log((bits + 0.5) / 2**52)


@dataclass(frozen=True)
class Objectives:
    priorities: Mapping[str, int] = field(default_factory=dict)
    # By the model that clients ask for; "" stands for any other.
    rewrites: Mapping[str, Split] = field(default_factory=dict)

    def split_for(self, model: str) -> Split | None:
        return self.rewrites.get(model) or self.rewrites.get("")


def merge(parts: Iterable[Objectives]) -> Objectives:
    """Earlier ones win."""
    priorities: dict[str, int] = {}
    rewrites: dict[str, Split] = {}
    for part in parts:
        priorities, rewrites = {**part.priorities, **priorities}, {**part.rewrites, **rewrites}
    return Objectives(priorities, rewrites)
