import pytest

from warmroute.config import ConfigError
from warmroute.config.objectives import from_text

HEAD = "apiVersion: llm-d.ai/v1alpha2, kind: "


def objective(rest):
    return f"---\n{{{HEAD}InferenceObjective, {rest}}}\n"


def rewrite(*rules):
    return f"---\n{{{HEAD}InferenceModelRewrite, spec: {{rules: [{', '.join(rules)}]}}}}\n"


def rule(target, model=""):
    matches = f"matches: [{{model: {{type: Exact, value: {model}}}}}], " if model else ""
    return f"{{{matches}targets: [{{modelRewrite: {target}}}]}}"


def test_exact_beats_catch_all_and_then_the_first_rule_wins():
    text = rewrite(rule("any"), rule("first", "m")) + rewrite(rule("second", "m"))
    objectives, document = from_text(text, "f")
    assert [objectives.split_for(model).pick(1) for model in ("m", "n")] == ["first", "any"]
    assert 'f:4: [1].spec.rules[0]: has no effect on "m"' in str(document.warnings[0])


def test_a_target_named_twice_has_both_weights():
    targets = ", ".join(f"{{modelRewrite: {name}}}" for name in "aba")
    objectives, _ = from_text(rewrite(f"{{targets: [{targets}]}}"), "f")
    assert objectives.split_for("m") == (["a", "b"], [2, 1])


def test_kubectl_s_list_is_read():
    item = objective("metadata: {name: a, uid: x}, spec: {priority: 3}, status: {}")[4:]
    assert from_text(f"kind: List\nitems:\n- {item}", "f")[0].priorities == {"a": 3}


GOLD = objective("metadata: {name: gold}, spec: {poolRef: {name: p}}")
BAD = {
    "empty": ("# nothing\n", "is empty"),
    "no name": (objective("spec: {}"), '"name" is missing'),
    "twice": (GOLD * 2, 'f:4: [1].metadata: another objective is named "gold"'),
    "two pools": (GOLD + GOLD.replace("gold", "b").replace(": p}", ": q}"), "another pool"),
    "typo": (objective("metadata: {name: a}, spec: {priorty: 1}"), 'Did you mean "priority"'),
    "another kind": (f"{{{HEAD}Pod}}", "should be 'InferenceObjective' or"),
    "no weight at all": (rewrite("{targets: [{modelRewrite: a, weight: 0}]}"), "weight above 0"),
    "some weights": (
        rewrite("{targets: [{modelRewrite: a, weight: 1}, {modelRewrite: b}]}"),
        "every target a weight",
    ),
}


@pytest.mark.parametrize(("text", "message"), BAD.values(), ids=BAD)
def test_mistakes_are_named(text, message):
    with pytest.raises(ConfigError) as error:
        from_text(text, "f")
    assert message in str(error.value)


def test_a_file_takes_v1_objectives_that_have_a_pool_in_common():
    def v1(name, spec):
        given = objective(f"metadata: {{name: {name}}}, spec: {{priority: 1, {spec}}}")
        return given.replace("v1alpha2", "v1")

    text = v1("a", "poolRefs: [{name: x}, {name: y}]") + v1("b", "poolRefs: [{name: y}]")
    found, document = from_text(text + v1("c", "poolSelector: {matchLabels: {k: v}}"), "f")
    assert found.priorities == {"a": 1, "b": 1, "c": 1}
    assert ["has no effect" in str(warning) for warning in document.warnings] == [True]
    with pytest.raises(ConfigError, match="names another pool"):
        from_text(text + v1("c", "poolRefs: [{name: x}]"), "f")
