"""What passes through the proxy, and what does not."""

import asyncio
import itertools
import json
import ssl
from random import Random

import openai
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import (
    FIXTURES,
    HEAD,
    PROMPT,
    STREAM_HEAD,
    TOKEN,
    answers,
    chunk,
    post,
    read_message,
    reply,
    until,
)


async def samples(router):
    page = (await router.get("/metrics", admin=True)).body.decode()
    return [s for family in text_string_to_metric_families(page) for s in family.samples]


async def total(router, name):
    return sum(s.value for s in await samples(router) if s.name == "llm_d_epp_" + name)


async def test_the_openai_client_works_on_every_api(lab):
    router = await lab.router(*await lab.vllm(2, adapters=["a"]))
    async with openai.AsyncOpenAI(base_url=router.url + "/v1", api_key="-", max_retries=0) as api:
        assert [m.id for m in (await api.models.list()).data] == ["base", "a"]
        assert (await api.completions.create(**PROMPT)).choices[0].text == " the sun"
        ask = {"model": "base", "input": "Hi"}
        assert len((await api.embeddings.create(**ask)).data[0].embedding) == 4
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            await api.completions.create(model="nobody-lists-this", prompt="Hi")
    assert (await router.post({"prompt": "12345678"}, "/tokenize")).json["count"] == 2
    await router.settled()


async def test_the_body_arrives_byte_for_byte(lab):
    server = await lab.scripted()
    body = (
        b'{ "z":1.50, "return_token_ids":true,\n"seed":123456789012345678901234567890,'
        b'"messages":[{"role":"oracle","content":"\\u00e9 \\ud83d"}], "min_p": NaN}'
    )
    response = await (await lab.router(server)).raw(post(body, path=b"/v1/chat/completions"))
    assert (response.status, server.requests[0].body) == (200, body)


@pytest.mark.parametrize(
    "parsers", ["", "requestHandler: {parsers: [{pluginRef: passthrough-parser}]}"]
)
async def test_clients_cannot_name_peers(lab, parsers):
    server = await lab.scripted()
    router = await lab.router(server, config=HEAD + parsers)
    body = b'{"b":1.50,"kv_transfer_\\u0070arams":{"remote_host":"x"},"a":1,"bootstrap_host":"x"}'
    await router.raw(post(body, b"X-Prefiller-Host-Port: x:1\r\nx-data-parallel-rank: 1\r\n"))
    assert server.requests[0].body == b'{"b":1.50,"a":1}'
    assert set(server.requests[0].headers) == {"host", "x-request-id", "content-length"}


async def test_hop_by_hop_headers_stop_at_the_router(lab):
    lines = b"Connection: x-inner\r\nx-inner: 1\r\nKeep-Alive: timeout=5\r\nx-engine: 1\r\n"
    server = await lab.scripted(answers(reply(lines=lines)))
    router = await lab.router(server, name_endpoint=False)
    sent = b"Connection: X-Hop\r\nx-hop: 1\r\nTE: trailers\r\nAuthorization: Bearer k\r\n"
    response = await router.raw(post(lines=sent + b"X-Request-Id: r1\r\nx-two: a\r\nx-two: b\r\n"))
    assert server.requests[0].headers == {
        "host": f"127.0.0.1:{server.port}",
        "authorization": "Bearer k",
        "x-two": "a, b",
        "x-request-id": "r1",
        "content-length": str(len(json.dumps(PROMPT))),
    }
    assert response.headers == {"x-engine": "1", "x-request-id": "r1", "content-length": "2"}


@pytest.mark.parametrize("name", ["vllm-chat", "vllm-chat-stream", "vllm-responses-stream"])
async def test_real_replies_survive_being_cut_anywhere(lab, name):
    capture, rng = (FIXTURES / f"{name}.http").read_bytes(), Random(1)

    async def dribble(data, writer):
        cuts = [0, *sorted(rng.sample(range(1, len(data)), 5)), len(data)]
        for start, end in itertools.pairwise(cuts):
            writer.write(data[start:end])
            await asyncio.sleep(0.001)

    router = await lab.router(await lab.scripted(lambda _, __, writer: dribble(capture, writer)))
    whole = asyncio.StreamReader()
    whole.feed_data(capture)
    want = (await read_message(whole)).body
    reader, writer = await router.connect()
    for _ in range(15):
        await dribble(post(), writer)
        assert (await read_message(reader)).body == want
    assert await total(router, "request_input_tokens_sum") == 15 * 37


