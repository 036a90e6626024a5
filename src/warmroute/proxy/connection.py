"""One client's connection: requests in order, replies framed, and stalls timed out."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Protocol, cast

from warmroute.core import Refusal
from warmroute.core.fleet.readiness import Readiness
from warmroute.front.budget import Budget
from warmroute.net.outbox import Outbox
from warmroute.proxy.reader import Incoming, Reader
from warmroute.wire import errors, headers
from warmroute.wire.apis import Api

# Closing with unread input resets the connection, and the client may lose our answer.
LINGER_SECONDS = 2.0
# Longer than load balancers keep idle connections, so that they close first.
IDLE_SECONDS = 650.0
# A body must average this rate, or a trickle could hold buffer room for ever.
SLOWEST_BYTES_PER_SECOND = 1024
# One read can take an agent's whole request, whose pieces then need no joining.
READ_BYTES = 1 << 20

CHUNK = b"%x\r\n%b\r\n"
_STATUS_LINES = {s.value: b"HTTP/1.1 %d %b\r\n" % (s, s.phrase.encode()) for s in HTTPStatus}


# Stands for the request before the first, and for one that could not be read.
_NO_REQUEST = Incoming(Budget(0, 0))


class OpenRequest(Protocol):
    """The request that a connection is waiting to answer."""

    def cancel(self) -> None:
        """The client has gone."""

    def abort(self, refusal: Refusal) -> None: ...

    def pause(self, paused: bool) -> None:
        """The client reads more slowly than the server writes, or has caught up."""

    def tick(self, seconds: float) -> None: ...


class ClientConnection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(
        self,
        reader: Reader,
        handle: Callable[[ClientConnection, Incoming], None],
        everyone: set[ClientConnection],
        outbox: Outbox,
        readiness: Readiness,
        read_buffer: memoryview,
    ) -> None:
        """It is a member of `everyone` for as long as it is open.

        They all share `read_buffer`, since each read is parsed before the next.
        """
        self.exchange: OpenRequest | None = None
        self.blocked = False
        self._reader, self._handle, self._everyone = reader, handle, everyone
        self._outbox, self._readiness, self._read_buffer = outbox, readiness, read_buffer
        self._request = _NO_REQUEST
        self.chunked = self._closing = self._reading_paused = self._serving = False
        # For `tick`: what the connection was waiting for, and for how long.
        self._waiting_for: object = None
        self._waited = 0.0

    def start_reply(
        self, status: int, lines: bytes, length: int | None, data: bytes, done: bool
    ) -> None:
        """Send the head and the first data in one write. Without a length it is chunked."""
        request = self._request
        if self._readiness.draining:
            request.keep_alive = False
        self.chunked = length is None and not request.http10
        if length is None:
            lines += b"transfer-encoding: chunked\r\n" if self.chunked else b""
        elif status not in (204, 304):
            lines += b"content-length: %d\r\n" % length
        if not request.keep_alive:
            lines += b"connection: close\r\n"
        status_line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        self.write(data, done, b"%b%b\r\n" % (status_line, lines))

    def write(self, data: bytes, done: bool, head: bytes = b"") -> None:
        if self.chunked:
            end = b"0\r\n\r\n" if done else b""
            data = b"%b%x\r\n%b\r\n%b" % (head, len(data), data, end) if data else head + end
        elif head:
            data = head + data
        self._outbox.put(self.transport, data)
        if done:
            self.exchange = self._waiting_for = None
            # An idle connection outlives its last request by minutes.
            self._request.headers, self._request.target = {}, b""
            if not self._request.keep_alive:
                self._close()
            elif self._reading_paused or self._reader.ready or self._reader.wants_continue:
                self._serve()

    def write_more(self, data: bytes) -> None:
        """Like `write`, for data that is neither empty nor the last."""
        framed = CHUNK % (len(data), data) if self.chunked else data
        self._outbox.put_tokens(self.transport, framed)

    def answer(self, status: int, body: bytes, lines: bytes = b"") -> None:
        """A whole JSON reply of our own."""
        lines += b"content-type: application/json\r\n"
        data = b"" if self._request.method == b"HEAD" else body
        self.start_reply(status, lines, len(body), data, True)

    def refuse(self, refusal: Refusal, api: Api | None = None, lines: bytes = b"") -> None:
        lines += headers.lines(errors.headers(refusal))
        self.answer(refusal.status, errors.body(refusal, api), lines)

    def close(self) -> None:
        """After what has been written."""
        self.exchange = None
        self._outbox.flush()
        self.transport.close()

    def close_if_idle(self) -> None:
        if not (self.exchange or self._reader.partial or self._reader.ready):
            self.close()

    def tick(self, seconds: float, limit: float) -> None:
        """Called for all connections from one timer, which is cheaper than a timer each.

        `limit` is the longest that a client may stall, in seconds.
        """
        reader = self._reader
        if unsent := self.transport.get_write_buffer_size():
            if self._stuck(unsent, seconds, limit):
                self.transport.abort()
        elif self._closing:
            if self._stuck("close", seconds, LINGER_SECONDS):
                self.transport.close()
        elif self.exchange:
            self._waiting_for = None
            self.exchange.tick(seconds)
        elif reader.skipping:
            if self._stuck(reader.partial, seconds, limit):
                self.transport.close()
        elif reader.partial:
            size = reader.partial.body.charged // int(SLOWEST_BYTES_PER_SECOND * limit + 1)
            if self._stuck((reader.partial, size), seconds, limit):
                message = f"The request stalled for {limit:g} seconds."
                reader.refuse(Refusal(408, "request_timeout", message))
                self._serve()
        elif self._stuck("request", seconds, IDLE_SECONDS if self._request.method else limit):
            self.transport.close()

    def _stuck(self, on: object, seconds: float, limit: float) -> bool:
        self._waited = self._waited + seconds if on == self._waiting_for else 0.0
        self._waiting_for = on
        return self._waited >= limit

    def _serve(self) -> None:
        if self._serving:  # An answer given on the spot leads back here.
            return
        self._serving = True
        reader = self._reader
        try:
            while reader.ready and not (self.exchange or self.blocked or self._closing):
                request = reader.ready.popleft()
                if isinstance(request, Refusal):
                    self._request = _NO_REQUEST
                    self.refuse(request)
                else:
                    self._request = request
                    self._handle(self, request)
        finally:
            self._serving = False
        if self._closing or self.transport.is_closing():
            return
        if reader.wants_continue and not (self.exchange or reader.ready):
            reader.wants_continue = False
            self._outbox.put(self.transport, b"HTTP/1.1 100 Continue\r\n\r\n")
        # Only pipelined requests pause reading, which also delays noticing that a client left.
        if bool(reader.ready) != self._reading_paused:
            self._pause_reading(bool(reader.ready))

    def _pause_reading(self, paused: bool) -> None:
        self._reading_paused = paused
        (self.transport.pause_reading if paused else self.transport.resume_reading)()

    def _close(self) -> None:
        self._closing = True
        self._outbox.flush()
        reader = self._reader
        unread = not self._request.method or reader.partial or reader.ready or reader.skipping
        reader.close()
        if unread and not self.transport.is_closing():
            if self._reading_paused:
                self._pause_reading(False)
            if self.transport.can_write_eof():
                self.transport.write_eof()
        else:
            self.transport.close()

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._everyone.add(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        reader = self._reader
        reader.feed(self._read_buffer[:nbytes])
        if reader.ready or reader.wants_continue:
            self._outbox.turn.reading.add(self._serve, self.transport.abort)

    def connection_lost(self, error: Exception | None) -> None:
        self._closing = True
        self._everyone.discard(self)
        self._reader.close()
        if exchange := self.exchange:
            self.exchange = None
            exchange.cancel()

    def pause_writing(self) -> None:
        self.blocked = True
        if self.exchange:
            self.exchange.pause(True)

    def resume_writing(self) -> None:
        self.blocked = False
        if self.exchange:
            self.exchange.pause(False)
        else:
            self._serve()
