"""Coverage-guided fuzzing of the parsers: python -m tests.fuzz TARGET SECONDS. See `make fuzz`."""

import asyncio
import gzip
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import msgspec

with atheris.instrument_imports(include=["warmroute"]):
    from tests.extproc.wire import Wire, echo, frame
    from warmroute.core import Refusal, Request
    from warmroute.extproc import http2
    from warmroute.extproc.grpc import GrpcServer
    from warmroute.front.budget import Budget
    from warmroute.plugins.prefix.known_caches import KnownCaches
    from warmroute.proxy.reader import Incoming, Reader
    from warmroute.testing import endpoint
    from warmroute.wire import apis, body, continuation, engine_metrics, transcript
    from warmroute.wire.continuation import Continuation, Next, Tokenized
    from warmroute.wire.kv_events import Decoder
    from warmroute.wire.replies import BodyWatcher, StreamWatcher
    from warmroute.wire.reply_edits import Editor
    from warmroute.wire.splice import Splice
    from warmroute.workload import catalog, traces
    from warmroute.workload.reader import Options, read
    from warmroute.workload.rows import Text

FIXTURES = Path(__file__).parent / "fixtures"
LOOP = asyncio.new_event_loop()


def halves(data):
    cut = data[0] * len(data) // 256 if data else 0
    return data[1:cut], data[max(cut, 1) :]


def http(data):
    reader = Reader(1000, budget := Budget(3000, 2000))
    for piece in halves(data):
        reader.feed(piece)
    for request in reader.ready:
        if isinstance(request, Incoming):
            assert not any(b"\n" in name + value for name, value in request.headers.items())
            for api in apis.APIS:
                with suppress(Refusal):
                    body.read(request.body.data, api, Request(), 16)
    reader.close()
    assert budget.free == 3000


def grpc(data):
    async def run():
        server = GrpcServer({"/echo": echo}, 2000)
        connection = server.connection()
        connection.connection_made(wire := Wire())
        for piece in (http2.PREFACE, *halves(data)):
            if not wire.closed:
                connection.data_received(piece)
            await asyncio.sleep(0)
        connection.connection_lost(None)
        for _ in range(3):
            await asyncio.sleep(0)
        assert len(asyncio.all_tasks()) == 1

    LOOP.run_until_complete(run())


def sse(data):
    whole, cut, plain, editor = StreamWatcher(), StreamWatcher(), BodyWatcher(), Editor(3, "a", "b")
    whole.feed(data[1:])
    for piece in halves(data):
        for watcher in (cut, plain):
            watcher.feed(piece)
        editor.feed(piece, False)
    assert whole.events == cut.events
    assert all(n is None or n >= 0 for watcher in (whole, cut, plain) for n in watcher.usage)


def splice(data):
    """A request, what its client was sent and the next server's stream, with zeros between."""
    request, _, streams = data.partition(b"\0")
    before, _, after = streams.partition(b"\0")
    with suppress(Refusal, transcript.CannotContinue):
        fields = body.parse(request, 16)
        api = apis.CHAT if "messages" in fields else apis.COMPLETIONS
        continuation.check(api, fields, before, False)
        rest = Continuation(api, request, fields, transcript.read(before))
        sizes = {"anchor": 1, "prompt": 5, "both": 7, "stripped both": 7}
        step = rest.plan(
            {name: Tokenized([1] * sizes.get(name, 3), 99) for name in rest.questions()}
        )
        if isinstance(step, Next):
            assert body.parse(step.body, 32).keys() >= fields.keys()
            step = Splice(step.seam).feed(after)
        for payload in transcript.payloads(step):
            assert payload == b"[DONE]" or payload.startswith(b"{")
        assert step.endswith(b"\n\n") or not step


def metrics(data):
    found = engine_metrics.read(data)
    assert all(n is None or 0 <= n < float("inf") for n in (found.waiting, found.running))
    assert found.kv_usage is None or 0 <= found.kv_usage <= 1
    assert min(found.max_adapters, found.block_tokens, found.cache_tokens) >= 0


