"""A gRPC server: each HTTP/2 stream is a call, whose messages a task reads and writes."""

from __future__ import annotations

import asyncio
import logging
import ssl
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from struct import Struct
from time import monotonic

from warmroute.extproc import http2

log = logging.getLogger(__name__)

OK, NOT_FOUND, RESOURCE_EXHAUSTED, UNIMPLEMENTED, INTERNAL = 0, 5, 8, 12, 13
CODE_NAMES = {
    OK: "OK",
    NOT_FOUND: "NotFound",
    RESOURCE_EXHAUSTED: "ResourceExhausted",
    UNIMPLEMENTED: "Unimplemented",
    INTERNAL: "Internal",
}

# Whether the message is compressed, and its length.
_PREFIX = Struct("!BI")
_HEAD = http2.header_block({":status": "200", "content-type": "application/grpc"})


class Gone(Exception):
    """The client has ended the call, or has no more to say."""


class Status(Exception):
    """Ends a call. Its arguments are a code, and ASCII text that no client chose."""


class Call:
    __slots__ = ("_fault", "_inbox", "_limit", "_rest", "_stream", "_waker")

    def __init__(self, stream: http2.Stream, max_message_bytes: int) -> None:
        self._stream, self._limit = stream, max_message_bytes
        self._inbox: deque[bytes] = deque()
        self._rest = bytearray()
        self._fault: tuple[int, str] | None = None
        self._waker: asyncio.Future[None] | None = None

    @property
    def readable(self) -> bool:
        """Whether `read` would return or raise at once."""
        return bool(self._inbox or self._stream.closed or self._stream.client_done or self._fault)

    @property
    def closed(self) -> bool:
        """Whether the client has reset the call, or lost its connection."""
        return self._stream.closed

    async def read(self) -> bytes:
        """Messages that came before the call's end are still given."""
        while not self.readable:
            self._stream.was_read()
            await self.change()
        if not self._inbox:
            raise Status(*self._fault) if self._fault else Gone
        return self._inbox.popleft()

    async def write(self, message: bytes) -> None:
        stream = self._stream
        stream.send(_PREFIX.pack(0, len(message)) + message)
        while stream.backlog:
            await self.change()
        if stream.closed:
            raise Gone

    def write_if_idle(self, message: bytes) -> None:
        """For other tasks than the call's own. It is dropped unless that one waits to read."""
        is_waiting = self._waker is not None and not self._waker.done()
        if is_waiting and not (self.readable or self._stream.backlog):
            self._stream.send(_PREFIX.pack(0, len(message)) + message)

    def change(self) -> asyncio.Future[None]:
        """Done at the call's next event, or at `wake`."""
        self._waker = asyncio.get_running_loop().create_future()
        return self._waker

    def wake(self) -> None:
        if self._waker and not self._waker.done():
            self._waker.set_result(None)

    on_drained = on_reset = wake

    def on_data(self, data: bytes, last: bool) -> None:
        rest = self._rest
        rest += data
        while len(rest) >= _PREFIX.size and not self._fault:
            compressed, size = _PREFIX.unpack_from(rest)
            if compressed:
                self._fault = UNIMPLEMENTED, "messages must not be compressed"
            elif size > self._limit:
                self._fault = RESOURCE_EXHAUSTED, f"a message exceeds {self._limit} bytes"
            elif len(rest) >= (end := _PREFIX.size + size):
                self._inbox.append(bytes(rest[_PREFIX.size : end]))
                del rest[:end]
            else:
                break
        self.wake()


Method = Callable[[Call], Awaitable[None]]


class GrpcServer:
    def __init__(self, methods: Mapping[str, Method], max_message_bytes: int) -> None:
        self._methods = {path.encode(): method for path, method in methods.items()}
        self._limit = max_message_bytes
        self._connections: set[http2.Connection] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def connection(self) -> http2.Connection:
        return http2.Connection(self._accept, self._connections)

    async def start(self, host: str, port: int, tls: ssl.SSLContext | None, shared: bool) -> int:
        """Gives the port. Raises OSError."""
        self._server = await asyncio.get_running_loop().create_server(
            self.connection, host, port, backlog=4096, ssl=tls, reuse_port=shared
        )
        return int(self._server.sockets[0].getsockname()[1])

    async def drain(self, timeout: float) -> None:
        self._server.close()
        for connection in list(self._connections):
            connection.go_away()
        deadline = monotonic() + timeout
        while self._connections and monotonic() < deadline:
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        self._server.close()
        for connection in list(self._connections):
            connection.transport.abort()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _accept(self, stream: http2.Stream, fields: dict[bytes, bytes]) -> Call:
        call = Call(stream, self._limit)
        stream.send_headers(_HEAD)
        method = self._methods.get(fields.get(b":path", b""), _unknown)
        self._tasks.add(task := asyncio.create_task(_run(method, call, stream)))
        task.add_done_callback(self._tasks.discard)
        return call


async def _run(method: Method, call: Call, stream: http2.Stream) -> None:
    trailers = _trailers(OK, "")
    try:
        await method(call)
    except Gone:
        pass
    except Status as status:
        trailers = _trailers(*status.args)
    except Exception:
        log.exception("ending a gRPC call after an internal error")
        trailers = _trailers(INTERNAL, "internal error")
    stream.end(trailers)


async def _unknown(call: Call) -> None:
    raise Status(UNIMPLEMENTED, "no such method")


@cache
def _trailers(code: int, text: str) -> bytes:
    return http2.header_block({"grpc-status": str(code)} | ({"grpc-message": text} if text else {}))
