"""Turns an agent's runs of tokens into a chat request: tools, a system prompt and a history."""

from typing import Any, NamedTuple

from warmroute.loadgen.request_spec import RequestSpec
from warmroute.workload.agents import FIRST_OWN_RUN
from warmroute.workload.item import Item, Segment
from warmroute.workload.words import Writer

_TOOL_NAMES = ("read", "write", "edit", "search", "list", "run", "fetch", "delegate")
# Of one tool: its description, and that with the JSON around it.
_DESCRIPTION_TOKENS, _TOOL_TOKENS = 60, 100
# The same for every agent, so that system prompts of different lengths still share their start.
_TOOLS_TOKENS = len(_TOOL_NAMES) * _TOOL_TOKENS


class _Answer(NamedTuple):
    text: str
    tokens: int

    def cut_to(self, tokens: int) -> "_Answer":
        if tokens >= self.tokens:
            return self
        return _Answer(self.text[: len(self.text) * tokens // self.tokens], tokens)


_NO_ANSWER = _Answer("", 0)


class Transcript:
    """One session and its sub-agents.

    The tokens that follow an earlier prompt begin with the server's answer to that prompt.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        # By the last segment of the prompt that it answered.
        self._answers: dict[Segment, _Answer] = {}
        # By run. It is settled when the run is first sent, or later prompts would miss the cache.
        self._openings: dict[int, _Answer] = {}

    def ask(self, item: Item, session: str) -> RequestSpec:
        fields: dict[str, Any] = {}
        messages: list[tuple[str, str]] = []

        def say(role: str, text: str) -> None:
            # Chat templates insist that roles alternate.
            earlier = messages.pop()[1] if messages and messages[-1][0] == role else ""
            messages.append((role, earlier + text))

        for place, (run, tokens) in enumerate(item.segments):
            if place == 0 and run < FIRST_OWN_RUN and tokens > _TOOLS_TOKENS:
                # With any other choice, vLLM wants a tool parser, and an answer may be no text.
                fields = {"tools": self._tools(run), "tool_choice": "none"}
                tokens -= _TOOLS_TOKENS
            answer = self._opening(item, place).cut_to(tokens)
            if answer.tokens:
                say("assistant", answer.text)
            if rest := tokens - answer.tokens:
                is_system = place == 0 and run < FIRST_OWN_RUN and len(item.segments) > 1
                say("system" if is_system else "user", self._writer.text(run, rest))
        return RequestSpec(messages, item.output_tokens, item.prompt_tokens, session, fields)

    def hear(self, item: Item, answer: str) -> None:
        self._answers[item.segments[-1]] = _Answer(answer, item.output_tokens)

    def _opening(self, item: Item, place: int) -> _Answer:
        run, tokens = item.segments[place]
        if run not in self._openings:
            answer = self._answers.get(item.segments[place - 1]) if place else None
            # The user has the last word.
            room = tokens - (place == len(item.segments) - 1)
            self._openings[run] = (answer or _NO_ANSWER).cut_to(room)
        return self._openings[run]

    def _tools(self, run: int) -> list[dict[str, Any]]:
        parameters = {"type": "object", "properties": {"input": {"type": "string"}}}
        return [
            {
                "type": "function",
                "function": {
                    "name": name,
                    "description": self._writer.text((run, name), _DESCRIPTION_TOKENS),
                    "parameters": parameters | {"required": ["input"]},
                },
            }
            for name in _TOOL_NAMES
        ]
