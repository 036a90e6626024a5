"""What agents' clients send besides plain turns: packed bodies, WebSocket offers, helper routes."""

import asyncio
import gzip
import json
import resource
import zlib

import psutil
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from tests import processes
from tests.harness import PROMPT, answers, post, read_message, reply
from tests.proxy.test_stored_responses import ASK, call, key, start, teams  # noqa: F401
from tests.storing_engine import RESPONSES, storing
from warmroute.core import Refusal
from warmroute.front.budget import Budget, HeldBody
from warmroute.wire import content_codings

# ruff: noqa: F811

PACKERS = {b"gzip": gzip.compress, b"deflate": zlib.compress, b"zstd": zstd.compress}
PLAIN = json.dumps(PROMPT).encode()


def packed(coding, data):
    return post(data, b"content-encoding: %b\r\n" % coding)


async def test_the_engine_gets_a_compressed_body_plain(lab, start):
    router = await start(server := await lab.scripted())
    for coding, pack in (PACKERS | {b"identity": bytes, b"GZIP": gzip.compress}).items():
        assert (await router.raw(packed(coding, pack(PLAIN)))).status == 200
        seen = server.requests.pop()
        assert seen.body == PLAIN and "content-encoding" not in seen.headers
    await router.settled()


async def test_a_body_that_cannot_be_unpacked_within_the_limits_is_refused(lab, start):
    router = await start(server := await lab.scripted(), max_body_bytes=2000, max_json_values=500)
    cases = [(b"br", PLAIN, 415), (b"gzip, zstd", PLAIN, 415)]
    for coding, pack in PACKERS.items():
        cases += [(coding, data, 400) for data in (PLAIN, pack(PLAIN)[:-1], pack(PLAIN) + b"x")]
        cases += [(coding, pack(data), 413) for data in (PLAIN.ljust(2001), b"[]," * 600)]
    for coding, data, status in cases:
        assert (await router.raw(packed(coding, data))).status == status, (coding, data)
    assert not server.requests
    assert (await router.raw(packed(b"zstd", zstd.compress(PLAIN.ljust(2000))))).status == 200
    await router.settled()


def test_the_memory_budget_is_charged_for_the_plain_body():
    budget = Budget(1500, 1000)
    first, second = HeldBody(budget), HeldBody(budget)
    for held in (first, second):
        held.add(zstd.compress(bytes(900)))
    first.unpack(b"zstd")
    with pytest.raises(Refusal, match="too many request bodies"):
        second.unpack(b"zstd")
    second.release()
    assert budget.free == 600


@given(st.sampled_from(list(PACKERS)), st.binary(max_size=200), st.integers(0, 200))
def test_unpacking_gives_the_body_or_one_byte_too_many(coding, plain, most):
    assert content_codings.unpack(PACKERS[coding](plain), coding, most) == plain[: most + 1]


def bombs():
    """Each unpacks to 4 GiB, by repeating one block of zeros."""
    packer = zlib.compressobj(wbits=31)
    head, block = (packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "ab")
    yield b"gzip", head + block * 4095
    # A frame with a window of 1 MiB, and blocks that each say "128 KiB of this byte".
    run = ((128 << 10) << 3 | 2).to_bytes(3, "little") + b"\0"
    yield b"zstd", b"\x28\xb5\x2f\xfd\x00\x50" + run * 32768


async def test_a_bomb_is_refused_under_a_memory_cap(lab):
    server = await lab.scripted()
    router = await asyncio.to_thread(lab.stack.enter_context, processes.router([server.url]))
    cap = psutil.Process(router.pid).memory_info().vms + (256 << 20)
    resource.prlimit(router.pid, resource.RLIMIT_AS, (cap, cap))
    reader, writer = await asyncio.open_connection("127.0.0.1", router.port)
    lab.stack.callback(writer.close)
    for coding, bomb in bombs():
        writer.write(packed(coding, bomb))
        got = await read_message(reader)
        assert (got.status, got.json["error"]["code"]) == (413, "body_too_large")
    writer.write(post())
    assert (await read_message(reader)).status == 200


async def test_a_websocket_offer_gets_426(lab, start):
    router = await start(server := await lab.scripted())
    offer = (
        b"GET /v1/responses HTTP/1.1\r\nhost: x\r\nconnection: Upgrade\r\nupgrade: websocket\r\n"
    )
    got = await router.raw(offer + b"sec-websocket-version: 13\r\n\r\n")
    assert (got.status, got.json["error"]["code"]) == (426, "websocket_not_supported")
    assert not server.requests


async def test_a_route_that_the_engines_lack_gives_404(lab, start):
    # vLLM and SGLang take the last segment for an id, which they serve for GET alone.
    router = await start(server := await lab.scripted(answers(reply(405))))
    for name in ("compact", "input_tokens"):
        got = await router.post(ASK, f"{RESPONSES}/{name}")
        assert (got.status, got.json["error"]["code"]) == (404, "unknown_route")
    assert [seen.start.split()[1] for seen in server.requests] == [f"{RESPONSES}/input_tokens"]
    assert not router.endpoints[0].health.failures
    await router.settled()


async def test_tokens_are_counted_by_a_server_that_can(lab):
    scripts = answers(reply(405)), answers(reply(body=b'{"input_tokens":3}'))
    router = await lab.router(*[await lab.scripted(each) for each in scripts], config="round-robin")
    for _ in scripts:
        assert (await router.post(ASK, f"{RESPONSES}/input_tokens")).json == {"input_tokens": 3}


async def test_helper_routes_keep_a_team_to_its_own_models_and_responses(lab, start, teams):
    servers = await storing(lab, 3)
    router = await start(*servers, teams_file=teams(a={"shareCache": True}, b={"models": ["n"]}))
    name = (await router.post(ASK, RESPONSES, key("a"))).json["id"]
    (home,) = (server for server in servers if server.requests)
    items = f"{RESPONSES}/{name}/input_items"
    home.pages[items] = reply(body=b'{"data":[]}')
    assert (await call(router, items, key("a"))).json == {"data": []}
    for path, method in ((items, "GET"), (f"{RESPONSES}/{name}", "DELETE")):
        assert (await call(router, path, key("b"), method)).json["error"]["code"] == "not_found"
    for path in (f"{RESPONSES}/input_tokens", "/v1/messages/count_tokens"):
        assert (await router.post(ASK, path, key("b"))).json["error"]["code"] == "model_not_found"
    chained = {"model": "n", "previous_response_id": name}
    got = await router.post(chained, f"{RESPONSES}/input_tokens", key("b"))
    assert got.json["error"]["code"] == "not_found"
    assert sum(len(server.requests) for server in servers) == 1
