"""OpenAI's Responses API, as vLLM answers it."""

from typing import Any

from warmroute.core import Usage
from warmroute.mock.replies import Reply, event, text

# The request's fields that a response repeats, with their defaults.
_REPEATED: dict[str, Any] = {
    "instructions": None,
    "metadata": None,
    "parallel_tool_calls": True,
    "tools": [],
    "max_output_tokens": None,
    "previous_response_id": None,
}
_UNNUMBERED = b'"sequence_number":-1}\n\n'


class Responses(Reply):
    always_gives_cached_tokens = True
    # The events that have followed the opening.
    _later_events = 0

    def opening(self, usage: Usage) -> bytes:
        events = enumerate(self._opening_events())
        return b"".join(event(each | {"sequence_number": n}, named=True) for n, each in events)

    def tokens(self, numbers: range) -> bytes:
        return self._numbered(super().tokens(numbers))

    def closing(self, usage: Usage) -> bytes:
        response, words = self.whole(usage), text(usage.output_tokens or 0, self.words)
        events: list[dict[str, Any]]
        if self.call:
            done = {"name": self.call.name, "arguments": words}
            events = [self._about_item("function_call_arguments.done", **done)]
        else:
            events = [
                self._about_part("output_text.done", text=words, logprobs=[]),
                self._about_part("content_part.done", part=_part(words)),
            ]
        item = response["output"][0]
        events.append({"type": "response.output_item.done", "output_index": 0, "item": item})
        # vLLM has this event for an incomplete response too.
        events.append({"type": "response.completed", "response": response})
        return b"".join(self._numbered(_unnumbered(each)) for each in events)

    def whole(self, usage: Usage) -> dict[str, Any]:
        prompt, output = usage.prompt_tokens or 0, usage.output_tokens or 0
        counts = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + output,
        }
        item = self._item("completed", text(output, self.words))
        return self._response(self._status(), [item], counts)

    def _status(self) -> str:
        if self.finish_reason == "length":
            return "incomplete" if self.asked.fields.get("max_output_tokens") else "completed"
        return "completed" if self.finish_reason == "tool_calls" else "cancelled"

    def _response(self, status: str, output: list[Any], usage: object) -> dict[str, Any]:
        get = self.asked.fields.get
        return {
            "id": get("request_id") or f"resp_{self.id}",
            "created_at": self.created,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "model": self.model,
            "object": "response",
            "output": output,
            **{name: get(name, default) for name, default in _REPEATED.items()},
            "tool_choice": get("tool_choice", "auto") if get("tools") else "none",
            "status": status,
            "usage": usage,
        }

    def _opening_events(self) -> list[dict[str, Any]]:
        response, item = self._response("in_progress", [], None), self._item("in_progress", "")
        return [
            {"type": "response.created", "response": response},
            {"type": "response.in_progress", "response": response},
            {"type": "response.output_item.added", "output_index": 0, "item": item},
            *([] if self.call else [self._about_part("content_part.added", part=_part(""))]),
        ]

    def _numbered(self, data: bytes) -> bytes:
        number = (3 if self.call else 4) + self._later_events
        self._later_events += 1
        return b'%b"sequence_number":%d}\n\n' % (data.removesuffix(_UNNUMBERED), number)

    def _delta(self, word: str) -> bytes:
        if self.call:
            return _unnumbered(self._about_item("function_call_arguments.delta", delta=word))
        return _unnumbered(self._about_part("output_text.delta", logprobs=[], delta=word))

    def _about_item(self, kind: str, **fields: object) -> dict[str, Any]:
        return {"type": f"response.{kind}", "item_id": self._item_id, "output_index": 0, **fields}

    def _about_part(self, kind: str, **fields: object) -> dict[str, Any]:
        return self._about_item(kind, content_index=0, **fields)

    @property
    def _item_id(self) -> str:
        return f"{'fc' if self.call else 'msg'}_{self.id}"

    def _item(self, status: str, words: str) -> dict[str, Any]:
        head = {"id": self._item_id, "status": status}
        if self.call:
            call = {"call_id": self.call_id, "name": self.call.name, "arguments": words}
            return head | {"type": "function_call"} | call
        content = [_part(words)] if status == "completed" else []
        return head | {"type": "message", "role": "assistant", "content": content}


def _part(words: str) -> dict[str, Any]:
    return {"type": "output_text", "text": words, "annotations": []}


def _unnumbered(fields: dict[str, Any]) -> bytes:
    return event(fields | {"sequence_number": -1}, named=True)
