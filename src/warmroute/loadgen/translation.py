"""A chat request's messages and tools, as Messages and Responses spell them.

Data sets may hold anything. What has no counterpart is sent as it is, for the server to judge.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Fields = dict[str, Any]

ANY_OBJECT = {"type": "object"}
_SYSTEM_ROLES = ("system", "developer")


def to_messages(chat: Mapping[str, Any]) -> Fields:
    system: list[Any] = []
    messages: list[Fields] = []
    for message in chat["messages"]:
        role, blocks = message["role"], _blocks(message.get("content"))
        if role in _SYSTEM_ROLES and not messages:
            system += blocks
            continue
        if role == "tool":
            result = {"type": "tool_result", "tool_use_id": message.get("tool_call_id")}
            role, blocks = "user", [result | {"content": blocks}]
        for name, call in _calls(message):
            use = {"type": "tool_use", "id": name, "name": call.get("name")}
            blocks.append(use | {"input": _parsed(call.get("arguments"))})
        # Roles must alternate, and the results of calls made together share one message.
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks or [{"type": "text", "text": ""}]})
    fields: Fields = ({"system": system} if system else {}) | {"messages": messages}
    if tools := _tools(chat):
        fields["tools"] = [
            {name: tool[name] for name in ("name", "description") if name in tool}
            | {"input_schema": tool.get("parameters") or ANY_OBJECT}
            for tool in tools
        ]
    if isinstance(choice := chat.get("tool_choice"), dict):
        fields["tool_choice"] = {"type": "tool", "name": _inner(choice, "function").get("name")}
    elif choice:
        fields["tool_choice"] = {"type": "any" if choice == "required" else choice}
    # Calls are parallel by default, and the choice "none" takes no other field.
    if tools and chat.get("parallel_tool_calls") is False and choice != "none":
        fields.setdefault("tool_choice", {"type": "auto"})["disable_parallel_tool_use"] = True
    return fields


def to_responses(chat: Mapping[str, Any]) -> Fields:
    fields: Fields = {}
    items: list[Fields] = []
    for place, message in enumerate(chat["messages"]):
        role, content, calls = message["role"], message.get("content") or "", _calls(message)
        if isinstance(content, list):
            content = [_input_part(part, role) for part in content]
        if place == 0 and role == "system" and isinstance(content, str):
            fields["instructions"] = content
        elif role == "tool":
            result = {"type": "function_call_output", "call_id": message.get("tool_call_id")}
            items.append(result | {"output": content})
        elif content or not calls:
            items.append({"role": role, "content": content})
        for name, call in calls:
            arguments = call.get("arguments")
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            head = {"type": "function_call", "call_id": name, "name": call.get("name")}
            items.append(head | {"arguments": text})
    fields["input"] = items
    if "parallel_tool_calls" in chat:
        fields["parallel_tool_calls"] = chat["parallel_tool_calls"]
    if tools := _tools(chat):
        fields["tools"] = [{"type": "function"} | tool for tool in tools]
    if isinstance(choice := chat.get("tool_choice"), dict):
        fields["tool_choice"] = {"type": "function"} | _inner(choice, "function")
    elif choice:
        fields["tool_choice"] = choice
    return fields


def _blocks(content: object) -> list[Any]:
    if isinstance(content, list):
        return list(map(_block, content))
    return [{"type": "text", "text": content}] if content else []


def _block(part: object) -> object:
    if not (url := _image_url(part)):
        return part
    source = {"type": "url", "url": url}
    if url.startswith("data:"):
        media_type, _, data = url.removeprefix("data:").partition(";base64,")
        source = {"type": "base64", "media_type": media_type, "data": data}
    return {"type": "image", "source": source}


def _input_part(part: object, role: str) -> object:
    if url := _image_url(part):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if isinstance(part, dict) and part.get("type") == "text":
        return part | {"type": "output_text" if role == "assistant" else "input_text"}
    return part


def _image_url(part: object) -> str:
    return str(_inner(part, "image_url").get("url", ""))


def _tools(chat: Mapping[str, Any]) -> list[Fields]:
    return [_inner(tool, "function") or tool for tool in _objects(chat.get("tools"))]


def _calls(message: Mapping[str, Any]) -> list[tuple[object, Fields]]:
    """Each with its id."""
    return [(c.get("id"), _inner(c, "function")) for c in _objects(message.get("tool_calls"))]


def _parsed(arguments: object) -> object:
    if isinstance(arguments, str):
        with suppress(ValueError):
            return json.loads(arguments or "{}")
    return arguments


def _inner(holder: object, name: str) -> Fields:
    inner = holder.get(name) if isinstance(holder, dict) else None
    return inner if isinstance(inner, dict) else {}


def _objects(given: object) -> list[Fields]:
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []
