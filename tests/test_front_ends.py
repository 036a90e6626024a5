"""One behaviour suite, for the proxy and for the picker behind real Envoy."""

import asyncio
import json
from functools import partial
from itertools import product

import pytest

from tests import behaviours, clients
from tests.harness import (
    PROMPT,
    STREAM_HEAD,
    TOKEN,
    answers,
    chunk,
    config,
    hang,
    post,
    read_message,
    reply,
    until,
)

REASON = "x-llm-d-request-dropped-reason"


@pytest.fixture(params=["proxy", "envoy"])
def start(request, lab):
    return lab.router if request.param == "proxy" else lab.picker


async def test_the_official_clients_are_served_alike_on_every_api(lab, start, subtests):
    """One router and one Envoy for all cases, as starting them is most of the cost."""
    servers = await lab.vllm(3, adapters=["sql"], speed=200)
    router = await start(*servers)
    async with clients.official(router.url) as sdks:
        assert [model.id async for model in sdks.openai.models.list()] == ["base", "sql"]
        for behaviour, api, stream in product(behaviours.ALL, clients.APIS, (True, False)):
            name = f"{behaviour.__name__}, {api.__name__}, stream={stream}"
            with subtests.test(name):
                await behaviour(partial(api, sdks, stream, name), router, servers)
                await router.settled()


async def test_every_hang_up_is_released_once(lab, start):
    async def script(request, reader, writer):
        if request.json.get("stream"):
            writer.write(STREAM_HEAD + chunk(TOKEN))
        await reader.read()

    servers = [await lab.scripted(script) for _ in range(2)]
    router = await start(*servers)
    clients = [await router.connect() for _ in range(50)]
    for number, (_, writer) in enumerate(clients):
        writer.write(post(PROMPT | {"stream": number % 2 == 0}))
    await until(lambda: sum(server.open_requests for server in servers) == 50)
    assert sum(router.in_flight) == 50
    for reader, _ in clients[::2]:
        await reader.readuntil(b"hi")
    for _, writer in clients:
        writer.transport.abort()
    await router.settled()
    await until(lambda: not any(server.open_requests for server in servers))
    assert await router.metric("llm_d_epp_request_error_total", error_code="client_closed") == 50
    assert await router.metric("llm_d_epp_request_running") == 0


async def test_the_body_arrives_byte_for_byte(lab, start):
    router = await start(server := await lab.scripted())
    body = b'{ "return_token_ids":true,"t":1.10, "messages":[{"role":"odd","content":"\\u00e9"}]}'
    answer = await router.raw(post(body, b"authorization: Bearer k\r\n", b"/v1/chat/completions/"))
    (seen,) = server.requests
    assert (seen.body, seen.headers["authorization"]) == (body, "Bearer k")
    assert seen.start.split()[1] == "/v1/chat/completions"
    assert seen.headers["x-request-id"] == answer.headers["x-request-id"]


async def test_a_usage_event_cut_in_two_is_relayed_whole_and_counted_once(lab, start):
    pieces = [TOKEN + b'data: {"usage":{"prompt_tokens":7,"completion_to', b'kens":12}}\n\n']
    pieces.append(b"data: [DONE]\n\n")
    relayed = asyncio.Queue()

    async def script(request, reader, writer):
        writer.write(STREAM_HEAD)
        for piece in pieces:
            writer.write(chunk(piece))
            await relayed.get()
        writer.write(chunk(b""))

    router = await start(await lab.scripted(script))
    reader, writer = await router.connect()
    writer.write(post(PROMPT | {"stream": True}))
    for event in (TOKEN, pieces[0][len(TOKEN) :] + pieces[1], pieces[2]):
        await asyncio.wait_for(reader.readuntil(event), 10)
        relayed.put_nowait(None)
    await router.settled()
    assert await router.metric("llm_d_epp_request_output_tokens_sum") == 12
    assert await router.metric("llm_d_epp_request_output_tokens_count") == 1


async def test_six_megabytes_pass_both_ways(lab, start):
    async def echo(request, reader, writer):
        writer.write(reply(body=request.body))

    body = json.dumps(PROMPT | {"prompt": " ".join(map(str, range(900_000)))}).encode()
    router = await start(await lab.scripted(echo))
    assert len(body) > 6e6 and (await router.raw(post(body))).body == body
    await router.settled()


async def test_clients_cannot_name_peers(lab, start):
    server, other = await lab.scripted(), await lab.scripted()
    router, address = await start(server), other.url.removeprefix("http://")
    names = ["x-prefiller-host-port", "x-encoder-hosts-ports", "x-data-parallel-rank"]
    names += ["x-gateway-destination-endpoint", "x-llm-d-inference-objective"]
    body = PROMPT | {"kv_transfer_params": {"remote_host": address}}
    await router.post(body, headers=dict.fromkeys(names, address))
    (seen,) = server.requests
    assert (seen.json, other.requests) == (PROMPT, [])
    assert address not in seen.headers.values()


