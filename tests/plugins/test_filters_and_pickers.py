from collections import Counter

import pytest

from warmroute.testing import Router, endpoint, kept, request

ROLES = ["encode", "prefill", "decode", "both", "prefill-decode", "encode-prefill", None]


@pytest.mark.parametrize(
    ("kind", "want"),
    [
        ("decode-filter", ["decode", "both", "prefill-decode", "None"]),
        ("prefill-filter", ["prefill", "both", "prefill-decode", "encode-prefill"]),
        ("encode-filter", ["encode", "encode-prefill"]),
    ],
)
def test_roles(kind, want):
    fleet = [endpoint(str(r), labels={"llm-d.ai/role": r} if r else {}) for r in ROLES]
    assert kept(kind, {}, fleet) == want


def expression(operator, *values):
    return {"matchExpressions": [{"key": "gpu", "operator": operator, "values": values}]}


LABELS = {
    "empty": ("label-selector-filter", {}, "abn"),
    "labels": ("label-selector-filter", {"matchLabels": {"gpu": "a"}}, "a"),
    "in": ("label-selector-filter", expression("In", "a", "z"), "a"),
    "not in": ("label-selector-filter", expression("NotIn", "a"), "bn"),
    "exists": ("label-selector-filter", expression("Exists"), "ab"),
    "absent": ("by-label-selector", expression("DoesNotExist"), "n"),
    "no fallback": ("by-label", {"label": "gpu", "validValues": ["z"]}, ""),
    "or none": ("by-label", {"label": "gpu", "validValues": ["b"], "allowsNoLabel": True}, "bn"),
}


@pytest.mark.parametrize(("kind", "parameters", "want"), LABELS.values(), ids=LABELS)
def test_labels(kind, parameters, want):
    fleet = [endpoint("a", labels={"gpu": "a"}), endpoint("b", labels={"gpu": "b"}), endpoint("n")]
    assert kept(kind, parameters, fleet) == list(want)


def shares(plugins, fleet, what="", draws=4000):
    router = Router(plugins, fleet)
    counts = Counter(router.send(what).finish().endpoint for _ in range(draws))
    return pytest.approx({name: count / draws for name, count in counts.items()}, abs=0.03)


def test_the_lora_filter_strays_as_often_as_it_is_told():
    fleet = [
        endpoint("has", waiting_adapters="x", max_adapters=2),
        endpoint("room", running_adapters="y", waiting_adapters="y", max_adapters=2),
        endpoint("full", running_adapters="yz", max_adapters=2),
    ]
    plugins = [{"type": "lora-affinity-filter", "parameters": {"threshold": 0.75}}]
    assert shares(plugins, fleet, request(model="x")) == {"has": 0.75, "room": 0.25}
    assert kept("lora-affinity-filter", {}, fleet[2:], request(model="x")) == []


PICKS = {
    "max-score-picker": {"a": 0.5, "b": 0.5},
    "random-picker": dict.fromkeys("abcd", 0.25),
    "round-robin-picker": dict.fromkeys("abcd", 0.25),
    "weighted-random-picker": {"a": 0.4, "b": 0.4, "c": 0.2},
}


@pytest.mark.parametrize(("picker", "want"), PICKS.items())
def test_pickers(picker, want):
    fleet = [endpoint(n, kv_usage=u) for n, u in {"a": 0, "b": 0, "c": 0.5, "d": 1}.items()]
    assert shares([{"type": "kv-cache-utilization-scorer"}, {"type": picker}], fleet) == want


@pytest.mark.parametrize("picker", ["max-score-picker", "weighted-random-picker"])
def test_several_picks_come_best_first(picker):
    fleet = [endpoint("bad", kv_usage=1), endpoint("good", kv_usage=0)]
    plugins = [
        {"type": "kv-cache-utilization-scorer"},
        {"type": picker, "parameters": {"maxNumOfEndpoints": 5}},
    ]
    assert Router(plugins, fleet).send().record["profiles"]["default"]["picks"] == ["good", "bad"]


AFFINITY = {  # parameters, the second prompt, whether only the warm server is kept
    "sticky": ({}, "x" * 2304, True),
    "too little cached": ({}, "x" * 1024 + "y" * 1024, False),
    "threshold 0": ({"affinityThreshold": 0}, "x" * 2048, False),
    "exploring": ({"explorationProbability": 1}, "x" * 2048, False),
    "too far behind": ({"maxTTFTPenaltyMs": 30}, "x" * 2048, False),
    "a little behind": ({"maxTTFTPenaltyMs": 35}, "x" * 2048, True),
    "never too far": ({"maxTTFTPenaltyMs": 0, "peakPrefillThroughput": 1}, "x" * 2048, True),
}


@pytest.mark.parametrize(("parameters", "prompt", "sticks"), AFFINITY.values(), ids=AFFINITY)
def test_prefix_affinity(parameters, prompt, sticks):
    plugins = [{"type": "prefix-cache-affinity-filter", "parameters": parameters}]
    router = Router(plugins, [endpoint("a"), endpoint("b")])
    warm = router.send("x" * 2048).endpoint  # 512 tokens in flight: 32 ms
    survivors = list(router.send(prompt).record["profiles"]["default"]["totals"])
    assert survivors == ([warm] if sticks else ["a", "b"])
