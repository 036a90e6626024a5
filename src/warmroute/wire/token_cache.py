"""Remembers prompts' tokens, so that a prompt which extends an earlier one costs only its end.

Tokens can merge across the join, and chat templates rewrite their last turn. So the old prompt's
end is tokenised with and without the new part, and the difference is spliced on.
"""

from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from warmroute.core.api import hashing
from warmroute.core.api.shares import SharedTable
from warmroute.wire.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Api
from warmroute.wire.system_messages import is_billing

Fields = dict[str, Any]

MAX_BYTES = 128 << 20
_ENTRY_BYTES = 400
_BLOCK_BYTES = 256
# How much of the old prompt's end is tokenised again, and how many of its tokens must agree.
_OVERLAP_CHARS, _AGREEING_TOKENS = 256, 4
# What an engine's tokens depend on, besides the prompt and the tools.
_SETTINGS = (
    "add_generation_prompt",
    "add_special_tokens",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "reasoning_effort",
)
_PREAMBLE = ("documents", "tool_choice", "tools")
# By route: its settings, and the fields that a template puts before the conversation.
_FIELDS = {
    COMPLETIONS.path: (_SETTINGS, _PREAMBLE),
    CHAT.path: (_SETTINGS, _PREAMBLE),
    MESSAGES.path: (
        ("chat_template_kwargs", "output_config", "thinking"),
        ("system", "tool_choice", "tools"),
    ),
    RESPONSES.path: (
        ("chat_template_kwargs", "reasoning"),
        ("instructions", "previous_input_messages", "text", "tool_choice", "tools"),
    ),
}


class Earlier(NamedTuple):
    size: int
    digest: int
    # Its characters or messages.
    length: int
    tokens: bytes


class Subject:
    """One text or one chat, as a tokenizer is to get it."""

    def __init__(
        self,
        model: str,
        content: str | list[Any],
        body: Fields,
        api: Api = COMPLETIONS,
        team: str = "",
    ) -> None:
        """Raises UnicodeError for text that cannot be sent on."""
        settings, before = _FIELDS[api.path]
        self._settings = {"model": model} | {key: body[key] for key in settings if key in body}
        preamble = {key: body[key] for key in before if key in body}
        if api is MESSAGES:
            content = [_unmarked(message) for message in content]
            preamble = {key: _unmarked(value) for key, value in preamble.items()}
            if type(system := preamble.get("system")) is list:
                preamble["system"] = [block for block in system if not is_billing(block)]
        self.api, self.content, self._key = api, content, api.tokenized_field
        self.team = team
        self.whole = self._settings | preamble | {self._key: content}
        # Requests of one kind get the same treatment from a chat template.
        self.kind = xxh3_64_intdigest(msgspec.json.encode([api.path, self._settings, *preamble]))
        # The salt keeps tenants from timing each other's prompts.
        context = msgspec.json.encode([preamble, body.get("cache_salt")])
        seed = xxh3_64_intdigest(context, self.kind)
        self.data = (
            content.encode() if isinstance(content, str) else msgspec.json.encode(content)[:-1]
        )
        blocks = len(self.data) // _BLOCK_BYTES
        self.chain = hashing.chain(self.data, seed, _BLOCK_BYTES, blocks)
        self.chain = self.chain or [xxh3_64_intdigest(self.data, seed)]

    def ends(self, earlier: Earlier) -> tuple[Fields, Fields] | None:
        """The old prompt's end, without and with the new part; None if that would save little."""
        content, length = self.content, earlier.length
        if earlier.size < max(len(self.data) - earlier.size, 4 * _OVERLAP_CHARS):
            return None
        end: Any
        if isinstance(content, str):
            end = content[max(0, length - _OVERLAP_CHARS) : length]
        else:
            # Templates treat what follows the last user message specially.
            users = [n for n in range(length) if _get(content[n], "role") == "user"]
            if not users:
                return None
            end = [_shortened(content[users[-1]]), *content[users[-1] + 1 : length]]
        return self._settings | {self._key: end}, self._settings | {
            self._key: end + content[length:]
        }


def splice(tokens: bytes, old_end: bytes, new_end: bytes) -> bytes | None:
    """None if `tokens` does not end as `old_end` does."""
    pairs = zip(memoryview(old_end).cast("I"), memoryview(new_end).cast("I"), strict=False)
    fork = next(
        (n for n, (a, b) in enumerate(pairs) if a != b), min(len(old_end), len(new_end)) // 4
    )
    if fork < _AGREEING_TOKENS or not tokens.endswith(old_end[(fork - _AGREEING_TOKENS) * 4 :]):
        return None
    return tokens[: len(tokens) - (len(old_end) - fork * 4)] + new_end[fork * 4 :]


class TokenCache:
    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        # By the hash of the prompt's last whole block.
        self._table = SharedTable[int, Earlier](max_bytes)

    def find(self, subject: Subject) -> Earlier | None:
        """The longest earlier prompt that this one starts with."""
        entries = self._table.entries
        for key in filter(entries.__contains__, reversed(subject.chain)):
            earlier = entries[key]
            if xxh3_64_intdigest(memoryview(subject.data)[: earlier.size]) == earlier.digest:
                self._keep(subject.team, key, earlier)
                return earlier
        return None

    def add(self, subject: Subject, tokens: bytes) -> None:
        data = subject.data
        entry = Earlier(len(data), xxh3_64_intdigest(data), len(subject.content), tokens)
        self._keep(subject.team, subject.chain[-1], entry)

    def _keep(self, team: str, key: int, entry: Earlier) -> None:
        self._table.put(team, key, entry, len(entry.tokens) + _ENTRY_BYTES)


def _get(message: object, key: str) -> object:
    return message.get(key) if isinstance(message, dict) else None


def _unmarked(value: Any) -> Any:
    """Clients move `cache_control` at every turn, which would make each turn a new prompt."""
    if type(value) is list:
        return [_unmarked(each) for each in value]
    if type(value) is not dict:
        return value
    return {
        k: _unmarked(v) if k == "content" else v for k, v in value.items() if k != "cache_control"
    }


def _shortened(message: Fields) -> Fields:
    text = message.get("content")
    return message | {"content": text[-_OVERLAP_CHARS:]} if isinstance(text, str) else message
