"""A small HTTP/1.1 client with pooled connections, shared by the proxy and the scraper.

It hands each piece of a reply straight to a callback. docs/develop/architecture.md says why
the request path does not use a general client.
"""

from __future__ import annotations

import asyncio
import errno
import os
import ssl
from time import monotonic
from typing import Protocol, cast
from urllib.parse import urlsplit

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from warmroute.core.api.faults import Fault
from warmroute.net.outbox import Outbox, Piece

# uvicorn, which serves vLLM and SGLang, closes a connection after 5 idle seconds.
IDLE_SECONDS = 3.0
MAX_HEAD_BYTES = 256 << 10
MAX_FETCH_BYTES = 64 << 20
# The most that is read at the end of a rest. A stream that has more gains nothing from resting.
WAKE_READ_BYTES = 16 << 10

Payload = tuple[Piece, ...]


# The errors that are the router's own: no descriptors, no free ports, no memory.
_LOCAL_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)

# A connection's failures are some of the faults that a server can have.
Failure = Fault


class Receiver(Protocol):
    def on_data(self, reply: Connection, data: bytes, done: bool) -> None:
        """More of the body. The status and headers of `reply` are set by then."""

    def on_failure(self, failure: Failure) -> None: ...


class Shortcut(Protocol):
    def took(self, data: bytes) -> bool:
        """More of the body, but not its end. If False, it goes to the receiver."""


class Origin:
    """One server's address, and its idle connections."""

    def __init__(
        self, url: str, tls: ssl.SSLContext | None, connect_timeout: float, outbox: Outbox
    ) -> None:
        self.outbox = outbox
        parts = urlsplit(url)
        self.host, self.port = parts.hostname or "", parts.port or 80
        self.tls = tls
        self.connect_timeout = connect_timeout
        self.idle: dict[Connection, None] = {}
        self.closed = False
        self._path = parts.path.encode()
        self._host_line = b" HTTP/1.1\r\nhost: %b\r\n" % parts.netloc.encode()

    def send(
        self,
        method: bytes,
        target: bytes,
        lines: bytes,
        body: Piece | Payload,
        to: Receiver,
        may_repeat: bool = True,
    ) -> Connection:
        """An idle connection may turn out to be dead, and then the request is sent again. Nothing
        tells whether it arrived the first time, so one that may not be repeated gets a new one."""
        head = b"%b %b%b%b%b\r\n" % (method, self._path, target, self._host_line, lines)
        payload = (head, *body) if isinstance(body, tuple) else (head, body)
        # The newest, so that surplus connections grow old and are closed.
        while self.idle and may_repeat:
            connection = self.idle.popitem()[0]
            if connection.reuse(payload, to):
                return connection
        connection = Connection(self)
        connection.open(payload, to)
        return connection

    def close_idle(self, before: float) -> None:
        for connection in [c for c in self.idle if c.idle_since <= before]:
            del self.idle[connection]
            connection.abandon()

    def close(self) -> None:
        """Requests under way still finish."""
        self.closed = True
        self.close_idle(monotonic())


