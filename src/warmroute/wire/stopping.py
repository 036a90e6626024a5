"""Which requests may be stopped on purpose, and go on later with no change to their answers.

After a failure, a continuation is worth trying even if it may not work. Here it must work, so
more is ruled out than in `continuation.py`.
"""

import json

from warmroute.wire import continuation
from warmroute.wire.apis import CHAT, Api
from warmroute.wire.body import Fields
from warmroute.wire.continuation import Continuation
from warmroute.wire.transcript import CannotContinue, Transcript

# Tools of the Responses API that the server runs by itself, and that can change things.
_ACTING_TOOLS = ("mcp", "code_interpreter", "container")
_QUESTION, _ANSWER = "Say hello.", "Hello to you all"


def may_have_acted(fields: Fields) -> bool:
    """Whether a repeat of this Responses request could do something twice."""
    tools = fields.get("tools")
    return isinstance(tools, list) and any(
        isinstance(tool, dict) and tool.get("type") in _ACTING_TOOLS for tool in tools
    )


def check_exact(api: Api, fields: Fields) -> None:
    """Raises CannotContinue unless the rest of its answer follows from the text so far alone."""
    continuation.check(api, fields, b"", finished=False)
    if continuation.holds_back_text(fields):
        raise CannotContinue("with stop strings, it may be stopped inside a token")
    if fields.get("seed") is not None and fields.get("temperature") != 0:
        raise CannotContinue("its random numbers would start again (seed)")
    if fields.get("tools") and fields.get("tool_choice") != "none":
        raise CannotContinue("the start of the rest could be taken for a tool call")
    if fields.get("bad_words") or fields.get("echo"):
        raise CannotContinue("its answer so far would be taken for prompt (bad_words, echo)")
    if api is CHAT:
        last = fields["messages"][-1]
        role = "assistant" if fields.get("continue_final_message") else "user"
        if last.get("role") != role or (
            role == "assistant" and type(last.get("content")) is not str
        ):
            raise CannotContinue("its template has not been tried with such a last message")


def stand_in(api: Api, fields: Fields) -> bytes:
    """A tiny request that is rendered as this one is. Many requests have the same."""
    small = {n: fields[n] for n in (*continuation.RENDERING, "reasoning_effort") if n in fields}
    if api is not CHAT:
        small["prompt"] = _QUESTION
    else:
        small["messages"] = [{"role": "user", "content": _QUESTION}]
        if fields.get("continue_final_message"):
            small["messages"].append({"role": "assistant", "content": "Well."})
    return json.dumps(small | {"max_tokens": 16}).encode()


def rehearsal(api: Api, stand_in: bytes) -> Continuation:
    """If this can be planned, the server counts tokens and its template takes an answer back."""
    return Continuation(
        api, stand_in, json.loads(stand_in), Transcript({}, _ANSWER, None, "", False, False)
    )
