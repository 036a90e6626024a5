"""Coverage-guided fuzzing of the parsers: python -m tests.fuzz TARGET SECONDS. See `make fuzz`."""

import asyncio
import gzip
import io
import json
import re
import sys
import tarfile
import tempfile
import zipfile
import zlib
from contextlib import redirect_stderr, redirect_stdout, suppress
from itertools import islice
from pathlib import Path
from random import Random

import atheris
import click
import msgspec
from backports import zstd

with atheris.instrument_imports(include=["warmroute"]):
    from tests import odd_peer
    from tests.extproc.wire import Wire, echo, frame
    from tests.wire import test_repeats
    from warmroute.cli.commands import check
    from warmroute.cluster.cipher import Cipher
    from warmroute.config import ConfigError, adapters, teams
    from warmroute.config.loader import preset_text
    from warmroute.core import Refusal, Request
    from warmroute.core.api.request import NOT_GIVEN
    from warmroute.extproc import http2
    from warmroute.extproc.grpc import GrpcServer
    from warmroute.front.budget import Budget, HeldBody
    from warmroute.loadgen.request_spec import RequestSpec
    from warmroute.loadgen.target import _prompt_fields
    from warmroute.plugins.prefix.known_caches import KnownCaches
    from warmroute.proxy.reader import Incoming, Reader
    from warmroute.testing import endpoint
    from warmroute.wire import (
        apis,
        body,
        continuation,
        engine_metrics,
        forms,
        hidden_usage,
        json_size,
        relayed,
        repeats,
        sse,
        stored_ids,
        system_messages,
        transcript,
        verdicts,
    )
    from warmroute.wire.continuation import Continuation, Next, Tokenized
    from warmroute.wire.engines import DIALECTS
    from warmroute.wire.kv_events import Decoder
    from warmroute.wire.replies import BodyWatcher, StreamWatcher
    from warmroute.wire.reply_edits import Editor
    from warmroute.wire.splice import Splice
    from warmroute.workload import catalog, chats, recorded_agents, session_files, traces
    from warmroute.workload.reader import Options, read
    from warmroute.workload.rows import Text, TraceError

FIXTURES = Path(__file__).parent / "fixtures"
LOOP = asyncio.new_event_loop()
# For the readers that take a path.
FOLDER = tempfile.TemporaryDirectory()


def halves(data):
    cut = data[0] * len(data) // 256 if data else 0
    return data[1:cut], data[max(cut, 1) :]


def written(name, data):
    (path := Path(FOLDER.name, name)).write_bytes(data)
    return path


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


def reply(data):
    whole, cut, plain = StreamWatcher(), StreamWatcher(), BodyWatcher()
    editors = [Editor(streamed, 3, {"model": str.upper}) for streamed in (True, False)]
    whole.feed(data[1:])
    for piece in halves(data):
        for watcher in (cut, plain):
            watcher.feed(piece)
        for editor in editors:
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
        for payload in sse.payloads(step):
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
    with suppress(TraceError):
        traces.setup(Text.of(data))
        reading = read(Text.of(data), Options())
        if reading.chats:
            workload = catalog.from_chats("", reading.chats)
        else:
            workload = catalog.from_trace("", traces.in_order(reading.items))
        items = workload.items(5, seed=0)
        assert all(0 <= item.at < float("inf") for item in items)
        assert all(item.prompt_tokens and item.output_tokens for item in items)


def form(data):
    """A content type, a zero and a body."""
    content_type, _, content = data.partition(b"\0")
    with suppress(Refusal):
        forms.has_plain_names(content, ())
    try:
        fields = forms.read(content, content_type)
    except Refusal:
        return
    renamed = fields | {"model": None if fields["model"] is None else "other"}
    assert forms.read(forms.with_model(content, "other"), content_type) == renamed
    if asking := hidden_usage.asking_in_form(content):
        assert forms.read(asking, content_type) == fields
        assert hidden_usage.asking_in_form(asking) is None


