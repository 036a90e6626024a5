"""Which requests count as on target, and what is counted for each server."""

import pytest

from tests.harness import PROMPT, answers, config, hang, post, reply, until
from warmroute.core import Refusal, Usage
from warmroute.testing import Router, endpoint, request

# A first token within 1 s, and 0.1 s for each of the ten that follow. Numbers are seconds.
LIVES = {
    "a stream in time": (True, [0.9, "token", 0.9, "end"], "met"),
    "a late first token": (True, [1.1, "token", 0.1, "end"], "missed"),
    "a slow stream": (True, [0.1, "token", 1.1, "end"], "missed"),
    "a whole reply that may have been in time": (False, [1.9, "end"], "met"),
    "a whole reply that cannot have been": (False, [2.1, "end"], "missed"),
    "the client leaves early": (True, [0.9, "leave"], None),
    "the client leaves a good stream": (True, [0.9, "token", 0.01, "leave"], None),
    "the client gives up waiting": (True, [1.1, "leave"], "missed"),
    "the client gives up on a whole reply": (False, [30, "leave"], "missed"),
    "the client gives up on a stalled stream": (True, [0.1, "token", 30, "leave"], "missed"),
    "open and in time": (True, [0.9], None),
    "stuck": (True, [1.1], "missed"),
    "stuck in a stream": (True, [0.1, "token", 1.1], "missed"),
    "a whole reply that is not yet due": (False, [1.9], None),
}


@pytest.mark.parametrize(("stream", "steps", "want"), LIVES.values(), ids=LIVES)
def test_a_request_is_judged_by_what_can_be_known(stream, steps, want):
    router = Router(config("random-picker"), [endpoint("a")], now=5)
    call = router.send(request(stream=stream, ttft_target=1, tpot_target=0.1, max_output_tokens=11))
    for step in steps:
        if step == "token":
            call.first_token()
        elif step == "end":
            call.finish(Usage(1, 11))
        elif step == "leave":
            call.flight.cancel(router.now)
            call.flight.error = "client_closed"
        else:
            router.advance(step)
    assert call.flight.result(router.now).verdict == want


def test_only_a_refusal_that_is_not_for_overload_blames_the_client():
    assert Refusal(429, "rate_limit_exceeded", "").blames_client
    assert not Refusal(429, "saturated", "", "rejected-saturated").blames_client
    assert not Refusal(503, "no_endpoints", "").blames_client


async def counts(router):
    return [await router.metric("warmroute_targets_total", outcome=o) for o in ("met", "missed")]


async def test_good_replies_are_on_target_and_a_client_s_mistakes_do_not_count(lab):
    router = await lab.router(*await lab.vllm(2), ttft_target_ms=60_000, tpot_target_ms=10_000)
    for change in ({}, {"stream": True}, {"model": "mistyped"}, {"max_tokens": 0}):
        await router.post(PROMPT | change)
    await router.raw(post(b"{not json"))
    assert await counts(router) == [2, 0]
    assert await router.metric("warmroute_endpoint_failures_total") == 0
    assert await router.metric("warmroute_endpoint_latency_seconds_count") == 2


@pytest.mark.parametrize("status", [429, 500])
async def test_a_server_s_failure_is_a_miss_and_is_counted_against_it(lab, status):
    router = await lab.router(await lab.scripted(answers(reply(status))), ttft_target_ms=60_000)
    await router.post()
    assert await counts(router) == [0, 1]
    for name in ("requests", "failures"):
        labels = {"model_server_endpoint": router.endpoints[0].name}
        assert await router.metric(f"warmroute_endpoint_{name}_total", **labels) == 1


async def test_a_refusal_for_overload_is_a_miss(lab):
    full = config(("concurrency-detector", {"maxConcurrency": 1}), "random-picker")
    router = await lab.router(
        server := await lab.scripted(hang), config=full, ttft_target_ms=60_000
    )
    _, writer = await router.connect()
    writer.write(post())
    await until(lambda: server.open_requests)
    assert (await router.post()).status == 429
    assert await counts(router) == [0, 1]


async def test_a_stuck_request_is_a_miss_before_it_ends_and_only_once(lab):
    router = await lab.router(server := await lab.scripted(hang), ttft_target_ms=0.001)
    _, writer = await router.connect()
    writer.write(post(PROMPT | {"stream": True}))
    await until(lambda: server.open_requests)
    assert await counts(router) == [0, 1]
    writer.transport.abort()
    await router.settled()
    assert await counts(router) == [0, 1]
