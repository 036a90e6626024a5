"""What to send on a silent stream, so that its client counts it as life and otherwise ignores it.

No one event suits every client. Codex and opencode time the gaps between events, and do not see
comments. Programs on OpenAI's libraries time the gaps between bytes, and break on an extra event:
`responses.stream()` raises if `response.created` is not the first, and most loops over a chat read
`choices[0]` of every chunk.
"""

from collections.abc import Mapping

from warmroute.core import Request
from warmroute.wire import sse
from warmroute.wire.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Api

COMMENT = b": keep-alive\n\n"
# Anthropic's own API may send it at any point, so all its clients take it.
_PING = b"event: ping\n" + sse.event(b'{"type":"ping"}')
# OpenAI's own API sends the first during long reasoning.
_EMPTY_EVENTS = {
    RESPONSES.path: b"event: keepalive\n" + sse.event(b'{"type":"keepalive"}'),
    CHAT.path: sse.event(b'{"object":"chat.completion.chunk","choices":[]}'),
}
_ALWAYS_EVENTS = frozenset(api.path for api in (CHAT, COMPLETIONS, MESSAGES, RESPONSES))
# The last keeps nginx from buffering the keep-alives.
HEADERS = {
    "content-type": sse.CONTENT_TYPE.decode(),
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


def for_client(api: Api, headers: Mapping[bytes, bytes]) -> bytes:
    if api is MESSAGES:
        return _PING
    # Every build of Codex sends `originator`, but each has its own user agent.
    needs_events = b"originator" in headers or b"opencode/" in headers.get(b"user-agent", b"")
    return _EMPTY_EVENTS.get(api.path, COMMENT) if needs_events else COMMENT


def may_open_stream(request: Request) -> bool:
    """Whether the router may send the reply's head before any server has.

    A browser would refuse that head, since only the engine can give it CORS headers.
    """
    return request.stream and request.route in _ALWAYS_EVENTS and b"origin" not in request.headers
