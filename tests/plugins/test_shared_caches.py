"""The media cache, pulls from a peer's cache, and bursts of one prompt."""

from collections import Counter

import pytest

from tests.harness import PROMPT, config
from tests.plugins.test_precise import PRECISE, Rig
from warmroute.config import ConfigError, load_text
from warmroute.core import Media, Request
from warmroute.testing import Router, endpoint, request

SOURCE_HEADER = "x-kv-cache-source-host-port"


def with_images(names):
    return Request(model="base", prompts=[[b"See", *(Media("image", n.encode()) for n in names)]])


def media_router(**parameters):
    text = config(("mm-embeddings-cache-producer", parameters), "mm-embeddings-cache-scorer")
    return Router(text, [endpoint("a")])


def media_score(router, names):
    return router.send(with_images(names)).finish().record["profiles"]["default"]["totals"]["a"]


def test_the_media_score_is_the_share_of_distinct_items_held():
    router = media_router()
    assert [media_score(router, names) for names in ("xy", "xxxz", "yz", "")] == [0, 0.5, 1, 0]


@pytest.mark.parametrize("key", ["cacheSizeInMBPerServer", "cacheSizeInMB"])
def test_the_least_recently_used_media_item_goes(key):
    router = media_router(**{key: 4})
    assert [media_score(router, name) for name in "xyxzxy"] == [0, 0, 1, 0, 1, 0]


def test_media_is_forgotten_after_a_rejection_or_a_restart():
    router = media_router()
    call = router.send(with_images("x"))
    call.flight.respond(400, 0)
    call.flight.finish(400, 0)
    assert [media_score(router, "x"), media_score(router, "x")] == [0, 1]
    router.dispatcher.ledger.endpoint_reset(*router.fleet.healthy)
    assert media_score(router, "x") == 0


def pulls(stored, **parameters):
    """The source that is named for a request to server a."""
    rig = Rig(("p2p-source-producer", {"prefixMatchInfoProducerName": PRECISE, **parameters}))
    for name, tokens, tier in stored:
        rig.store(name, tokens, tier=tier)
    rig.router.dispatcher.scheduler.profiles["default"].picker.pick = lambda *_: [rig.servers["a"]]
    source = rig.send().legs[-1].cycle.kv_source
    return source and source.name


PULLS = {
    "a peer has more in CPU memory": ([("b", 256, "cpu"), ("a", 128, "gpu")], {}, "b"),
    "GPU blocks cannot be pulled": ([("b", 256, "gpu")], {}, None),
    "it has as much itself": ([("b", 256, "cpu"), ("a", 256, "gpu")], {}, None),
    "it is the holder": ([("a", 256, "cpu")], {}, None),
    "the lead is just enough": ([("b", 128, "cpu")], {"minCachedTokenDelta": 128}, "b"),
    "the lead is too small": ([("b", 128, "cpu")], {"minCachedTokenDelta": 129}, None),
}


@pytest.mark.parametrize(("stored", "parameters", "want"), PULLS.values(), ids=PULLS)
def test_a_source_is_named_only_if_a_pull_would_help(stored, parameters, want):
    assert pulls(stored, **parameters) == want


def test_pulls_spread_over_near_ties_by_queue():
    fleet = [endpoint(name, waiting=n) for name, n in {"a": 0, "b": 3, "far": 0, "new": 0}.items()]
    router = Router(config("p2p-source-producer"), fleet)

    def send(name, blocks):
        sent = request("x" * 256 * blocks)
        picker = router.dispatcher.scheduler.profiles["default"].picker
        picker.pick = lambda *_: [e for e in fleet if e.name == name]
        return router.send(sent)

    for name, blocks in (("a", 8), ("b", 7), ("far", 6)):
        send(name, blocks).finish()
    sources = Counter()
    for _ in range(200):
        sources[send("new", 8).finish().legs[-1].cycle.kv_source.name] += 1
        router.dispatcher.ledger.endpoint_reset(fleet[-1])
    assert sources.keys() == {"a", "b"}
    assert sources["a"] == pytest.approx(160, abs=20)


@pytest.mark.parametrize("front", ["router", "picker"])
async def test_the_source_header_reaches_the_sidecar(lab, front):
    servers = [await lab.scripted() for _ in range(2)]
    options = {"connector": "sidecar"} if front == "router" else {}
    text = config("p2p-source-producer", "round-robin-picker")
    router = await getattr(lab, front)(*servers, config=text, **options)
    body = PROMPT | {"prompt": "x" * 999}
    assert (await router.post(body, headers={SOURCE_HEADER: "127.0.0.1:1"})).status == 200
    first, second = sorted(servers, key=lambda server: not server.requests)
    assert (await router.post(body)).status == 200
    assert SOURCE_HEADER not in first.requests[0].headers
    assert second.requests[0].headers[SOURCE_HEADER] == f"127.0.0.1:{first.port}"


BURST = "burst-prefix-cache-producer"


def burst_router(**parameters):
    scorer = "prefix-cache-scorer", {"prefixMatchInfoProducerName": BURST}
    return Router(config((BURST, parameters), scorer), map(endpoint, "abcd"))


def homes(prompts, **parameters):
    """The server that each prompt is steered to, or None."""
    router = burst_router(**parameters)
    calls = [router.send(prompt) for prompt in prompts]
    router.advance(0.1)
    totals = (call.record["profiles"]["default"]["totals"] for call in calls)
    return ["".join(name for name in each if each[name]) or None for each in totals]


def test_a_burst_waits_for_one_window_only():
    router = burst_router(windowDurationMs=50, maxBatchSize=2)
    first = router.send("x")
    router.advance(0.04)
    second, over_the_limit = router.send("x"), router.send("x")
    assert (first.held, second.held, over_the_limit.held) == (True, True, False)
    router.advance(0.011)
    assert first.endpoint == second.endpoint
    assert router.send("x").held


def test_samples_of_one_prompt_go_together_and_prompts_spread():
    assert homes("xyxyxz") == ["a", "b", "a", "b", "a", None]
    assert homes("xxxxx", maxPerReplica=2) == ["a", "a", "b", "b", "c"]


def test_prompts_with_a_shared_start_go_together_up_to_a_fair_share():
    prompts = [start * 512 + end for start in "xy" for end in "1234"]
    assert homes(prompts) == [None] * 8
    assert homes(prompts, minColocateBlocks=3) == [None] * 8
    assert homes(prompts, minColocateBlocks=2) == [*"aabbccdd"]


def test_balancing_by_tokens_leaves_a_long_prompt_alone():
    prompts = ["x" * 9999, *"12345"] * 2
    assert homes(prompts).count("a") == 4
    assert homes(prompts, balanceBy="tokens").count("a") == 2


def test_a_burst_limit_of_zero_is_refused():
    with pytest.raises(ConfigError, match="must be -1 or above 0"):
        load_text(config((BURST, {"maxPerReplica": 0})))
