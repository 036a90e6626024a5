"""Stored responses, as vLLM keeps them with VLLM_ENABLE_RESPONSES_API_STORE=1."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from aiohttp import web

from warmroute.core import Refusal

# vLLM never forgets one. This is more than the chains that a simulated server's cache holds.
MAX_RESPONSES = 1000


class _Stored(NamedTuple):
    response: dict[str, Any]
    # The input that a request which names it gets before its own.
    history: list[Any]


class ResponseStore:
    def __init__(self) -> None:
        self._by_id: dict[str, _Stored] = {}

    def with_history(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The request, with the whole chain as its input."""
        if fields.get("background"):
            message = "This simulated server does not support the background mode."
            raise Refusal(400, "invalid_request_error", message)
        if (previous := fields.get("previous_response_id")) is None:
            return fields
        return fields | {"input": self._find(str(previous)).history + _items(fields)}

    def keep(self, fields: Mapping[str, Any], response: dict[str, Any]) -> None:
        """`fields` has its history. Like vLLM, it drops system messages and the output's calls."""
        if fields.get("store") is False:
            return
        asked = [i for i in _items(fields) if not isinstance(i, dict) or i.get("role") != "system"]
        answered = [item for item in response["output"] if item["type"] == "message"]
        self._by_id[str(response["id"])] = _Stored(response, asked + answered)
        if len(self._by_id) > MAX_RESPONSES:
            del self._by_id[next(iter(self._by_id))]

    def clear(self) -> None:
        self._by_id.clear()

    async def retrieve(self, http: web.Request) -> web.Response:
        return web.json_response(self._find(http.match_info["id"]).response)

    async def cancel(self, http: web.Request) -> web.Response:
        self._find(http.match_info["id"])
        raise Refusal(400, "invalid_request_error", "Cannot cancel a synchronous response.")

    def _find(self, name: str) -> _Stored:
        if name not in self._by_id:
            raise Refusal(404, "invalid_request_error", f"Response with id '{name}' not found.")
        return self._by_id[name]


def _items(fields: Mapping[str, Any]) -> list[Any]:
    given = fields.get("input")
    return given if isinstance(given, list) else [{"role": "user", "content": given}]
