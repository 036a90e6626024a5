"""llm-d's older and newer spellings, and the docs' list of its types."""

import re
from pathlib import Path

import pytest
import yaml

from tests.harness import config
from warmroute.config import ConfigError, catalog, load_file, load_text, older
from warmroute.testing import Router, endpoint

PRECISE, SCORER = "precise-prefix-cache-producer", "precise-prefix-cache-scorer"


def old(text):
    return text.replace("llm-d.ai/", "inference.networking.x-k8s.io/")


NESTED = {"indexerConfig": {"tokenProcessorConfig": {"blockSize": 64}, "tokenizersPoolConfig": {}}}
SCORERS = {
    "today's": (config((SCORER, {"speculativeIndexing": True})), False),
    "bound to a producer": (config(SCORER, PRECISE), False),
    "up to v0.8": (old(config(SCORER)), True),
    "up to v0.4": (config((SCORER, NESTED)), True),
    "v0.2": (old(config(("prefix-cache-scorer", {"mode": "cache_tracking"}))), True),
}


@pytest.mark.parametrize(("text", "relative"), SCORERS.values(), ids=SCORERS)
def test_the_precise_scorer_becomes_a_producer_and_a_scorer(text, relative):
    loaded = load_text(text)
    (index,) = (plugin for plugin in loaded.scheduler.plugins if plugin.type == PRECISE)
    ((scorer, _),) = loaded.scheduler.profiles["default"].scorers
    assert scorer.params.prefix_match_info_producer_name == index.name
    assert scorer.params.relative == relative
    assert f"is now a {PRECISE}" in "".join(map(str, loaded.warnings))


def test_relative_scores_run_from_the_shortest_hit_to_the_longest():
    fleet = [endpoint(name) for name in "abcd"]
    router = Router(config(("prefix-cache-scorer", {"relative": True})), [])
    for blocks, server in zip((1, 2, 5), fleet, strict=False):
        router.fleet.add(server)
        router.send("x" * 256 * blocks)
        router.fleet.eject(server, "test")
    router.fleet.add(fleet[3])
    for server in fleet:
        router.fleet.passed_check(server, 0)
    scores = router.send("x" * 9999).record["profiles"]["default"]["scorers"][0]["scores"]
    assert scores == {"a": 0, "b": 0.25, "c": 1, "d": 0}


def test_inline_thresholds_become_a_detector_that_filters_nothing():
    loaded = load_text(config("queue-scorer", saturationDetector={"queueDepthThreshold": 9}))
    assert loaded.scheduler.detector.params.queue_depth_threshold == 9
    assert not loaded.scheduler.profiles["default"].filters
    assert "now parameters of a utilization-detector" in str(loaded.warnings[0])


@pytest.mark.parametrize("version", [str, old])
def test_a_file_may_carry_stray_parameters_at_any_depth_but_no_typos(version):
    deep = {"indexerConfig": {"kvBlockIndexConfig": {"colour": 256}}}
    stray = version(config(("load-aware-scorer", {"colour": "red"}), (SCORER, deep)))
    warnings = "".join(map(str, load_text(stray).warnings))
    assert "[0].parameters.colour: has no effect" in warnings
    assert "kvBlockIndexConfig.colour: has no effect" in warnings
    for typo in ("treshold", "inMemoryConfg"):
        with pytest.raises(ConfigError, match=f'has no parameter "{typo}"'):
            load_text(stray.replace("colour", typo))


def test_the_parameters_of_a_newer_llm_d_each_give_a_warning():
    loaded = load_file(Path(__file__).parents[1] / "fixtures/inputs/llm-d-newer-parameters.yaml")
    assert [(each.line, each.place[-1]) for each in loaded.warnings] == [
        (6, "stalenessPolicy"),
        (11, "prefillOnly"),
        (12, "omitMMKwargs"),
        (13, "endpointDiscovery"),
    ]
    assert loaded.needs.tokenizer.engine
    (warning,) = load_text(config("queue-scorer", dataLayer={"sharding": 2})).warnings
    assert "dataLayer.sharding: has no effect" in str(warning)


MISTAKES = {
    "swapped letters": ("token-producer", {"vllm": {"ulr": "http://a"}}),
    "a wrong letter": ("token-producer", {"vllm": {"uri": "http://a"}}),
    "snake case": ("utilization-detector", {"queue_depth_threshold": 3}),
    "a word left out": ("utilization-detector", {"queueThreshold": 3}),
    "shortened": ("utilization-detector", {"staleness": "1s"}),
    "no space after the colon": ("utilization-detector", {"aggregation:min": None}),
    "not indented": ("token-producer", {"url": "http://a"}),
    "indented too far": ("queue-scorer", {"weight": 3}),
    "a type that llm-d lacks": ("risk-picker", {"colour": "red"}),
}


