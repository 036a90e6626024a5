"""An abort in each API, as vLLM 0.32 and SGLang 1.0 write it in their `serving` modules."""

import asyncio
import json

import aiohttp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import PROMPT, STREAM_HEAD, answers, chunk, reply
from warmroute.core.api.faults import Fault
from warmroute.wire import verdicts
from warmroute.wire.relayed import LongBody

MESSAGES, RESPONSES, COHERE = "/v1/messages", "/v1/responses", "/cohere/v2/chat"
JSON = b"content-type: application/json\r\n"
DONE = b"data: [DONE]\n\n"


def dump(value):
    return json.dumps(value, separators=(",", ":")).encode()


def named(*events):
    return b"".join(b"event: %b\ndata: %b\n\n" % (e["type"].encode(), dump(e)) for e in events)


def unnamed(*events):
    return b"".join(b"data: %b\n\n" % dump(event) for event in events) + DONE


def usage(made):
    return {"input_tokens": 5, "output_tokens": made}


def message(text, made, **ending):
    content = [{"type": "text", "text": text}]
    return {"type": "message", "content": content, **ending, "usage": usage(made)}


def messages(text, made, reason):
    return named(
        {"type": "message_start", "message": message("", 0, stop_reason=None)},
        *[{"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}][:made],
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage(made)},
        {"type": "message_stop"},
    )


def response(text, made, status, **more):
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
    return {"object": "response", "output": output, "status": status, "usage": usage(made), **more}


def responses(text, made, status):
    return named(
        {"response": response("", 0, "in_progress", usage=None), "type": "response.created"},
        *[{"delta": text, "type": "response.output_text.delta"}][:made],
        {"response": response(text, made, status), "type": "response.completed"},
    )


def cohere(text, made, reason):
    answer = {"role": "assistant", "content": [{"type": "text", "text": text}]}
    return {"finish_reason": reason, "message": answer, "usage": {"tokens": usage(made)}}


def coheres(text, made, reason):
    return unnamed(
        {"type": "message-start", "delta": {"message": {"role": "assistant"}}},
        *[{"type": "content-delta", "delta": {"message": {"content": {"text": text}}}}][:made],
        {"type": "message-end", "delta": {"finish_reason": reason, "usage": usage(made)}},
    )


SGLANG_ERROR = {"code": "server_error", "message": "Aborted"}
SGLANG_ABORT = {"text": "Par", "meta_info": {"finish_reason": {"type": "abort"}}}
WHOLE = {
    "vLLM's Messages": (MESSAGES, message("Par", 1)),
    "SGLang's Messages": (MESSAGES, message("", 0, stop_reason="end_turn")),
    "vLLM's Responses": (RESPONSES, response("", 0, "completed")),
    "vLLM's Responses with harmony": (RESPONSES, response("Par", 1, "cancelled")),
    "SGLang's Responses": (RESPONSES, response("Par", 1, "failed", error=SGLANG_ERROR)),
    "vLLM's Cohere chat": (COHERE, cohere("", 0, "COMPLETE")),
    "an error in Cohere chat": (COHERE, cohere("Par", 1, "ERROR")),
    "SGLang's Ollama": ("/api/generate", {"response": "", "done_reason": "stop", "eval_count": 0}),
    "SGLang's batch": ("/generate", [SGLANG_ABORT]),
    "SGLang's Vertex": ("/vertex_generate", {"predictions": [SGLANG_ABORT]}),
}
EMPTY_STREAMS = {
    "vLLM's Messages": (MESSAGES, messages("", 0, None)),
    "SGLang's Messages": (MESSAGES, messages("", 0, "end_turn")),
    "vLLM's Responses": (RESPONSES, responses("", 0, "completed")),
    "vLLM's Cohere chat": (COHERE, coheres("", 0, "COMPLETE")),
    "an error in Cohere chat": (COHERE, coheres("", 0, "ERROR")),
    "chat": ("/v1/chat/completions", unnamed({"choices": [{"delta": {"role": "assistant"}}]})),
}
CUT_STREAMS = {
    "vLLM's Messages, midway": (MESSAGES, messages("Par", 1, None)),
    "vLLM's Responses with harmony, midway": (RESPONSES, responses("Par", 1, "cancelled")),
    "Cohere chat that just stops": (
        COHERE,
        coheres("Par", 1, "COMPLETE").replace(b',"usage":' + dump(usage(1)), b""),
    ),
    "Cohere chat, midway": (COHERE, coheres("Par", 1, "ERROR")),
}
ANSWERS = [
    # The model ended its answer at once.
    dump(message("", 1, stop_reason="end_turn")),
    dump(response("", 1, "completed")),
    dump(cohere("", 1, "COMPLETE")),
    # The server counts nothing.
    dump(message("Paris", 0, stop_reason="end_turn")),
    dump(response("Paris", 0, "completed")),
    dump(cohere("Paris", 0, "COMPLETE")),
    messages("Paris", 1, "end_turn").replace(b'"output_tokens":1', b'"output_tokens":0'),
    dump(response("", 0, "queued", error=None)),
    dump(response("Par", 1, "incomplete")),
    responses("Paris", 1, "completed"),
    coheres("Paris", 1, "COMPLETE"),
]


def streams(events):
    return answers(STREAM_HEAD + b"".join(map(chunk, events.splitlines(True))) + chunk(b""))


def faults(router):
    return sum(endpoint.health.faults.total() for endpoint in router.endpoints)


@pytest.mark.parametrize("data", ANSWERS, ids=range(len(ANSWERS)))
def test_a_short_or_uncounted_answer_is_no_abort(data):
    assert verdicts.in_body(data, b"application/json") is None


def test_an_abort_is_seen_beside_logprobs_that_are_not_json():
    data = b'{"choices":[{"logprobs":[-Infinity],"finish_reason":"abort"}]}'
    assert verdicts.in_body(data, b"").fault is Fault.ABORTED


async def test_an_abort_that_the_client_has_not_seen_goes_to_another_server(lab):
    cases = [(k, path, answers(reply(200, dump(body), JSON))) for k, (path, body) in WHOLE.items()]
    cases += [(k, path, streams(events)) for k, (path, events) in EMPTY_STREAMS.items()]
    for name, path, script in cases:
        bad, good = await lab.scripted(script), await lab.scripted(answers(reply(200, b'{"a":1}')))
        router = await lab.router(bad, good, config="round-robin")
        assert ((await router.post(PROMPT, path)).body, faults(router)) == (b'{"a":1}', 1), name


async def one_server(lab, front):
    """With a function that has the server answer one request by a script."""
    scripts = []

    async def script(*call):
        await scripts[-1](*call)

    start = lab.router if front == "proxy" else lab.picker
    router = await start(await lab.scripted(script))

    async def ask(path, then, **fields):
        scripts.append(then)
        return await router.post(PROMPT | fields, path)

    return router, ask


@pytest.mark.parametrize("front", ["proxy", "envoy"])
async def test_with_no_other_server_the_client_gets_an_error(lab, front):
    router, ask = await one_server(lab, front)
    fine = answers(reply(200, dump(message("Paris", 1, stop_reason="end_turn")), JSON))
    for name, (path, body) in WHOLE.items():
        got = await ask(path, answers(reply(200, dump(body), JSON)))
        assert (got.status, got.json["error"]["code"]) == (502, "backend_failed"), name
        assert (await ask(MESSAGES, fine)).status == 200
    got = await ask(MESSAGES, answers(reply(200, b'{"error":{"code":500}}', JSON)))
    assert (got.status, got.json) == (500, {"error": {"code": 500}})
    for name, (path, events) in (EMPTY_STREAMS | CUT_STREAMS).items():
        assert (await ask(MESSAGES, fine)).status == 200
        before, got = faults(router), await ask(path, streams(events), stream=True)
        told = b'"ERROR"' if path == COHERE else b'"backend_failed"'
        assert got.status == 502 or told in got.body, name
        assert faults(router) > before, name
    await router.settled()


@pytest.mark.parametrize("front", ["proxy", "envoy"])
async def test_a_tool_s_input_is_not_taken_for_a_failure(lab, front):
    call = {"type": "tool_use", "input": {"finish_reason": "error", "error": {"code": 500}}}
    body = dump(message("", 9, stop_reason="tool_use") | {"content": [call]})
    router, ask = await one_server(lab, front)
    got = await ask(MESSAGES, answers(reply(200, body, JSON)))
    assert (got.status, got.body, faults(router)) == (200, body, 0)


def in_pieces(content_type, *pieces):
    async def script(request, reader, writer):
        writer.write(STREAM_HEAD.replace(b"text/event-stream", content_type))
        for piece in (*pieces, b""):
            writer.write(chunk(piece))
            await asyncio.sleep(0.005)

    return script


def ollama(*lines):
    return in_pieces(b"application/x-ndjson", *(dump(line) + b"\n" for line in lines))


WORD = {"message": {"role": "assistant", "content": "Par"}, "done": False, "done_reason": None}
LAST = {"message": {"role": "assistant", "content": ""}, "done": True, "done_reason": "stop"}


async def test_an_ollama_stream_that_fails_before_its_text_goes_to_another_server(lab):
    for lines in ([LAST], [{"error": "out of memory"}], []):
        bad, good = await lab.scripted(ollama(*lines)), await lab.scripted(ollama(WORD, LAST))
        router = await lab.router(bad, good, config="round-robin")
        got = await router.post(PROMPT, "/api/chat")
        assert (got.body.splitlines(), faults(router)) == ([dump(WORD), dump(LAST)], 1), lines


@pytest.mark.parametrize("front", ["proxy", "envoy"])
async def test_a_reply_that_is_relayed_before_it_fails_does_not_seem_to_end(
    lab, front, monkeypatch
):
    monkeypatch.setattr("warmroute.front.first_chunk.MAX_KEPT_BYTES", 100)
    monkeypatch.setattr("warmroute.extproc.stream.MAX_KEPT_BYTES", 100)
    router, ask = await one_server(lab, front)
    start = b'{"choices":[{"text":"%b",' % (b"word " * 30)
    ends = {why: b'"finish_reason":"%b"}]}' % why for why in (b"stop", b"abort")}
    loaded = {"response": "", "done": True, "done_reason": "stop", "eval_count": None}
    for path, script in [
        ("/api/chat", ollama(WORD, LAST)),
        ("/api/generate", ollama(loaded)),
        ("/v1/completions", in_pieces(b"application/json", start, ends[b"stop"])),
    ]:
        assert ((await ask(path, script)).status, faults(router)) == (200, 0)
    told = await ask("/api/chat", ollama(WORD, {"error": "out of memory"}))
    assert b"out of memory" in told.body and faults(router) == 1
    for path, script in [
        ("/api/chat", ollama(WORD, WORD)),
        ("/v1/completions", in_pieces(b"application/json", start, ends[b"abort"])),
    ]:
        with pytest.raises(aiohttp.ClientError):
            await ask(path, script)
    assert faults(router) == 3
    await router.settled()


LOOK_ALIKES = st.recursive(
    st.sampled_from(["abort", 'a"}\\', "é" * 40, 1.5, None]),
    lambda inner: st.lists(inner) | st.dictionaries(st.just("finish_reason"), inner),
    max_leaves=6,
)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(LOOK_ALIKES, st.sampled_from(["stop", "abort"]), st.integers(1, 40), st.booleans())
def test_a_long_body_is_judged_alike_however_it_is_cut(output, reason, size, escapes):
    native = {"text": output, "meta_info": {"logprobs": output, "finish_reason": {"type": reason}}}
    choices = [{"finish_reason": "stop"}, {"message": output, "finish_reason": reason}]
    for body in ({"choices": choices}, [native], {"predictions": [native]}):
        data, judge = json.dumps(body, ensure_ascii=escapes).encode(), LongBody()
        assert not any(judge.feed(data[at : at + size], False) for at in range(0, len(data), size))
        assert bool(judge.feed(b"", True)) == (reason == "abort")
