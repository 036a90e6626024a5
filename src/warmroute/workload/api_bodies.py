"""Request bodies and batch entries of any API, in the shape of a chat request."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from warmroute.workload.formats import BadRow, Fields, NoRequest
from warmroute.workload.rows import key

Object = dict[str, Any]

# OpenAI's batch lines, Anthropic's batch entries and aiperf's rows hold the request in these.
WRAPPERS = ("body", "params", "payload")
_BY_ROUTE = {
    "chat/completions": "chat",
    "completions": "completion",
    "messages": "messages",
    "responses": "responses",
}
_PROMPT_FIELDS = {
    "messages": ("system", "messages", "tools", "tool_choice"),
    "responses": ("instructions", "input", "tools", "tool_choice", "parallel_tool_calls"),
}
_ONLY_IN_RESPONSES = ("instructions", "maxoutputtokens", "previousresponseid", "tools", "store")
_ONLY_IN_EMBEDDINGS = ("encodingformat", "dimensions")
_THOUGHTS = ("thinking", "redacted_thinking")
_OTHER_ROUTE = "request for a route that generates no text"
# They shape the answer, whose length a load test sets by itself.
_UNSENT = (
    *("temperature", "top_p", "top_k", "n", "stop", "stop_sequences", "response_format"),
    *("text", "output_config", "thinking", "reasoning", "reasoning_effort"),
)


class Original(NamedTuple):
    """What a row says of the request that it was."""

    api: str
    # False if the body would fit another route too.
    is_sure: bool = True
    # Its prompt as the file has it, if that API is not chat's or completions'.
    prompt_fields: Object | None = None
    unsent: tuple[str, ...] = ()


def read(row: Fields, body: Fields) -> tuple[Fields, Original | None]:
    """The body as a chat's fields, by `key`. Raises BadRow or NoRequest."""
    if not (original := recognise(row, body)):
        # Data sets for fine-tuning have a column for the system prompt.
        has_system = body.get("system") and isinstance(body.get("messages"), list)
        opening = [{"role": "system", "content": body.get("system")}]
        return {**body, "messages": opening + body["messages"]} if has_system else body, None
    if not original.api:
        raise NoRequest(_OTHER_ROUTE)
    original = original._replace(unsent=tuple(n for n in _UNSENT if body.get(key(n)) is not None))
    if original.api not in _PROMPT_FIELDS:
        return body, original
    chat = _from_messages(body) if original.api == "messages" else _from_responses(body)
    given = {n: body[key(n)] for n in _PROMPT_FIELDS[original.api] if body.get(key(n)) is not None}
    return chat, original._replace(prompt_fields=given)


def recognise(row: Fields, body: Fields) -> Original | None:
    """None for a row that is no request. Its `api` is "" for a route such as embeddings."""
    if body is not row and isinstance(url := row.get("url"), str):
        route = "/" + url.partition("?")[0].strip(" /").lower()
        return Original(next((api for end, api in _BY_ROUTE.items() if route.endswith(end)), ""))
    if "messages" in body:
        if (body is not row and "params" in row) or _is_anthropics(body):
            return Original("messages")
        return Original("chat", is_sure=False) if "model" in body else None
    if "input" not in body or isinstance(body.get("prompt"), str) or "conversations" in body:
        return None
    if not body.keys().isdisjoint(_ONLY_IN_EMBEDDINGS):
        return Original("")
    if _objects(body["input"]) or not body.keys().isdisjoint(_ONLY_IN_RESPONSES):
        return Original("responses")
    # Data sets such as Alpaca have an `input` too, which is only part of the prompt.
    is_request = "model" in body or body.keys() == {"input"}
    return Original("responses", is_sure=False) if is_request else None


def _is_anthropics(body: Fields) -> bool:
    blocks = (b for turn in _objects(body["messages"]) for b in _objects(turn.get("content")))
    return (
        ("system" in body and "maxtokens" in body)
        or not body.keys().isdisjoint(("anthropicversion", "stopsequences"))
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(
            b.get("type") in ("tool_use", "tool_result", *_THOUGHTS) or "source" in b
            for b in blocks
        )
    )