@pytest.mark.parametrize("plugin", MISTAKES.values(), ids=MISTAKES)
def test_a_likely_mistake_is_not_taken_for_a_newer_parameter(plugin):
    with pytest.raises(ConfigError, match="has no parameter"):
        load_text(config(plugin))


def test_a_v1_file_names_its_discovery_and_is_warned_of_fields_without_effect():
    discovery = {"endpoints": {"pluginRef": "file-discovery"}, "peers": {"pluginRef": "x"}}
    text = config(
        ("file-discovery", {"path": "servers.yaml"}),
        dataLayer={"discovery": discovery, "crossReplica": {"syncInterval": "1s"}},
        requestHandler={"propagatePriority": True},
    )
    loaded = load_text(text.replace("v1alpha1", "v1"))
    assert loaded.discovery.path == "servers.yaml"
    warned = [re.search(r"(\w+): has no effect", str(each))[1] for each in loaded.warnings]
    assert sorted(warned) == ["crossReplica", "peers", "propagatePriority"]


def flow(*plugins, gate=True, **section):
    return config(*plugins, featureGates=[f"flowControl={gate}"], flowControl=section)


ERRORS = {
    "negative limit": (flow(maxBytes=-1), "flowControl.maxBytes: should be a quantity"),
    "repeated band": (flow(priorityBands=[{"priority": 1}] * 2), "already has priority 1"),
    "wrong kind": (
        flow("queue-scorer", defaultPriorityBand={"fairnessPolicyRef": "queue-scorer"}),
        "is a scorer, but a fairness",
    ),
    "undeclared": (flow(saturationDetector={"pluginRef": "concurrency-detector"}), "Declare it"),
    "inline": (config(saturationDetector={"queueDepthThreshold": 0}), "saturationDetector.queue"),
    "two indexes": (
        config(SCORER, PRECISE).rstrip() + f"\n- {{type: {PRECISE}, name: b}}",
        "cannot choose",
    ),
}


@pytest.mark.parametrize(("text", "message"), ERRORS.values(), ids=ERRORS)
def test_errors(text, message):
    with pytest.raises(ConfigError) as error:
        load_text(yaml.safe_dump(yaml.safe_load(text)))
    assert message in str(error.value)


WARNINGS = {
    "gate off": (flow(gate=False, maxRequests=5), "with its gate off"),
    "unused policy": (flow("token-fairness-policy"), "unless flow control is on and refers"),
    "eviction": (flow(enableEviction=True), "never taken back"),
    "unread index": (config(PRECISE, "prefix-cache-scorer"), "reads the estimate unless"),
}


@pytest.mark.parametrize(("text", "message"), WARNINGS.values(), ids=WARNINGS)
def test_warnings(text, message):
    assert message in str(*load_text(text).warnings)


def listed_types():
    page = (Path(__file__).parents[2] / "docs/reference/plugins.md").read_text()
    listed = {}
    for section in re.split(r"^#+ ", page, flags=re.MULTILINE):
        title, _, text = section.partition("\n")
        if status := {"Older types": "older", "Unsupported types": "no"}.get(title):
            listed |= dict.fromkeys(re.findall(r"^- `(.*)`", text, re.MULTILINE), status)
        elif re.fullmatch(r"[a-z0-9-]+", title) and "llm-d lacks this type." not in text:
            listed[title] = "yes"
    return listed


def test_the_docs_give_each_type_its_true_status():
    listed = listed_types()
    assert {name for name in listed if listed[name] == "no"} == catalog.LLM_D_ONLY
    assert {name for name in listed if listed[name] == "yes"} <= catalog.built_in().keys()
    assert {name for name in listed if listed[name] == "yes"} == catalog.SHARED_WITH_LLM_D
    upgraded = {*older.RENAMED_TYPES, SCORER, "pd-profile-handler"}
    assert {name for name in listed if listed[name] == "older"} == upgraded


def test_every_type_in_llm_d_s_files_is_in_the_docs(shared):
    files = shared.glob("llm-d-*configs/*.yaml")
    used = {
        entry["type"] for file in files for entry in yaml.safe_load(file.read_text())["plugins"]
    }
    assert used <= listed_types().keys()


@pytest.mark.parametrize(("parser", "sticks"), [("sglanghttp", True), ("openai", False)])
async def test_the_sglang_parser_routes_generate_requests_by_their_tokens(lab, parser, sticks):
    servers = [await lab.scripted() for _ in range(2)]
    text = config(
        f"{parser}-parser",
        "prefix-cache-affinity-filter",
        "round-robin-picker",
        requestHandler={"parsers": [{"pluginRef": f"{parser}-parser"}]},
    )
    router = await lab.router(*servers, config=text)
    body = {"input_ids": [*range(500)], "sampling_params": {"max_new_tokens": 2}}
    for _ in range(4):
        assert (await router.post(body, "/generate")).status == 200
    assert sorted(len(server.requests) for server in servers) == ([0, 4] if sticks else [2, 2])
