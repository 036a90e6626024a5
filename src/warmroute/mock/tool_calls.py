"""When the simulated model calls a tool, and with what. It reads all three APIs' spellings."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from warmroute.core import Refusal

_SLOT = "\0words"
_RESULT_TYPES = ("tool_result", "function_call_output")
_VALUE_BY_TYPE = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


class ToolCall(NamedTuple):
    name: str
    # The JSON of its arguments, on either side of the model's words.
    before: str
    after: str

    def spell(self, words: Sequence[str]) -> list[str]:
        """The arguments, in as many tokens as there are words."""
        tokens = list(words)
        tokens[0] = self.before + tokens[0]
        tokens[-1] += self.after
        return tokens


def choose(fields: dict[str, Any]) -> ToolCall | None:
    """Left to itself, it calls the first tool, and answers that tool's result in text."""
    offered = map(_function, _objects(fields.get("tools")))
    tools = [tool for tool in offered if isinstance(tool.get("name"), str)]
    choice = fields.get("tool_choice") or "auto"
    if isinstance(choice, dict) and (name := _function(choice).get("name")):
        tools = [tool for tool in tools if tool["name"] == name]
        if not tools:
            message = "The tool specified in `tool_choice` does not match any of the `tools`."
            raise Refusal(400, "BadRequestError", message)
    mode = choice.get("type") if isinstance(choice, dict) else choice
    if not tools or mode == "none" or (mode == "auto" and _ends_in_result(fields)):
        return None
    arguments = _arguments(tools[0].get("parameters") or tools[0].get("input_schema"))
    text = json.dumps(arguments, separators=(",", ":"))
    before, _, after = text.partition(json.dumps(_SLOT)[1:-1])
    return ToolCall(tools[0]["name"], before, after)


def _arguments(schema: object) -> dict[str, Any]:
    """A value for each property. The first that is free text takes the words."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    arguments = {}
    if isinstance(properties, dict):
        arguments = {name: _value(shape) for name, shape in properties.items()}
    holder = next((name for name, value in arguments.items() if value == ""), "_text")
    return arguments | {holder: _SLOT}


def _value(shape: object) -> object:
    if not isinstance(shape, dict):
        return ""
    if isinstance(allowed := shape.get("enum"), list) and allowed:
        return allowed[0]
    return _VALUE_BY_TYPE.get(str(shape.get("type")), "")


def _ends_in_result(fields: dict[str, Any]) -> bool:
    turns = _objects(fields.get("messages") or fields.get("input"))
    last: dict[str, Any] = next(
        (turn for turn in reversed(turns) if turn.get("role") != "system"), {}
    )
    parts = [last, *_objects(last.get("content"))]
    return last.get("role") == "tool" or any(part.get("type") in _RESULT_TYPES for part in parts)


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    """Only chat wraps it."""
    inner = tool.get("function")
    return inner if isinstance(inner, dict) else tool


def _objects(given: object) -> list[dict[str, Any]]:
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []
