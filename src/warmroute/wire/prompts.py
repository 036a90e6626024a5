"""The prompt of each API, in the order in which an engine would see it.

Working on decoded JSON makes the result independent of a client's escaping and spacing.
"""

import struct
from typing import Any

from warmroute.core.api.request import Prompt
from warmroute.wire import system_messages, turns

Fields = dict[str, Any]

_QUERY_FIELDS = ("query", "queries", "text_1", "data_1")
_DOCUMENT_FIELDS = ("documents", "items", "text_2", "data_2")
# OpenAI's largest batch of embeddings. Any more count as one, since each costs routing time.
MAX_PROMPTS = 2048


def completions(fields: Fields) -> list[Prompt]:
    return _batch(fields.get("prompt"))


def embeddings(fields: Fields) -> list[Prompt]:
    return chat(fields) if "messages" in fields else _batch(fields.get("input"))


def generate(fields: Fields) -> list[Prompt]:
    return _batch(fields.get("token_ids"))


def sglang(fields: Fields) -> list[Prompt]:
    return _batch(fields.get("text") or fields.get("input_ids"))


def vertex(fields: Fields) -> list[Prompt]:
    given = _each(fields.get("instances"))
    return _batch([one.get("text") or one.get("input_ids") for one in given if type(one) is dict])


def classify(fields: Fields) -> list[Prompt]:
    """vLLM and SGLang have the one path, with different bodies."""
    return embeddings(fields) or sglang(fields)


def cohere_embed(fields: Fields) -> list[Prompt]:
    return _batch(fields.get("texts"))


def pairs(fields: Fields) -> list[Prompt]:
    """A query with each document, or each of several queries with its own."""
    queries, documents = (
        _batch(next(filter(None, map(fields.get, names)), None))
        for names in (_QUERY_FIELDS, _DOCUMENT_FIELDS)
    )
    if len(queries) == 1 and documents:
        # Only the first has the query, so that a long one is not hashed for every document.
        return [[*queries[0], *documents[0]], *documents[1:]]
    return [[*query, *document] for query, document in zip(queries, documents, strict=False)]


def decisions(fields: Fields) -> list[Prompt]:
    """Every question is asked about the one state."""
    state = fields.get("state") or fields.get("input")
    return _batch(state) if type(state) is str else [[turns.as_json(state)]] * bool(state)


def invocations(fields: Fields) -> list[Prompt]:
    """SageMaker's one route takes the bodies of several others."""
    return embeddings(fields) or completions(fields) or pairs(fields)


def uncached(_: Fields) -> list[Prompt]:
    """For sound and pictures, which run a model but leave no prefix to come back for."""
    return []


def chats(fields: Fields) -> list[Prompt]:
    given = _each(fields.get("messages"))
    if len(given) > MAX_PROMPTS:
        given = [*given[: MAX_PROMPTS - 1], given[MAX_PROMPTS - 1 :]]
    return [chat({"messages": messages})[0] for messages in given]


def chat(fields: Fields) -> list[Prompt]:
    return [_tools(fields) + turns.read(fields.get("messages"))]


def responses(fields: Fields) -> list[Prompt]:
    given = fields.get("input")
    # A bare string is a first user message, and the next turn will spell it as one.
    items = {"role": "user", "content": given} if type(given) is str else given
    return [preamble(fields) + turns.read(items)]


def preamble(fields: Fields) -> turns.Parts:
    """What a stored chain sends again at each turn, and the engine puts before its history."""
    return turns.read(fields.get("instructions")) + _tools(fields)


def messages(fields: Fields) -> list[Prompt]:
    system = turns.read(system_messages.without_billing(fields.get("system")))
    return [_tools(fields) + system + turns.read(fields.get("messages"))]


def _each(given: object) -> list[Any]:
    return given if type(given) is list else []


def _batch(given: object) -> list[Prompt]:
    """Text, token ids, or a list of either."""
    if type(given) is str:
        return [[given.encode("utf-8", "surrogatepass")]]
    if type(given) is not list or not given:
        return []
    items = [given] if type(given[0]) is int else given
    found = [
        item.encode("utf-8", "surrogatepass") if isinstance(item, str) else _token_ids(item)
        for item in items
        if type(item) is str or (type(item) is list and item)
    ]
    prompts = [data for data in found if data is not None]
    if len(prompts) > MAX_PROMPTS:
        prompts[MAX_PROMPTS - 1 :] = [b"".join(prompts[MAX_PROMPTS - 1 :])]
    return [[data] for data in prompts]


def _token_ids(ids: list[Any]) -> bytes | None:
    try:
        return struct.pack(f"<{len(ids)}I", *ids)
    except struct.error:
        return None


def _tools(fields: Fields) -> turns.Parts:
    if not (tools := fields.get("tools")):
        return []
    return [turns.as_json(list(map(_unmarked, tools)) if type(tools) is list else tools)]


def _unmarked(tool: object) -> object:
    """Clients move `cache_control` from tool to tool, and no engine renders it."""
    if type(tool) is not dict:
        return tool
    if "cache_control" in tool:
        tool = {key: value for key, value in tool.items() if key != "cache_control"}
    if type(function := tool.get("function")) is dict and "cache_control" in function:
        return tool | {"function": _unmarked(function)}
    return tool
