import json

import pytest

from tests.harness import HEAD
from warmroute.config import ConfigError, load_text
from warmroute.config.loader import preset_text
from warmroute.core import Media, Request
from warmroute.testing import Router, endpoint, request

LONG = "x" * 8192
PICTURE = [[b"x" * 8192, Media("image", b"12345678")]]


def placed(name, role, **places):
    labels = {f"topology.kubernetes.io/{level}": place for level, place in places.items()}
    if host := places.get("host"):
        labels["kubernetes.io/hostname"] = host
    return endpoint(name, labels=labels | {"llm-d.ai/role": role}, kv_usage=0)


def roles():
    return [placed("e", "encode"), placed("p", "prefill"), placed("d", "decode")]


def plan(call):
    """Who worked on it, in order."""
    return " ".join(leg.endpoint.name for leg in call.finish().legs)


def config(handler, parameters, *more):
    stages = ("encode", "prefill", "decode")
    plugins = [{"type": handler, "parameters": parameters}, *more]
    plugins += [{"type": f"{stage}-filter"} for stage in stages]
    profiles = [{"name": stage, "plugins": [{"pluginRef": f"{stage}-filter"}]} for stage in stages]
    return f"{HEAD}plugins: {json.dumps(plugins)}\nschedulingProfiles: {json.dumps(profiles)}"


def prefix(**parameters):
    return {"type": "prefix-based-pd-decider", "parameters": parameters}


DISAGG, PD = "disagg-profile-handler", "pd-profile-handler"
BY_PREFIX = {"deciders": {"prefill": "prefix-based-pd-decider"}}
FIRST = {"stageOrder": "Prefill_First"}
PLANS = {  # config, then the plans for a short prompt, a long one, and the long one again
    "no decider": (config(DISAGG, {}), ["d", "d", "d"]),
    "by prefix": (config(DISAGG, BY_PREFIX, prefix(nonCachedTokens=16)), ["d", "p d", "d"]),
    "0 is never": (config(DISAGG, BY_PREFIX, prefix()), ["d", "d", "d"]),
    "prompt floor": (
        config(DISAGG, BY_PREFIX, prefix(nonCachedTokens=1, promptTokens=3000)), ["d", "d", "d"],
    ),
    "prefill first": (config(DISAGG, FIRST), ["p d", "p d", "p d"]),
    "prefill first, with a decider": (
        config(DISAGG, FIRST | BY_PREFIX, prefix(nonCachedTokens=16)), ["d", "p d", "d"],
    ),
    "flat form": (
        config(DISAGG, {"deciderPluginName": prefix()["type"]}, prefix(nonCachedTokens=16)),
        ["d", "p d", "d"],
    ),
    "pd handler": (
        config(PD, {}, prefix(nonCachedTokens=16), {"type": "prefill-header-handler"}),
        ["d", "p d", "d"],
    ),
    "old threshold in bytes": (config(PD, {"threshold": 100}), ["d", "p d", "d"]),
    "old threshold 0 is always": (config(PD, {"threshold": 0}), ["p d", "p d", "p d"]),
}  # fmt: skip


@pytest.mark.parametrize(("text", "want"), PLANS.values(), ids=PLANS)
def test_when_a_request_is_split(text, want):
    router = Router(text, roles())
    assert [plan(router.send(prompt)) for prompt in ("Hi", LONG, LONG)] == want


@pytest.mark.parametrize(
    ("order", "picked"),
    [
        ("decode-first", ["decode", "encode", "prefill"]),
        ("prefill", ["prefill", "encode", "decode"]),
    ],
)
def test_the_order_of_picking_never_changes_the_order_of_execution(order, picked):
    deciders = {"prefill": "always-disagg-pd-decider", "encode": "always-disagg-multimodal-decider"}
    text = config(
        DISAGG,
        {"stageOrder": order, "deciders": deciders},
        *({"type": t} for t in deciders.values()),
    )
    call = Router(text, roles()).send(Request(prompts=PICTURE))
    assert (list(call.record["profiles"]), plan(call)) == (picked, "e p d")
    assert plan(Router(text, roles()).send(LONG)) == "p d"
    assert plan(Router(text, roles()[2:]).send(Request(prompts=PICTURE))) == "d"
    assert plan(Router(text, [placed("b", "both")]).send(LONG)) == "b"
    assert Router(text, roles()[:2]).send(LONG).refusal.status == 429


