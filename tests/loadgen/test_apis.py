"""`bench` over Messages and Responses."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import FIXTURES
from tests.session_files import write_sessions
from warmroute.loadgen import translation
from warmroute.loadgen.request_spec import RequestSpec
from warmroute.loadgen.tokens import Counter
from warmroute.loadgen.typed_call import TypedCall
from warmroute.report.results import Row

each_api = pytest.mark.parametrize("api", ["messages", "responses"])


def capture(api):
    lines = (FIXTURES / f"vllm-{api}-stream.http").read_bytes().splitlines()
    return b"".join(line + b"\n\n" for line in lines if line.startswith(b"data:"))


def heard(*pieces, content_type=b"text/event-stream"):
    reply = SimpleNamespace(status=200, headers=[(b"content-type", content_type)])
    ask, row = RequestSpec((), 8, 1), Row(0, "", 0, 0, 1)
    call = TypedCall(row, ask, False, Counter(), lambda _: None, 0, True)
    for number, piece in enumerate(pieces, 1):
        call.on_data(reply, piece, number == len(pieces))
    return call


@each_api
@settings(max_examples=30)
@given(cut=st.floats(0, 1))
def test_real_streams_give_each_token_once_however_they_are_cut(api, cut):
    long_echo = json.dumps('{"text":"x","error":{}}' * 4000).encode()
    stream = capture(api).replace(b'"instructions":null', b'"instructions":' + long_echo)
    at = int(cut * len(stream))
    call = heard(stream[:at], stream[at:])
    assert (call.answer(), len(call.times)) == ("The capital of France is Paris.", 7)
    row = call.row
    assert (row.cause, row.prompt_tokens, row.cached_tokens, row.output_tokens) == ("", 37, 32, 8)


ERROR = {"message": "It broke."}
ENDINGS = {
    "none": (None, "Stream cut short"),
    "an abort": ({"type": "message_delta", "delta": {"stop_reason": None}}, "Stream cut short"),
    "an error": ({"type": "error", "error": ERROR}, "Error event"),
    "a failed response": ({"type": "response.failed", "response": {"error": ERROR}}, "Error event"),
}


@pytest.mark.parametrize(("last", "cause"), ENDINGS.values(), ids=ENDINGS)
def test_a_stream_that_does_not_finish_has_failed(last, cause):
    begun = b"\n\n".join(capture("messages").split(b"\n\n")[:4])
    row = heard(begun + b"\n\ndata: %b\n\n" % json.dumps(last).encode()).row
    assert (row.cause, row.message) == (cause, "It broke." if cause == "Error event" else "")


def test_a_whole_reply_of_another_api_is_no_answer():
    call = heard(b'{"choices":[]}', content_type=b"application/json")
    assert call.row.cause == "200 - Not a completion"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", ["anthropic_messages", "responses"])
def test_an_ordinary_load(run, engine, api, stream):
    flags = "--concurrency", 1, "--requests", 3, "--output-tokens", 5, "--prefix-tokens", 100
    outcome = run(*flags, "--workers", 1, api={"type": api, "streaming": stream})
    assert outcome.counts == (3, 0)
    assert ("cannot force" in outcome.output) == (api != "responses")
    assert all(("ignore_eos" in body) == (api == "responses") for body in engine.bodies)
    assert all("system" in body or "instructions" in body for body in engine.bodies)
    assert outcome.report["summary"]["successes"]["output_len"]["mean"] == 5


@each_api
def test_agents_send_back_real_answers_and_find_them_cached(run, engine, tmp_path, api):
    shape = {"shared": 1000, "opening": 2000, "result": 50, "answer": 20}
    folder = write_sessions(tmp_path / "sessions", [9], pause=0.001, **shape)
    outcome = run("--workload", folder, "--duration", 0.4, "--sessions", 1, "--api", api)
    first, second, *_ = engine.seen
    _, answer, _ = second.body.get("messages") or second.body["input"]
    assert answer["content"] in (first.answer, [{"type": "text", "text": first.answer}])
    assert {tool["name"] for tool in second.body["tools"]} > {"read", "write"}
    assert outcome.counts[1] == 0 and outcome.report["turns"][0]["cached_share"] > 0.4


PICTURE = "data:image/png;base64,AAAA"
TOOL_LOOP = {
    "messages": [
        {"role": "system", "content": "s"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PICTURE}}]},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": '{"a":1}'}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "r"},
    ],
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "tool_choice": "required",
}


@pytest.mark.parametrize(
    ("choice", "parallel", "sent"),
    [
        (None, False, {"type": "auto", "disable_parallel_tool_use": True}),
        ("required", False, {"type": "any", "disable_parallel_tool_use": True}),
        ("none", False, {"type": "none"}),
        ("auto", True, {"type": "auto"}),
    ],
)
def test_messages_is_told_to_make_one_call_at_a_time(choice, parallel, sent):
    chat = TOOL_LOOP | {"tool_choice": choice, "parallel_tool_calls": parallel}
    assert translation.to_messages(chat)["tool_choice"] == sent


def test_clients_with_no_request_to_send_are_not_reported(run):
    outcome = run("--concurrency", 8, "--requests", 3, "--output-tokens", 2)
    assert outcome.report["stages"][0]["load_summary"]["concurrency"] == 3


def test_a_data_set_s_tool_loop_as_messages():
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "r"}]}
    assert translation.to_messages(TOOL_LOOP) == {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            {"role": "user", "content": [{"type": "image", "source": source}]},
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result]},
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "any"},
    }


def test_a_data_set_s_tool_loop_as_responses():
    image = {"type": "input_image", "image_url": PICTURE, "detail": "auto"}
    assert translation.to_responses(TOOL_LOOP) == {
        "instructions": "s",
        "input": [
            {"role": "user", "content": [image]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a":1}'},
            {"type": "function_call_output", "call_id": "1", "output": "r"},
        ],
        "tools": [{"type": "function", "name": "f"}],
        "tool_choice": "required",
    }
