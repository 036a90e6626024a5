"""Turns a client's bytes into whole requests, within the limits. It does no I/O."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from warmroute.core import Refusal
from warmroute.front.budget import Budget, HeldBody
from warmroute.front.keys import NO_TEAM
from warmroute.wire import errors
from warmroute.wire.apis import Api
from warmroute.wire.headers import refuse_websocket

# Requests that one connection may send ahead of their answers. One read could hold 50,000.
MAX_PIPELINED = 4096


class Incoming:
    __slots__ = (
        "api",
        "body",
        "headers",
        "http10",
        "keep_alive",
        "method",
        "refusal",
        "target",
        "team",
    )

    def __init__(self, budget: Budget) -> None:
        self.method = self.target = b""
        self.headers: dict[bytes, bytes] = {}
        self.body = HeldBody(budget)
        self.keep_alive = self.http10 = False
        # What the head alone has settled.
        self.api: Api | None = None
        self.refusal: Refusal | None = None
        self.team = NO_TEAM


class Reader:
    """After a refusal it reads no more: where the next request would start is unknown."""

    def __init__(
        self,
        max_header_bytes: int,
        budget: Budget,
        needs_body: Callable[[Incoming], bool] = lambda _: True,
        on_refusal: Callable[[Refusal, Incoming], object] = lambda _refusal, _request: None,
    ) -> None:
        """`needs_body` sees each head. If it says no, the request is ready at once."""
        self.ready: deque[Incoming | Refusal] = deque()
        # The request that is arriving, if any.
        self.partial: Incoming | None = None
        self.in_body = False
        self.wants_continue = False
        # Whether the body that is arriving is thrown away.
        self.skipping = False
        self._needs_body, self._on_refusal = needs_body, on_refusal
        self._max_header_bytes = max_header_bytes
        self._budget = budget
        self._parser: HttpRequestParser | None = HttpRequestParser(self)
        self._head_bytes = 0
        self._unparsed = 0
        self._upgrading = False

    def feed(self, data: bytes | memoryview) -> None:
        while data and self._parser:
            self._unparsed += len(data)
            try:
                self._parser.feed_data(data)
            except HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + data[upgrade.args[0] :]
                continue
            except HttpParserError as error:
                cause = error.__context__
                malformed = Refusal(400, "malformed_request", f"Malformed HTTP: {error}.")
                self.refuse(cause if isinstance(cause, Refusal) else malformed)
            else:
                # httptools gathers an unfinished header or trailer without telling us.
                if self._unparsed > self._max_header_bytes:
                    self.refuse(self._head_too_large())
            return

    def refuse(self, refusal: Refusal) -> None:
        if self.skipping and self.partial:  # It has its answer, and must not get a second.
            self.partial.keep_alive = False
        else:
            self.ready.append(refusal.with_traceback(None))
            self._on_refusal(refusal, self.partial or Incoming(self._budget))
        self._stop()

    def close(self) -> None:
        self._stop()
        while self.ready:
            if isinstance(waiting := self.ready.pop(), Incoming):
                waiting.body.release()

    def _stop(self) -> None:
        if self.partial:
            self.partial.body.release()
        self._parser = self.partial = None
        self.wants_continue = False

    def _without_upgrade(self) -> bytes:
        """Java's client offers h2c on every request, and llhttp then skips the body.

        Decline the offer by parsing the same head again without it.
        """
        request = self.partial
        assert request is not None
        self._parser, self._upgrading = HttpRequestParser(self), False
        lines = [b"%b: %b\r\n" % pair for pair in request.headers.items() if pair[0] != b"upgrade"]
        version = b"1.0" if request.http10 else b"1.1"
        return b"%b %b HTTP/%b\r\n%b\r\n" % (
            request.method,
            request.target,
            version,
            b"".join(lines),
        )

    def _head_too_large(self) -> Refusal:
        limit = self._max_header_bytes
        return Refusal(431, "headers_too_large", f"The headers exceed {limit:,} bytes.")

    # httptools' callbacks

    def on_message_begin(self) -> None:
        if len(self.ready) >= MAX_PIPELINED:
            message = f"The connection has {MAX_PIPELINED:,} requests waiting for an answer."
            raise Refusal(429, "too_many_pipelined", message)
        self.partial = Incoming(self._budget)
        self.in_body = False
        self._head_bytes = 0

    def on_url(self, part: bytes) -> None:
        assert self.partial is not None
        self.partial.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.in_body:  # Trailers are dropped.
            return
        assert self.partial is not None
        headers = self.partial.headers
        self._head_bytes += len(name) + len(value) + 4
        name = name.lower()
        if name in headers:
            value = headers[name] + (b"; " if name == b"cookie" else b", ") + value
        headers[name] = value

    def on_headers_complete(self) -> None:
        request, parser = self.partial, self._parser
        assert request is not None and parser is not None
        headers = request.headers
        request.method = parser.get_method()
        request.keep_alive = parser.should_keep_alive()
        if parser.get_http_version() != "1.1":
            request.http10, request.keep_alive = True, False
        self.in_body, self._unparsed = True, 0
        if self._head_bytes + len(request.target) > self._max_header_bytes:
            raise self._head_too_large()
        if request.method == b"CONNECT":
            raise Refusal(405, "method_not_allowed", "CONNECT is not supported.")
        coding = headers.get(b"transfer-encoding")
        if coding is not None and (coding.strip().lower() != b"chunked" or request.http10):
            raise Refusal(400, "malformed_request", "Only HTTP/1.1 chunked coding is read.")
        self._upgrading = parser.should_upgrade()
        if self._upgrading:
            refuse_websocket(headers)
            return  # This head will be read again.
        length = int(headers.get(b"content-length", b"").lstrip(b"0").strip() or 0)
        too_large = length > self._budget.max_body_bytes
        if not self._needs_body(request):
            # The connection is kept only if a body of bounded size is sure to follow.
            if coding or too_large or b"expect" in headers:
                request.keep_alive = False
            self.skipping = True
            self.ready.append(request)
        elif too_large:
            raise errors.body_too_large(self._budget.max_body_bytes)
        elif b"expect" in headers and not request.http10:
            self.wants_continue = headers[b"expect"].strip().lower() == b"100-continue"

    def on_body(self, data: bytes) -> None:
        assert self.partial is not None
        self._unparsed = 0
        if not self.skipping:
            self.partial.body.add(data)

    def on_message_complete(self) -> None:
        if self._upgrading:
            return
        assert self.partial is not None
        if self.skipping:
            self.skipping = False
        else:
            self.ready.append(self.partial)
        self.partial, self.wants_continue, self._unparsed = None, False, 0