async def test_pipelined_requests_are_answered_in_order(lab):
    async def echo(request, reader, writer):
        writer.write(reply(body=request.body))

    router = await lab.router(await lab.scripted(echo))
    reader, writer = await router.connect()
    writer.write(b"".join(post({"n": n}) + post(b"{") for n in range(30)))
    for n in range(30):
        assert (await read_message(reader)).json == {"n": n}
        assert (await read_message(reader)).status == 400


async def test_expect_continue_with_a_chunked_body(lab):
    server = await lab.scripted()
    reader, writer = await (await lab.router(server)).connect()
    writer.write(
        b"POST /tokenize HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n"
    )
    assert (await read_message(reader)).status == 100
    writer.write(
        chunk(b'{"a"') + chunk(b":1}") + b"0\r\nx-prefiller-host-port: x\r\nx-t: 1\r\n\r\n"
    )
    assert (await read_message(reader)).status == 200
    assert server.requests[0].body == b'{"a":1}'
    assert set(server.requests[0].headers) == {"host", "x-request-id", "content-length"}


async def test_an_http_1_0_client_gets_an_unchunked_stream(lab):
    server = await lab.scripted(answers(STREAM_HEAD + chunk(TOKEN), close=True))
    reader, writer = await (await lab.router(server)).connect()
    writer.write(post().replace(b"HTTP/1.1", b"HTTP/1.0"))
    assert "transfer-encoding" not in (await read_message(reader)).headers
    assert (await reader.read()).startswith(TOKEN)


async def test_a_reply_that_ends_at_close_and_follows_a_103(lab):
    data = b"HTTP/1.1 103 Early\r\nlink: x\r\n\r\nHTTP/1.1 200 OK\r\n\r\n{}"
    response = await (await lab.router(await lab.scripted(answers(data, close=True)))).post()
    assert (response.status, response.body, "link" in response.headers) == (200, b"{}", False)


async def test_a_surplus_reply_never_reaches_the_next_client(lab):
    server = await lab.scripted(answers(reply(body=b"mine") + reply(body=b"surplus")))
    router = await lab.router(server)
    assert [(await router.post()).body for _ in range(3)] == [b"mine"] * 3


async def test_a_slow_reader_holds_the_server_back(lab):
    sent = 0

    async def flood(request, reader, writer):
        nonlocal sent
        writer.write(STREAM_HEAD)
        for _ in range(1000):
            writer.write(chunk(b"x" * 65536))
            sent += 1
            await writer.drain()
        writer.write(chunk(b""))

    router = await lab.router(await lab.scripted(flood))
    reader, writer = await router.connect()
    writer.write(post())
    await until(lambda: any(c.blocked for c in router.proxy.connections))
    await asyncio.sleep(0.1)
    assert sent < 500
    assert max(c.transport.get_write_buffer_size() for c in router.proxy.connections) < 1 << 20
    received = 0
    while not (data := await reader.read(1 << 20)).endswith(b"\r\n0\r\n\r\n"):
        received += len(data)
    assert received + len(data) > 1000 * 65536


@pytest.mark.parametrize(
    "path",
    [b"/v1/load_lora_adapter", b"/sleep", b"/reset_prefix_cache", b"/v1/completions/../../sleep"],
)
async def test_other_engine_routes_are_closed(lab, path):
    server = await lab.scripted()
    response = await (await lab.router(server)).raw(post(path=path))
    assert (response.status, response.json["error"]["code"]) == (404, "unknown_route")
    assert not server.requests


async def test_an_allowed_route_is_forwarded(lab):
    server = await lab.scripted()
    router = await lab.router(server, allow_route=("/sleep",))
    await router.raw(post(b"not json", path=b"http://127.0.0.1:1/sleep/?level=1"))
    assert (server.requests[0].start, server.requests[0].body) == (
        "POST /sleep?level=1 HTTP/1.1",
        b"not json",
    )


async def test_https_servers_are_verified(lab, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = await lab.scripted(tls=tls)
    assert (
        await (await lab.router(server, backend_ca_file=tmp_path / "ca.pem")).post()
    ).status == 200
    wary = await lab.router(server, wait=False)
    await until(lambda: "certificate" in wary.endpoints[0].trouble)
    assert (await wary.post()).status == 503


async def test_model_names_stay_text_in_metrics_and_their_number_is_capped(lab):
    router = await lab.router(await lab.scripted())
    for name in ['a"} 1\\', "two\nlines", "\ud800", *map(str, range(150))]:
        await router.post({"model": name})
    names = {s.labels.get("model_name") for s in await samples(router)} - {None, ""}
    assert {'a"} 1\\', "other"} <= names
    assert len(names) <= 101
    assert await total(router, "request_total") == 153
    assert await total(router, "request_running") == 0
