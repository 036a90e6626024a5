"""Data sets of prompts: ShareGPT's conversations, chats, requests and plain prompts."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from random import Random
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from warmroute.core.api.request import BYTES_PER_TOKEN
from warmroute.workload import api_bodies
from warmroute.workload.api_bodies import Original
from warmroute.workload.formats import BadRow, Fields, NoRequest
from warmroute.workload.item import Item, Segment
from warmroute.workload.rows import key

SHAREGPT, OPENAI = "ShareGPT", "OpenAI"
_FORMATS_BY_API = {"messages": "Messages", "responses": "Responses"}
FORMAT_NAMES = (SHAREGPT, OPENAI, *_FORMATS_BY_API.values())
# As in inference-perf, for a chat with neither an answer nor a limit.
DEFAULT_OUTPUT_TOKENS = 30
MAX_OUTPUT_TOKENS = 2_000_000
# The simulator sees prompts as shared in steps of this many tokens, within a message.
_BLOCK_TOKENS = 64

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
}
_LIMITS = ("maxtokens", "maxcompletiontokens", "outputtokens", "outputlength")
_CHAT_FIELDS = ("conversations", "messages", "prompt")
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
# The columns of CNN/DailyMail and of BillSum: a document, and its summary.
_SUMMARY_FIELDS = (("article", "highlights"), ("text", "summary"))
_NO_QUESTION = "chat without a question"


class Chat(NamedTuple):
    # Role and text.
    messages: list[tuple[str, str]]
    # The recorded answer, a length in tokens, or None.
    answer: str | int | None
    # Fields of the request's body as the file has them, if roles and texts do not say it all.
    verbatim: dict[str, Any] | None = None
    # If the row was a request to an API.
    original: Original | None = None


def format_name(fields: Fields) -> str:
    """Or "" if the row is not a data set's."""
    body = _request(fields)
    if "conversations" in body:
        return SHAREGPT
    if original := api_bodies.recognise(fields, body):
        return _FORMATS_BY_API.get(original.api, OPENAI)
    return OPENAI if "messages" in body or "prompt" in body else ""


def chat(fields: Fields) -> Chat:
    """Raises BadRow or NoRequest."""
    fields, original = api_bodies.read(fields, _request(fields))
    limit = next((fields[name] for name in _LIMITS if fields.get(name) is not None), None)
    if isinstance(limit, float) and limit.is_integer():  # As pandas writes a column with gaps.
        limit = int(limit)
    if limit is not None and not (type(limit) is int and 1 <= limit <= MAX_OUTPUT_TOKENS):
        name = "max_output_tokens" if original and original.api == "responses" else "max_tokens"
        raise BadRow(f"{name} must be a whole number from 1 to {MAX_OUTPUT_TOKENS:,}")
    if isinstance(prompt := fields.get("prompt"), str):
        if not prompt:
            raise NoRequest(_NO_QUESTION)
        return Chat([("user", prompt)], limit, original=original)
    turns = fields.get("conversations", fields.get("messages"))
    if not isinstance(turns, list):
        raise BadRow('needs "prompt" (text), or "messages" or "conversations" (a list)')
    found = _first_exchange(turns) if "conversations" in fields else _whole_chat(turns, fields)
    return found._replace(answer=limit or found.answer, original=original)


def api_of(found: Sequence[Chat]) -> str:
    """The API that most of the requests were for, or "" if the rows are no requests."""
    originals = [each.original for each in found if each.original]
    apis = Counter(each.api for each in originals if each.is_sure)
    return max(
        apis := apis or Counter(each.api for each in originals), key=apis.__getitem__, default=""
    )


def notes(found: Sequence[Chat]) -> Iterator[str]:
    """What a file of requests leaves open, and what is left out of them."""
    originals = [each.original for each in found if each.original]
    if {each.is_sure for each in originals if each.api == "responses"} == {False}:
        yield 'rows with "input" were read as requests to Responses, but may be for embeddings'
    if unlimited := sum(1 for each in found if each.original and each.answer is None):
        yield f"{unlimited:,} requests have no token limit, and get {DEFAULT_OUTPUT_TOKENS} tokens"
    if unsent := sorted({name for each in originals for name in each.unsent}):
        yield f"only prompts, tools and token limits are used, and not {', '.join(unsent)}"


def exchanges(fields: Fields) -> list[tuple[str, str]]:
    """Each question of a row that `chat` takes, with its answer or "". Raises BadRow."""
    fields, _ = api_bodies.read(fields, _request(fields))
    if isinstance(prompt := fields.get("prompt"), str):
        return [(prompt, "")]
    turns: Any = fields.get("conversations", fields.get("messages"))
    return [
        (text, _answer(turns[place + 1 : place + 2]) or "")
        for place, (role, text) in enumerate(map(_message, turns))
        if role == "user" and text.strip()
    ]


