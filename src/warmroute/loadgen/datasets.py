"""Prompts from a local file: ShareGPT's JSON, or JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from warmroute.config.document import ConfigError, Problem, read_text
from warmroute.loadgen.schema import MAX_TOKENS

MAX_BYTES = 1 << 30
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant"}


class Sample(NamedTuple):
    # Role and text.
    messages: list[tuple[str, str]]
    # The recorded answer, a length in tokens, or None.
    answer: str | int | None


def read(path: str) -> list[Sample]:
    """Raises ConfigError. Conversations without a user's message are passed over."""
    samples = []
    for line, place, entry in _entries(read_text(Path(path), MAX_BYTES), path):
        try:
            sample = _sample(entry)
        except ValueError as error:
            raise ConfigError([Problem(path, line, place, str(error))]) from None
        if sample:
            samples.append(sample)
    if not samples:
        raise ConfigError([Problem(path, 0, (), "holds no prompts")])
    return samples


def _entries(text: str, path: str) -> Iterator[tuple[int, tuple[int, ...], Any]]:
    def parsed(part: str, line: int) -> Any:
        try:
            return json.loads(part)
        except (ValueError, RecursionError) as error:
            at = line + getattr(error, "lineno", 1) - 1
            raise ConfigError([Problem(path, at, (), "is not valid JSON")]) from None

    if re.match(r"\s*\[", text):
        yield from ((0, (index,), entry) for index, entry in enumerate(parsed(text, 1)))
        return
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip() and not line.startswith("#"):
            yield number, (), parsed(line, number)


def _sample(entry: Any) -> Sample | None:
    fields = {key.lower(): v for key, v in entry.items()} if isinstance(entry, dict) else {}
    limit = fields.get("max_tokens", fields.get("output_tokens"))
    if isinstance(limit, float) and limit.is_integer():  # As pandas writes a column with gaps.
        limit = int(limit)
    if limit is not None and not (type(limit) is int and 1 <= limit <= MAX_TOKENS):
        raise ValueError(f"max_tokens must be a whole number from 1 to {MAX_TOKENS:,}")
    if isinstance(prompt := fields.get("prompt"), str):
        return Sample([("user", prompt)], limit) if prompt else None
    turns = fields.get("conversations", fields.get("messages"))
    if not isinstance(turns, list):
        raise ValueError('needs "prompt" (text), or "messages" or "conversations" (a list)')
    messages = [_message(turn) for turn in turns]
    asked = [index for index, (role, _) in enumerate(messages) if role == "user"]
    if not asked:
        return None
    # ShareGPT: the first exchange, as other tools take it. Otherwise all up to the last question.
    end = 1 + asked[0 if "conversations" in fields else -1]
    return Sample(messages[:end], limit or next((text for _, text in messages[end:]), None))


def _message(turn: Any) -> tuple[str, str]:
    fields = {key.lower(): v for key, v in turn.items()} if isinstance(turn, dict) else {}
    role, text = fields.get("from", fields.get("role")), fields.get("value", fields.get("content"))
    if not isinstance(role, str) or not isinstance(text, str):
        raise ValueError('each message needs text in "role" and "content", or "from" and "value"')
    return _ROLES.get(role.lower(), role.lower()), text