def test_prefill_first_follows_the_cache_across_racks_and_holds_decode_to_its_rack():
    fleet = [
        placed(role[0] + rack, role, rack=rack) for role in ("prefill", "decode") for rack in "12"
    ]
    router = Router(preset_text("pd-prefill-first"), fleet)
    first = plan(router.send(LONG))
    assert first in ("p1 d1", "p2 d2")
    assert {plan(router.send(LONG + str(n) * 8192)) for n in range(9)} == {first}


def test_topology_scores_and_filter():
    near = {"host": "h", "rack": "r", "zone": "z", "region": "g"}
    fleet = [placed(level, "prefill", **{level: place}) for level, place in near.items()]
    fleet += [placed("far", "prefill", rack="other"), placed("d", "decode", **near)]
    record = Router(preset_text("pd-decode-first"), fleet).send(LONG).record
    want = {"host": 1, "rack": 0.2, "zone": 0.05, "region": 0.02, "far": 0}
    assert record["profiles"]["prefill"]["scorers"][-1]["scores"] == want
    text = preset_text("pd-decode-first").replace(
        "topology-affinity-scorer", "topology-affinity-filter"
    )
    text = text.replace(
        "type: topology-affinity-filter",
        "{type: topology-affinity-filter, parameters: {minAffinity: rack}}",
    )
    for prefillers, kept in ((fleet[:5], ["host", "rack"]), (fleet[3:5], ["region", "far"])):
        record = Router(text, [*prefillers, fleet[5]]).send(LONG).record
        assert list(record["profiles"]["prefill"]["totals"]) == kept


def test_the_header_handler():
    router = Router(config("header-profile-handler", {}), roles())
    assert plan(router.send(request(headers={"epp-profile": "prefill"}))) == "p"
    assert plan(router.send()) == "d"
    assert router.send(request(headers={"EPP-Profile": "?"})).refusal.status == 429


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"profiles": {"decode": "x"}}, 'no profile named "x"'),
        ({"deciders": {"prefill": "decode-filter"}}, "cannot use"),
        ({"decodeProfile": "decode", "deciders": {}}, "cannot be mixed"),
        ({"stageOrder": "encode"}, "stageOrder"),
    ],
)
def test_bad_handlers(parameters, message):
    with pytest.raises(ConfigError, match=message):
        load_text(config(DISAGG, parameters))


FILES = {  # plans for a short prompt, a long one, and another with a picture
    "pd-epp-config": ["d", "p d", "p d"],
    "pd-topology-epp-config": ["d", "p d", "p d"],
    "sim-pd-epp-config": ["d", "p d", "p d"],
    "sim-e-pd-epp-config": ["d", "d", "e d"],
    "sim-e-p-d-epp-config": ["d", "p d", "e p d"],
    "dp-epp-config": ["d", "d", "d"],
}


@pytest.mark.parametrize(("name", "want"), FILES.items())
def test_llm_d_s_own_files(shared, name, want):
    router = Router((shared / "llm-d-configs" / f"{name}.yaml").read_text(), roles())
    assert [plan(router.send(each)) for each in ("Hi", LONG, Request(prompts=PICTURE))] == want


def test_llm_d_s_topology_file_keeps_the_prefill_on_the_decode_s_host(shared):
    text = (shared / "llm-d-configs/pd-topology-epp-config.yaml").read_text()
    fleet = [
        placed(role[0] + host, role, host=host) for role in ("prefill", "decode") for host in "12"
    ]
    router = Router(text, fleet)
    assert {plan(router.send(f"{n} " * 500)) for n in range(20)} == {"p1 d1", "p2 d2"}


def test_the_default_policy_chooses_the_pair_itself():
    fleet = [
        placed(role[0] + rack, role, rack=rack) for role in ("prefill", "decode") for rack in "12"
    ]
    router = Router(preset_text("default"), [*fleet, placed("e", "encode")])
    for n in range(40):
        router.send(request(f"busy {n}", stream=True, tpot_target=0.03)).first_token()
    long = [request(f"{n} " * 20_000, tpot_target=0.03) for n in range(9)]
    assert {plan(router.send(each)) for each in long} <= {"p1 d1", "p2 d2"}
    assert plan(router.send("0 " * 20_000)) in ("d1", "d2")
    assert plan(router.send(Request(prompts=PICTURE))).startswith("e ")