class Connection(asyncio.Protocol):
    __slots__ = (
        "_descriptor",
        "_done",
        "_gathered",
        "_keep_alive",
        "_opening",
        "_origin",
        "_parser",
        "_parts",
        "_paused",
        "_reading",
        "_receiver",
        "_resend",
        "_resting",
        "_unparsed",
        "headers",
        "idle_since",
        "on_body",
        "shortcut",
        "status",
        "transport",
    )

    def __init__(self, origin: Origin) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.idle_since = 0.0
        # Set by the receiver, for the present reply only.
        self.shortcut: Shortcut | None = None
        self.transport: asyncio.Transport | None = None
        self._origin = origin
        self._receiver: Receiver | None = None
        self._opening: asyncio.Task[None] | None = None
        # Kept until a reply starts, for a reused connection that turns out to be dead.
        self._resend: Payload | None = None
        self._parser: HttpResponseParser | None = None
        self._parts: list[bytes] = []
        # One of httptools' callbacks. It comes for each token, so it runs no Python.
        self.on_body = self._parts.append
        self._done = self._keep_alive = self._paused = self._resting = False
        # What has come over TLS during a rest.
        self._gathered: list[bytes] | None = None
        # Of the socket, if it has no TLS.
        self._descriptor: int | None = None
        self._reading = True
        self._unparsed = 0

    def open(self, payload: Payload, receiver: Receiver, was_sent: bool = False) -> None:
        self._receiver = receiver
        self._opening = asyncio.get_running_loop().create_task(self._open(payload, was_sent))

    def reuse(self, payload: Payload, receiver: Receiver) -> bool:
        if self.transport is None or self.transport.is_closing():
            return False
        self._receiver, self._resend = receiver, payload
        self.status, self.headers, self._done = 0, [], False
        self._origin.outbox.put_request(self.transport, payload)
        return True

    def abandon(self) -> None:
        """Hang up, which is how an engine learns to stop generating."""
        self._receiver = self._resend = None
        if self._opening:
            self._opening.cancel()
        if self.transport:
            self.transport.abort()

    def pause(self, paused: bool) -> None:
        """For a receiver that cannot take more. It outlasts a rest."""
        if self.transport and paused != self._paused:
            self._paused = paused
            if not self._resting:
                self._read(not paused)

    def rest(self) -> None:
        """Lets the reply gather until `wake`, to be handed over in one piece."""
        if self._descriptor is not None:
            self._resting = True
            if self._reading:
                self._read(False)
        elif self._gathered is None:
            # A paused TLS transport goes on reading, and drops what it has if the server closes.
            self._gathered = []

    def wake(self) -> None:
        """It reads for itself, so that the event loop never hears of a stream that rests again."""
        if self.transport is None or self.transport.is_closing():
            return  # Its descriptor may be another socket's by now.
        if self._resting and not self._paused and self._descriptor is not None:
            try:
                data = os.read(self._descriptor, WAKE_READ_BYTES)
            except BlockingIOError:
                data = b""
            except OSError:
                self._fail(Failure.BROKEN)
                return
        else:
            data = b"".join(self._gathered or ())
        self._gathered, self._resting = None, False
        if data:
            self.data_received(data)
        if not (self._resting or self._paused):
            self._read(True)

    def _read(self, on: bool) -> None:
        if (transport := self.transport) and not transport.is_closing():
            self._reading = on
            (transport.resume_reading if on else transport.pause_reading)()

    async def _open(self, payload: Payload, was_sent: bool) -> None:
        origin, loop = self._origin, asyncio.get_running_loop()
        try:
            async with asyncio.timeout(origin.connect_timeout):
                await loop.create_connection(lambda: self, origin.host, origin.port, ssl=origin.tls)
        except ConnectionRefusedError:
            # So the last connection broke because the server died, perhaps of this request.
            self._fail(Failure.BROKEN if was_sent else Failure.REFUSED)
        except ssl.SSLCertVerificationError:
            self._fail(Failure.UNTRUSTED)
        except (OSError, ValueError) as error:
            ours = isinstance(error, OSError) and error.errno in _LOCAL_ERRORS
            self._fail(Failure.LOCAL if ours else Failure.UNREACHABLE)
        else:
            self._opening = None
            if self.transport and not self.transport.is_closing():
                self.transport.writelines(payload)

    def _fail(self, failure: Failure) -> None:
        receiver, self._opening = self._receiver, None
        self.abandon()
        if receiver:
            receiver.on_failure(failure)

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._parser = HttpResponseParser(self)
        self._descriptor = None
        if not transport.get_extra_info("ssl_object"):
            self._descriptor = transport.get_extra_info("socket").fileno()

    def data_received(self, data: bytes) -> None:
        if self._gathered is not None:
            self._gathered.append(data)
            return
        receiver, parser = self._receiver, self._parser
        if receiver is None or parser is None:
            self.abandon()  # Bytes that nobody asked for must never pass for the next reply.
            return
        self._resend = None
        garbled = False
        try:
            parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self._keep_alive, garbled = False, not self._done
        parts = self._parts
        if parts or self._done:
            self._unparsed = 0
            body = b"".join(parts)
            parts.clear()
            if self._done:
                self._finish(receiver, body)
            elif not (self.shortcut and self.shortcut.took(body)):
                receiver.on_data(self, body, False)
        else:
            self._unparsed += len(data)
        if garbled or self._unparsed > MAX_HEAD_BYTES:
            self._fail(Failure.GARBLED)

    def connection_lost(self, error: Exception | None) -> None:
        gathered, self._gathered = self._gathered, None
        if gathered:
            self.data_received(b"".join(gathered))
        self.transport = self._parser = self._gathered = None
        self._origin.idle.pop(self, None)
        receiver = self._receiver
        if receiver is None:
            return
        if payload := self._resend:
            self._resend = None
            self.open(payload, receiver, was_sent=True)
        elif self.status and error is None and self._ends_at_close():
            self._receiver = None
            receiver.on_data(self, b"", True)
        else:
            self._fail(Failure.BROKEN)

    def _finish(self, receiver: Receiver, body: bytes) -> None:
        self._receiver = self.shortcut = None
        receiver.on_data(self, body, True)
        transport = self.transport
        # Bytes still unsent mean that the server answered without reading the whole request.
        reusable = self._keep_alive and transport and not transport.get_write_buffer_size()
        if reusable and not self._origin.closed:
            if self._paused or self._resting:
                self._paused = self._resting = False
                self._read(True)
            self.idle_since = monotonic()
            self._origin.idle[self] = None
        else:
            self.abandon()

    def _ends_at_close(self) -> bool:
        return not any(n in (b"content-length", b"transfer-encoding") for n, _ in self.headers)

    # httptools' callbacks

    def on_message_begin(self) -> None:
        if self._done:
            raise HttpParserError("a second reply to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Later ones are trailers.
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self.status = self._parser.get_status_code()
        self._keep_alive = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        if self.status >= 200:
            self._done = True
        else:
            self.status, self.headers = 0, []


class FetchError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.value)
        self.failure = failure


