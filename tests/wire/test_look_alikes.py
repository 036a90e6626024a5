"""A model's output, and a client's tools, may hold any of the protocol's fields at any depth."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.front.first_chunk import FirstChunkBuffer
from warmroute.wire import json_members, replies, verdicts
from warmroute.wire.reply_edits import Editor, replacing

LOOK_ALIKES = [
    {"model": "served"},
    {"cached_tokens": 1},
    {"usage": {"input_tokens": 9, "output_tokens": 0, "cache_read_input_tokens": 9}},
    {"usage": "none"},
    {"finish_reason": "error"},
    {"finish_reason": "ERROR"},
    {"choices": [{"finish_reason": "abort"}]},
    {"error": {"code": 500}},
    {"type": "message_delta", "delta": {"stop_reason": None}},
    {"type": "response.failed", "response": {"model": "served", "status": "failed"}},
    {"text": "a", "token_ids": [1]},
    '\\"}],\n\ndata: {"error":{"model":"served"é\\',
]
KEYS = st.sampled_from(["a", "response", "message", "usage", "delta", "meta_info", "}"])
NESTED = st.recursive(
    st.sampled_from(LOOK_ALIKES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
CUTS = st.lists(st.floats(0, 1), max_size=12)
seeded = settings(max_examples=40, derandomize=True, deadline=None)


def dump(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def events(*values):
    return b"".join(b"data: %b\n\n" % dump(value) for value in values)


def message(free, model, cached):
    return dump(
        {
            "type": "message",
            "content": [{"type": "tool_use", "input": free}],
            "model": model,
            "stop_reason": "tool_use",
            "usage": {
                "input_tokens": 37 - cached,
                "output_tokens": 8,
                "cache_read_input_tokens": cached,
            },
        }
    )


def response_fields(free, model, cached):
    return {
        "object": "response",
        "tools": [{"parameters": free}],
        "model": model,
        "status": "completed",
        "usage": {
            "input_tokens": 37,
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": 8,
        },
        "metadata": free,
    }


def response(free, model, cached):
    return dump(response_fields(free, model, cached))


def response_stream(free, model, cached):
    whole = response_fields(free, model, cached)
    return events(
        {"response": whole | {"status": "in_progress", "usage": None}, "type": "response.created"},
        {"delta": json.dumps(free), "type": "response.output_text.delta"},
        {"response": whole, "type": "response.completed"},
    )


def chat_stream(free, model, cached):
    head = {"id": "a", "model": model}
    token = head | {"choices": [{"delta": {"content": json.dumps(free)}, "finish_reason": None}]}
    details = {"prompt_tokens_details": {"cached_tokens": cached}}
    usage = {"prompt_tokens": 37, "completion_tokens": 8} | details
    return events(token, token, token, head | {"choices": [], "usage": usage})


REPLIES = [message, response, response_stream, chat_stream]


def pieces(data, cuts):
    edges = [0, *sorted(int(cut * len(data)) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def edited(parts, streamed):
    editor = Editor(streamed, 3, {"model": replacing("served", "asked")})
    return b"".join(editor.feed(part, False) for part in parts) + editor.feed(b"", True)


@pytest.mark.parametrize("make", REPLIES)
@seeded
@given(free=NESTED, cuts=CUTS)
def test_only_the_protocol_s_own_fields_are_edited(make, free, cuts):
    data = make(free, "served", 32)
    assert edited(pieces(data, cuts), data.startswith(b"data:")) == make(free, "asked", 3)


@pytest.mark.parametrize("make", REPLIES)
def test_a_reply_may_come_a_byte_or_an_event_at_a_time(make):
    data, want = make(LOOK_ALIKES, "served", 32), make(LOOK_ALIKES, "asked", 3)
    streamed = data.startswith(b"data:")
    assert edited([bytes([byte]) for byte in data], streamed) == want
    assert edited([event + b"\n\n" for event in data.split(b"\n\n")], streamed).strip() == (
        want.strip()
    )


def test_an_edit_keeps_digits_escapes_and_lines():
    line = b'{"n": 1.10e0, "model":"served", "s": "\\u00e9", "x": [NaN]}\n'
    assert edited([line * 2], False) == line.replace(b"served", b"asked") * 2


def test_a_long_output_is_passed_on_as_it_comes():
    members, output = json_members.Members(), b'{"model":"served"},' * 1000
    parts = [b'{"data":[', *[output] * 30, b'0],"model":"served"}']
    for part in parts:
        list(members.feed(part))
        assert len(members.held) <= json_members.MAX_MEMBER_BYTES
    assert edited(parts, False) == b"".join(parts[:-1]) + b'0],"model":"asked"}'


@pytest.mark.parametrize("make", REPLIES)
@seeded
@given(free=NESTED, cuts=CUTS)
def test_only_the_protocol_s_own_fields_are_judged_and_counted(make, free, cuts):
    data = make(free, "served", 32)
    streamed = data.startswith(b"data:")
    assert (verdicts.in_events(data) if streamed else verdicts.in_body(data, b"")) is None
    for parts in ([data], pieces(data, cuts)):
        watcher = replies.StreamWatcher() if streamed else replies.BodyWatcher()
        for part in parts:
            watcher.feed(part)
        assert watcher.usage == (37, 8, 32)


@seeded
@given(free=NESTED)
def test_a_response_that_repeats_its_request_has_not_begun_its_answer(free):
    created = response_stream([free, LOOK_ALIKES], "served", 32).partition(b"\n")[0] + b"\n\n"
    watcher = replies.StreamWatcher()
    watcher.feed(created)
    assert (watcher.has_text, watcher.usage) == (False, (None, None, None))
    assert not verdicts.has_finished(created)


def test_a_token_id_without_text_is_a_first_token():
    opening, watcher = FirstChunkBuffer(200, b"text/event-stream"), replies.StreamWatcher()
    for ids, has_token in (([], False), ([504], True)):
        event = events({"choices": [{"token_ids": ids}], "prompt_token_ids": [1]})
        opening.data += event
        watcher.feed(event)
        assert (opening.is_complete(False), watcher.has_text) == (has_token, has_token)