REFUSED = {
    "not JSON": (post(b"{"), 400),
    "a closed route": (post(path=b"/v1/load_lora_adapter"), 404),
    "no body": (b"GET /v1/completions HTTP/1.1\r\nhost: x\r\n\r\n", 405),
    "too large": (post(b" " * 3000), 413),
}


async def test_refusals_have_openai_s_shape(lab, start):
    router = await start(server := await lab.scripted(), max_body_bytes=2000)
    for data, status in REFUSED.values():
        answer = await router.raw(data)
        assert (answer.status, answer.json["error"]["type"]) == (status, "invalid_request_error")
    server.stop()
    await until(lambda: not router.fleet.healthy)
    answer = await router.post()
    assert (answer.status, answer.headers[REASON]) == (503, "rejected-no-endpoints")
    assert answer.headers["retry-after"] == "1" and not server.requests
    await router.settled()


async def test_an_allowed_route_without_a_body_is_forwarded(lab, start):
    server = await lab.scripted()
    server.pages["/version"] = reply(body=b'"1"')
    router = await start(server, allow_route=("/version",))
    assert (await router.get("/version")).json == "1"
    await router.settled()


async def test_a_server_that_keeps_failing_is_ejected(lab, start):
    bad, good = await lab.scripted(answers(reply(500))), await lab.scripted()
    router = await start(bad, good, config="round-robin")
    while router.endpoints[0].healthy:
        await router.post()
        assert len(good.requests) < 40
    assert len(bad.requests) == 5


async def test_a_stream_that_breaks_is_released_and_never_looks_whole(lab, start):
    router = await start(await lab.scripted(answers(STREAM_HEAD + chunk(TOKEN), close=True)))
    reader, writer = await router.connect()
    writer.write(post())
    try:
        answer = await read_message(reader)
    except (asyncio.IncompleteReadError, ValueError, ConnectionError):
        pass
    else:
        assert answer.status >= 500 or b'"error"' in answer.body
    await router.settled()


async def test_a_rewrite_is_undone_in_the_reply(lab, start):
    router = await start(*await lab.vllm(adapters=["v2"]))
    for stream in (True, False):
        body = PROMPT | {"model": "sql", "stream": stream}
        answer = await router.post(body, headers={"x-llm-d-model-name-rewrite": "v2"})
        assert b'"sql"' in answer.body and b'"v2"' not in answer.body


async def test_a_client_that_leaves_the_gate_is_never_sent(lab, start):
    detector = {"saturationDetector": {"pluginRef": "concurrency-detector"}}
    limit = ("concurrency-detector", {"maxConcurrency": 1})
    text = config(limit, featureGates=["flowControl"], flowControl=detector)
    router = await start(server := await lab.scripted(hang), config=text)
    dispatcher, calls = router.runtime.dispatcher, []
    for number in range(3):
        calls.append(asyncio.create_task(router.post(PROMPT | {"n": number})))
        await until(lambda: dispatcher.admission.waiting + len(server.requests) == len(calls))
    calls[1].cancel()
    await until(lambda: dispatcher.admission.waiting == 1)
    server.script = answers(reply())
    calls[0].cancel()
    assert (await calls[2]).status == 200
    assert [request.json["n"] for request in server.requests] == [0, 2]
    await router.settled()


async def test_session_tokens_go_both_ways(lab, start):
    router = await start(*await lab.vllm(4), config=config("session-affinity-scorer"))
    first = await router.post()
    token = {"x-session-token": first.headers["x-session-token"]}
    places = {(await router.post(headers=token)).headers["x-warmroute-endpoint"] for _ in range(8)}
    assert places == {first.headers["x-warmroute-endpoint"]}


async def test_a_client_that_hangs_up_at_the_last_event_was_answered(lab, start):
    async def script(request, reader, writer):
        writer.write(STREAM_HEAD + chunk(TOKEN + b"data: [DONE]\n\n"))
        await reader.read()

    router = await start(server := await lab.scripted(script))
    reader, writer = await router.connect()
    writer.write(post(PROMPT | {"stream": True}))
    await asyncio.wait_for(reader.readuntil(b"[DONE]"), 10)
    writer.transport.abort()
    await router.settled()
    await until(lambda: not server.open_requests)
    assert router.endpoints[0].health.answers == 1
    assert await router.metric("llm_d_epp_request_error_total") == 0