def verdict(data):
    end = sse.whole_events_end(data)
    assert sse.whole_events_end(data[:end]) == end
    assert not sse.whole_events_end(data[end:])
    for failed in (verdicts.in_events(data), verdicts.in_body(data, b"application/json")):
        if failed:
            assert 400 <= failed.status < 600
            assert sse.whole_events_end(data[: failed.at]) == failed.at
    for question in (verdicts.says_too_long, verdicts.has_finished, verdicts.ends_stream):
        question(data)
    with suppress(transcript.CannotContinue):
        transcript.check_plain(data)
        assert transcript.read(data).text.startswith(transcript.read(data[: len(data) // 2]).text)
    # Whatever a model writes, it is only text.
    text = data.decode("latin-1")
    event = transcript.encode({"choices": [{"delta": {"content": text}, "finish_reason": None}]})
    transcript.check_plain(event)
    assert transcript.read(event).text == text
    assert not (verdicts.in_events(event) or verdicts.has_finished(event))


def usage(data):
    """A request, a zero, and the engine's stream."""
    request, _, stream = data.partition(b"\0")
    with suppress(Refusal):
        fields = body.parse(request, 16)
        options = fields.get("stream_options", NOT_GIVEN)
        for dialect in DIALECTS.values() if fields.get("stream") else ():
            if asking := hidden_usage.asking(bytearray(request), options, dialect):
                asked = body.parse(asking, 32)
                assert asked["stream_options"]["include_usage"] is True
                assert len(asked) <= len(fields) + 1 and asked["stream"]
    usage_stripper, end = (
        hidden_usage.UsageStripper(),
        sse.whole_events_end(stream[: len(stream) // 2]),
    )
    relayed = usage_stripper.feed(stream[:end], False) + usage_stripper.feed(stream[end:], True)
    assert not usage_stripper.held
    assert relayed == stream or b'"usage"' in stream


def coding(data):
    for name in (b"gzip", b"deflate", b"zstd"):
        held = HeldBody(budget := Budget(3000, 2000))
        with suppress(Refusal):
            held.add(data)
            held.unpack(name)
            assert held.charged == len(held.data) <= 2000
        assert held.charged <= max(2001, len(data))
        held.release()
        assert budget.free == 3000


def size(data):
    def weight(value):
        """What `count` stands for, and the lists and objects by which it may be off."""
        if not isinstance(value, list | tuple):
            return json_size.WEIGHT if isinstance(value, str) else 1, 0
        inner = [item for pair in value for item in pair] if type(value) is tuple else value
        weights, containers = zip((json_size.WEIGHT, 1), *map(weight, inner), strict=True)
        return sum(weights), sum(containers)

    json_size.PIECE_BYTES = 1 << 16
    counted = json_size.count(data, 1 << 30)
    try:
        value = json.loads(data, object_pairs_hook=tuple)
        exact, containers = weight(value)
    except (ValueError, RecursionError):
        return
    if containers:
        assert counted <= json_size.MOST_PER_BYTE * len(data)
        # A key has no comma of its own.
        assert exact * (json_size.WEIGHT - 1) // json_size.WEIGHT <= counted + containers + 1
        assert counted <= exact + containers
        json_size.PIECE_BYTES = 3
        assert json_size.count(data, 1 << 30) == counted


def peers(data):
    """After a zero, changes to a real conversation. After anything else, a message in it."""
    if data[:1] == b"\0":
        places, values = odd_peer.PLACES, odd_peer.ODD_VALUES
        triples = zip(data[1::3], data[2::3], data[3::3], strict=False)
        picks = (((a << 8 | b) % len(places), c % len(values)) for a, b, c in triples)
        odd_peer.survives(odd_peer.edited((places[p], values[v]) for p, v in picks))
    elif data:
        messages = odd_peer.edited([])
        with suppress(ValueError):
            messages[data[0] % len(messages)] = Cipher(["none", "k"], "").open(data[1:])
        odd_peer.survives(messages)


def teams_file(data):
    try:
        found = teams.from_text(data.decode(errors="replace"), "teams.yaml")
    except ConfigError as error:
        # A team's name is shown, even if it is a key too.
        assert TEAM_KEY not in re.sub("of the team .*", "", str(error))
        return
    assert len({team.name for team in found.listed}) == len(found.listed)
    assert set(map(id, found.by_key.values())) <= set(map(id, found.listed))
    assert all(line.isprintable() for line in teams.describe(found).split("\n"))


def adapters_file(data):
    try:
        found = adapters.from_text(data.decode(errors="replace"), "adapters.yaml")
    except ConfigError as error:
        assert all(line.isprintable() for line in str(error).split("\n"))
        return
    assert len({entry.name for entry in found}) == len(found)
    assert all(adapters.is_adapter_name(e.name) and e.path.startswith("/") for e in found)


def repeat(data):
    """A byte that picks the API. Then a body's start and end, and what each turn adds between.

    Zeros separate them. A turn that begins with "=" is a whole body instead.
    """
    # So that a body of a few hundred bytes is a long conversation.
    repeats.LEAST_BYTES, repeats.LEAST_REST_BYTES, repeats._NEWEST_TURNS = 0, 8, 1
    repeats._STEP_BYTES, repeats._SAMPLE_BYTES, repeats._LEAST_NEW_BYTES = 32, 4, 24
    api = (apis.CHAT, apis.MESSAGES, apis.RESPONSES)[sum(data[:1]) % 3]
    start, _, rest = data[1:].partition(b"\0")
    end, *additions = rest.split(b"\0")
    known = repeats.Repeats(bytes(32), test_repeats.DEPTH)
    for added in additions:
        if added.startswith(b"="):
            sent = added[1:]
        else:
            start += added
            sent = start + end
        alone = test_repeats.facts(sent, api, block_bytes=8)
        # As text, since NaN is not equal to itself.
        assert repr(test_repeats.facts(bytearray(sent), api, known, 8)) == repr(alone)


def inlining(data):
    with suppress(Refusal):
        before = body.parse(data, 16)
        after = body.parse(once := body.with_system_messages_inlined(data, 16), 32)
        assert len(after) <= len(before)
        if not system_messages.has_late(before.get("messages")):
            assert once is data
        assert repr(body.loads(body.with_system_messages_inlined(once, 32))) == repr(after)


def stored_id(data):
    """No id opens for a team that it was not made for. Any name comes back from a video's."""
    name = data.decode(errors="replace")
    assert not (stored_ids.read_response(name, "other") or stored_ids.read_video(name, [b"other"]))
    for found in (stored_ids.read_response(name, "a"), stored_ids.read_video(name, [b"a"])):
        assert found is None or (found.server, found.model) == ("s", "m")
    video = stored_ids.StoredId("v", "s", name[:50])
    assert stored_ids.read_video(stored_ids.for_video(video, b"a"), [b"old", b"a"]) == video


def same_in_pieces(judge, data):
    """Gives the verdict, which must not depend on where the reply was cut."""
    first, second = halves(data)
    cut, whole = judge(), judge().feed(first + second, True)
    assert (cut.feed(first, False) or cut.feed(second, False) or cut.feed(b"", True)) == whole
    return whole


def ollama(data):
    same_in_pieces(relayed.OllamaLines, data)
    watcher = BodyWatcher()
    for piece in halves(data):
        watcher.feed(piece)
    assert all(n is None or n >= 0 for n in watcher.usage)
    # Whatever a model writes, it is only text.
    text, last = "a" + data.decode("latin-1"), OLLAMA.splitlines(keepends=True)[-1]
    for said in ({"response": text}, {"message": {"content": text}}):
        line = json.dumps(said | {"done": False}).encode() + b"\n"
        assert relayed.OllamaLines().feed(line + last, True) is None
        assert relayed.OllamaLines().feed(line, True)


def long_body(data):
    try:
        json.loads(data[1:].decode())
    except (ValueError, RecursionError):
        relayed.LongBody().feed(data[1:], True)
    else:
        same_in_pieces(relayed.LongBody, data)


def can_be_replayed(agents):
    for session in islice(agents.with_pauses_cut(300).replays(0), 3):
        assert session.turns and all(0 <= turn.pause <= 300 for turn in session.turns)
        for item in session.items():
            assert item.prompt_tokens > 0 and item.output_tokens > 0
            assert all(tokens >= 0 for _, tokens in item.segments)


def aiperf(data):
    """A byte that says what the rows' lengths mean, and a trace with sessions."""
    options = Options(prompts=(None, "added", "whole")[sum(data[:1]) % 3])
    with suppress(TraceError):
        items = traces.in_order(read(Text.of(data[1:]), options).items)
        assert all(0 <= item.at < float("inf") for item in items)
        agents = recorded_agents.agents_of(items)
        assert agents.turn_count == len(items)
        can_be_replayed(agents)


def batch(data):
    """Each request that is read can be simulated, and sent to every API."""
    with suppress(TraceError):
        reading = read(Text.of(data), Options(wants_text=True, keeps_exchanges=True))
        assert len(reading.exchanges) == len(reading.chats)
        for chat in reading.chats:
            assert chats.item(chat).output_tokens > 0
            ask = RequestSpec(chat.messages, 1, 1, verbatim=chat.verbatim, original=chat.original)
            for api in ("completion", "chat", "messages", "responses"):
                json.dumps(_prompt_fields(api, ask))


def session_file(data):
    """A byte that picks the file's ending, and its content."""
    name = ("a.json", "a.zip", "a.tar")[sum(data[:1]) % 3]
    with suppress(session_files.SessionFileError):
        can_be_replayed(session_files.read(written(name, data[1:])))


def any_file(data):
    """`warmroute check` tells its kind, and sums it up or says what is wrong."""
    path, shown = written("a.json", data), io.StringIO()
    with (
        redirect_stdout(shown),
        redirect_stderr(shown),
        suppress(click.ClickException, ConfigError),
    ):
        check.command.main([str(path)], standalone_mode=False)
    assert all(line.isprintable() for line in shown.getvalue().split("\n"))


def conversation(field, turns, more):
    """A seed for `repeat`. Its last turn is a whole body, with the fields in another order."""
    said, tools = [json.dumps(turn).encode() for turn in turns * 2], json.dumps(TOOLS).encode()
    start = b'{"model":"m","stream":true,"tools":%b,"%b":[%b' % (tools, field, said[0])
    last = b'={"%b":[%b],%b,"tools":%b}' % (field, b",".join(said), more, tools)
    return b"\0".join((start, b"],%b}" % more, *(b"," + turn for turn in said[1:]), last))


def archives(content):
    with zipfile.ZipFile(zipped := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("a/b.json"), content)
    (entry := tarfile.TarInfo("a/b.json")).size = len(content)
    tarred = entry.tobuf() + content + bytes(-len(content) % tarfile.BLOCKSIZE)
    return b"\1" + zipped.getvalue(), b"\2" + tarred, b"\2" + gzip.compress(tarred, mtime=0)


def inputs(pattern):
    return [path.read_bytes() for path in sorted(FIXTURES.glob(f"inputs/{pattern}"))]


CHAT = b'{"model":"m","tools":[1],"messages":[{"role":"user","content":[{"type":"image_url",'
CHAT += b'"image_url":{"url":"data:image/png;base64,iVBORw0KGgo="}}]}],"prompt":[[1],"a"]}'
POST = b"\x80POST /v1/completions HTTP/1.1\r\nexpect: 100-continue\r\n"
STORED = ["BlockStored", [1, b"2" * 32], None, [1, 2], 1, 1, "GPU", "a", [["a", "s"], None], 0]
REMOVED = {"type": "BlockRemoved", "block_hashes": [1], "medium": "GPU"}
ASKED = b'{"max_tokens":9,"stop":[" b"],"stream_options":{"include_usage":true},%b}'
SAID = b'data: {"id":"1","choices":[{"delta":{"content":"a "},"finish_reason":null}]}\n\n'
COUNTED = b'data: {"choices":[],"usage":{"completion_tokens":1}}\n\ndata: [DONE]\n\n'
INPUTS = inputs("*")
AZURE = b"TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-10 00:00:00.5+00:00,9,1\n"
RECORDED = b'{"format":"warmroute-trace","version":2,"block_tokens":16}\n{"kind":"setup"}\n'
PART = b'--b\r\ncontent-disposition: form-data; name="%b"%b\r\n\r\n%b\r\n'
FORM = PART % (b"model", b"", b"m") + PART % (b"stream", b"", b"true")
FORM += PART % (b"file", b'; filename="a.wav"\r\ncontent-type: audio/wav', b"RIFF") + b"--b--\r\n"
FAILED = b'data: {"error":{"type":"BadRequestError","code":400}}\n\nevent: error\r\n\r\n'
ENDED = SAID.replace(b"null", b'"stop"')
TEAM_KEY = "sk-7f3a9c1e5b"
TEAMS = f"""version: 1
teams:
- {{name: search, keys: [{TEAM_KEY}], priority: 1, models: [m], tokensPerMinute: 1.5M}}
- name: batch
  keys: ["sha256:{"ab" * 32}"]
  ttftTargetMs: 2000
  maxOpenRequests: 8
"""
ADAPTERS = b"""version: 1
adapters:
- &sql {name: sql, path: /adapters/sql, baseModel: m, minCopies: 2}
- <<: *sql
  name: "chat"
"""
TOOLS = [{"type": "function", "name": "f", "cache_control": {}}]
ASKS, NOTE = {"role": "user", "content": "Is it dry?"}, {"role": "system", "content": "Be brief."}
CALLS = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
USES = {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"a": 1}}]}
RESULT = {"role": "user", "content": [{"type": "tool_result", "content": "It is dry."}]}
OUTPUT = {"type": "function_call_output", "output": [{"type": "input_text", "text": "It is dry."}]}
SHOWS = {"role": "user", "content": [{"type": "image_url", "image_url": "a", "uuid": "b"}]}
OLLAMA = b'{"message":{"content":"a"},"done":false}\n{"response":"b","done":false}\n'
OLLAMA += b'{"response":"","done":true,"done_reason":"stop","prompt_eval_count":9,"eval_count":2}\n'
SESSION = b"""{"block_size":4,"hash_id_scope":"local","tool_tokens":4,"system_tokens":2,"requests":[
{"in":13,"out":2,"hash_ids":[1,2,3]},
{"duration_ms":1500,"system_tokens":4,"requests":[{"in":9,"out":0,"hash_ids":[7,8]}]},
{"in":21,"out":5,"hash_ids":[1,2,3,4,5],"think_time":2.5},
{"in":12,"out":1,"hash_ids":[1,2,6],"think_time":null},{"requests":[{"in":0}]}]}"""
HASHED = b"".join(
    b'{"session_id":"%b","timestamp":%d,"input_length":%d,"output_length":9,"hash_ids":%b}\n' % row
    for row in ((b"a", 0, 600, b"[1,2]"), (b"b", 5000, 9, b"[7]"), (b"a", 9000, 1100, b"[1,3,4]"))
)
OBJECTIVE = b"""apiVersion: inference.networking.x-k8s.io/v1alpha2
kind: InferenceObjective
metadata: {name: a}
spec: {priority: 1, poolRef: {name: p}}
"""
SEEDS = {
    repeat: [
        b"\0" + conversation(b"messages", [NOTE, ASKS, CALLS], b'"n":1,"kv_transfer_params":{}'),
        b"\0" + conversation(b"messages", [ASKS, CALLS, ASKS, SHOWS], b'"a":{"messages":[]}'),
        b"\1" + conversation(b"messages", [ASKS, USES, RESULT, NOTE], b'"system":"Be kind."'),
        b"\2" + conversation(b"input", [ASKS, OUTPUT], b'"instructions":"a","store":false'),
    ],
    inlining: [json.dumps({"messages": [NOTE, ASKS, NOTE, USES, NOTE, RESULT, NOTE]}).encode()],
    stored_id: [
        stored_ids.for_response(Request(chain=bytes(7), team="a"), bytes(8), "s", "m").encode(),
        stored_ids.for_video(stored_ids.StoredId("v", "s", "m"), b"a").encode(),
    ],
    ollama: [
        b"\x80" + OLLAMA,
        b"\x40" + OLLAMA[:72] + b'{"error":"a"}',
        b'\x80{"response":"","done":true,"done_reason":"stop"}\n',
    ],
    long_body: [
        b'\x80{"choices":[{"text":"a\\"}","logprobs":{"a":[[1]]},"finish_reason":"abort"}]}',
        b'\x40[{"text": "a", "meta_info": {"finish_reason": {"type": "abort"}}}]',
        b'\xc0{"predictions":[{"error":{"code":400}}],"eval_count":0}',
    ],
    aiperf: [bytes([n]) + rows for rows in (*inputs("aiperf-*"), HASHED) for n in range(3)],
    batch: [*inputs("*-batch.jsonl"), *inputs("openai-*"), *inputs("sharegpt-*")],
    session_file: [b"\0" + SESSION, *archives(SESSION)],
    any_file: [
        *INPUTS,
        *(preset_text(name).encode() for name in ("default", "llm-d")),
        *(TEAMS.encode(), ADAPTERS, SESSION, OBJECTIVE, RECORDED + HASHED),
        f"{TEAM_KEY * 2}\n".encode(),
        b"endpoints:\n- {address: 127.0.0.1, port: 8000, labels: {llm-d.ai/role: decode}}\n",
    ],
    form: [b'multipart/form-data; boundary="b"\0' + FORM],
    verdict: [SAID + FAILED, SAID + ENDED + COUNTED, SAID.replace(b"null", b'"abort"')],
    usage: [
        b'{"stream":true%b}\0' % options
        + SAID
        + ENDED
        + COUNTED.replace(b"[],", b'[],"timings":1,')
        for options in (b"", b',"stream_options":{"continuous_usage_stats":true}')
    ],
    size: [CHAT, b'[1,"a\\\\\\"[,",{"b":[[],2.5,null]}]', '{"a":[1]}'.encode("utf-16")],
    coding: [
        pack(plain)
        for pack in (gzip.compress, zlib.compress, zstd.compress)
        for plain in (CHAT, bytes(9000))
    ],
    peers: [
        b"\0\0\x09\x0c\0\x40\x02",
        *(bytes([3 + n]) + message for n, message in enumerate(odd_peer.edited([]))),
        b"\3" + Cipher(["k"], "").close(b""),
    ],
    teams_file: [TEAMS.encode()],
    adapters_file: [ADAPTERS],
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
    reply: [b"\x80" + path.read_bytes()[-2000:] for path in FIXTURES.glob("*.http")],
    metrics: [path.read_bytes() for path in FIXTURES.glob("*.txt")],
    events: [msgspec.msgpack.encode([1.0, [STORED, REMOVED, REMOVED, ["AllBlocksCleared"]], 0])],
}

# Changing bytes seldom leaves JSON valid, so these also get whole values changed.
TAKE_JSON = (repeat, inlining, ollama, long_body, aiperf, batch, session_file, any_file)
STRING = rb'"(?:[^"\\\0]|\\.)*"'
VALUE = re.compile(rb"%b|-?\d[\d.]*|true|false|null" % STRING)
CONTAINER = re.compile(rb"\[[^][]*\]|\{[^{}]*\}")
ODD = b"null true 0 -1 0.5 1e308 1e999 NaN 99999999999999999999 [] [[]] {} [{}]"
ODD += rb' "" "\ud800" "\u001b"'


def with_other_value(data, most_bytes, seed):
    """An odd one, or one from elsewhere in the input. Names count as values."""
    rng = Random(seed)
    found = [*VALUE.finditer(data), *CONTAINER.finditer(data)]
    if not found or rng.random() < 0.3:
        return atheris.Mutate(data, most_bytes)
    old, new = rng.choice(found), rng.choice((rng.choice(found)[0], rng.choice(ODD.split())))
    return (data[: old.start()] + new + data[old.end() :])[:most_bytes]


if __name__ == "__main__":
    target = {each.__name__: each for each in SEEDS}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[target]):
            Path(corpus, str(number)).write_bytes(seed)
        flags = [f"-max_total_time={sys.argv[2]}", "-seed=1", "-timeout=30", "-verbosity=1"]
        flags.append(f"-artifact_prefix={tempfile.gettempdir()}/warmroute-{sys.argv[1]}-")
        mutator = {"custom_mutator": with_other_value} if target in TAKE_JSON else {}
        atheris.Setup([sys.argv[0], *flags, corpus], target, **mutator)
        atheris.Fuzz()
