"""Anthropic's Messages API, as vLLM answers it."""

import json
from typing import Any

from warmroute.core import Usage
from warmroute.mock.replies import Reply, event, text


class Messages(Reply):
    def opening(self, usage: Usage) -> bytes:
        # vLLM tells of the cache only at the end.
        counts = {"input_tokens": usage.prompt_tokens, "output_tokens": 0}
        message = self._message([], None, counts)
        return _events(
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "content_block": self._block(""), "index": 0},
        )

    def closing(self, usage: Usage) -> bytes:
        delta = {"stop_reason": self._stop_reason(), "stop_sequence": None}
        return _events(
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": delta, "usage": self._usage(usage)},
            {"type": "message_stop"},
        )

    def whole(self, usage: Usage) -> dict[str, Any]:
        block = self._block(text(usage.output_tokens or 0, self.words))
        message = self._message([block], self._stop_reason(), self._usage(usage))
        return {name: value for name, value in message.items() if value is not None}

    def error(self, status: int, kind: str, message: str) -> bytes:
        return _events({"type": "error", "error": {"type": "internal_error", "message": message}})

    def _message(
        self, content: list[Any], stop_reason: str | None, usage: dict[str, Any]
    ) -> dict[str, Any]:
        return {
            "id": f"chatcmpl-{self.id}",
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self.model,
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": usage,
        }

    def _block(self, words: str) -> dict[str, Any]:
        if not self.call:
            return {"type": "text", "text": words}
        # A call that was aborted has no arguments that parse.
        arguments = json.loads(words) if words and self._stop_reason() else {}
        return {"type": "tool_use", "id": self.call_id, "name": self.call.name, "input": arguments}

    def _usage(self, usage: Usage) -> dict[str, Any]:
        """The three counts of input add up to the prompt."""
        prompt, read = usage.prompt_tokens or 0, usage.cached_tokens
        counts = {"input_tokens": prompt, "output_tokens": usage.output_tokens}
        if read is None:
            return counts
        created = max(0, prompt - prompt % self.asked.block_tokens - read)
        return counts | {
            "input_tokens": prompt - read - created,
            "cache_creation_input_tokens": created,
            "cache_read_input_tokens": read,
        }

    def _stop_reason(self) -> str | None:
        return {"length": "max_tokens", "tool_calls": "tool_use"}.get(self.finish_reason or "")

    def _delta(self, word: str) -> bytes:
        if self.call:
            delta = {"type": "input_json_delta", "partial_json": word}
        else:
            delta = {"type": "text_delta", "text": word}
        return _events({"type": "content_block_delta", "delta": delta, "index": 0})


def _events(*events: dict[str, Any]) -> bytes:
    return b"".join(event(each, named=True) for each in events)
