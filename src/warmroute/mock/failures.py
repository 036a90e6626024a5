"""What a client sees when an injected fault strikes its request, in vLLM's shapes."""

import asyncio
from typing import NoReturn

from aiohttp import web

from warmroute.core import Refusal, Usage
from warmroute.mock.replies import Reply
from warmroute.sim.faults import Kind

STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8"}
# Short, so that a client that waits a second or two sees several.
KEEP_ALIVE_SECONDS = 0.25

_STATUSES = {
    Kind.TOO_MANY: (429, "RateLimitError", "Too many requests."),
    Kind.INTERNAL: (500, "InternalServerError", "cannot schedule new futures after shutdown"),
    Kind.FULL: (503, "ServiceUnavailableError", "The engine is busy. Try again later."),
}
_ENGINE_ERROR = (500, "InternalServerError", "The engine core failed.")


def refuse_at_once(kind: Kind) -> None:
    """Raises if this kind of fault is an error status, whatever the request."""
    if kind in _STATUSES:
        raise Refusal(*_STATUSES[kind])


async def whole(kind: Kind, http: web.Request, reply: Reply, made: Usage) -> web.StreamResponse:
    """In place of a reply that is not streamed. `made` counts the tokens before the fault."""
    if kind in (Kind.ERROR_EVENT, Kind.LATE_ERROR):
        raise Refusal(*_ENGINE_ERROR)
    if kind in (Kind.ABORT, Kind.LATE_ABORT):
        reply.finish_reason = "abort"
        return web.json_response(reply.whole(made))
    if kind is Kind.EMPTY:
        return web.Response(content_type="application/json")
    if kind is Kind.CUT_EVENT:
        data = web.json_response(reply.whole(made)).text or ""
        response = web.StreamResponse(headers={"content-type": "application/json"})
        response.content_length = len(data)
        await response.prepare(http)
        await response.write(data[: len(data) // 2].encode())
    return await _fall_silent(http, hang_up=kind in (Kind.CUT, Kind.CUT_EVENT))


async def end_stream(
    kind: Kind, http: web.Request, response: web.StreamResponse, reply: Reply, made: Usage
) -> None:
    """In place of the rest of a stream. `made` counts the tokens that have been sent."""
    if kind in (Kind.ERROR_EVENT, Kind.LATE_ERROR):
        await response.write_eof(reply.error(*_ENGINE_ERROR))
    elif kind is Kind.ABORT:
        reply.finish_reason = None
        await response.write_eof(reply.opening(made) + reply.closing(made))
    elif kind is Kind.LATE_ABORT:
        reply.finish_reason = "abort"
        await response.write_eof(reply.closing(made))
    elif kind is Kind.EMPTY:
        await response.write_eof()
    else:
        while kind is Kind.KEEP_ALIVE:
            await response.write(b": keep-alive\n\n")
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
        if kind is Kind.CUT_EVENT:
            event = reply.token(0)
            await response.write(event[: len(event) // 2])
        await _fall_silent(http, hang_up=kind is not Kind.STALL)


async def hang(http: web.Request) -> NoReturn:
    await _fall_silent(http, hang_up=False)


async def _fall_silent(http: web.Request, hang_up: bool) -> NoReturn:
    """Ends only by being cancelled, which the loss of the connection does."""
    if hang_up and http.transport:
        http.transport.close()
    while True:
        await asyncio.Event().wait()
