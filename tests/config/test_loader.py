import json
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import HEAD
from warmroute.config import ConfigError, catalog, load_file, load_text
from warmroute.config.describe import pipeline, reference
from warmroute.config.validate import fields
from warmroute.core import Parameters
from warmroute.testing import endpoint, scores

GOOD = f"""{HEAD}plugins:
- type: load-aware-scorer
  name: load
  parameters:
    threshold: 7
schedulingProfiles:
- name: default
  plugins:
  - pluginRef: load
    weight: 2
"""


def problems(text):
    with pytest.raises(ConfigError) as raised:
        load_text(text, "f")
    return [str(problem) for problem in raised.value.problems]


def test_all_problems_come_at_once_with_place_and_fix():
    text = GOOD.replace("threshold", "treshold").replace("Ref: load", "Ref: laod")
    text = text.replace("schedulingP", "- type: qeue-scorer\n- type: dcgm-extractor\nschedulingP")
    assert problems(text + "featureGate: []\n") == [
        'f:7: plugins[0].parameters.treshold: load-aware-scorer has no parameter "treshold"\n'
        '  Did you mean "threshold"? (whole number, default 128)',
        'f:8: plugins[1].type: unknown plugin type "qeue-scorer"\n  Did you mean "queue-scorer"?',
        'f:9: plugins[2].type: "dcgm-extractor" is an llm-d plugin that warmroute does not'
        " support\n"
        "  Remove it and the references to it.",
        'f:13: schedulingProfiles[0].plugins[0].pluginRef: no plugin named "laod"\n'
        '  Did you mean "load"? Defined here: dcgm-extractor, load, qeue-scorer',
        'f:15: featureGate: unknown key "featureGate"\n  Did you mean "featureGates"? (list)',
    ]


def plugins(*entries):
    return (
        HEAD + "plugins: " + json.dumps([{"type": e} if isinstance(e, str) else e for e in entries])
    )


def with_parameters(kind, **parameters):
    return plugins({"type": kind, "parameters": parameters})


BOMB = "a: &a [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"{b}: &{b} [{','.join(['*' + a] * 9)}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)
BAD = {
    "empty": ("", "is empty"),
    "a list": ("- a", "not a mapping"),
    "syntax": (HEAD + "plugins: [", "not valid YAML"),
    "tab": (HEAD + "plugins:\n\t- type: x", "Indent with spaces"),
    "control character": (HEAD + "\0", "f:3: holds a character"),
    "two documents": (f"{HEAD}---\n{HEAD}", "more than one YAML document"),
    "python tag": (HEAD + "plugins: !!python/name:os.system x", "not valid YAML"),
    "alias bomb": (BOMB, "expands to more than"),
    "alias loop": ("a: &a [*a]", "expands to more than"),
    "deep": ("[" * 100_000, "nest"),
    "key twice": (HEAD + "plugins: []\nplugins: []", 'f:4: "plugins" is given twice'),
    "version": (GOOD.replace("v1alpha1", "v9"), "f:1: apiVersion: should be 'llm-d.ai/v1',"),
    "no kind": (HEAD.split("\n")[0], '"kind" is missing'),
    "no type": (plugins({"name": "x"}), '"type" is missing'),
    "name twice": (plugins("queue-scorer", "queue-scorer"), "already named"),
    "two pickers": (plugins("random-picker", "max-score-picker"), "a second picker"),
    "two handlers": (
        plugins("single-profile-handler", {"type": "single-profile-handler", "name": "b"}),
        "a second profile handler",
    ),
    "no handler": (HEAD + "schedulingProfiles: [{name: a}, {name: b}]", "need a profile handler"),
    "wrong handler": (
        plugins("single-profile-handler") + "\nschedulingProfiles: [{name: a}, {name: b}]",
        "exactly one profile",
    ),
    "profile twice": (HEAD + "schedulingProfiles: [{name: a}, {name: a}]", "already named"),
    "undeclared type": (GOOD.replace("Ref: load", "Ref: queue-scorer"), "Declare it under plugins"),
    "weight": (GOOD.replace("weight: 2", "weight: .nan"), "f:12: "),
    "range": (with_parameters("lora-affinity-filter", threshold=2), "at most 1, default 0.999"),
    "duration": (with_parameters("metrics-data-source", interval=5), "with its unit"),
    "undeclared producer": (
        with_parameters("prefix-cache-scorer", prefixMatchInfoProducerName="x"),
        'no plugin named "x"',
    ),
    "wrong kind of producer": (
        with_parameters("prefix-cache-scorer", prefixMatchInfoProducerName="token-producer"),
        "cannot use",
    ),
    "gate": (HEAD + "featureGates: [flowControll]", 'Did you mean "flowControl"'),
    "gate value": (HEAD + "featureGates: [flowControl=maybe]", "must be true or false"),
    "escape codes": (plugins("\x1b[31m"), "\\x1b[31m"),
}


