"""One conversation through the official client of each API. Streams use the clients' helpers."""

import json
from contextlib import asynccontextmanager
from typing import NamedTuple

import anthropic
import openai

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}


class Sdks(NamedTuple):
    openai: openai.AsyncOpenAI
    anthropic: anthropic.AsyncAnthropic


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict


class Answer(NamedTuple):
    model: str
    text: str
    call: Call | None
    # Prompt, output and cached tokens.
    usage: tuple


@asynccontextmanager
async def official(url):
    options = {"api_key": "-", "max_retries": 0, "timeout": 10}
    async with (
        openai.AsyncOpenAI(base_url=url + "/v1", **options) as first,
        anthropic.AsyncAnthropic(base_url=url, **options) as second,
    ):
        yield Sdks(first, second)


class Conversation:
    """Its prompts begin with `name`, so that it finds no other's cache."""

    def __init__(self, sdks, stream, name, model="base", tools=False, **options):
        self.sdks, self.stream, self.system, self.history = sdks, stream, name, []
        self.options = {"model": model, **options} | ({"tools": [self.tool]} if tools else {})

    async def say(self, text):
        self.history.append({"role": "user", "content": text})
        return await self._answer()

    async def give_result(self, call, text):
        self.history.append(self._result(call.id, text))
        return await self._answer()


class Chat(Conversation):
    tool = {"type": "function", "function": {"name": "read", "parameters": SCHEMA}}  # noqa: RUF012

    def _result(self, name, text):
        return {"role": "tool", "tool_call_id": name, "content": text}

    async def _answer(self):
        api, messages = self.sdks.openai.chat.completions, self.history
        ask = {"messages": [{"role": "system", "content": self.system}, *messages], "max_tokens": 3}
        if self.stream:
            counted = {"stream_options": {"include_usage": True}}
            async with api.stream(**ask, **self.options, **counted) as events:
                try:
                    reply = await events.get_final_completion()
                except openai.LengthFinishReasonError as at_max_tokens:
                    reply = at_max_tokens.completion
        else:
            reply = await api.create(**ask, **self.options)
        said, usage, call = reply.choices[0].message, reply.usage, None
        messages.append(said.model_dump(include={"role", "content", "tool_calls"}, warnings=False))
        for made in said.tool_calls or ():
            call = Call(made.id, made.function.name, json.loads(made.function.arguments))
        cached = usage.prompt_tokens_details.cached_tokens
        counts = usage.prompt_tokens, usage.completion_tokens, cached
        return Answer(reply.model, said.content or "", call, counts)


class Messages(Conversation):
    tool = {"name": "read", "input_schema": SCHEMA}  # noqa: RUF012

    def _result(self, name, text):
        result = {"type": "tool_result", "tool_use_id": name, "content": text}
        return {"role": "user", "content": [result]}

    async def _answer(self):
        api = self.sdks.anthropic.messages
        ask = {"system": self.system, "messages": self.history, "max_tokens": 3, **self.options}
        if self.stream:
            async with api.stream(**ask) as events:
                reply = await events.get_final_message()
        else:
            reply = await api.create(**ask)
        self.history.append({"role": "assistant", "content": reply.content})
        (block,), usage = reply.content, reply.usage
        calls = reply.stop_reason == "tool_use"
        call = Call(block.id, block.name, block.input) if calls else None
        cached = usage.cache_read_input_tokens
        prompt = usage.input_tokens + usage.cache_creation_input_tokens + cached
        counts = prompt, usage.output_tokens, cached
        return Answer(reply.model, "" if calls else block.text, call, counts)


class Responses(Conversation):
    tool = {"type": "function", "name": "read", "parameters": SCHEMA}  # noqa: RUF012

    def _result(self, name, text):
        return {"type": "function_call_output", "call_id": name, "output": text}

    def _remember(self, reply):
        self.history += reply.output

    async def _answer(self):
        api = self.sdks.openai.responses
        ask = {"instructions": self.system, "input": self.history, "max_output_tokens": 3}
        if self.stream:
            async with api.stream(**ask, **self.options) as events:
                numbers = [event.sequence_number async for event in events]
                reply = await events.get_final_response()
            assert numbers == list(range(len(numbers)))
        else:
            reply = await api.create(**ask, **self.options)
        self._remember(reply)
        (item,), usage, call = reply.output, reply.usage, None
        if item.type == "function_call":
            call = Call(item.call_id, item.name, json.loads(item.arguments))
        counts = usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens
        return Answer(reply.model, reply.output_text, call, counts)


class StoredResponses(Responses):
    """It leaves its history to the server."""

    def _remember(self, reply):
        self.history, self.options["previous_response_id"] = [], reply.id


APIS = (Chat, Messages, Responses, StoredResponses)
