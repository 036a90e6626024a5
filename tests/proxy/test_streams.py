"""The short way for plain tokens, and tokens that are relayed together."""

import asyncio
import ssl
import struct
from random import Random
from socket import SO_LINGER, SOL_SOCKET

import pytest
import trustme

from tests.harness import PROMPT, STREAM_HEAD, TOKEN, chunk, post, read_message, reply, until
from tests.proxy import test_continuation as cuts
from tests.wire.reciter import heard
from warmroute.front.response import Response
from warmroute.net import outbox
from warmroute.proxy import plain_relay
from warmroute.proxy.plain_relay import PlainRelay
from warmroute.proxy.read_coalescer import STREAMS_PER_TURN, ReadCoalescer

STREAM = PROMPT | {"stream": True}
DONE, END = b"data: [DONE]\n\n", chunk(b"")
UNUSUAL = [
    b'data: {"model":"other","choices":[{"delta":{"role":"assistant","content":""}}]}\n\n',
    b'data: {"model":"other","choices":[{"delta":{"content":"an error, or \\"abort\\""}}]}\n\n',
    b'data: {"model":"other","choices":[{"delta":{"content":"a"}}]}\n\n',
    b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\n',
    b'data: {"choices":[],"usage":{"prompt_tokens":5,"completion_tokens":9}}\n\n',
    TOKEN.replace(b"\n", b"\r\n"),
    b": keep-alive\n\n",
    DONE,
]
FAILURES = [b"", b"", b"", cuts.ERROR, cuts.ABORT, cuts.ABORT.replace(b':"abort', b': "abort')]


def pieces_of_a_stream(rng):
    events = [TOKEN if rng.random() < 0.7 else rng.choice(UNUSUAL) for _ in range(20)]
    events.insert(rng.randrange(5, 20), rng.choice(FAILURES))
    pieces = [b""]
    for event in events:
        at = rng.randrange(len(event) + 1) if rng.random() < 0.15 else 0
        pieces[-1] += event[:at]
        if at or rng.random() < 0.8:
            pieces.append(b"")
        pieces[-1] += event[at:]
    return [piece for piece in pieces if piece]


async def relayed(router, server, pieces, headers, seed):
    """What the client gets of each piece, and what the router knows then and at the end."""
    _, writer = await router.connect()
    writer.write(post(STREAM, headers))
    await until(lambda: server.open_requests)
    (client,) = (c for c in router.proxy.connections if c.exchange)
    exchange, seen = client.exchange, []
    response, upstream = exchange._response, exchange._upstream
    leg, rng = exchange._routed.leg, Random(seed)
    client.transport, transport = Recorder(seen), client.transport
    upstream.data_received(STREAM_HEAD + chunk(TOKEN))
    client._outbox.flush()
    seen.clear()  # The head has the request's id.
    for piece in pieces if seed % 3 == 0 else [*pieces, b""]:  # Or the client leaves first.
        if exchange._upstream is not upstream:
            break
        upstream.data_received(chunk(piece))
        client._outbox.flush()
        seen.append((leg.progress.events, leg.progress.usage, leg.fault, leg.outcome))
        if (resumption := response.resumption) and rng.random() < 0.1:
            seen.append((resumption.kept.ending(), resumption.is_whole))
        elif rng.random() < 0.1:
            seen.append((response.is_between_events, response.relayed_bytes))
    client.transport = transport
    writer.transport.abort()
    await router.settled()
    seen.append((response.relayed_bytes, leg.progress.events, leg.outcome))
    upstream.abandon()
    await until(lambda: not server.open_requests)
    return seen


class Recorder:
    def __init__(self, seen):
        self.write, self.writelines = seen.append, seen.extend

    def is_closing(self):
        return False


@pytest.mark.parametrize("counts", [False, True], ids=["plain", "usage asked for"])
async def test_the_short_way_changes_nothing(lab, monkeypatch, tmp_path, counts):
    async def silent(request, reader, writer):
        await reader.read()

    server = await lab.scripted(silent)
    server.pages["/metrics"] = reply(200, b"vllm:num_requests_running 0\n")
    log = lab.stack.enter_context((tmp_path / "log").open("w"))
    router = await lab.router(server, retries=0, access_log=log.fileno() if counts else None)
    await until(lambda: router.endpoints[0].metrics.engine)
    short_way, relay, taken = Response.took_plain, PlainRelay.took, []

    def counted(backlog, data):
        taken.append(relay(backlog, data))
        return taken[-1]

    monkeypatch.setattr(PlainRelay, "took", counted)
    monkeypatch.setattr(plain_relay, "MOST_EVENTS", 5)
    for seed in range(40):
        pieces = pieces_of_a_stream(Random(seed))
        headers = b"" if seed % 5 else b"x-llm-d-model-name-rewrite: other\r\n"
        monkeypatch.setattr(Response, "took_plain", lambda *_: False)
        the_long_way = await relayed(router, server, pieces, headers, seed)
        monkeypatch.setattr(Response, "took_plain", short_way)
        assert await relayed(router, server, pieces, headers, seed) == the_long_way, seed
    assert 40 < sum(taken) < len(taken) - 40


