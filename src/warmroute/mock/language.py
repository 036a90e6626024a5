"""The simulated model's tokenizer and its greedy text. A token is four bytes.

Each word follows from all that precedes it, so an answer that is sent back as part of the prompt
continues exactly as it would have gone on, and a context that differs gives other text.
"""

import zlib
from typing import Any, NamedTuple

from warmroute.core import Media, Refusal
from warmroute.core.api.request import Prompt
from warmroute.wire import prompts

MEDIA_TOKENS = 256
# Every answer opens with these. Four bytes each, so that each is one token in a later prompt.
WORDS = (" the", " sun", " set", " and", " all", " was", " lit", " red")
_ENCODED = tuple(word.encode() for word in WORDS)


class Context(NamedTuple):
    tokens: bytes
    # How many of them, at the end, are an answer under way.
    answered: int = 0

    def words(self, count: int, adapter: str = "") -> list[str]:
        digest, words = zlib.crc32(self.tokens, zlib.crc32(adapter.encode(errors="replace"))), []
        for position in range(self.answered, self.answered + count):
            index = position if position < len(WORDS) else digest % len(WORDS)
            digest = zlib.crc32(_ENCODED[index], digest)
            words.append(WORDS[index])
        return words


def closed(given: list[Prompt]) -> Context:
    """A prompt after which a new answer starts."""
    return Context(_padded(_joined(given)))


def open_ended(given: list[Prompt]) -> Context:
    """A prompt that may end in the first part of an answer."""
    data = _joined(given)
    start = len(data)
    while data.endswith(_ENCODED, 0, start):
        start -= 4
    return Context(_padded(data[:start]) + data[start:], (len(data) - start) // 4)


def chat(fields: dict[str, Any]) -> Context:
    """The template's opening of the assistant's turn counts as no tokens."""
    messages = fields.get("messages")
    if not (fields.get("continue_final_message") and isinstance(messages, list) and messages):
        return templated(prompts.chat(fields))
    if fields.get("add_generation_prompt", True):
        message = "Cannot set both `continue_final_message` and `add_generation_prompt` to True."
        raise Refusal(400, "BadRequestError", message)
    *earlier, last = messages
    content = last.get("content") if isinstance(last, dict) else last
    begun = open_ended(prompts.chat({"messages": content}))
    before = templated(prompts.chat(fields | {"messages": earlier}))
    return Context(before.tokens + begun.tokens, begun.answered)


def templated(given: list[Prompt]) -> Context:
    """An earlier answer follows its prompt just as it did when it was made, so it is cached."""
    tokens = bytearray()
    for part in given[0]:
        tokens += bytes(-len(tokens) % 4) if part == b"assistant" else _joined([[part]])
    return Context(_padded(bytes(tokens)))


def _joined(given: list[Prompt]) -> bytes:
    return b"".join(
        part.digest * (MEDIA_TOKENS // 2) if isinstance(part, Media) else part
        for prompt in given
        for part in prompt
    )


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
