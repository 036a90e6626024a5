"""Replies in the shapes that vLLM gives, for each API."""

import json
from collections.abc import Sequence
from typing import Any

from warmroute.core import Usage
from warmroute.mock.language import WORDS

_SLOT = "\0word"


def text(tokens: int, words: Sequence[str] = WORDS) -> str:
    return "".join(words[index % len(words)] for index in range(tokens))


def _event(data: dict[str, Any], named: bool = False) -> bytes:
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


class Reply:
    """A stream is `opening`, then `tokens` for each event, then `closing`."""

    def __init__(
        self,
        request_id: str,
        model: str,
        created: int,
        include_usage: bool,
        words: Sequence[str] = WORDS,
    ) -> None:
        self.words = words
        # None for a stream that was aborted before any text, which never gives one.
        self.finish_reason: str | None = "length"
        self.id, self.model, self.created = request_id, model, created
        self.include_usage = include_usage
        # Encoded once: a fleet sends many thousands of tokens a second.
        self._before, _, self._after = self._delta(_SLOT).rpartition(b"\\u0000word")

    def token(self, index: int) -> bytes:
        return self.tokens(range(index, index + 1))

    def tokens(self, numbers: range) -> bytes:
        words = "".join([self.words[index % len(self.words)] for index in numbers])
        return self._before + words.encode() + self._after

    def opening(self, usage: Usage) -> bytes:
        return b""

    def closing(self, usage: Usage) -> bytes:
        raise NotImplementedError

    def error(self, status: int, kind: str, message: str) -> bytes:
        """The end of a stream that failed."""
        error = {"message": message, "type": kind, "param": None, "code": status}
        return _event({"error": error}) + b"data: [DONE]\n\n"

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
        return _event(self._head(self.chunk_object) | {"choices": choices} | more)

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
        delta = {"role": "assistant", "content": ""}
        return self._chunk([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}])

    def _content(self, words: str, streamed: bool) -> dict[str, Any]:
        if streamed:
            return {"delta": {"content": words}}
        return {"message": {"role": "assistant", "content": words}}


class Messages(Reply):
    def opening(self, usage: Usage) -> bytes:
        message = self.whole(usage._replace(output_tokens=0))
        message.update(content=[], stop_reason=None)
        block = {"type": "text", "text": ""}
        return _event({"type": "message_start", "message": message}, True) + _event(
            {"type": "content_block_start", "content_block": block, "index": 0}, True
        )

    def closing(self, usage: Usage) -> bytes:
        delta = {"delta": {"stop_reason": self._stop_reason()}, "usage": self.whole(usage)["usage"]}
        events: list[dict[str, Any]] = [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", **delta},
            {"type": "message_stop"},
        ]
        return b"".join(_event(event, True) for event in events)

    def whole(self, usage: Usage) -> dict[str, Any]:
        return {
            "id": f"chatcmpl-{self.id}",
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": text(usage.output_tokens or 0, self.words)}],
            "model": self.model,
            "stop_reason": self._stop_reason(),
            "stop_sequence": None,
            "usage": {"input_tokens": usage.prompt_tokens, "output_tokens": usage.output_tokens},
        }

    def error(self, status: int, kind: str, message: str) -> bytes:
        error = {"type": "internal_error", "message": message}
        return _event({"type": "error", "error": error}, True)

    def _stop_reason(self) -> str | None:
        return "max_tokens" if self.finish_reason == "length" else None

    def _delta(self, word: str) -> bytes:
        delta = {"type": "text_delta", "text": word}
        return _event({"type": "content_block_delta", "delta": delta, "index": 0}, True)


class Responses(Reply):
    def opening(self, usage: Usage) -> bytes:
        response = self.whole(usage)
        response.update(output=[], usage=None, status="in_progress")
        item = self._item("in_progress", [])
        events: list[dict[str, Any]] = [
            {"type": "response.created", "response": response},
            {"type": "response.in_progress", "response": response},
            {"type": "response.output_item.added", "output_index": 0, "item": item},
            {"type": "response.content_part.added", **self._place(), "part": self._part("")},
        ]
        return b"".join(_event(event, True) for event in events)

    def closing(self, usage: Usage) -> bytes:
        response = self.whole(usage)
        item = response["output"][0]
        part = item["content"][0]
        events: list[dict[str, Any]] = [
            {"type": "response.output_text.done", **self._place(), "text": part["text"]},
            {"type": "response.content_part.done", **self._place(), "part": part},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": response},
        ]
        return b"".join(_event(event, True) for event in events)

    def whole(self, usage: Usage) -> dict[str, Any]:
        prompt, output = usage.prompt_tokens or 0, usage.output_tokens or 0
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": "completed" if self.finish_reason == "length" else "cancelled",
            "output": [self._item("completed", [self._part(text(output, self.words))])],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": output,
                "total_tokens": prompt + output,
            },
        }

    def _delta(self, word: str) -> bytes:
        return _event({"type": "response.output_text.delta", **self._place(), "delta": word}, True)

    def _place(self) -> dict[str, Any]:
        return {"item_id": f"msg_{self.id}", "output_index": 0, "content_index": 0}

    def _part(self, words: str) -> dict[str, Any]:
        return {"type": "output_text", "text": words, "annotations": []}

    def _item(self, status: str, content: list[Any]) -> dict[str, Any]:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant"}
        return head | {"status": status, "content": content}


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


BY_API: dict[str, type[Reply]] = {
    "completions": Completion,
    "chat": Chat,
    "messages": Messages,
    "responses": Responses,
    "embeddings": Embeddings,
}
