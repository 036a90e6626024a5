"""A file of InferenceObjective and InferenceModelRewrite objects, written as for Kubernetes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, model_validator

from warmroute.config import newer
from warmroute.config.document import Document, Place
from warmroute.config.validate import validate
from warmroute.core import Parameters
from warmroute.core.admission.objectives import Objectives, Split
from warmroute.wire.headers import MAX_NAME_CHARS


class _PoolRef(Parameters):
    name: str
    group: str = ""
    kind: str = ""


class _Spec(Parameters):
    pool_ref: _PoolRef | None = None


class _Requirement(Parameters):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[str] = Field(default_factory=list)

    def holds(self, labels: Mapping[str, str]) -> bool:
        if self.operator in ("In", "NotIn"):
            return (labels.get(self.key) in self.values) == (self.operator == "In")
        return (self.key in labels) == (self.operator == "Exists")


class LabelSelector(Parameters):
    """Kubernetes' own. An empty one matches everything."""

    match_labels: dict[str, str] = Field(default_factory=dict)
    match_expressions: list[_Requirement] = Field(default_factory=list)

    def matches(self, labels: Mapping[str, str]) -> bool:
        required = all(each.holds(labels) for each in self.match_expressions)
        return required and self.match_labels.items() <= labels.items()


class _Objective(_Spec):
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    pool_refs: list[_PoolRef] = Field(default_factory=list)
    pool_selector: LabelSelector | None = None


class _Model(Parameters):
    type: Literal["Exact"] = "Exact"
    value: str = Field(min_length=1)


class _Match(Parameters):
    model: _Model


class _Target(Parameters):
    model_rewrite: str = Field(min_length=1, max_length=MAX_NAME_CHARS)
    weight: int | None = Field(None, ge=0, le=1_000_000)


class _Rule(Parameters):
    matches: list[_Match] = Field(default_factory=list)
    targets: list[_Target] = Field(min_length=1)

    @model_validator(mode="after")
    def _weighs_all_or_none(self) -> "_Rule":
        if len({target.weight is None for target in self.targets}) > 1:
            raise ValueError("give every target a weight, or none")
        if all(target.weight == 0 for target in self.targets):
            raise ValueError("give at least one target a weight above 0")
        return self


class _Rewrite(_Spec):
    rules: list[_Rule] = Field(default_factory=list)


class _Object(Parameters):
    api_version: Literal[
        "llm-d.ai/v1", "llm-d.ai/v1alpha2", "inference.networking.x-k8s.io/v1alpha2"
    ]
    kind: Literal["InferenceObjective", "InferenceModelRewrite"]
    metadata: dict[str, Any] = Field(default_factory=dict)
    spec: Any = None
    status: Any = None


def from_text(text: str, name: str) -> tuple[Objectives, Document]:
    """Raises ConfigError. The document has the warnings."""
    document = Document(text, name, many=True)
    if not document.data:  # Also what a reader sees while an editor is saving.
        document.error((), "is empty", 'For no objects, write "kind: List" and "items: []".')
    priorities: dict[str, int] = {}
    rewrites: dict[str, Split] = {}
    # The pools that every object so far names.
    pools: set[str] | None = None
    for place, raw in _objects(document):
        if not (entry := validate(_Object, raw, document, place)):
            continue
        model = _Objective if entry.kind == "InferenceObjective" else _Rewrite
        newer.drop_from(entry.spec, model, document, (*place, "spec"))
        if not (spec := validate(model, entry.spec, document, (*place, "spec"))):
            continue
        refs = [spec.pool_ref] if spec.pool_ref else getattr(spec, "pool_refs", [])
        if selector := getattr(spec, "pool_selector", None):
            if selector != LabelSelector():
                message = "has no effect: every object of a file applies"
                document.warn((*place, "spec", "poolSelector"), message)
        elif names := {ref.name for ref in refs}:
            pools = names if pools is None else pools & names
            if not pools:
                key = "poolRef" if spec.pool_ref else "poolRefs"
                message = "names another pool than the objects before it"
                document.error((*place, "spec", key), message, "Keep one pool's objects.")
        if isinstance(spec, _Rewrite):
            _add_rules(spec, rewrites, document, (*place, "spec", "rules"))
        elif isinstance(spec, _Objective):
            given = next((str(v) for k, v in entry.metadata.items() if k.lower() == "name"), "")
            if not given or given in priorities:
                message = f'another objective is named "{given}"' if given else '"name" is missing'
                document.error((*place, "metadata"), message)
            priorities[given] = spec.priority
    document.raise_errors()
    return Objectives(priorities, rewrites), document


def _objects(document: Document) -> list[tuple[Place, object]]:
    """With the lists that `kubectl get -o yaml` writes unpacked."""
    found: list[tuple[Place, object]] = []
    for number, raw in enumerate(document.data):
        keys = {key.lower(): value for key, value in raw.items()} if isinstance(raw, dict) else {}
        if keys.get("kind") == "List" and isinstance(items := keys.get("items"), list):
            found += [((number, "items", index), item) for index, item in enumerate(items)]
        else:
            found.append(((number,), raw))
    return found


def _add_rules(spec: _Rewrite, into: dict[str, Split], document: Document, place: Place) -> None:
    for index, rule in enumerate(spec.rules):
        weights: Counter[str] = Counter()
        for target in rule.targets:
            weights[target.model_rewrite] += 1 if target.weight is None else target.weight
        split = Split(list(weights), list(weights.values()))
        for model in dict.fromkeys(match.model.value for match in rule.matches) or [""]:
            if into.setdefault(model, split) is not split:
                what = f'"{model}"' if model else "other models"
                document.warn((*place, index), f"has no effect on {what}: an earlier rule matches")
