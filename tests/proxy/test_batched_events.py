"""With a relay interval, vLLM is asked for several tokens in each event."""

import json
from types import SimpleNamespace

import pytest

from tests.harness import STREAM_HEAD, chunk, reply, until
from tests.proxy import test_continuation as cuts
from tests.wire.reciter import heard
from warmroute.core import Usage
from warmroute.core.fleet import stalls
from warmroute.mock.replies import Chat
from warmroute.proxy import batched_events
from warmroute.wire import sse, transcript

ROUTE = "/v1/chat/completions"
CHAT = {"model": "base", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
TOKENS = 41
REASONING = b'data: {"choices":[{"delta":{"reasoning":"Hm"}}]}\n\n'


class Engine:
    """A vLLM whose tokens are 15 ms apart, as far as the router knows."""

    obeys, first_event, pauses_after = True, b"", None

    async def start(self, lab, metrics=b"vllm:num_requests_running 0\n"):
        self.server = await lab.scripted(self.answer)
        self.server.pages["/metrics"] = reply(body=metrics)
        self.router = await lab.router(self.server, relay_interval=0.05)
        (self.endpoint,) = self.router.endpoints
        await until(lambda: self.endpoint.metrics.engine)
        return self

    async def answer(self, request, reader, writer):
        size = request.json.get("stream_interval", 1) if self.obeys else 1
        chat, usage = Chat("id", "base", 0, True), Usage(1, TOKENS)
        events = [chat.tokens(range(at, min(at + size, TOKENS))) for at in range(1, TOKENS, size)]
        writer.write(STREAM_HEAD + chunk(chat.opening(usage) + self.first_event + chat.token(0)))
        await until(lambda: next(iter(self.endpoint.legs)).first_token_at)
        writer.write(chunk(b"".join(events[: self.pauses_after])))
        if self.pauses_after:
            await reader.read()
        writer.write(chunk(chat.closing(usage)) + chunk(b""))

    async def asked(self, **fields):
        """The interval in the request that the server got."""
        self.endpoint.health.token_seconds = 0.015
        assert (await self.router.post(CHAT | fields, ROUTE)).status == 200
        return self.server.requests[-1].json.get("stream_interval")


async def test_a_server_that_obeys_a_trial_is_asked_for_an_interval_of_tokens(lab):
    engine = await Engine().start(lab)
    assert [await engine.asked() for _ in range(3)] == [2, 4, 4]


async def test_a_server_that_ignores_it_is_not_asked_again_until_it_restarts(lab, monkeypatch):
    monkeypatch.setattr(batched_events, "TRIAL_EVERY_SECONDS", 0)
    engine = await Engine().start(lab)
    engine.obeys = False
    assert [await engine.asked() for _ in range(2)] == [2, None]
    engine.router.runtime.dispatcher.ledger.endpoint_reset(engine.endpoint)
    assert await engine.asked() == 2


@pytest.mark.parametrize(
    ("paces_ms", "asked"),
    [([15] * 40, 4), ([12, 18] * 20, 3), (range(10, 50), None)],
    ids=["one pace", "sized for the slower", "too unlike, and the fastest end first"],
)
async def test_batches_follow_how_alike_a_server_s_streams_are(lab, paces_ms, asked):
    engine = await Engine().start(lab)
    await engine.asked()
    progress = SimpleNamespace(events=100)
    leg = SimpleNamespace(
        endpoint=engine.endpoint, sent_at=0, first_token_at=1, output_tokens=100, progress=progress
    )
    health = engine.endpoint.health
    health.stream_token_seconds = 0.015
    for pace_ms in paces_ms:
        stalls.learn_wait(leg, 1 + 100 * pace_ms / 1000)
    assert await engine.asked() == asked


async def test_requests_that_batches_could_change_are_left_alone(lab):
    engine = await Engine().start(lab)
    await engine.asked()
    for fields in ({"tools": [{}]}, {"logprobs": True}, {"n": 2}, {"stream": False}):
        assert await engine.asked(**fields) is None, fields
    assert await engine.asked(stream_interval=7) == 7
    assert await engine.asked(tools=[], logprobs=False, n=1) == 4


async def test_a_server_that_parses_reasoning_is_not_asked(lab):
    engine = await Engine().start(lab)
    engine.first_event = REASONING
    await engine.asked(n=2)
    assert await engine.asked() is None


async def test_another_engine_is_not_asked(lab):
    engine = await Engine().start(lab, b"sglang:num_running_reqs 0\n")
    assert await engine.asked() is None


async def test_a_stream_that_is_left_early_counts_as_its_tokens(lab):
    engine = await Engine().start(lab)
    await engine.asked()
    engine.pauses_after, engine.endpoint.health.token_seconds = 5, 0.015
    async with engine.router.session.post(engine.router.url + ROUTE, json=CHAT) as response:
        (leg,) = engine.endpoint.legs
        for _ in range(2 + 5):
            await response.content.readuntil(b"\n\n")
        assert leg.read_interval == 0
        # The role's event, the first token, and five events of four tokens.
        assert leg.progress.events == 2 + 5 * 4
    await engine.router.settled()
    assert await engine.router.metric("warmroute_tokens_total", kind="output") == TOKENS + 22


async def test_a_batched_stream_that_is_cut_goes_on_elsewhere(lab, monkeypatch):
    kind, bodies = batched_events.BatchedEvents, []
    asked_for = kind.asked_for
    monkeypatch.setattr(
        batched_events.BatchedEvents,
        "asked_for",
        lambda *args: bodies.append(1) or asked_for(*args),
    )

    async def fail(stream, reader, writer):
        writer.write(STREAM_HEAD + chunk(cuts.events(stream, 5)))
        writer.close()

    router = await cuts.start(lab, fail, relay_interval=0.05)
    for endpoint in router.endpoints:
        endpoint.health.token_seconds = 0.015
    assert heard((await router.post(cuts.CHAT, cuts.ROUTE)).body) == cuts.WHOLE
    assert await cuts.outcomes(router) == ["continued"]
    assert len(bodies) == 1  # The rest is spliced on token by token.


@pytest.mark.parametrize("options", [None, {"include_usage": True}])
async def test_the_mock_s_text_and_usage_are_the_same_in_fewer_events(lab, options):
    (server,) = await lab.vllm(speed=100)
    router = await lab.router(server, relay_interval=0.2)
    await until(lambda: router.endpoints[0].metrics.engine)
    body = CHAT | {"model": server.model, "max_tokens": TOKENS, "stream_options": options}
    seen = []
    for _ in range(2):
        stream = (await router.post(body, ROUTE)).body
        events = [json.loads(data) for data in sse.payloads(stream) if data != b"[DONE]"]
        usage = [event["usage"]["completion_tokens"] for event in events if "usage" in event]
        seen.append((len(events), transcript.read(stream).text, usage))
    (events, *answer), (fewer_events, *same_answer) = seen
    assert (fewer_events, same_answer) == (events - 20, answer)