class Stream:
    """One stream through a router whose rests last until the test ends them."""

    async def start(self, lab, tls=None, **options):
        async def script(request, reader, writer):
            if request.json.get("stream"):
                self.server = writer
                writer.write(STREAM_HEAD + chunk(TOKEN))
            else:
                writer.write(reply())

        self.scripted = await lab.scripted(script, tls=tls)
        self.router = await lab.router(self.scripted, relay_interval=3600, **options)
        self.reader, self.writer = await self.router.connect()
        self.writer.write(post(STREAM))
        await read_message(self.reader, with_body=False)
        assert await self.next_chunk() == TOKEN
        self.server.write(chunk(TOKEN))
        assert await self.next_chunk() == TOKEN
        (self.leg,) = self.router.endpoints[0].legs
        (self.exchange,) = (c.exchange for c in self.router.proxy.connections if c.exchange)
        self.upstream = self.exchange._upstream
        return self

    async def next_chunk(self):
        async with asyncio.timeout(10):
            size = int(await self.reader.readline(), 16)
            return (await self.reader.readexactly(size + 2))[:-2]

    async def remainder(self):
        piece = await self.next_chunk()
        return piece and piece + await self.remainder()

    async def send(self, *events):
        for event in events:
            self.server.write(chunk(event))
            await asyncio.sleep(0.003)

    def end_rest(self):
        self.router.proxy._coalescer._tick()


async def test_tokens_wait_unread_and_leave_together(lab):
    stream = await Stream().start(lab)
    await stream.send(TOKEN, TOKEN, TOKEN)
    assert stream.leg.progress.events == 2
    assert stream.leg.read_interval == 3600
    stream.end_rest()
    assert await stream.next_chunk() == TOKEN * 3
    assert stream.leg.progress.events == 5


async def test_a_burst_larger_than_one_read_waits_for_one_rest_only(lab):
    stream = await Stream().start(lab)
    await stream.send(TOKEN * 500, DONE, b"")
    stream.end_rest()
    assert await stream.remainder() == TOKEN * 500 + DONE


async def test_a_reset_during_a_rest_is_a_failure(lab):
    stream = await Stream().start(lab)
    no_linger = struct.pack("ii", 1, 0)
    stream.server.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_LINGER, no_linger)
    stream.server.transport.abort()
    await asyncio.sleep(0.01)
    stream.end_rest()
    assert b"backend_failed" in await stream.remainder()


async def test_a_token_that_comes_after_the_rest_does_not_wait(lab):
    stream = await Stream().start(lab)
    stream.end_rest()
    await stream.send(TOKEN)
    assert await stream.next_chunk() == TOKEN


async def test_the_end_of_a_stream_waits_for_one_rest_only(lab, tmp_path):
    """Even if it comes in pieces, and the router holds one of them back."""
    log = lab.stack.enter_context((tmp_path / "log").open("w"))
    stream = await Stream().start(lab, access_log=log.fileno())
    finish, usage = UNUSUAL[3:5]
    await stream.send(finish)
    stream.end_rest()
    await stream.send(usage, DONE, b"")
    assert await stream.remainder() == finish + DONE
    assert (await stream.router.post()).status == 200
    assert len(stream.scripted.requests) == 2


async def test_the_end_of_a_rest_does_not_end_a_slow_clients_pause(lab):
    stream = await Stream().start(lab)
    stream.exchange.pause(True)
    stream.end_rest()
    assert not stream.upstream.transport.is_reading()
    stream.exchange.pause(False)
    assert stream.upstream.transport.is_reading()


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "TLS"])
async def test_nothing_is_lost_if_the_server_closes_during_a_rest(lab, tmp_path, secure):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    stream = await Stream().start(lab, tls if secure else None, backend_ca_file=trusted)
    await stream.send(TOKEN, DONE, b"")
    stream.server.transport.abort()
    await asyncio.sleep(0.02)
    stream.end_rest()
    assert await stream.remainder() == TOKEN + DONE


async def test_a_stream_that_is_cut_during_a_rest_goes_on_elsewhere(lab):
    async def fail(stream, reader, writer):
        writer.write(STREAM_HEAD)
        for event in cuts.events(stream, 5).split(b"\n\n")[:-1]:
            writer.write(chunk(event + b"\n\n"))
            await asyncio.sleep(0.003)
        writer.close()

    router = await cuts.start(lab, fail, relay_interval=0.05)
    assert heard((await router.post(cuts.CHAT, cuts.ROUTE)).body) == cuts.WHOLE
    assert await cuts.outcomes(router) == ["continued"]


class Resting:
    def rest(self):
        self.resting = True

    def wake(self):
        self.resting = False


async def test_a_tick_lets_other_work_in_between_its_streams():
    rests, connections = ReadCoalescer(3600), [Resting() for _ in range(2 * STREAMS_PER_TURN + 1)]
    for connection in connections:
        rests.add(connection, 200)
    rests._tick()
    for left in (STREAMS_PER_TURN + 1, 1, 0):
        assert sum(connection.resting for connection in connections) == left
        await asyncio.sleep(0)


async def test_every_rest_ends_by_itself():
    rests, connections = ReadCoalescer(0.002), [Resting() for _ in range(6)]
    for connection in connections:
        rests.add(connection, 200)
        assert connection.resting
        await asyncio.sleep(0.0005)
    await until(lambda: not any(connection.resting for connection in connections))


class Wire:
    """A client's transport, which records what its outbox writes."""

    def __init__(self):
        self.written = []
        self.outbox = outbox.Outbox()
        self.write, self.writelines = self.written.append, self.written.extend

    def is_closing(self):
        return False


async def test_tokens_leave_in_order_among_other_writes():
    wire, rng = Wire(), Random(0)
    sent = [b"%d" % n * rng.choice([1] * 50 + [9000]) for n in range(5000)]
    for data in sent:
        (wire.outbox.put if rng.random() < 0.1 else wire.outbox.put_tokens)(wire, data)
        if rng.random() < 0.3:
            await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert wire.written == sent
