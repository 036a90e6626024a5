"""Asking for a stream's usage, and giving the client the stream that it would have had."""

import json
from random import Random

import pytest

from warmroute.core.api.request import NOT_GIVEN
from warmroute.wire import forms, hidden_usage
from warmroute.wire.engines import dialect_of
from warmroute.wire.hidden_usage import UsageStripper
from warmroute.wire.replies import StreamWatcher

DONE = b"data: [DONE]\n\n"
USAGE = {"usage": {"prompt_tokens": 5, "completion_tokens": 2}}
ASKED = {"include_usage": True, "continuous_usage_stats": False}


def event(text=None, finish=None, **more):
    choices = [] if text is None else [{"text": text, "finish_reason": finish}]
    return (
        b"data: %b\n\n" % json.dumps({"choices": choices, **more}, separators=(",", ":")).encode()
    )


TRICKY = event('"finish_reason":"stop"}],"choices":[],"usage":{"prompt_tokens":1}\n\n')
PRINT, TIMINGS = {"system_fingerprint": "b1"}, {"timings": {"prompt_ms": 1.50, "predicted_n": 2}}
NULL = {"usage": None}
# What each engine sends when it is asked, and when it is not.
STREAMS = {
    "vllm": (
        [TRICKY, event("b", "stop"), event(**USAGE, **PRINT), DONE],
        [TRICKY, event("b", "stop", **PRINT), DONE],
    ),
    "llama.cpp": (
        [event("a", **PRINT), event("", "stop", **PRINT), event(**PRINT, **USAGE, **TIMINGS), DONE],
        [event("a", **PRINT), event("", "stop", **PRINT, **TIMINGS), DONE],
    ),
    "sglang, with an event of its own that has no choices": (
        [event("a", "stop", **NULL), event(**NULL, sglext={"x_tokens": 1}), event(**USAGE), DONE],
        [event("a", "stop", **NULL), event(**NULL, sglext={"x_tokens": 1}), DONE],
    ),
    "tensorrt-llm, with usage for each prompt": (
        [event("a", "stop"), event(**USAGE), event("b"), event("c", "stop"), event(**USAGE), DONE],
        [event("a", "stop"), event("b"), event("c", "stop"), DONE],
    ),
    "vllm --enable-force-include-usage": [
        [event("a", **USAGE), event("b", "stop", **USAGE), event(**USAGE, **PRINT), DONE]
    ]
    * 2,
    "a server that ignores the question": [[event("a"), event("b", "stop")]] * 2,
}


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize(("asked", "unasked"), STREAMS.values(), ids=STREAMS)
def test_the_client_gets_the_bytes_of_an_unasked_stream_however_events_arrive(
    asked, unasked, newline
):
    rng = Random(1)
    for _ in range(30):
        usage_stripper, got, left = UsageStripper(), b"", list(asked)
        while left:
            count = rng.randint(0, len(left))
            piece, left = b"".join(left[:count]), left[count:]
            got += usage_stripper.feed(piece.replace(b"\n", newline), not left)
        assert got == b"".join(unasked).replace(b"\n", newline)


def test_text_is_never_held_back_or_copied():
    assert UsageStripper().feed(TRICKY, False) is TRICKY


# The engine, the client's options, and the options that are sent. None leaves the body alone.
OPTIONS = {
    "none": ("vllm", NOT_GIVEN, ASKED),
    "null": ("trtllm-serve", None, ASKED),
    "an unknown server gets only OpenAI's field": ("", NOT_GIVEN, {"include_usage": True}),
    "already asked": ("vllm", {"include_usage": True}, None),
    "declined": ("vllm", {"include_usage": False, "other": 1}, ASKED | {"other": 1}),
    "running usage alone does nothing in vllm": ("vllm", {"continuous_usage_stats": True}, ASKED),
    "but it does in sglang": ("sglang", {"continuous_usage_stats": True}, None),
    "empty options ask tensorrt-llm": ("trtllm-serve", {}, None),
    "left for the engine to refuse": ("vllm", "yes", None),
}
SPELLINGS = {
    "plain": str.encode,
    "in pieces": lambda text: bytearray(text.encode()),
    "with a newline": lambda text: text.encode() + b"\r\n",
    "with a byte order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16-be"),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize(("engine", "given", "sent"), OPTIONS.values(), ids=OPTIONS)
def test_only_the_stream_options_change(engine, given, sent, spell):
    fields = {"prompt": "é}", "stream": True}
    body = spell(json.dumps(fields | ({} if given is NOT_GIVEN else {"stream_options": given})))
    changed = hidden_usage.asking(body, given, dialect_of(engine))
    assert (changed and json.loads(changed)) == (sent and fields | {"stream_options": sent})


def test_a_large_body_is_changed_in_place():
    body = bytearray(b'{"stream":true}')
    assert hidden_usage.asking(body, NOT_GIVEN, dialect_of("vllm")) is body


def test_a_form_is_asked_once_and_keeps_its_parts():
    form = b'--b\r\ncontent-disposition: form-data; name="model"\r\n\r\nwhisper\r\n--b--\r\n'
    asked = hidden_usage.asking_in_form(form)
    assert asked.endswith(form) and b'"stream_include_usage"\r\n\r\ntrue\r\n--b' in asked
    assert forms.read(asked, b"multipart/form-data; boundary=b")["model"] == "whisper"
    assert hidden_usage.asking_in_form(asked) is None


def test_counts_in_the_tools_that_a_response_repeats_are_not_its_usage():
    tools = [{"parameters": {"prompt_tokens": 0, "completion_tokens": 0}}]
    watcher = StreamWatcher()
    watcher.feed(event(tools=tools, usage=None))
    watcher.feed(event(tools=tools, usage={"input_tokens": 37, "output_tokens": 8}))
    assert watcher.usage == (37, 8, None)
