import pytest

from warmroute.testing import Router, endpoint, request, scores


def lora(running="", waiting="", slots=2):
    return {"running_adapters": running, "waiting_adapters": waiting, "max_adapters": slots}


def each(field, **values):
    return {name: {field: value} for name, value in values.items()}


TIERS = {"runs": lora("xy"), "room": lora("y"), "waits": lora("y", "x"), "full": lora("yz")}

CASES = {  # type, parameters, endpoints, scores
    "queue": ("queue-scorer", {}, each("waiting", a=2, b=4, c=10), [1, 0.75, 0]),
    "equal queues": ("queue-scorer", {}, each("waiting", a=3, b=3), [1, 1]),
    "unknown is not idle": ("queue-scorer", {}, each("waiting", a=1, b=5, c=None), [1, 0, 0]),
    "nothing fresh": ("queue-scorer", {}, each("in_flight", a=0, b=4, c=2), [1, 0, 0.5]),
    "running": ("running-requests-size-scorer", {}, each("running", a=0, b=8, c=2), [1, 0, 0.75]),
    "kv": ("kv-cache-utilization-scorer", {}, each("kv_usage", a=0.2, b=1), [0.8, 0]),
    "unknown kv": (
        "kv-cache-utilization-scorer", {}, each("kv_usage", a=0, b=0.7, c=None), [1, 0.3, 0.3],
    ),
    "load aware": ("load-aware-scorer", {}, each("waiting", a=0, b=64, c=200), [0.5, 0.25, 0]),
    "load threshold": ("load-aware-scorer", {"threshold": 10}, each("waiting", a=5), [0.25]),
    "load threshold 0": ("load-aware-scorer", {"threshold": 0}, each("waiting", a=64), [0.25]),
    "active": ("active-request-scorer", {}, each("in_flight", a=0, b=1, c=4), [1, 0.75, 0]),
    "equally busy": ("active-request-scorer", {}, each("in_flight", a=2, b=2), [0, 0]),
    "active, tuned": (
        "active-request-scorer", {"idleThreshold": 1, "maxBusyScore": 0.5},
        each("in_flight", a=1, b=2, c=4), [1, 0.25, 0],
    ),
    "lora tiers": ("lora-affinity-scorer", {}, TIERS, [1, 0.8, 0.6, 0]),
    "lora tiers, tuned": (
        "lora-affinity-scorer",
        {"runningScore": 0.9, "freeSlotScore": 0.5, "waitingScore": 0.7, "fullScore": 0.1},
        TIERS, [0.9, 0.5, 0.7, 0.1],
    ),
    "an adapter counts once": ("lora-affinity-scorer", {}, {"a": lora("y", "y")}, [0.8]),
    "no lora metrics": ("lora-affinity-scorer", {}, {"a": {}}, [0]),
}  # fmt: skip


@pytest.mark.parametrize(("kind", "parameters", "fleet", "want"), CASES.values(), ids=CASES)
def test_formula(kind, parameters, fleet, want):
    endpoints = [endpoint(name, **state) for name, state in fleet.items()]
    given = scores(kind, parameters, endpoints, request(model="x"))
    assert given == pytest.approx(dict(zip(fleet, want, strict=True)))


def first_scores(call):
    return call.record["profiles"]["default"]["scorers"][0]["scores"]


def test_an_idle_adapter_is_remembered_until_others_take_its_slot():
    plugins = [{"type": "lora-affinity-scorer", "parameters": {"rememberPlacements": True}}]
    router = Router(plugins, [endpoint("a", adapters="xyz", max_adapters=2)])
    given = [first_scores(router.send(request(model=m)).finish())["a"] for m in "xxyxzyz"]
    assert given == [0.8, 1, 0.8, 1, 0.8, 0.8, 1]


@pytest.mark.parametrize(
    ("load", "during", "after_first_token"),
    [
        ({}, 0.8, 0.9),
        ({"addEstimatedOutputTokens": True}, 0.5, 0.5),
        ({"addEstimatedOutputTokens": True, "maxEstimatedOutputTokens": 50}, 0.7, 0.7),
    ],
)
def test_token_load(load, during, after_first_token):
    plugins = [
        {"type": "token-load-scorer", "parameters": {"queueThresholdTokens": 1000}},
        {"type": "inflight-load-producer", "parameters": load},
    ]
    router = Router(plugins, [endpoint("a")])
    first = router.send("x" * 400)
    assert first_scores(router.send("y" * 400).finish())["a"] == pytest.approx(during)
    first.first_token()
    assert first_scores(router.send("y" * 400))["a"] == pytest.approx(after_first_token)


def test_token_load_leaves_out_cached_tokens():
    load = {"type": "token-load-scorer", "parameters": {"queueThresholdTokens": 1280}}
    router = Router(
        [load, {"type": "approx-prefix-cache-producer"}], [endpoint("a"), endpoint("b")]
    )
    warm = router.send("x" * 256).finish().endpoint
    given = first_scores(router.send("x" * 512))
    assert given.pop(warm) == 0.95 and list(given.values()) == [0.9]


def test_no_hit_lru_deals_cold_prompts_in_turn_and_leaves_warm_ones_alone():
    router = Router([{"type": "no-hit-lru-scorer"}], [endpoint(name) for name in "abc"])
    assert [router.send(str(n)).endpoint for n in range(4)] == ["a", "b", "c", "a"]
    assert first_scores(router.send("0")) == {"a": 0.5, "b": 0.5, "c": 0.5}
    assert first_scores(router.send("new")) == {"b": 1, "c": 0.5, "a": 0}


@pytest.mark.parametrize("kind", ["session-affinity-scorer", "session-affinity-filter"])
def test_a_session_token_leads_back(kind):
    router = Router([{"type": kind}], [endpoint(name) for name in "abcdef"])
    first = router.send().finish()
    assert {router.send(request(headers=first.headers)).endpoint for _ in range(9)} == {
        first.endpoint
    }
    bad = {"x-session-token": "%%%"}
    assert len({router.send(request(headers=bad)).endpoint for _ in range(20)}) > 1


def test_a_session_id_is_pinned_until_its_server_goes_or_it_expires():
    plugins = [{"type": "session-affinity-scorer", "parameters": {"strategy": "session_id"}}]
    router = Router(plugins, [endpoint(name) for name in "abcdef"])

    def send():
        return router.send(request(headers={"X-Session-Id": "s"}))

    (pinned,) = {send().endpoint for _ in range(9)}
    router.fleet.remove(router.fleet.endpoints[f"default/{pinned}"])
    assert len({send().endpoint for _ in range(9)}) == 1
    router.now += 301
    assert not any(first_scores(send()).values())
