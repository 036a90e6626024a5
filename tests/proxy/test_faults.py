"""Clients that leave, servers that fail, and limits."""

import asyncio
import gc
import json

import pytest

from tests.harness import (
    PROMPT,
    STREAM_HEAD,
    TOKEN,
    answers,
    chunk,
    hang,
    post,
    read_message,
    reply,
    until,
)
from warmroute.app import runtime
from warmroute.core import Leg, Request
from warmroute.core.lifecycle.lifecycle import RequestLifecycle


async def one_token_then_hang(request, reader, writer):
    writer.write(STREAM_HEAD + chunk(TOKEN))
    await reader.read()


async def test_leaving_stops_the_engine(lab):
    (server,) = await lab.vllm(speed=1)
    router = await lab.router(server)
    _, writer = await router.connect()
    writer.write(post(PROMPT | {"max_tokens": 5000, "stream": False}))
    await until(lambda: server.engine.running)
    writer.close()
    await until(lambda: not server.engine.running)
    assert server.engine.gain_seen < 2000


async def test_a_reused_connection_that_dies_is_replaced_unnoticed(lab):
    used = set()

    async def only_once(request, reader, writer):
        writer.transport.abort() if writer in used else writer.write(reply())
        used.add(writer)

    server = await lab.scripted(only_once)
    router = await lab.router(server, retries=0, health_interval=60)
    assert [(await router.post()).status for _ in range(4)] == [200] * 4
    assert len(server.requests) > 4


async def test_idle_connections_are_reused_and_then_expire(lab, monkeypatch):
    assert runtime.IDLE_SECONDS < 5
    writers = set()

    async def note(request, reader, writer):
        writers.add(writer)
        writer.write(reply())

    router = await lab.router(await lab.scripted(note), health_interval=60)
    for _ in range(10):
        await router.post()
    assert len(writers) <= 2
    monkeypatch.setattr(runtime, "IDLE_SECONDS", 0)
    await until(lambda: all(writer.is_closing() for writer in writers))


FAILURES = {
    "closes at once": answers(b"", close=True),
    "closes after the head": answers(STREAM_HEAD, close=True),
    "503": answers(reply(503)),
    "503 with an endless body": answers(b"HTTP/1.1 503 X\r\ncontent-length: 99\r\n\r\nx"),
    "garbage": answers(b"SSH-2.0\r\n"),
    "both lengths": answers(reply(lines=b"transfer-encoding: chunked\r\n")),
    "bad chunk size": answers(STREAM_HEAD + b"zz\r\n"),
    "endless head": answers(b"HTTP/1.1 200 OK\r\nx: " + b"x" * 600_000),
    "never answers": hang,
}


@pytest.mark.parametrize("script", FAILURES.values(), ids=FAILURES)
async def test_a_failure_before_the_first_byte_goes_to_another_server(lab, script):
    bad, good = await lab.scripted(script), await lab.scripted(answers(reply(body=b"good")))
    router = await lab.router(bad, good, config="round-robin", response_timeout=0.3)
    assert (await router.post()).body == b"good"
    assert bad.requests and len(good.requests) == 1
    await router.settled()
    await until(lambda: not bad.open_requests)


async def test_a_frozen_server_loses_its_requests_and_returns_later(lab):
    frozen, good = await lab.scripted(), await lab.scripted()
    router = await lab.router(frozen, good, config="round-robin", health_timeout=0.15)
    frozen.frozen = True
    responses = await asyncio.gather(*(router.post() for _ in range(6)))
    assert [r.status for r in responses] == [200] * 6
    assert len(good.requests) == 6
    frozen.frozen = False
    await until(lambda: router.endpoints[0].healthy)


async def test_a_dead_server_is_ejected_at_once(lab):
    dead, good = await lab.scripted(), await lab.scripted()
    router = await lab.router(dead, good, config="round-robin", health_interval=60)
    dead.stop()
    assert (await router.post()).status == 200
    assert [e.healthy for e in router.endpoints] == [False, True]


@pytest.mark.parametrize(
    ("script", "status", "code"),
    [(hang, 504, "backend_timeout"), (answers(b"", close=True), 502, "backend_failed")],
)
async def test_with_nobody_left_the_error_is_in_openai_shape(lab, script, status, code):
    router = await lab.router(await lab.scripted(script), response_timeout=0.1)
    response = await router.post()
    assert (response.status, response.json["error"]["code"]) == (status, code)
    await router.settled()


@pytest.mark.parametrize("status", [400, 429, 500])
async def test_the_engine_s_own_error_is_relayed_and_a_client_s_mistake_not_retried(lab, status):
    servers = [await lab.scripted(answers(reply(status, b"verdict"))) for _ in range(2)]
    response = await (await lab.router(*servers)).post()
    assert (response.status, response.body) == (status, b"verdict")
    assert sum(len(server.requests) for server in servers) == (1 if status == 400 else 2)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