def events(data):
    caches, server = KnownCaches({}, 1000), endpoint("a")
    caches.begin(server, whole=True)
    caches.apply(server, Decoder().decode(data).events)
    caches.forget(server)
    assert caches.index.blocks == 0


def trace(data):
    with suppress(traces.TraceError):
        traces.setup(Text.of(data))
        reading = read(Text.of(data), Options())
        if reading.chats:
            workload = catalog.from_chats("", reading.chats)
        else:
            workload = catalog.from_trace("", traces.in_order(reading.items))
        items = workload.items(5, seed=0)
        assert all(0 <= item.at < float("inf") for item in items)
        assert all(item.prompt_tokens and item.output_tokens for item in items)


CHAT = b'{"model":"m","tools":[1],"messages":[{"role":"user","content":[{"type":"image_url",'
CHAT += b'"image_url":{"url":"data:image/png;base64,iVBORw0KGgo="}}]}],"prompt":[[1],"a"]}'
POST = b"\x80POST /v1/completions HTTP/1.1\r\nexpect: 100-continue\r\n"
STORED = ["BlockStored", [1, b"2" * 32], None, [1, 2], 1, 1, "GPU", "a", [["a", "s"], None], 0]
REMOVED = {"type": "BlockRemoved", "block_hashes": [1], "medium": "GPU"}
ASKED = b'{"max_tokens":9,"stop":[" b"],"stream_options":{"include_usage":true},%b}'
SAID = b'data: {"id":"1","choices":[{"delta":{"content":"a "},"finish_reason":null}]}\n\n'
COUNTED = b'data: {"choices":[],"usage":{"completion_tokens":1}}\n\ndata: [DONE]\n\n'
INPUTS = [path.read_bytes() for path in sorted(FIXTURES.glob("inputs/*"))]
AZURE = b"TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-10 00:00:00.5+00:00,9,1\n"
RECORDED = b'{"format":"warmroute-trace","version":2,"block_tokens":16}\n{"kind":"setup"}\n'
SEEDS = {
    trace: [
        *INPUTS,
        gzip.compress(INPUTS[0], mtime=0),
        RECORDED + INPUTS[1],
        AZURE + b"2024-05-10 00:00:01,8,2",
    ],
    splice: [
        b"\0".join((ASKED % prompt, SAID, SAID + COUNTED))
        for prompt in (b'"prompt":"a","echo":true', b'"messages":[{"role":"user","content":"a"}]')
    ],
    http: [
        POST + b"content-length: %d\r\n\r\n%b" % (len(CHAT), CHAT),
        POST + b"transfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
        POST + b"connection: upgrade\r\nupgrade: h2c\r\ncontent-length: 2\r\n\r\n{}",
    ],
    grpc: [
        b"\xc0"
        + frame(http2.SETTINGS, 0, 0, b"\0\4\0\0\0\3")
        + frame(http2.HEADERS, 0, 1, http2.header_block({":path": "/echo"}))
        + frame(http2.CONTINUATION, http2.END_HEADERS, 1)
        + frame(http2.DATA, 0, 1, b"\0\0\0\0\2hi")
        + frame(http2.PING, 0, 0, bytes(8))
        + frame(http2.WINDOW_UPDATE, 0, 1, b"\0\0\0\7")
        + frame(http2.RST_STREAM, 0, 1, bytes(4))
    ],
    sse: [b"\x80" + path.read_bytes()[-2000:] for path in FIXTURES.glob("*.http")],
    metrics: [path.read_bytes() for path in FIXTURES.glob("*.txt")],
    events: [msgspec.msgpack.encode([1.0, [STORED, REMOVED, REMOVED, ["AllBlocksCleared"]], 0])],
}

if __name__ == "__main__":
    target = {each.__name__: each for each in SEEDS}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[target]):
            Path(corpus, str(number)).write_bytes(seed)
        flags = [f"-max_total_time={sys.argv[2]}", "-seed=1", "-timeout=30", "-verbosity=1"]
        flags.append(f"-artifact_prefix={tempfile.gettempdir()}/warmroute-{sys.argv[1]}-")
        atheris.Setup([sys.argv[0], *flags, corpus], target)
        atheris.Fuzz()