@pytest.mark.parametrize(("text", "message"), BAD.values(), ids=BAD)
def test_bad_configs(text, message):
    (problem,) = problems(text)
    assert message in problem


SAVED = {
    "BOM and CRLF": b"\xef\xbb\xbf" + GOOD.replace("\n", "\r\n").encode(),
    "UTF-16": GOOD.encode("utf-16"),
    "JSON with tabs": json.dumps(yaml.safe_load(GOOD), indent="\t").encode(),
    "other case": GOOD.replace("threshold", "THRESHOLD").replace("pluginRef", "pluginref").encode(),
    "markers": f"# title\n\n---\n{GOOD}\n---\n".encode(),
    "merge key": GOOD.replace("threshold: 7", "<<: {threshold: 7}").encode(),
    "older apiVersion": GOOD.replace("llm-d.ai", "inference.networking.x-k8s.io").encode(),
}


@pytest.mark.parametrize("raw", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(raw, tmp_path):
    (tmp_path / "f").write_bytes(raw)
    assert pipeline(load_file(tmp_path / "f")) == pipeline(load_text(GOOD))


def test_the_size_limit(tmp_path):
    (tmp_path / "f").write_text(GOOD + "#" * (1 << 20))
    with pytest.raises(ConfigError, match="larger than the limit"):
        load_file(tmp_path / "f")


def test_injected_defaults():
    config = load_text(plugins("prefix-cache-scorer"))
    wanted = {"max-score-picker", "single-profile-handler", "approx-prefix-cache-producer"}
    assert wanted | {"token-producer"} <= config.injected
    borrowing = load_text(plugins("random-picker") + "\nschedulingProfiles: [{name: a}]")
    assert borrowing.scheduler.profiles["a"].picker.name == "random-picker"


WARNED = {
    "ignored parameter": (
        with_parameters("active-request-scorer", requestTimeout="1m"),
        "no effect",
    ),
    "weight on a picker": (
        plugins("random-picker")
        + "\nschedulingProfiles: [{name: a, plugins: [{pluginRef: random-picker, weight: 2}]}]",
        "not a scorer",
    ),
    "older name": (plugins("kv-cache-scorer"), 'now called "kv-cache-utilization-scorer"'),
    "older index": (with_parameters("prefix-cache-scorer", hashBlockSize=1024), "now belong to"),
    "unused discovery": (with_parameters("file-discovery", path="x"), "no effect unless"),
}


@pytest.mark.parametrize(("text", "message"), WARNED.values(), ids=WARNED)
def test_warnings(text, message):
    (warning,) = load_text(text).warnings
    assert message in str(warning)


def test_a_plugin_from_another_package(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/develop/adding-a-plugin.md").read_text()
    (tmp_path / "warm_up.py").write_text(page.split("```python\n")[1].split("```")[0])
    (info := tmp_path / "warm_up-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: warm-up\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[warmroute.plugins]\nramp-scorer = warm_up:Ramp\nbroken = no_such_module:X\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "warm_up" not in sys.modules
    fleet = [endpoint("a", ready_at=90)]
    assert scores("ramp-scorer", {"rampSeconds": 40}, fleet, now=100) == {"a": 0.25}
    exec(page.split("```python\n")[2].split("```")[0], tests := {})
    tests["test_ramp"]()
    assert "could not be loaded from no_such_module:X" in problems(plugins("broken"))[0]


def test_the_plugin_reference_is_current():
    page = Path(__file__).parents[2] / "docs/reference/plugins.md"
    assert page.read_text() == reference(), "make docs"


def test_no_type_is_both_built_in_and_called_unsupported():
    assert not catalog.LLM_D_ONLY & catalog.built_in().keys()


WORDS = st.sampled_from(
    ["plugins", "type", "name", "parameters", "pluginRef", "weight", "schedulingProfiles", "data",
     "dataLayer", "sources", "blockSize", "featureGates", "parser", "sessionIdConfig", "current",
     "threshold", *sorted(catalog.built_in())]
)  # fmt: skip
ANYTHING = st.recursive(
    WORDS | st.sampled_from([None, 0, -1, 1.5, True, ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=10,
)
ENTRIES = st.lists(st.fixed_dictionaries({"type": WORDS}, optional={"parameters": ANYTHING}))


@given(st.dictionaries(WORDS, ANYTHING, max_size=2), ENTRIES)
def test_any_document_loads_or_is_refused_with_lines(root, entries):
    text = yaml.safe_dump(yaml.safe_load(HEAD) | {"plugins": entries} | root)
    try:
        assert pipeline(load_text(text)).startswith("handler")
    except ConfigError as error:
        assert error.problems and all(problem.line for problem in error.problems)


def test_a_model_that_was_never_used_already_has_its_yaml_names():
    class Unused(Parameters):
        block_size: int = 1

    assert list(fields(Unused)) == ["blockSize"]
