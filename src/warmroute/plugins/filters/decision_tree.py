from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Self

from pydantic import Field, model_validator

from warmroute.core import Cycle, Endpoint, Filter, Parameters, Wiring

Step = Callable[[Cycle, Sequence[Endpoint]], Sequence[Endpoint]]


class Branch(Parameters):
    plugin_ref: str = Field("", description="A filter.")
    decision_tree: Tree | None = Field(None, description="Or a tree with these same parameters.")

    @model_validator(mode="after")
    def _one_of_the_two(self) -> Self:
        if bool(self.plugin_ref) == bool(self.decision_tree):
            raise ValueError("needs either pluginRef or decisionTree")
        return self


class Tree(Parameters):
    current: Branch = Field(description="Runs first.")
    next_on_success: Branch | None = Field(None, description="Gets what `current` kept, if any.")
    next_on_failure: Branch | None = Field(None, description="Gets the original input otherwise.")
    next_on_success_or_failure: Branch | None = Field(
        None, description="Stands in for either of those."
    )


# `Branch` names `Tree` before it exists, so that field has no YAML name until this.
Branch.model_rebuild()


class DecisionTree(Filter, type="decision-tree-filter"):
    """Run a filter, then one of two others, by whether it kept anything."""

    class Params(Tree):
        pass

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._root = _build(self.params, wiring)

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        return self._root(cycle, endpoints)


def _build(tree: Tree, wiring: Wiring) -> Step:
    def step(branch: Branch | None) -> Step | None:
        if branch is None:
            return None
        if branch.decision_tree:
            return _build(branch.decision_tree, wiring)
        return wiring.plugin(Filter, branch.plugin_ref).filter

    current, either = step(tree.current), step(tree.next_on_success_or_failure)
    on_success, on_failure = (
        step(tree.next_on_success) or either,
        step(tree.next_on_failure) or either,
    )

    def run(cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        assert current is not None
        kept = current(cycle, endpoints)
        following = on_success if kept else on_failure
        return following(cycle, kept or endpoints) if following else kept

    return run