async def test_a_stream_that_breaks_ends_with_an_error_event(lab, path):
    broken = await lab.scripted(answers(STREAM_HEAD + chunk(TOKEN), close=True))
    spare = await lab.scripted()
    router = await lab.router(broken, spare, config="round-robin")
    body = (await router.post(path=path)).body
    assert body.startswith(TOKEN) and not spare.requests
    assert json.loads(body.rpartition(b"data: ")[2])["error"]["code"] == "backend_failed"
    assert (b"event: error" in body) == (path == "/v1/messages")
    await router.settled()


async def test_half_a_json_body_is_not_passed_off_as_whole(lab):
    server = await lab.scripted(answers(reply(body=b'{"a": 1}')[:-3], close=True))
    router = await lab.router(server)
    assert (await router.raw(post())).status == 502
    server.script = answers(reply(body=b'"%b"' % (b"a" * (2 << 20)))[:-3], close=True)
    with pytest.raises(asyncio.IncompleteReadError):  # Too long to be kept back.
        await router.raw(post())


async def test_draining_fails_readiness_accepts_briefly_and_lets_streams_finish(lab):
    go_on = asyncio.Event()

    async def script(request, reader, writer):
        writer.write(STREAM_HEAD + chunk(TOKEN))
        if b"slow" in request.body:
            await go_on.wait()
        writer.write(chunk(b"end") + chunk(b""))

    router = await lab.router(await lab.scripted(script))
    stream = asyncio.create_task(router.post({"prompt": "slow"}))
    await until(lambda: any(router.in_flight))
    drained = asyncio.create_task(router.proxy.drain(delay=0.5))
    assert (await router.get("/readyz", admin=True)).status == 503
    assert (await router.get("/health")).status == 503
    assert (await router.raw(post())).headers["connection"] == "close"
    await until(lambda: not router.proxy._server.is_serving())
    assert not drained.done()
    go_on.set()
    assert (await stream).body == TOKEN + b"end"
    await asyncio.wait_for(drained, 10)


async def test_streams_past_the_deadline_get_an_error_event(lab):
    router = await lab.router(await lab.scripted(one_token_then_hang), drain_timeout=0.05)
    stream = asyncio.create_task(router.post())
    await until(lambda: any(leg.first_token_at for leg in router.endpoints[0].legs))
    await router.proxy.drain(delay=0)
    await router.proxy.stop()
    assert b"shutting_down" in (await stream).body
    await router.settled()


LIMITS = {
    "declared body": (post(b"x" * 3_000_000), 413),
    "chunked body": (
        b"POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n" + chunk(b"x" * 5001),
        413,
    ),
    "headers": (post(lines=b"x: " + b"y" * 70_000 + b"\r\n"), 431),
    "nesting": (post(b'{"a":' + b"[" * 128 + b"]" * 128 + b"}"), 400),
    "not json": (post(b'{"model":'), 400),
    "not an object": (post(b"[]"), 400),
    "wrong method": (b"GET /v1/completions HTTP/1.1\r\n\r\n", 405),
    "stalled head": (b"POST /v1/completions HTTP/1.1\r\n", 408),
    "stalled body": (post()[:-1], 408),
}


@pytest.mark.parametrize(("data", "status"), LIMITS.values(), ids=LIMITS)
async def test_bad_requests_are_refused_by_the_router(lab, data, status):
    server = await lab.scripted()
    router = await lab.router(server, max_body_bytes=5000, client_timeout=0.2)
    response = await router.raw(data)
    assert (response.status, server.requests) == (status, [])
    assert response.json["error"]["message"]
    await router.settled()


async def test_the_total_of_buffered_bodies_is_capped(lab):
    router = await lab.router(await lab.scripted(hang), max_buffered_bytes=1500)
    _, holder = await router.connect()
    holder.write(post({"prompt": "x" * 1000}))
    await until(lambda: any(router.in_flight))
    response = await router.raw(post({"prompt": "x" * 1000}))
    assert (response.status, response.headers["retry-after"]) == (429, "1")
    holder.close()
    await router.settled()


async def test_a_client_that_stops_reading_is_dropped(lab):
    server = await lab.scripted(answers(STREAM_HEAD + chunk(b"x" * 30_000_000)))
    router = await lab.router(server, client_timeout=0.1)
    reader, writer = await router.connect()
    writer.write(post())
    await read_message(reader, with_body=False)
    await router.settled()
    assert not router.proxy.connections


@pytest.mark.parametrize("config", ["default", "round-robin"])
async def test_a_request_s_records_are_freed_without_the_collector(lab, config):
    def alive():
        return sum(isinstance(each, RequestLifecycle | Leg | Request) for each in gc.get_objects())

    flaky = await lab.scripted(answers(reply(503)))
    router = await lab.router(
        flaky, *await lab.vllm(), config=config, ttft_target_ms=1000, decisions=0
    )
    router.runtime.request_log.on_end.clear()  # The dashboard's sample.
    gc.collect()
    gc.disable()
    try:
        before = alive()
        for number in range(30):
            await router.post(PROMPT | {"prompt": f"{number} " * 500, "stream": number % 2 == 0})
        await router.settled()
        # The mock server's handler may still hold its last one.
        assert alive() - before <= 2
    finally:
        gc.enable()
