"""A silent stream gets keep-alives that its client counts as life, and that break no client."""

import asyncio
import json

import anthropic
import openai
import pytest

from tests.harness import HEAD, STREAM_HEAD, TOKEN, answers, chunk, config, post, reply, until
from warmroute.core import Hold, Plugin
from warmroute.wire import sse

# OpenAI's library marks completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

INTERVAL = 0.05
PAUSING = HEAD + "plugins: [{type: test-pause-first-try}]"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
ASK = {"model": "base", "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
END = b"0\r\n\r\n"
JSON = b"content-type: application/json\r\n"
TOO_LONG = "This model's maximum context length is 8 tokens."


class PauseFirstTry(Plugin, type="test-pause-first-try"):
    def on_picked(self, cycle):
        if cycle.first:
            cycle.hold = Hold(cycle.now + cycle.request.max_pause_seconds, "paused")


def typed(kind, **fields):
    return b"event: %b\n" % kind.encode() + sse.event(json.dumps({"type": kind, **fields}).encode())


def choice(kind, **fields):
    event = {"id": "c", "object": kind, "choices": [{"index": 0, **fields}]}
    return sse.event(json.dumps(event).encode())


def answer(path):
    """The events of "ab": up to its first token, and the rest."""
    if path == CHAT:
        kind = "chat.completion.chunk"
        first = choice(kind, delta={"role": "assistant", "content": "a"})
        return first, choice(kind, delta={"content": "b"}, finish_reason="stop") + sse.DONE
    if path == TEXT:
        kind = "text_completion"
        return choice(kind, text="a"), choice(kind, text="b", finish_reason="stop") + sse.DONE
    if path == MESSAGES:
        usage = {"input_tokens": 1, "output_tokens": 2}
        start = typed("message_start", message={"role": "assistant", "content": [], "usage": usage})
        start += typed("content_block_start", index=0, content_block={"type": "text", "text": ""})
        a, b = (
            typed("content_block_delta", index=0, delta={"type": "text_delta", "text": text})
            for text in "ab"
        )
        end = typed("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
        return start + a, b + end + typed("message_stop")
    item = {"id": "m", "type": "message", "role": "assistant", "content": []}
    place = {"item_id": "m", "output_index": 0, "content_index": 0, "sequence_number": 0}
    start = typed("response.created", response={"id": "r", "output": []})
    start += typed("response.output_item.added", output_index=0, item=item)
    start += typed("response.content_part.added", part={"type": "output_text", "text": ""}, **place)
    a, b = (typed("response.output_text.delta", delta=text, logprobs=[], **place) for text in "ab")
    item |= {"status": "completed", "content": [{"type": "output_text", "text": "ab"}]}
    b += typed("response.output_item.done", output_index=0, item=item)
    return start + a, b + typed("response.completed", response={"id": "r", "output": [item]})


def slow(seconds):
    """An engine that is silent before its head, before its first token, and in mid-answer."""

    async def script(request, reader, writer):
        first, rest = answer(request.start.split()[1])
        for data in (STREAM_HEAD, chunk(first), chunk(rest) + END):
            await asyncio.sleep(seconds)
            writer.write(data)

    return script


async def text_by_sdk(router, path):
    options = {"api_key": "k", "max_retries": 0}
    ask = {"model": "base", "messages": ASK["messages"]}
    if path == MESSAGES:
        async with (
            anthropic.AsyncAnthropic(base_url=router.url, **options) as client,
            client.messages.stream(max_tokens=2, **ask) as stream,
        ):
            return await stream.get_final_text()
    async with openai.AsyncOpenAI(base_url=router.url + "/v1", **options) as client:
        if path == RESPONSES:
            async with client.responses.stream(model="base", input="Hi") as stream:
                return "".join([e.delta async for e in stream if e.type.endswith("text.delta")])
        if path == TEXT:
            stream = await client.completions.create(model="base", prompt="Hi", stream=True)
            return "".join([each.choices[0].text async for each in stream])
        stream = await client.chat.completions.create(stream=True, **ask)
        return "".join([each.choices[0].delta.content async for each in stream])


async def begin(router, path=CHAT, lines=b"", ask=ASK):
    reader, writer = await router.connect()
    writer.write(post(ask, lines, path.encode()))
    router._stack.callback(writer.close)  # Which keeps it open until then.
    return lambda end: asyncio.wait_for(reader.readuntil(end), 10)


@pytest.mark.parametrize("path", [CHAT, TEXT, MESSAGES, RESPONSES])
async def test_the_official_clients_read_a_stream_with_keep_alives_everywhere(lab, path):
    server = await lab.scripted(slow(2 * INTERVAL))
    router = await lab.router(
        server, config=PAUSING, max_pause=2 * INTERVAL, keep_alive_interval=INTERVAL
    )
    assert await text_by_sdk(router, path) == "ab"
    await router.settled()


@pytest.mark.parametrize(
    ("path", "lines", "life"),
    [
        (CHAT, b"", b"\n: keep-alive\n\n"),
        (TEXT, b"", b"\n: keep-alive\n\n"),
        (RESPONSES, b"", b"\n: keep-alive\n\n"),
        (MESSAGES, b"", b'event: ping\ndata: {"type":"ping"}\n\n'),
        (RESPONSES, b"originator: codex_cli_rs\r\n", b'data: {"type":"keepalive"}\n\n'),
        (CHAT, b"user-agent: opencode/1.18.18\r\n", b'"choices":[]}\n\n'),
    ],
)
async def test_each_kind_of_silence_has_keep_alives_and_they_are_no_tokens(lab, path, lines, life):
    async def stepwise(request, reader, writer):
        for data in (STREAM_HEAD, chunk(first), chunk(rest) + END):
            await steps.acquire()
            writer.write(data)

    (first, rest), steps = answer(path), asyncio.Semaphore(0)
    server = await lab.scripted(stepwise)
    router = await lab.router(server, config=PAUSING, keep_alive_interval=INTERVAL)
    read_until = await begin(router, path, lines)
    head = await read_until(life)
    assert (
        head.startswith(b"HTTP/1.1 200")
        and b"text/event-stream" in head
        and b"x-request-id" in head
    )
    assert not server.requests
    router.runtime.handler.stop_holding()
    await until(lambda: server.requests)
    (leg,) = router.endpoints[0].legs
    for _ in range(2):
        await read_until(life)
        assert leg.first_token_at is None
        steps.release()
    await read_until(first)
    await read_until(life)
    assert leg.progress.events == first.count(b"data:")
    steps.release()
    assert (await read_until(END)).endswith(chunk(rest) + END)
    await router.settled()


@pytest.mark.parametrize("path", [CHAT, TEXT, MESSAGES, RESPONSES])
async def test_an_engine_s_error_after_a_keep_alive_is_raised_by_the_client(lab, path):
    error = json.dumps({"error": {"message": TOO_LONG, "type": "BadRequestError", "code": 400}})
    server = await lab.scripted(answers(reply(400, error.encode(), JSON)))
    router = await lab.router(
        server, config=PAUSING, max_pause=3 * INTERVAL, keep_alive_interval=INTERVAL
    )
    with pytest.raises((openai.APIError, anthropic.APIError), match="maximum context") as raised:
        await text_by_sdk(router, path)
    assert getattr(raised.value, "status_code", 200) == 200
    assert "invalid_request_error" in str(raised.value.body)
    await router.settled()


@pytest.mark.parametrize(
    ("last", "told"),
    [
        (reply(503, b'{"object":"error","message":"Full."}', JSON), "Full."),
        (reply(502, b"<html>\nBad gateway</html>"), "The model server answered with status 502."),
        (b"", "The model server"),
    ],
)
async def test_a_retry_follows_a_keep_alive_and_the_last_failure_is_an_event(lab, last, told):
    servers = [await lab.scripted(answers(last, close=True)) for _ in range(2)]
    router = await lab.router(*servers, config=PAUSING, keep_alive_interval=INTERVAL)
    read_until = await begin(router, MESSAGES)
    await read_until(b"event: ping")
    router.runtime.handler.stop_holding()
    await read_until(b"event: error\ndata: ")
    assert json.loads(await read_until(b"\n\n"))["error"]["message"].startswith(told)
    assert await read_until(END) == b"\r\n" + END
    assert all(server.requests for server in servers)


async def test_a_head_sent_during_a_prefill_has_the_engine_s_and_the_plugins_headers(lab):
    head = STREAM_HEAD[:-2] + b"access-control-allow-origin: *\r\n\r\n"

    async def late(request, reader, writer):
        await asyncio.sleep(3 * INTERVAL)
        writer.write(head)
        await reader.read()

    affinity = config("session-affinity-scorer")
    router = await lab.router(
        await lab.scripted(late), config=affinity, keep_alive_interval=INTERVAL
    )
    sent = await (await begin(router, lines=b"origin: http://app\r\n"))(b": keep-alive")
    for name in (b"access-control-allow-origin", b"x-session-token", b"x-warmroute-endpoint"):
        assert b"\r\n%b: " % name in sent


@pytest.mark.parametrize(("stream", "interval"), [(False, INTERVAL), (True, 0)])
async def test_without_keep_alives_a_late_error_has_its_own_status(lab, stream, interval):
    server = await lab.scripted(answers(reply(400)))
    router = await lab.router(
        server, config=PAUSING, max_pause=3 * INTERVAL, keep_alive_interval=interval
    )
    assert (await router.post(ASK | {"stream": stream}, CHAT)).status == 400


async def test_keep_alives_do_not_hide_a_silent_server(lab):
    server = await lab.scripted(answers(STREAM_HEAD + chunk(TOKEN)))
    router = await lab.router(server, keep_alive_interval=INTERVAL, response_timeout=4 * INTERVAL)
    got = await router.post(ASK, CHAT)
    assert b": keep-alive" in got.body and b"backend_timeout" in got.body


async def test_behind_envoy_a_stream_that_has_begun_gets_keep_alives(lab):
    router = await lab.picker(await lab.scripted(slow(4 * INTERVAL)), keep_alive_interval=INTERVAL)
    first, rest = answer(MESSAGES)
    got = (await router.post(ASK, MESSAGES)).body
    assert got.startswith(first + b"event: ping") and got.endswith(rest)
    await router.settled()


async def test_no_timeout_of_the_router_cuts_a_pause(lab):
    flow = {"featureGates": ["flowControl"], "flowControl": {"defaultRequestTTL": "30ms"}}
    flow["flowControl"]["saturationDetector"] = {"pluginRef": "concurrency-detector"}
    router = await lab.router(
        await lab.scripted(),
        config=config("test-pause-first-try", "concurrency-detector", **flow),
        max_pause=0.4,
        response_timeout=0.15,
        client_timeout=0.15,
    )
    answered = asyncio.create_task(router.post())
    await until(lambda: router.runtime.dispatcher.admission.waiting)
    assert (await answered).status == 200


async def paused_requests(router, *bodies):
    """Sends them all, and gives those that then wait."""
    for ask in bodies:
        await begin(router, ask=ask)
    admission = router.runtime.dispatcher.admission
    await until(lambda: admission.waiting + router.in_flight[0] == len(bodies))
    return list(admission._open)


def saying(size, **more):
    return ASK | {"messages": [{"role": "user", "content": "x" * size}]} | more


async def test_paused_turns_leave_half_of_the_buffer_to_others(lab):
    server = await lab.scripted(answers(b""))
    router = await lab.router(server, config=PAUSING, max_buffered_bytes=100_000)
    assert len(await paused_requests(router, *[saying(20_000)] * 4)) == 2


async def test_a_client_that_hears_nothing_is_paused_only_as_long_as_it_waits(lab):
    router = await lab.router(await lab.scripted(), config=PAUSING)
    asks = saying(800_000), saying(800_000, stream=False), saying(10, stream=False)
    waiting = await paused_requests(router, *asks)
    got = {(r.stream, r.size > 1000): round(r.max_pause_seconds) for r in waiting}
    assert got == {(True, True): 240, (False, True): 170, (False, False): 240}


async def test_behind_envoy_a_pause_leaves_time_for_the_prefill_and_ends_at_shutdown(lab):
    server = await lab.scripted(slow(0))
    router = await lab.picker(server, config=PAUSING, max_pause=3600, drain_timeout=0.2)
    (waiting,) = await paused_requests(router, saying(400_000))
    assert round(waiting.max_pause_seconds) == 220
    draining = asyncio.create_task(router.proxy.drain(delay=0))
    await until(lambda: server.requests)
    await draining
