import itertools
import json
import re

import pytest
from httptools import HttpResponseParser
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import FIXTURES, TOKEN
from warmroute.core import Media, Refusal, Request
from warmroute.wire import apis, body, replies
from warmroute.wire.reply_edits import Editor

KEYS = st.sampled_from(
    ["model", "prompt", "messages", "role", "content", "type", "text", "tools", "input", "system",
     "image_url", "url", "source", "max_tokens", "tool_calls", "cache_salt", "token_ids"]
)  # fmt: skip
LEAVES = st.sampled_from([None, True, -1, 2**70, 1.5, "", "\ud800", "text", "image_url", "/9j/?"])
VALUES = st.recursive(LEAVES, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=12)


ONE_FOR_EACH_READER = list({api.read_prompts: api for api in apis.APIS}.values())


@settings(max_examples=300)
@given(fields=st.dictionaries(KEYS, VALUES, max_size=5))
def test_any_json_object_is_forwarded_untouched(fields):
    """Every reader gets each object, since making one costs far more than reading it."""
    raw = json.dumps(fields).encode()
    for api in ONE_FOR_EACH_READER:
        request = Request()
        assert body.read(raw, api, request, 128) is raw, api.path
        parts = [part for prompt in request.prompts for part in prompt]
        assert all(isinstance(part, bytes | Media) for part in parts), api.path


@pytest.mark.parametrize("inner", [b"", b"1"])
@pytest.mark.parametrize(("depth", "passes"), [(128, True), (129, False), (100_000, False)])
def test_the_depth_limit_is_exact(depth, passes, inner):
    raw = b'{"a":' + b"[" * (depth - 1) + inner + b"]" * (depth - 1) + b"}"
    if passes:
        assert "a" in body.parse(raw, 128)
    else:
        with pytest.raises(Refusal, match="deeper than 128"):
            body.parse(raw, 128)


def captured(name):
    class Collect:
        data = b""

        def on_body(self, data):
            self.data += data

    HttpResponseParser(collected := Collect()).feed_data((FIXTURES / f"{name}.http").read_bytes())
    return collected.data


CAPTURES = {
    "vllm-chat": (37, 8, 32),
    "vllm-chat-stream": (37, 8, 32),
    "vllm-completion-stream": (5, 6, 0),
    "vllm-messages-stream": (37, 8, 32),
    "vllm-responses-stream": (37, 8, 32),
}


@pytest.mark.parametrize(("name", "usage"), CAPTURES.items())
@given(cuts=st.lists(st.floats(0, 1), max_size=30))
def test_usage_is_found_wherever_the_reply_is_cut(name, usage, cuts):
    data, streamed = captured(name), "stream" in name
    watcher = replies.StreamWatcher() if streamed else replies.BodyWatcher()
    edges = [0, *sorted(int(cut * len(data)) for cut in cuts), len(data)]
    for start, end in itertools.pairwise(edges):
        watcher.feed(data[start:end])
    assert (watcher.usage, watcher.has_text) == (usage, streamed)
    assert watcher.events == data.count(b"data: ")


@pytest.mark.parametrize(
    ("name", "silent_events"),
    [
        ("vllm-chat-stream", 1),
        ("vllm-completion-stream", 0),
        ("vllm-messages-stream", 2),
        ("vllm-responses-stream", 4),
        ("llama-cpp-chat-stream", 1),
    ],
)
def test_the_first_token_is_the_first_text(name, silent_events):
    watcher, seen = replies.StreamWatcher(), []
    for event in captured(name).split(b"\n\n"):
        watcher.feed(event + b"\n\n")
        seen.append(watcher.has_text)
    assert seen.index(True) == silent_events


def test_the_usage_that_closes_each_prompt_is_added_up_and_running_counts_are_not():
    watcher = replies.StreamWatcher()
    text = [{"text": "a"}]
    for choices, prompt, output in [
        (text, 5, 1),
        (text, 7, 1),
        ([], 5, 1),
        (text, 7, 2),
        ([], 7, 2),
    ]:
        usage = {"prompt_tokens": prompt, "completion_tokens": output}
        watcher.feed(b"data: %b\n\n" % json.dumps({"choices": choices, "usage": usage}).encode())
    assert watcher.usage == (12, 3, None)


def test_generated_text_cannot_pose_as_usage():
    watcher = replies.StreamWatcher()
    watcher.feed(b"data: %b\n\n" % json.dumps({"text": '"usage":{"prompt_tokens":9}'}).encode())
    assert watcher.usage == (None, None, None)


def test_an_endless_line_takes_bounded_memory():
    watcher = replies.StreamWatcher()
    for _ in range(50):
        watcher.feed(b"x" * 10_000)
    assert len(watcher._rest) <= replies.MAX_LINE_BYTES
    watcher.feed(b"\n\n" + TOKEN)
    assert watcher.has_text


@pytest.mark.parametrize("name", CAPTURES)
@given(cuts=st.lists(st.floats(0, 1), max_size=30))
def test_cached_tokens_are_corrected_wherever_the_reply_is_cut(name, cuts):
    data, corrector = captured(name), Editor("stream" in name, 3, {})
    edges = [0, *sorted(int(cut * len(data)) for cut in cuts), len(data)]
    relayed = b"".join(corrector.feed(data[a:b], False) for a, b in itertools.pairwise(edges))
    relayed += corrector.feed(b"", True)
    watcher = replies.StreamWatcher() if "stream" in name else replies.BodyWatcher()
    watcher.feed(relayed)
    assert watcher.usage == (*CAPTURES[name][:2], 3)
    assert re.sub(rb"\d", b"", relayed) == re.sub(rb"\d", b"", data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ['{"prompt":"}"}', '{"prompt":"a"}\n', '{ "a":1}', "{}", '{"cache_salt":"theirs"}']
)
def test_a_field_that_a_check_sets_is_in_the_body_once(text, encoding):
    data, salt = bytearray(text.encode(encoding)), {"cache_salt": "ours"}
    sent = body.read(data, apis.COMPLETIONS, Request(), 8, check=lambda _: dict(salt))
    assert json.loads(sent, object_pairs_hook=list) == list((json.loads(text) | salt).items())
