"""A simulated server's Messages and Responses, beside captures of real vLLM."""

import json

import anthropic
import openai
import pytest

from tests import clients
from tests.harness import FIXTURES
from warmroute.mock import response_store, tool_calls

HELLO = [{"role": "user", "content": "Hello. " * 40}]


@pytest.fixture
async def sdks(lab):
    (server,) = await lab.vllm(speed=200)
    return await lab.stack.enter_async_context(clients.official(server.url))


def fields_by_event(stream):
    lines = (line[5:] for line in stream.splitlines() if line.startswith(b"data:"))
    return {event["type"]: set(event) for event in map(json.loads, lines)}


@pytest.mark.parametrize(("api", "prompt"), [("messages", "messages"), ("responses", "input")])
async def test_a_stream_has_vllm_s_events_in_order_with_their_fields(sdks, api, prompt):
    client = sdks.anthropic.messages if api == "messages" else sdks.openai.responses
    ask = {"model": "base", prompt: HELLO, "stream": True}
    limit = {"max_tokens" if api == "messages" else "max_output_tokens": 3}
    async with client.with_streaming_response.create(**ask, **limit) as reply:
        ours = fields_by_event(await reply.read())
    real = fields_by_event((FIXTURES / f"vllm-{api}-stream.http").read_bytes())
    assert list(ours.items()) == list(real.items())


async def test_count_tokens_gives_what_the_request_is_then_charged(sdks):
    api = sdks.anthropic.messages
    ask = {"model": "base", "system": "Be brief.", "tools": [clients.Messages.tool]}
    counted = await api.count_tokens(**ask, messages=HELLO)
    for read in (0, counted.input_tokens // 16 * 16):
        usage = (await api.create(**ask, messages=HELLO, max_tokens=1)).usage
        assert usage.cache_read_input_tokens == read
        assert usage.input_tokens + usage.cache_creation_input_tokens + read == counted.input_tokens
    with pytest.raises(anthropic.NotFoundError) as refused:
        await api.count_tokens(model="nobody", messages=HELLO)
    assert refused.value.body["type"] == "error"


async def test_the_latest_responses_are_stored_unless_they_ask_not_to_be(sdks, monkeypatch):
    monkeypatch.setattr(response_store, "MAX_RESPONSES", 1)
    api, ask = sdks.openai.responses, {"model": "base", "input": "Hi"}
    old, kept = await api.create(**ask, max_output_tokens=2), await api.create(**ask)
    unkept = await api.create(**ask, store=False)
    assert (old.status, kept.status) == ("incomplete", "completed")
    assert await api.retrieve(kept.id) == kept
    chained = await api.create(**ask, previous_response_id=kept.id, store=False)
    assert chained.usage.input_tokens > kept.usage.total_tokens
    for gone in (old, unkept):
        with pytest.raises(openai.NotFoundError):
            await api.create(**ask, previous_response_id=gone.id)
    with pytest.raises(openai.BadRequestError, match="synchronous"):
        await api.cancel(kept.id)


RESULT = {"role": "tool", "content": "Done."}
CHOICES = {
    "left to itself": (None, HELLO, "a"),
    "after a result": ("auto", [RESULT, {"role": "system", "content": "Note."}], None),
    "none": ({"type": "none"}, HELLO, None),
    "required": ("required", [RESULT], "a"),
    "any": ({"type": "any"}, [RESULT], "a"),
    "named in chat": ({"type": "function", "function": {"name": "b"}}, [RESULT], "b"),
    "named in Messages": ({"type": "tool", "name": "b"}, HELLO, "b"),
}


@pytest.mark.parametrize(("choice", "messages", "called"), CHOICES.values(), ids=CHOICES)
def test_tool_choice_is_obeyed(choice, messages, called):
    tools = [{"name": "a"}, {"function": {"name": "b"}}]
    call = tool_calls.choose({"tools": tools, "tool_choice": choice, "messages": messages})
    assert (call and call.name) == called
    assert not call or json.loads("".join(call.spell([" the"]))) == {"_text": " the"}