def _request(fields: Fields) -> Fields:
    """A batch's entry holds the request in a field. A summary is a chat of one turn."""
    for document, summary in _SUMMARY_FIELDS:
        if document in fields and summary in fields and fields.keys().isdisjoint(_CHAT_FIELDS):
            said = (("user", fields[document]), ("assistant", fields[summary]))
            return {"conversations": [{"from": role, "value": text or ""} for role, text in said]}
    for wrapper in api_bodies.WRAPPERS if fields.keys().isdisjoint(_CHAT_FIELDS) else ():
        if isinstance(body := fields.get(wrapper), dict):
            return {key(name): v for name, v in body.items()}
    return fields


def _first_exchange(turns: Sequence[Any]) -> Chat:
    """As other tools take ShareGPT. Its long chats were cut up, so some begin with an answer."""
    system = []
    for place, turn in enumerate(turns):
        role, text = _message(turn)
        if role == "system":
            system.append((role, text))
        elif role == "user" and text.strip():
            return Chat([*system, (role, text)], _answer(turns[place + 1 :]))
    raise NoRequest(_NO_QUESTION)


def _whole_chat(turns: Sequence[Any], fields: Fields) -> Chat:
    """All up to the last question or result of a tool."""
    messages = [_message(turn) for turn in turns]
    asked = [
        place
        for place, (role, text) in enumerate(messages)
        if role in ("tool", "function") or (role == "user" and (text or _has_parts(turns[place])))
    ]
    if not asked:
        raise NoRequest(_NO_QUESTION)
    end = asked[-1] + 1
    verbatim = {name: fields[key(name)] for name in _TOOL_FIELDS if fields.get(key(name))}
    if verbatim or not all(map(_is_plain, turns[:end])):
        verbatim["messages"] = [
            {"role": role, "content": text} if _is_plain(turn) else _lower(turn) | {"role": role}
            for turn, (role, text) in zip(turns[:end], messages, strict=False)
        ]
    return Chat(messages[:end], _answer(turns[end:]), verbatim or None)


def _answer(later_turns: Sequence[Any]) -> str | None:
    role, text = _message(later_turns[0]) if later_turns else ("user", "")
    return None if role == "user" else text or None


def _lower(turn: Any) -> dict[str, Any]:
    return {name.lower(): v for name, v in turn.items()} if isinstance(turn, dict) else {}


def _has_parts(turn: Any) -> bool:
    content = _lower(turn).get("content")
    return isinstance(content, list) and bool(content)


def _is_plain(turn: Any) -> bool:
    fields = _lower(turn)
    calls = ("tool_calls", "tool_call_id", "function_call", "name")
    return not _has_parts(turn) and not any(fields.get(name) for name in calls)


def _message(turn: Any) -> tuple[str, str]:
    """Its role and all its text. Images and sound have none."""
    fields = _lower(turn)
    role, said = fields.get("from", fields.get("role")), fields.get("value", fields.get("content"))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if isinstance(said, list) and all(isinstance(part, dict) for part in said):
        said = "".join(part["text"] for part in said if isinstance(part.get("text"), str))
    if calls and isinstance(said, str | None):
        said = (said or "") + json.dumps(calls, ensure_ascii=False)
    if not isinstance(role, str) or not isinstance(said, str):
        raise BadRow('each message needs "role" and "content", or "from" and "value"')
    role = role.strip().lower()
    return _ROLES.get(role, role), said


def item(found: Chat) -> Item:
    """For the simulator, at four bytes a token. Chats that begin alike share a prefix."""
    tools = (found.verbatim or {}).get("tools")
    texts = [json.dumps(tools)] * bool(tools) + [text for _, text in found.messages]
    segments = [segment for text in texts for segment in _segments(text)] or [(0, 1)]
    answer = found.answer
    output = math.ceil(len(_bytes(answer)) / BYTES_PER_TOKEN) if isinstance(answer, str) else answer
    return Item(0.0, segments, output or DEFAULT_OUTPUT_TOKENS)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _segments(text: str) -> Iterator[Segment]:
    data, size = _bytes(text), 4 * _BLOCK_TOKENS
    for start in range(0, len(data), size):
        block = data[start : start + size]
        # Forty bits, which leaves the higher ones to the laps of `arrivals`.
        yield xxh3_64_intdigest(block) >> 24, math.ceil(len(block) / BYTES_PER_TOKEN)


def arrivals(items: Sequence[Item], rng: Random) -> Iterator[Item]:
    """Poisson at one a second, in a random order, over and over with fresh text each time."""
    at = 0.0
    for lap in count():
        for each in rng.sample(items, len(items)):
            segments = [(name + (lap << 40), tokens) for name, tokens in each.segments]
            yield each._replace(at=at, segments=segments)
            at += rng.expovariate(1)
