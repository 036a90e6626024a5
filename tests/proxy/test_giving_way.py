"""Background requests that are stopped for others, as their clients and servers see them."""

import asyncio
import json
from time import monotonic
from types import SimpleNamespace

import pytest

from tests.cluster.test_lost_store import mock_store
from tests.harness import STREAM_HEAD, chunk, post, reply, until
from tests.proxy import test_keep_alives as alive
from tests.proxy.test_continuation import CHAT, END, ENGINE, ROUTE, events
from tests.proxy.test_teams import teams  # noqa: F401
from tests.wire.reciter import QUESTION, Reciter, heard
from warmroute.front.giving_way import GivingWay
from warmroute.front.kept_streams import BLOCK_BYTES, MemoryBudget, ReplayBuffer

BATCH, URGENT = (b"authorization: Bearer %b-key\r\n" % name for name in (b"batch", b"chat"))
TEXT = {"prompt": QUESTION} | {name: CHAT[name] for name in CHAT if name != "messages"}
CACHE_TOKENS = 4096
METRICS = b"""vllm:num_requests_running 0
vllm:num_requests_waiting 0
vllm:kv_cache_usage_perc 0
vllm:cache_config_info{block_size="16",num_gpu_blocks="%d"} 1
""" % (CACHE_TOKENS // 16)
TOOL_CALL = b'data: {"choices":[{"index":0,"delta":{"tool_calls":[{"index":0}]}}]}\n\n'


class Scene:
    """A router whose servers stall after each of `stalls` in turn, and then answer in full."""

    def __init__(self, lab, teams_file):
        self._lab, self.teams_file = lab, teams_file
        self.asked, self.hang_ups, self.go_on = [], 0, asyncio.Event()

    async def start(
        self, *stalls, engine=ENGINE, answer=None, front="router", beside=(), **options
    ):
        """A stall is how many events to send first. None sends not even the head."""
        self._stalls, self._engine, self._answer = list(stalls), engine, answer or engine.stream
        self.server = await self._lab.scripted(self._script)
        self.server.pages["/metrics"] = reply(200, METRICS)
        start = getattr(self._lab, front)
        self.router = await start(self.server, *beside, teams_file=self.teams_file, **options)
        self.endpoint = self.router.endpoints[0]
        await until(lambda: all(each.metrics.engine for each in self.router.endpoints))
        return self.router

    def ask(self, body=CHAT, path=ROUTE, team=BATCH):
        return asyncio.create_task(self.router.raw(post(body, team, path.encode())))

    async def stalled(self, attempts=1, has_text=True):
        """The request's lifecycle, once the router has all that it will hear before the stall."""
        endpoint = self.endpoint
        await until(lambda: len(self.asked) == attempts and endpoint.legs)
        (leg,) = endpoint.legs
        await until(lambda: leg.first_token_at or not has_text)
        if rehearsals := endpoint.state.get(GivingWay):
            await asyncio.gather(*rehearsals.entries.values())
        return leg.flight

    def keep_out(self, is_closed=True):
        self.router.fleet.drain(self.endpoint, is_closed)

    async def record(self):
        await self.router.settled()
        memory = getattr(self.router.proxy, "replay_memory", None)
        assert not (memory and (memory.used or memory.pinned.used))
        assert not self.router.runtime.handler.budget.background.used
        await until(lambda: self.router.runtime.request_log.recent(1))
        return self.router.runtime.request_log.recent(1)[0]

    async def _script(self, request, reader, writer):
        fields = request.json
        if "/tokenize" in request.start and not hasattr(self._engine, "tokenize"):
            writer.write(reply(404))
            return
        if "/tokenize" in request.start:
            writer.write(reply(200, json.dumps(self._engine.tokenize(fields)).encode()))
            return
        if "min_tokens" in fields:
            writer.write(reply(400, self._engine.refusal(fields)))
            return
        self.asked.append(fields)
        whole = self._answer(fields)
        rest = STREAM_HEAD + chunk(whole) + END if fields.get("stream") else reply(200, whole)
        if self._stalls:
            if (count := self._stalls.pop(0)) is not None:
                writer.write(STREAM_HEAD + chunk(first := events(whole, count)))
                rest = chunk(whole[len(first) :]) + END
            if await self._is_hung_up_on(reader):
                self.hang_ups += 1
                return
        writer.write(rest)

    async def _is_hung_up_on(self, reader):
        ends = [asyncio.create_task(each) for each in (reader.read(), self.go_on.wait())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        for each in ends:
            each.cancel()
        await asyncio.wait(ends)
        return not self.go_on.is_set()


@pytest.fixture
def scene(lab, teams):  # noqa: F811
    batch = {"priority": -1, "shareCache": True, "tokensPerMinute": 10**9}
    return Scene(lab, teams(batch=batch, chat={"shareCache": True}))


def gives_way(lifecycle):
    return lifecycle.give_way(monotonic())


@pytest.mark.parametrize(("path", "body"), [(ROUTE, CHAT), (alive.TEXT, TEXT)])
async def test_a_stream_that_gives_way_again_and_again_is_the_same_stream(scene, path, body):
    router = await scene.start(4, None, 3, retries=0)
    answer = scene.ask(body, path)
    for attempts, has_text in enumerate((True, False, True), 1):
        assert gives_way(await scene.stalled(attempts, has_text))
    whole = heard(ENGINE.stream(body))
    assert heard((await answer).body) == whole
    record = await scene.record()
    assert scene.hang_ups == record["gave_way"] == 3
    assert not record["retries"] and "continuations" not in record
    for name in ("warmroute_retries_total", "warmroute_continuations_total"):
        assert not await router.metric(name)
    assert not scene.endpoint.health.faults
    used = await router.metric("warmroute_tokens_total", team="batch", kind="output")
    assert used == whole["usage"][0]["completion_tokens"]


@pytest.mark.parametrize("path", [alive.CHAT, alive.TEXT, alive.MESSAGES, alive.RESPONSES])
async def test_a_whole_reply_is_asked_for_again_and_charged_once(scene, path, monkeypatch):
    whole = {"choices": [{"text": "ab"}], "usage": {"input_tokens": 7, "output_tokens": 2}}
    router = await scene.start(None, answer=lambda _: json.dumps(whole).encode(), retries=0)
    charges, limits = [], router.runtime.dispatcher.team_limits
    monkeypatch.setattr(limits, "settle", lambda _, *used: charges.append(used[:2]))
    answer = scene.ask(alive.ASK | {"stream": False, "store": False}, path)
    assert gives_way(await scene.stalled(has_text=False))
    assert (await answer).json == whole
    assert (await scene.record())["gave_way"] == scene.hang_ups == 1
    assert scene.asked[0] == scene.asked[1] and charges == [(7, 2)]


@pytest.mark.parametrize("path", [alive.MESSAGES, alive.RESPONSES])
async def test_an_agents_stream_can_be_stopped_only_before_its_first_text(scene, path):
    first, rest = alive.answer(path)
    # Each of these events has a line more than a chat's.
    await scene.start(None, first.count(b"\n") // 2 + 1, answer=lambda _: first + b"\n" + rest)
    answer = scene.ask(alive.ASK | {"store": False}, path)
    assert gives_way(await scene.stalled(has_text=False))
    assert not gives_way(await scene.stalled(2))
    scene.go_on.set()
    assert (await answer).body == first + b"\n" + rest


async def test_the_opening_of_a_stream_that_is_repeated_is_not_sent_twice(scene):
    await scene.start(1)
    answer = scene.ask()
    lifecycle = await scene.stalled(has_text=False)
    (client,) = scene.router.proxy.connections
    await until(lambda: client.exchange._response._opening)
    assert gives_way(lifecycle)
    assert heard((await answer).body) == heard(ENGINE.stream(CHAT))


async def test_the_rest_of_a_stream_waits_for_an_engine_that_can_write_it(scene, lab):
    other = await lab.scripted()
    other.pages["/metrics"] = reply(200, b"sglang:num_running_reqs 0\n")
    router = await scene.start(4, beside=[other])
    router.fleet.drain(router.endpoints[1])
    answer = scene.ask()
    lifecycle = await scene.stalled()
    router.fleet.drain(router.endpoints[1], False)
    assert gives_way(lifecycle)
    assert lifecycle._candidates(monotonic()) == [scene.endpoint]
    assert heard((await answer).body) == heard(ENGINE.stream(CHAT))


async def test_a_request_at_one_router_stops_background_work_at_another(scene, lab):
    shared = {"store": (await mock_store(lab))[0], "store_keys": ("none",)}
    ours = await scene.start(4, None, **shared)
    theirs = await lab.router(scene.server, teams_file=scene.teams_file, **shared)
    await until(lambda: all(each.runtime._peers.sharing.peers for each in (ours, theirs)))
    answer = scene.ask()
    await scene.stalled()
    fills_the_cache = [{"role": "user", "content": "x" * 4 * CACHE_TOKENS}]
    urgent = theirs.raw(post(CHAT | {"messages": fills_the_cache}, URGENT, ROUTE.encode()))
    urgent = asyncio.create_task(urgent)
    await until(lambda: scene.hang_ups)
    scene.go_on.set()
    assert (await urgent).status == 200
    assert heard((await answer).body) == heard(ENGINE.stream(CHAT))
    assert (await scene.record())["gave_way"] == 1


INEXACT = {
    "stop strings": ({"stop": ["END"]}, {}),
    "a seed": ({"seed": 1}, {}),
    "tools": ({"tools": [{"type": "function", "function": {"name": "f"}}]}, {}),
    "a grammar": ({"response_format": {"type": "json_object"}}, {}),
    "a template that rewrites answers": ({}, {"engine": Reciter(preamble="<think> a </think>")}),
    "a server without /tokenize": ({}, {"engine": SimpleNamespace(stream=ENGINE.stream)}),
    "continuation switched off": ({}, {"continue_streams": False}),
    "no room to keep it": ({}, {"max_continuation_bytes": 2 * BLOCK_BYTES}),
}


@pytest.mark.parametrize(("fields", "options"), INEXACT.values(), ids=INEXACT)
async def test_a_stream_that_might_not_go_on_exactly_runs_to_its_end(scene, fields, options):
    await scene.start(4, **options)
    answer = scene.ask(CHAT | fields)
    assert not gives_way(await scene.stalled())
    scene.go_on.set()
    assert heard((await answer).body) == heard(scene._engine.stream(CHAT | fields))
    assert len(scene.asked) == 1


@pytest.mark.parametrize("last", [TOOL_CALL, alive.choice("c", delta={}, finish_reason="stop")])
async def test_a_tool_call_or_a_finished_answer_is_not_stopped(scene, last):
    await scene.start(5, answer=lambda fields: events(ENGINE.stream(fields), 4) + last)
    answer = scene.ask()
    assert not gives_way(await scene.stalled())
    answer.cancel()


@pytest.mark.parametrize("fields", [{"background": True}, {"tools": [{"type": "mcp"}]}])
async def test_work_with_effects_beyond_its_reply_is_never_repeated(lab, teams, fields):  # noqa: F811
    scene = Scene(lab, teams(batch={"priority": -1, "shareCache": True}))
    await scene.start(None, answer=lambda _: b"{}")
    answer = scene.ask({"model": "base", "input": "Hi"} | fields, alive.RESPONSES)
    assert not gives_way(await scene.stalled(has_text=False))
    answer.cancel()


async def test_a_stopped_stream_is_kept_alive_past_the_response_timeout(scene):
    router = await scene.start(4, keep_alive_interval=0.02, response_timeout=0.3)
    reader, writer = await router.connect()
    writer.write(post(CHAT, BATCH, ROUTE.encode()))
    lifecycle = await scene.stalled()
    scene.keep_out()
    assert gives_way(lifecycle)
    (client,) = router.proxy.connections
    client.exchange.tick(3600)
    client.exchange.tick(3600)
    await asyncio.wait_for(reader.readuntil(b": keep-alive\n\n"), 10)
    scene.keep_out(False)
    await asyncio.wait_for(reader.readuntil(b"data: [DONE]"), 10)
    assert (await scene.record())["outcome"] == "done"


async def test_a_client_that_leaves_while_it_waits_leaves_nothing_behind(scene):
    router = await scene.start(4)
    _, writer = await router.connect()
    writer.write(post(CHAT, BATCH, ROUTE.encode()))
    lifecycle = await scene.stalled()
    scene.keep_out()
    assert gives_way(lifecycle)
    writer.close()
    await until(lambda: lifecycle.over)
    assert (await scene.record())["outcome"] == "client_closed"
    assert not await router.metric("warmroute_continuations_total")


async def test_a_router_that_drains_finishes_what_gave_way_and_refuses_what_has_not_begun(
    scene, monkeypatch
):
    router = await scene.start(4, drain_timeout=0.02)
    begun = scene.ask()
    lifecycle, admission = await scene.stalled(), router.runtime.dispatcher.admission
    monkeypatch.setattr(admission.last_flow_control.policy, "has_room", lambda *_: False)
    assert gives_way(lifecycle)
    unbegun = scene.ask()
    await until(lambda: admission.waiting == 2)
    await router.proxy.drain(0)
    assert heard((await begun).body) == heard(ENGINE.stream(CHAT))
    assert (await unbegun).status == 503


async def test_waiting_background_bodies_leave_the_buffer_to_the_others(scene):
    router = await scene.start(max_buffered_bytes=8 * len(json.dumps(CHAT)))
    scene.keep_out()
    flood = [scene.ask() for _ in range(2)]
    await until(lambda: router.runtime.dispatcher.admission.waiting == 2)
    assert (await scene.ask()).status == 429
    assert router.runtime.handler.budget.has_room_to_pause("")
    scene.keep_out(False)
    assert [each.status for each in await asyncio.gather(*flood)] == [200, 200]
    await scene.record()


def test_another_team_cannot_take_the_room_of_a_stream_that_gave_way():
    memory = MemoryBudget(4 * BLOCK_BYTES + 16)
    stopped, running = (ReplayBuffer(memory, b"body", team="batch") for _ in range(2))
    stopped.pin()
    assert not running.can_be_pinned
    others = [ReplayBuffer(memory, b"body", team=str(number)) for number in range(8)]
    assert stopped.body() == b"body" and memory.used <= memory.capacity
    for each in (stopped, running, *others):
        each.release()
    assert not (memory.used or memory.pinned.used or memory.held)


async def test_behind_envoy_background_work_waits_but_is_never_stopped(scene):
    router = await scene.start(4, front="picker")
    scene.keep_out()
    answer = scene.ask()
    await until(lambda: router.runtime.dispatcher.admission.waiting)
    scene.keep_out(False)
    assert not gives_way(await scene.stalled())
    scene.go_on.set()
    assert heard((await answer).body) == heard(ENGINE.stream(CHAT))
