"""What counts as a conversation's prompt, against what vLLM and SGLang hand to a template."""

import base64
import json
from random import Random

import pytest

from warmroute.core import Media, Request
from warmroute.core.lifecycle.result import estimate_prompt
from warmroute.wire import prompts, system_messages

MARKER = {"cache_control": {"type": "ephemeral"}}
TOOL = {"name": "read", "input_schema": {"type": "object"}}
DATA = base64.b64encode(Random(0).randbytes(1_500_000)).decode()
URL = "data:image/png;base64," + DATA


def text(words, kind="text"):
    return {"type": kind, "text": words}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def result(content):
    return {"type": "tool_result", "tool_use_id": "call_1", "content": content}


def output(content):
    return {"type": "function_call_output", "call_id": "call_1", "output": content}


def thought(content, summary):
    return {"type": "reasoning", "id": "rs_1", "content": content, "summary": summary}


CALL = {"name": "read", "arguments": '{"a":1}'}
RENDERED = {
    "a chat's call": (
        says("assistant", None, reasoning="hm", tool_calls=[{"id": "1", "function": CALL}]),
        'assistant hm read {"a":1}',
    ),
    "SGLang's reasoning": (says("assistant", "so", reasoning_content="hm"), "assistant hm so"),
    "tool_use": (
        {"type": "tool_use", "id": "1", "name": "read", "input": {"a": 1}, **MARKER},
        'read {"a":1}',
    ),
    "a marker in a result": (result([text("done") | MARKER]) | MARKER, "done"),
    "thinking": ({"type": "thinking", "thinking": "hm", "signature": "c2ln"}, "hm"),
    "redacted thinking": ({"type": "redacted_thinking", "data": "c2ln"}, ""),
    "function_call": ({"type": "function_call", "status": "completed", **CALL}, 'read {"a":1}'),
    "custom_tool_call": ({"type": "custom_tool_call", "name": "ed", "input": "+x"}, "ed +x"),
    "an output": (output("done"), "done"),
    "an output in blocks": (output([text("done", "input_text")]), "done"),
    "reasoning": (thought([text("hm", "reasoning_text")], [text("h", "summary_text")]), "hm"),
    "only its summary": (thought(None, [text("h", "summary_text")]), "h"),
    "encrypted": ({"type": "compaction", "encrypted_content": DATA}, "compaction"),
    "a late billing block": (says("system", [text("x-anthropic-billing-header: 1")]), "system"),
    "a lone surrogate": (says("user", "\ud800"), "user \ud800"),
}


@pytest.mark.parametrize(("item", "want"), RENDERED.values(), ids=RENDERED)
def test_what_is_rendered(item, want):
    (prompt,) = prompts.responses({"input": [item]})
    assert b" ".join(prompt).decode("utf-8", "surrogatepass") == want


@pytest.mark.parametrize("read", [prompts.chat, prompts.messages, prompts.responses])
def test_a_marker_may_leave_a_tool(read):
    assert read({"tools": [TOOL | MARKER]}) == read({"tools": [TOOL]}) != read({})
    assert read({"tools": [{"function": TOOL | MARKER}]}) == read({"tools": [{"function": TOOL}]})


BINARY = {
    "input_image": {"type": "input_image", "image_url": URL},
    "image": {"type": "image", "source": {"type": "base64", "data": DATA}},
    "MCP's image": {"type": "image", "data": DATA, "mimeType": "image/png"},
    "no type": {"image_url": URL},
    "document": {"type": "document", "source": {"type": "base64", "data": DATA}},
    "input_file": {"type": "input_file", "filename": "a.pdf", "file_data": URL},
    "file": {"type": "file", "file": {"file_data": DATA}},
    "tensors": {"type": "image_embeds", "image_embeds": {"image_embeds": DATA}},
    "screenshot": {"type": "computer_screenshot", "image_url": URL},
    "generated": {"type": "image_generation_call", "result": DATA},
}
PLACES = {
    "message": lambda block: says("user", [block]),
    "function_call_output": lambda block: output([block]),
    "tool_result": lambda block: says("user", [result([block])]),
    "unknown": lambda block: {"type": "new", "deep": [{"down": block}]},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", BINARY)
def test_binary_data_is_never_text(kind, place):
    found = prompts.responses({"input": [PLACES[place](BINARY[kind])]})
    assert sum(isinstance(part, Media) for part in found[0]) == 1
    assert estimate_prompt(Request(prompts=found)) < 300


def test_base64_that_an_engine_reads_as_text_is_text():
    found = prompts.responses({"input": [output(DATA)]})
    assert estimate_prompt(Request(prompts=found)) == len(DATA) // 4


NOTE, LATE = "<system>note</system>", says("system", [text("note") | MARKER])
INLINED = {
    "after text": ([says("user", "hi"), LATE], [says("user", f"hi\n\n{NOTE}")]),
    "after blocks": ([says("user", [text("hi")]), LATE], [says("user", [text("hi"), text(NOTE)])]),
    "after a result": (
        [says("user", [result("done")]), LATE, LATE],
        [says("user", [result(f"done\n\n{NOTE}\n\n{NOTE}")])],
    ),
    "after an answer": (
        [says("assistant", "so"), LATE],
        [says("assistant", "so"), says("user", NOTE)],
    ),
    "leading": ([LATE, LATE, says("user", "hi")], None),
    "a change of tools": ([says("user", "hi"), says("system", [{"type": "tool_addition"}])], None),
    "for one turn": ([says("user", "hi"), LATE | {"clear_at": "next_user_message"}], None),
}


@pytest.mark.parametrize(("given", "want"), INLINED.values(), ids=INLINED)
def test_inlining_system_messages(given, want):
    assert system_messages.inlined(json.loads(json.dumps(given))) == (want or given)


def test_no_shape_of_json_raises():
    random = Random(0)
    keys = [
        "role",
        "content",
        "type",
        "text",
        "tool_calls",
        "function",
        "name",
        "input",
        "output",
        "summary",
        "reasoning",
    ]
    words = [
        "system",
        "user",
        "assistant",
        "text",
        "tool_result",
        "tool_use",
        "reasoning",
        "image",
        "�",
    ]

    def anything(depth):
        kind = random.randrange(4 if depth else 2)
        if kind < 2:
            return random.choice([None, 1, "", [], {}] if kind else words)
        if kind == 2:
            return [anything(depth - 1) for _ in range(random.randrange(4))]
        return {key: anything(depth - 1) for key in random.sample(keys, 4)}

    for _ in range(1000):
        given = [says(random.choice(words[:3]), anything(3)), anything(3), says("system", "note")]
        (prompt,) = prompts.messages(
            {"messages": given, "tools": anything(2), "system": anything(2)}
        )
        assert all(isinstance(part, bytes | Media) for part in prompt)
        is_late = system_messages.has_late(given)
        assert (NOTE in json.dumps(system_messages.inlined(given))) == is_late
