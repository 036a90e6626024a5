"""What a client has been sent of a chat or completion stream, read from the events themselves."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warmroute.wire import body, sse
from warmroute.wire.body import Fields

# Quotes inside a JSON string are escaped, so generated text cannot imitate these keys.
_TOOL_CALL = re.compile(rb'"tool_calls": ?\[ ?\{')
_REASONING = re.compile(rb'"reasoning(?:_content)?": ?"[^"]')


class CannotContinue(Exception):
    """The rest of the answer could not be made right. The message tells the client why."""


@dataclass(frozen=True, slots=True)
class Transcript:
    # The fields that every event of the stream repeats, such as its id.
    head: Fields
    text: str
    finish_reason: str | None
    # The stop string that ended the answer, if one did.
    stop_string: str
    # Whether the closing event with the usage, and the [DONE] after it, were sent.
    has_usage: bool
    has_done: bool


def check_plain(events: bytes) -> None:
    """Raises CannotContinue if an engine's parser has taken the answer apart. It parses nothing."""
    if _TOOL_CALL.search(events):
        raise CannotContinue("a tool call had begun")
    if shows_reasoning(events):
        raise CannotContinue("it has reasoning, which cannot be handed back")


def shows_reasoning(events: bytes) -> bool:
    return _REASONING.search(events) is not None


def read(events: bytes) -> Transcript:
    """Raises CannotContinue."""
    head: Fields = {}
    parts: list[str] = []
    finish_reason, stop_string, has_usage, has_done = None, "", False, False
    for data in sse.payloads(events):
        if data == b"[DONE]":
            has_done = True
            continue
        event = decode(data)
        head = head or {k: event[k] for k in ("id", "object", "created", "model") if k in event}
        if (choice := choice_of(event)) is None:
            has_usage = has_usage or bool(event.get("usage"))
            continue
        parts.append(text_of(choice))
        if isinstance(reason := choice.get("finish_reason"), str):
            finish_reason = reason
            stop_string = stop_of(choice)
    return Transcript(head, "".join(parts), finish_reason, stop_string, has_usage, has_done)


def joined(parts: Sequence[Transcript]) -> Transcript:
    """Of a stream that was read in parts, each of whole events. There is at least one."""
    last = next((part for part in reversed(parts) if part.finish_reason is not None), parts[-1])
    return Transcript(
        next((part.head for part in parts if part.head), {}),
        "".join(part.text for part in parts),
        last.finish_reason,
        last.stop_string,
        any(part.has_usage for part in parts),
        any(part.has_done for part in parts),
    )


def decode(data: bytes) -> Fields:
    try:
        event = body.loads(data)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        raise CannotContinue("an event is not a JSON object")
    return event


def encode(event: Fields) -> bytes:
    return sse.event(json.dumps(event, separators=(",", ":")).encode())


def choice_of(event: Fields) -> Fields | None:
    match event.get("choices"):
        case None | []:
            return None
        case [dict() as choice] if not choice.get("index"):
            return choice
    raise CannotContinue("the answer has several choices")


def delta(choice: Fields) -> Fields:
    """Empty for a completion."""
    found: Any = choice.get("delta")
    return found if isinstance(found, dict) else {}


def has_reasoning(choice: Fields) -> bool:
    return bool(delta(choice).get("reasoning") or delta(choice).get("reasoning_content"))


def stop_of(choice: Fields) -> str:
    """The stop string that ended the answer, if one did."""
    return stop if isinstance(stop := choice.get("stop_reason"), str) else ""


def text_of(choice: Fields) -> str:
    text = choice.get("text") or delta(choice).get("content") or ""
    if not isinstance(text, str):
        raise CannotContinue("the answer is not plain text")
    return text
