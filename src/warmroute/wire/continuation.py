"""The request that makes another server write the rest of a chat or completion that was cut.

No engine resumes a generation, so the answer so far becomes the end of a new prompt. An event may
hold any number of tokens, so they are counted by a server: `questions` has the bodies for its
/tokenize route, `limit_question` finds the server's own limit, and `plan` takes the answers.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from warmroute.wire import body, splice, sse, transcript
from warmroute.wire.apis import CHAT, Api
from warmroute.wire.body import Body, Fields
from warmroute.wire.splice import Seam
from warmroute.wire.transcript import CannotContinue, Transcript

# OpenAI's, and vLLM's also for a null.
DEFAULT_COMPLETION_TOKENS = 16
# The answer's first token may merge with the template's last, and leading whitespace may be cut.
# A template that does more, such as adding an empty block of reasoning, adds at least four.
SEAM_TOKENS = 2
# Finding the stop strings that lie across the seam takes time with the square of their length.
MAX_STOP_CHARS = 4096

# From the last space that follows a word, if that is near. Tokenisers begin a token there.
_LAST_WORD = re.compile(r"(?<=\S) (?:(?!\S ).)*\Z", re.DOTALL)
MAX_WORD_CHARS = 64

# No context is this long, so vLLM refuses it as `min_tokens`, and names the limit that it applies.
TOO_MANY_TOKENS = 2**31 - 1
_LIMIT_TOLD = re.compile(rb"min_tokens must be less than or equal to max_tokens=(\d{1,12})")

_GRAMMAR = "its output format would start again from the top"
_PENALTY = "its penalties would forget the text so far"
_PROMPT_FACTS = "it asks for token ids or facts about the prompt, which would change"
# Fields that rule a continuation out, unless they are null, false, zero or empty.
_OBSTACLES = {
    "structured_outputs": _GRAMMAR,
    "guided_json": _GRAMMAR,
    "guided_regex": _GRAMMAR,
    "guided_choice": _GRAMMAR,
    "guided_grammar": _GRAMMAR,
    "structural_tag": _GRAMMAR,
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "return_token_ids": _PROMPT_FACTS,
    "return_token_offsets": _PROMPT_FACTS,
    "return_prompt_text": _PROMPT_FACTS,
    "use_beam_search": "it uses beam search",
    "truncate_prompt_tokens": "its prompt would be truncated at another place",
    "prompt_embeds": "its prompt is embeddings",
    "suffix": "it has a suffix",
    "thinking_token_budget": "its budget for reasoning would start again",
}
# What a prompt's tokens depend on, besides the prompt.
RENDERING = (
    "model",
    "add_special_tokens",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "chat_template_kwargs",
    "tools",
    "media_io_kwargs",
    "mm_processor_kwargs",
)


class Tokenized(msgspec.Struct):
    """A reply of /tokenize."""

    tokens: list[int]
    max_model_len: int


class Next(NamedTuple):
    body: bytes
    seam: Seam


def missing_end(fields: Fields, sent: Transcript) -> bytes | None:
    """What the client still lacks, if the answer is whole and no token needs counting."""
    if sent.has_done:
        return b""
    whole = sent.finish_reason and (sent.has_usage or not _stream_option(fields, "include_usage"))
    return sse.DONE if whole else None


def limit_told(error: bytes) -> int | None:
    """From the reply to `limit_question`."""
    return int(found[1]) if (found := _LIMIT_TOLD.search(error)) else None


def check(api: Api, fields: Fields, events: bytes, finished: bool) -> None:
    """Raises CannotContinue for whatever can be seen without parsing the events."""
    _check_shape(fields, api is CHAT)
    transcript.check_plain(events)
    if not finished:
        _check_sampling(fields)


def holds_back_text(fields: Fields) -> bool:
    """Whether vLLM keeps the last characters from the stream, to look for stop strings."""
    keeps_stop = fields.get("include_stop_str_in_output")
    return not keeps_stop and any(len(stop) > 1 for stop in _stops(fields))


class Continuation:
    def __init__(self, api: Api, original: Body, fields: Fields, sent: Transcript) -> None:
        """`fields` is `original`, parsed, and has passed `check`. Raises CannotContinue."""
        self._chat, self._original, self._fields, self._sent = api is CHAT, original, fields, sent
        self._said = self._without_echo(sent.text) + sent.stop_string * (not self._keeps_stop)
        # What the next server is given.
        self._text = self._said.removesuffix(self._broken_token())
        # Tokenisers treat the start of a text specially, so the answer is counted behind a
        # character that does not merge with it.
        self._anchor = "a" if self._text[:1].isspace() else "\n"

    def questions(self) -> dict[str, bytes]:
        text, fields = self._text, self._fields
        bare = {"model": fields.get("model"), "add_special_tokens": False}
        asked = {
            "anchor": bare | {"prompt": self._anchor},
            "answer": bare | {"prompt": self._anchor + text},
        }
        if self._chat:
            rendering = self._rendering()
            asked["prompt"] = rendering | {"messages": fields["messages"]}
            asked["both"] = rendering | self._chat_with(text)
            if (stripped := text.rstrip()) != text and not self._sent.finish_reason:
                asked["stripped answer"] = bare | {"prompt": self._anchor + stripped}
                asked["stripped both"] = rendering | self._chat_with(stripped)
        elif isinstance(prompt := self._prompt, str):
            asked["prompt"] = self._rendering() | {"prompt": prompt}
            asked["both"] = self._rendering() | {"prompt": prompt + text}
        return {name: json.dumps(question).encode() for name, question in asked.items()}

    def limit_question(self) -> bytes:
        """A request for the stream's own route, which the server refuses without running it.

        A server or its model's config may limit an answer's length, and no open route shows that.
        """
        asked = self._rendering() | {"min_tokens": TOO_MANY_TOKENS, "stream": False}
        for name in ("messages", "prompt", "tool_choice", "max_tokens", "max_completion_tokens"):
            if name in self._fields:
                asked[name] = self._fields[name]
        return json.dumps(asked).encode()

    def plan(
        self, answers: Mapping[str, Tokenized], server_limit: int | None = None
    ) -> Next | bytes:
        """The next request, or the last events if all is generated. Raises CannotContinue."""
        tokens = {name: answer.tokens for name, answer in answers.items()}
        prompt = tokens.get("prompt", self._prompt)
        trims = "stripped both" in tokens and tokens["stripped both"] == tokens["both"]
        made = len(tokens["stripped answer" if trims else "answer"]) - len(tokens["anchor"])
        given = self._text.rstrip() if trims else self._text
        seam = self._seam(len(prompt), made, repeat=self._said[len(given) :])
        limit_field, limit = self._limit()
        room = answers["anchor"].max_model_len - len(prompt)
        most = room if limit is None else min(limit, room)
        if server_limit is not None and server_limit < most:
            limit = most = server_limit
        if reason := self._sent.finish_reason:
            # The token that ends an answer has no text, but counts.
            ended_by_token = not self._sent.stop_string
            total = most if reason == "length" else min(most, made + ended_by_token)
            return splice.ending(seam, None, total)
        if made >= most:
            return splice.ending(seam, "length", most)

        changes = self._chat_prompt(tokens, made) if self._chat else self._text_prompt(tokens)
        left = most - made
        if limit is not None:
            # The engine refuses a limit that the context cannot hold.
            grown = len(tokens["both"]) - len(prompt) if self._chat else made
            left = changes[limit_field] = max(1, min(left, room - grown))
            if self._fields.get("max_tokens") is not None:
                changes["max_tokens"] = left
        if least := _count(self._fields, "min_tokens"):
            changes["min_tokens"] = min(left, max(0, least - made))
        if self._fields.get("echo"):
            changes["echo"] = False
        if seam.stop_ends and seam.wants_usage:  # The splice may have to end the stream itself.
            changes["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        encoded = {name: msgspec.Raw(json.dumps(value)) for name, value in changes.items()}
        return Next(msgspec.json.encode(body.raw_fields(self._original) | encoded), seam)

    @property
    def _prompt(self) -> Any:
        return _only_prompt(self._fields)

    @property
    def _keeps_stop(self) -> bool:
        return bool(self._fields.get("include_stop_str_in_output"))

    def _seam(self, prompt_tokens: int, output_tokens: int, repeat: str) -> Seam:
        fields, text = self._fields, self._said
        wants_usage = _stream_option(fields, "include_usage")
        stop_ends = (
            stop[cut:]
            for stop in _stops(fields)
            for cut in range(1, len(stop))
            if text.endswith(stop[:cut])
        )
        may_stop = output_tokens >= (_count(fields, "min_tokens") or 0)
        return Seam(
            head=self._sent.head,
            chat=self._chat,
            text=text,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            wants_usage=wants_usage,
            wants_running_usage=wants_usage and _stream_option(fields, "continuous_usage_stats"),
            repeat=repeat,
            stop_ends=tuple(stop_ends) if may_stop else (),
            keeps_stop=self._keeps_stop,
        )

    def _limit(self) -> tuple[str, int | None]:
        limit = _count(self._fields, "max_tokens")
        if not self._chat:
            return "max_tokens", DEFAULT_COMPLETION_TOKENS if limit is None else limit
        newer = _count(self._fields, "max_completion_tokens")
        return ("max_tokens", limit) if newer is None else ("max_completion_tokens", newer)

    def _broken_token(self) -> str:
        """The end of the text, if the next server had better write that again.

        To look for stop strings vLLM holds back some characters, so its events end inside tokens,
        and a model goes on badly from half a token. So the last word is drawn again, and the splice
        goes on only if it begins as it did before. That leaves the odds of each answer unchanged.
        """
        if self._sent.finish_reason or not holds_back_text(self._fields):
            return ""
        if found := _LAST_WORD.search(self._said[-MAX_WORD_CHARS:]):
            return found[0]
        if len(self._said) > MAX_WORD_CHARS:
            raise CannotContinue("with stop strings, it may have been cut inside a token")
        return self._said

    def _without_echo(self, text: str) -> str:
        if not self._fields.get("echo"):
            return text
        if self._chat:
            last = self._fields["messages"][-1]
            # vLLM echoes the last message only if the answer has the same role.
            same_role = last.get("role") == "assistant" or self._continues_a_message
            echoed = (last.get("content") or "") if same_role else ""
        else:
            echoed = self._prompt
        if not (isinstance(echoed, str) and text.startswith(echoed)):
            raise CannotContinue("the echoed prompt cannot be told from the answer")
        return text[len(echoed) :]

    @property
    def _continues_a_message(self) -> bool:
        return bool(self._fields.get("continue_final_message"))

    def _rendering(self) -> Fields:
        fields = self._fields
        found = {name: fields[name] for name in RENDERING if name in fields}
        # The chat route hands these to the template. /tokenize has no such fields.
        more = {k: fields[k] for k in ("documents", "reasoning_effort") if fields.get(k)}
        if more:
            given = found.get("chat_template_kwargs")
            given = given if isinstance(given, dict) else {}
            if effort := more.get("reasoning_effort"):
                given = {"enable_thinking": effort != "none"} | given
            found["chat_template_kwargs"] = given | more
        return found

    def _chat_with(self, text: str) -> Fields:
        messages = list(self._fields["messages"])
        if not text:
            return {"messages": messages}
        last = messages.pop() if self._continues_a_message else {"role": "assistant", "content": ""}
        match last.get("content"):
            case str(begun):
                content: Any = begun + text
            case [*parts, {"text": str(begun)} as part]:
                content = [*parts, {**part, "text": begun + text}]
            case _:
                raise CannotContinue("its last message does not end in text")
        return {
            "messages": [*messages, last | {"content": content}],
            "continue_final_message": True,
            "add_generation_prompt": False,
        }

    def _chat_prompt(self, tokens: Mapping[str, list[int]], made: int) -> Fields:
        prompt, both = tokens["prompt"], tokens["both"]
        kept = max(0, len(prompt) - SEAM_TOKENS)
        if both[:kept] != prompt[:kept] or abs(len(both) - len(prompt) - made) > SEAM_TOKENS:
            raise CannotContinue("the chat template changes an answer that is handed back to it")
        return self._chat_with(self._text)

    def _text_prompt(self, tokens: Mapping[str, list[int]]) -> Fields:
        """As text, unless the answer's first token would then merge with the prompt's last."""
        prompt, anchor, answer = self._prompt, tokens["anchor"], tokens["answer"]
        apart = answer[: len(anchor)] == anchor
        ids = tokens.get("prompt", prompt) + answer[len(anchor) :]
        if isinstance(prompt, str) and (ids == tokens["both"] or not apart):
            return {"prompt": prompt + self._text}
        if not apart:
            raise CannotContinue("the answer's token ids cannot be found from its text")
        return {"prompt": ids}


def _check_shape(fields: Fields, chat: bool) -> None:
    """There must be one prompt and one answer."""
    if fields.get("n") not in (None, 1) or fields.get("best_of") not in (None, 1):
        raise CannotContinue("it asks for several choices")
    if sum(map(len, _stops(fields))) > MAX_STOP_CHARS:
        raise CannotContinue("its stop strings are too long")
    if not chat:
        prompt = _only_prompt(fields)
        ids = isinstance(prompt, list) and all(type(each) is int for each in prompt)
        if not (ids or isinstance(prompt, str)):
            raise CannotContinue("it does not have exactly one prompt")
        return
    match fields.get("messages"):
        case [*_, dict()]:
            pass
        case _:
            raise CannotContinue("it has no messages")
    if fields.get("add_generation_prompt") is False and not fields.get("continue_final_message"):
        raise CannotContinue("its answer is not part of a message")


def _check_sampling(fields: Fields) -> None:
    """What the engine does next must depend on nothing but the text so far."""
    for name, reason in _OBSTACLES.items():
        if fields.get(name):
            raise CannotContinue(f"{reason} ({name})")
    if fields.get("response_format") not in (None, {"type": "text"}):
        raise CannotContinue(f"{_GRAMMAR} (response_format)")
    if fields.get("tool_choice") not in (None, "none", "auto"):
        raise CannotContinue(f"{_GRAMMAR} (tool_choice)")
    if fields.get("include_reasoning") is False:
        raise CannotContinue("its reasoning was withheld (include_reasoning)")
    # A completion's `logprobs` is a count, and 0 still asks for them.
    logprobs = fields.get("logprobs")
    if logprobs is not None and logprobs is not False and (_stops(fields) or fields.get("echo")):
        raise CannotContinue("with stop or echo, its logprobs do not line up with its text")


def _only_prompt(fields: Fields) -> Any:
    match fields.get("prompt"):
        case [str() | list() as only]:
            return only
        case prompt:
            return prompt


def _stops(fields: Fields) -> list[str]:
    stop = fields.get("stop")
    return [each for each in (stop if isinstance(stop, list) else [stop]) if isinstance(each, str)]


def _count(fields: Fields, name: str) -> int | None:
    """Engines also take 5.0 and "5"."""
    if (value := fields.get(name)) is None:
        return None
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        raise CannotContinue(f"its {name} is not a number") from None


def _stream_option(fields: Fields, name: str) -> bool:
    options = fields.get("stream_options")
    return isinstance(options, dict) and bool(options.get(name))
