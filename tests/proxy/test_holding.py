"""The queue, on the real clock."""

import asyncio

from tests.harness import HEAD, PROMPT, post, until
from warmroute.core import Hold, Plugin
from warmroute.core.admission import admission

CONFIG = HEAD + "plugins: [{type: test-hold-for-target}]"


class HoldForTarget(Plugin, type="test-hold-for-target"):
    def on_picked(self, cycle):
        cycle.hold = Hold(cycle.request.arrived_at + cycle.request.ttft_target)


async def test_a_held_request_leaves_when_due_and_headers_replace_the_flag(lab):
    server = await lab.scripted()
    router = await lab.router(server, config=CONFIG, ttft_target_ms=60_000, drain_timeout=0.1)
    slow = asyncio.create_task(router.post())
    await until(lambda: router.runtime.dispatcher.admission.waiting)
    for header in ("x-llm-d-slo-ttft-ms", "x-slo-ttft-ms"):
        assert (await router.post(headers={header: "20.5"})).status == 200
        assert header not in server.requests[-1].headers
    assert len(server.requests) == 2
    assert (await router.post(headers={"x-llm-d-slo-tpot-ms": "soon"})).status == 400
    await router.proxy.drain(delay=0)
    assert (await slow).status == 200


async def test_a_client_that_leaves_while_held_is_never_sent(lab):
    server = await lab.scripted()
    router = await lab.router(server, config=CONFIG, ttft_target_ms=60_000)
    _, writer = await router.connect()
    writer.write(post())
    await until(lambda: router.runtime.dispatcher.admission.waiting)
    writer.close()
    await until(lambda: not router.runtime.dispatcher.admission.waiting)
    router.runtime.dispatcher.admission.timers.close(0)
    assert router.in_flight == [0]
    await router.settled()


async def test_a_full_queue_sends_at_once(lab, monkeypatch):
    monkeypatch.setattr(admission, "MAX_HELD", 0)
    router = await lab.router(await lab.scripted(), config=CONFIG, ttft_target_ms=600_000)
    assert (await asyncio.wait_for(router.post(), 10)).status == 200


async def test_the_default_policy_s_self_check_is_exported(lab):
    router = await lab.router(*await lab.vllm())
    await router.post(PROMPT | {"stream": True})
    assert await router.metric("warmroute_policy_mode") == 1