class _Fetch:
    def __init__(self, max_bytes: int) -> None:
        self.result: asyncio.Future[tuple[int, bytes] | Failure] = asyncio.Future()
        self.complete = False
        self._parts: list[bytes] = []
        self._room = max_bytes

    def on_data(self, reply: Connection, data: bytes, done: bool) -> None:
        self._parts.append(data)
        self._room -= len(data)
        self.complete = done
        if self._room < 0:
            self.on_failure(Failure.GARBLED)
        elif done and not self.result.done():
            self.result.set_result((reply.status, b"".join(self._parts)))

    def on_failure(self, failure: Failure) -> None:
        if not self.result.done():
            self.result.set_result(failure)


async def fetch(
    origin: Origin, target: bytes, lines: bytes, timeout: float, body: bytes | None = None
) -> tuple[int, bytes]:
    """GET, or POST if there is a body. Gives status and body, or raises FetchError."""
    if body is not None:
        lines += b"content-length: %d\r\n" % len(body)
    whole = _Fetch(MAX_FETCH_BYTES)
    timer = asyncio.get_running_loop().call_later(timeout, whole.on_failure, Failure.SILENT)
    connection = origin.send(b"GET" if body is None else b"POST", target, lines, body or b"", whole)
    try:
        result = await whole.result
    finally:
        timer.cancel()
        if not whole.complete:
            connection.abandon()
    if isinstance(result, Failure):
        raise FetchError(result)
    return result
