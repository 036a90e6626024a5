"""A client that knows what a simulated server should say, and checks that it got just that."""

import asyncio
import json

import aiohttp

from warmroute.mock import language
from warmroute.wire import prompts

WHOLE = "whole"


def question(text, tokens, stream, chat=True):
    body = {"model": "base", "max_tokens": tokens, "temperature": 0, "stream": stream}
    if stream:
        body["stream_options"] = {"include_usage": True}
    return body | ({"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text})


async def ask(session, url, body, patience):
    """WHOLE, or a few words on what was wrong."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    try:
        async with asyncio.timeout(patience), session.post(url + path, json=body) as response:
            status, data = response.status, await response.read()
    except TimeoutError:
        return "gave up"
    except aiohttp.ClientError:
        return "broken"
    return judge(body, data) if status == 200 else f"status {status}"


def judge(body, data):
    if body["stream"]:
        parts = [line[6:] for line in data.split(b"\n") if line.startswith(b"data: ")]
        ended = parts[-1:] == [b"[DONE]"]
        parts = parts[:-1] if ended else parts
    else:
        parts, ended = [data], True
    try:
        events = [json.loads(part) for part in parts]
    except ValueError:
        return "not JSON"
    if errors := [event["error"] for event in events if "error" in event]:
        return f"error event: {errors[0]['message']}"
    choices = [choice for event in events for choice in event["choices"]]
    if not ended or [c["finish_reason"] for c in choices if c["finish_reason"]] != ["length"]:
        return "unfinished"
    chat = "messages" in body
    context = language.chat(body) if chat else language.open_ended(prompts.completions(body))
    if "".join(map(_text, choices)) != "".join(context.words(body["max_tokens"])):
        return "wrong text"
    if len({event["id"] for event in events}) != 1:
        return "two ids"
    usages = [(u["prompt_tokens"], u["completion_tokens"]) for e in events if (u := e.get("usage"))]
    return WHOLE if usages == [(len(context.tokens) // 4, body["max_tokens"])] else "wrong usage"


def _text(choice):
    message = choice.get("delta") or choice.get("message") or {}
    return choice.get("text") or message.get("content") or ""