def _from_messages(body: Fields) -> Object:
    messages = (
        [{"role": "system", "content": _content(body["system"])}] if body.get("system") else []
    )
    for turn in _listed(body.get("messages"), "messages"):
        messages += _chat_messages(turn)
    # Tools that Anthropic's servers run have no schema.
    tools = [
        _function(tool, tool["input_schema"])
        for tool in _listed(body.get("tools") or [], "tools")
        if "input_schema" in tool
    ]
    choice = given if isinstance(given := body.get("toolchoice"), dict) else {}
    kind = "required" if choice.get("type") == "any" else choice.get("type")
    return {
        "messages": messages,
        "maxtokens": body.get("maxtokens"),
        "tools": tools,
        "toolchoice": _named(choice) if kind == "tool" else kind,
    }


def _chat_messages(turn: Object) -> Iterator[Object]:
    """In chat, each result of a tool is a message of its own."""
    if isinstance(content := turn.get("content"), str):
        yield {"role": turn.get("role"), "content": content}
        return
    said, calls = [], []
    for block in _blocks(content):
        if block["type"] == "tool_result":
            yield _result(block.get("tool_use_id"), block.get("content"))
        elif block["type"] == "tool_use":
            calls.append(_call(block.get("id"), block, json.dumps(block.get("input", {}))))
        elif block["type"] not in _THOUGHTS:
            said.append(block)
    if said or calls:
        message = {"role": turn.get("role"), "content": _content(said)}
        yield message | ({"tool_calls": calls} if calls else {})


def _from_responses(body: Fields) -> Object:
    if body.get("previousresponseid") or body.get("conversation"):
        raise NoRequest("request whose history was stored on its server")
    given, instructions = body.get("input"), body.get("instructions")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    messages: list[Object] = [{"role": "system", "content": instructions}] * bool(instructions)
    for item in _listed(items, "input"):
        kind = item.get("type") or "message"
        if kind == "message":
            messages.append({"role": item.get("role"), "content": _content(item.get("content"))})
        elif kind in ("function_call", "custom_tool_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            call = _call(item.get("call_id"), item, item.get("arguments", item.get("input")))
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            messages.append(_result(item.get("call_id"), item.get("output")))
        elif kind != "reasoning":
            raise NoRequest("request with an item that is no message, tool call or reasoning")
    tools = [
        _function(tool, tool.get("parameters"))
        for tool in _listed(body.get("tools") or [], "tools")
        if "name" in tool
    ]
    choice = body.get("toolchoice")
    return {
        "messages": messages,
        "maxtokens": body.get("maxoutputtokens"),
        "tools": tools,
        "toolchoice": _named(choice) if isinstance(choice, dict) else choice,
        "paralleltoolcalls": body.get("paralleltoolcalls"),
    }


def _content(given: object) -> str | list[Object]:
    if isinstance(given, str):
        return given
    parts = [*map(_part, _blocks(given))]
    is_text = all(part["type"] == "text" for part in parts)
    return "".join(part["text"] for part in parts) if is_text else parts


def _part(block: Object) -> Object:
    """What chat has no counterpart of stays as it is, for the server to judge."""
    source = given if isinstance(given := block.get("source"), dict) else {}
    if block["type"] in ("text", "input_text", "output_text") or source.get("type") == "text":
        if not isinstance(text := block.get("text", source.get("data")), str):
            raise BadRow('a block of text needs "text"')
        return {"type": "text", "text": text}
    if block["type"] in ("image", "input_image"):
        inline = f"data:{source.get('media_type')};base64,{source.get('data')}"
        url = block.get("image_url") or source.get("url") or inline
        return {"type": "image_url", "image_url": {"url": url}}
    return block


def _call(call_id: object, call: Object, arguments: object) -> Object:
    function = {"name": call.get("name"), "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def _result(call_id: object, content: object) -> Object:
    return {"role": "tool", "tool_call_id": call_id, "content": _content(content or "")}


def _function(tool: Object, schema: object) -> Object:
    named = {name: tool[name] for name in ("name", "description") if name in tool}
    return {"type": "function", "function": named | ({"parameters": schema} if schema else {})}


def _named(choice: Mapping[str, Any]) -> Object | None:
    return {"type": "function", "function": {"name": choice["name"]}} if "name" in choice else None


def _blocks(given: object) -> list[Object]:
    blocks = _listed(given, "content")
    if not all(isinstance(block.get("type"), str) for block in blocks):
        raise BadRow('each block of content needs "type"')
    return blocks


def _listed(given: object, name: str) -> list[Object]:
    if not isinstance(given, list) or len(_objects(given)) < len(given):
        raise BadRow(f'"{name}" is missing, or is not a list of objects')
    return given


def _objects(given: object) -> list[Object]:
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []
