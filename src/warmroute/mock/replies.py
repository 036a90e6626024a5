"""Replies in the shapes that vLLM gives, for completions, chat and embeddings."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from warmroute.core import Usage
from warmroute.mock.language import WORDS
from warmroute.mock.tool_calls import ToolCall

_SLOT = "\0word"


def text(tokens: int, words: Sequence[str] = WORDS) -> str:
    return "".join(words[index % len(words)] for index in range(tokens))


def event(data: dict[str, Any], named: bool = False) -> bytes:
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


class Asked(NamedTuple):
    """What shapes a reply, beside its words."""

    fields: Mapping[str, Any] = {}
    # If the words are the arguments of a call.
    call: ToolCall | None = None
    block_tokens: int = 1


_PLAIN_TEXT = Asked()


class Reply:
    """A stream is `opening`, then `tokens` for each event, then `closing`."""

    # Even without --enable-prompt-tokens-details.
    always_gives_cached_tokens = False

    def __init__(
        self,
        request_id: str,
        model: str,
        created: int,
        include_usage: bool,
        words: Sequence[str] = WORDS,
        asked: Asked = _PLAIN_TEXT,
    ) -> None:
        self.words = asked.call.spell(words) if asked.call else words
        self.asked, self.call, self.call_id = asked, asked.call, f"chatcmpl-tool-{request_id}"
        # None for a stream that was aborted before any text, which never gives one.
        self.finish_reason: str | None = "tool_calls" if self.call else "length"
        self.id, self.model, self.created = request_id, model, created
        self.include_usage = include_usage
        # Encoded once: a fleet sends many thousands of tokens a second.
        self._before, _, self._after = self._delta(_SLOT).rpartition(b"\\u0000word")

    def token(self, index: int) -> bytes:
        return self.tokens(range(index, index + 1))

    def tokens(self, numbers: range) -> bytes:
        words = "".join([self.words[index % len(self.words)] for index in numbers])
        if self.call:
            words = json.dumps(words)[1:-1]
        return self._before + words.encode() + self._after

    def opening(self, usage: Usage) -> bytes:
        return b""

    def closing(self, usage: Usage) -> bytes:
        raise NotImplementedError

    def error(self, status: int, kind: str, message: str) -> bytes:
        """The end of a stream that failed."""
        error = {"message": message, "type": kind, "param": None, "code": status}
        return event({"error": error}) + b"data: [DONE]\n\n"

    def whole(self, usage: Usage) -> dict[str, Any]:
        raise NotImplementedError

    def _delta(self, word: str) -> bytes:
        raise NotImplementedError


class Completion(Reply):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def closing(self, usage: Usage) -> bytes:
        reason = self.finish_reason
        last = self._chunk([self._choice("", reason, streamed=True)]) if reason else b""
        counts = self._chunk([], usage=self._usage(usage)) if self.include_usage else b""
        return last + counts + b"data: [DONE]\n\n"

    def whole(self, usage: Usage) -> dict[str, Any]:
        words = text(usage.output_tokens or 0, self.words)
        choice = self._choice(words, self.finish_reason, streamed=False)
        return self._head(self.whole_object) | {"choices": [choice], "usage": self._usage(usage)}

    def _delta(self, word: str) -> bytes:
        return self._chunk([self._choice(word, None, streamed=True)])

    def _chunk(self, choices: list[Any], **more: Any) -> bytes:
        return event(self._head(self.chunk_object) | {"choices": choices} | more)

    def _head(self, kind: str) -> dict[str, Any]:
        name = f"{self.prefix}-{self.id}"
        return {"id": name, "object": kind, "created": self.created, "model": self.model}

    def _choice(self, words: str, reason: str | None, streamed: bool) -> dict[str, Any]:
        content = self._content(words, streamed)
        return {"index": 0, **content, "logprobs": None, "finish_reason": reason, "token_ids": None}

    def _content(self, words: str, streamed: bool) -> dict[str, Any]:
        return {"text": words}

    def _usage(self, usage: Usage) -> dict[str, Any]:
        details = None if usage.cached_tokens is None else {"cached_tokens": usage.cached_tokens}
        return {
            "prompt_tokens": usage.prompt_tokens,
            "total_tokens": (usage.prompt_tokens or 0) + (usage.output_tokens or 0),
            "completion_tokens": usage.output_tokens,
            "prompt_tokens_details": details,
        }


class Chat(Completion):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, usage: Usage) -> bytes:
        deltas: list[dict[str, Any]] = [{"role": "assistant", "content": ""}]
        if self.call:
            deltas.append({"tool_calls": [{"index": 0} | self._tool_call("")]})
        rest = {"logprobs": None, "finish_reason": None}
        return b"".join(self._chunk([{"index": 0, "delta": delta} | rest]) for delta in deltas)

    def _content(self, words: str, streamed: bool) -> dict[str, Any]:
        if streamed and self.call and words:
            return {"delta": {"tool_calls": [{"index": 0, "function": {"arguments": words}}]}}
        if streamed:
            return {"delta": {"content": words}}
        if self.call:
            calls = [self._tool_call(words)]
            return {"message": {"role": "assistant", "content": None, "tool_calls": calls}}
        return {"message": {"role": "assistant", "content": words}}

    def _tool_call(self, arguments: str) -> dict[str, Any]:
        assert self.call
        function = {"name": self.call.name, "arguments": arguments}
        return {"id": self.call_id, "type": "function", "function": function}


class Embeddings(Reply):
    def whole(self, usage: Usage) -> dict[str, Any]:
        vector = {"index": 0, "object": "embedding", "embedding": [0.5, 0.5, 0.5, 0.5]}
        return {
            "id": f"embd-{self.id}",
            "object": "list",
            "model": self.model,
            "data": [vector] if usage.output_tokens != 0 else [],
            "usage": {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens},
        }

    def _delta(self, word: str) -> bytes:
        return b""
