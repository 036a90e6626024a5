"""The text and media of a conversation's turns, in chat, Messages and Responses alike.

Only what engines hand to a chat template is kept. Ids, signatures and `cache_control` markers are
not, so a client may move or drop them and still match.
"""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from warmroute.core import Media
from warmroute.wire import media, system_messages

Parts = list[bytes | Media]
_Encode = Callable[[str], bytes]

# The blocks and items of which engines render a single field.
_RENDERED_FIELD = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_result": "content",
    "function_call_output": "output",
    "custom_tool_call_output": "output",
}
# The field that holds each kind of call's arguments.
_ARGUMENTS_FIELD = {"tool_use": "input", "function_call": "arguments", "custom_tool_call": "input"}
_NEVER_RENDERED = frozenset({"cache_control", "id", "status", "signature", "encrypted_content"})
_encode_json = msgspec.json.Encoder().encode


def read(value: object) -> Parts:
    """`value` is text, a message, a block, or a list of those."""
    parts: Parts = []
    try:
        _add([value], parts, str.encode)
    except UnicodeEncodeError:
        # Asking for lone surrogates in every call would slow down all other prompts.
        parts.clear()
        _add([value], parts, lambda text: text.encode("utf-8", "surrogatepass"))
    return parts


def as_json(value: object) -> bytes:
    try:
        return _encode_json(value)
    except UnicodeError:
        return json.dumps(value).encode()


def _add(items: list[Any], parts: Parts, encode: _Encode) -> None:
    """An agent's request has hundreds of messages, so the common ones are read without a call."""
    for item in items:
        if type(item) is not dict:
            content = item
        elif "role" in item:
            role, content = item["role"], item.get("content")
            if type(role) is str:
                parts.append(encode(role))
            if role == "system":
                content = system_messages.without_billing(content)
            elif role == "assistant" and (len(item) > 2 or content is None):
                _add_chat_answer(item, parts, encode)
                continue
        elif type(kind := item.get("type")) is str and kind in _RENDERED_FIELD:
            content = item.get(_RENDERED_FIELD[kind])
        elif type(kind) is str and kind in _ARGUMENTS_FIELD:
            _add_call(item.get("name"), item.get(_ARGUMENTS_FIELD[kind]), parts, encode)
            continue
        elif kind == "reasoning":
            content = item.get("content") or item.get("summary")
        else:
            if kind != "redacted_thinking":
                _add_unknown(item, parts, encode)
            continue
        if type(content) is str:
            parts.append(encode(content))
        elif type(content) is list:
            _add(content, parts, encode)
        elif type(content) is dict:
            _add([content], parts, encode)


def _add_chat_answer(message: dict[str, Any], parts: Parts, encode: _Encode) -> None:
    if type(thought := message.get("reasoning") or message.get("reasoning_content")) is str:
        parts.append(encode(thought))
    if type(content := message.get("content")) is str:
        parts.append(encode(content))
    elif content:
        _add([content], parts, encode)
    if type(calls := message.get("tool_calls")) is list:
        for call in calls:
            if type(call) is dict and type(function := call.get("function")) is dict:
                _add_call(function.get("name"), function.get("arguments"), parts, encode)
            else:
                _add_unknown(call, parts, encode)


def _add_call(name: object, arguments: object, parts: Parts, encode: _Encode) -> None:
    """The model wrote the arguments, and reads them as text whatever they hold."""
    if type(name) is str:
        parts.append(encode(name))
    parts.append(encode(arguments) if type(arguments) is str else as_json(arguments))


def _add_unknown(value: object, parts: Parts, encode: _Encode) -> None:
    """Media, or a block that may hold some at any depth. All other strings in it are text."""
    if type(value) is str:
        parts.append(media.from_value(value) or encode(value))
    elif type(value) is list:
        for each in value:
            _add_unknown(each, parts, encode)
    elif type(value) is dict:
        if found := media.from_block(value):
            parts.append(found)
        else:
            rendered = [each for key, each in value.items() if key not in _NEVER_RENDERED]
            _add_unknown(rendered, parts, encode)
