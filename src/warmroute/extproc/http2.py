"""The server's side of HTTP/2, as far as gRPC needs it: no push, and priorities are ignored.

docs/develop/architecture.md says why the picker does not use grpcio's server.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Mapping
from struct import Struct
from typing import Protocol, cast

import hpack

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, _, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY = range(8)
WINDOW_UPDATE, CONTINUATION = 8, 9
END_STREAM, ACK, END_HEADERS, PADDED, PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
NO_ERROR, PROTOCOL_ERROR, FLOW_CONTROL_ERROR, FRAME_SIZE_ERROR = 0, 1, 3, 6
REFUSED_STREAM, COMPRESSION_ERROR, ENHANCE_YOUR_CALM = 7, 9, 11
_MAX_STREAMS, _INITIAL_WINDOW, _MAX_FRAME, _MAX_HEADER_LIST = 3, 4, 5, 6
_DEFAULT_WINDOW, _DEFAULT_FRAME, LARGEST = 65_535, 16_384, 2**31 - 1

# What a client may do on one connection. The window is a stream's bytes that we have not read.
MAX_STREAMS, WINDOW, MAX_FRAME_BYTES, MAX_HEADER_BYTES = 100_000, 1 << 20, 1 << 20, 64 << 10
GREETING_SECONDS = 120.0
# Data waits for a client that does not read, but answers to its pings and new streams cannot.
MAX_UNREAD_BYTES = 32 << 20
# More than this is written before the loop's turn ends, so that backpressure is felt.
FLUSH_BYTES = 256 << 10

# The length and the kind share the first word.
_HEAD, _WORD, _SETTING = Struct("!IBI"), Struct("!I"), Struct("!HI")
_SIZES = {RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}
_GOING = b"draining"


class Violation(Exception):
    """The client broke the protocol. Its argument is the error code."""


class Listener(Protocol):
    def on_data(self, data: bytes, last: bool) -> None: ...

    def on_drained(self) -> None:
        """Data that had to wait has been sent."""

    def on_reset(self) -> None: ...


def header_block(fields: Mapping[str, str]) -> bytes:
    """Good on any connection, because it sets the shared table's size to 0 and uses none."""
    return b"\x20" + hpack.Encoder().encode([(*field, True) for field in fields.items()])


class Stream:
    listener: Listener

    def __init__(self, connection: Connection, number: int, room: int) -> None:
        self._connection, self.number = connection, number
        # Bytes that we may send, and bytes received for which no new room has been given.
        self.room, self.unread = room, 0
        self.backlog = b""
        self.client_done = self.closed = False
        self._ending = b""

    def send_headers(self, block: bytes) -> None:
        """Before any data."""
        self._connection.put(HEADERS, END_HEADERS, self.number, block)

    def send(self, data: bytes) -> None:
        """What the client has no room for yet is left in `backlog`."""
        self.backlog += data
        self.drain()

    def end(self, trailers: bytes) -> None:
        self._ending = trailers
        self.drain()

    def was_read(self) -> None:
        """All that has arrived is dealt with, so the client may send more."""
        if self.unread > WINDOW // 2 and not self.closed:
            self._connection.put(WINDOW_UPDATE, 0, self.number, _WORD.pack(self.unread))
            self.unread = 0

    def drain(self) -> None:
        connection, data, sent = self._connection, self.backlog, 0
        while sent < len(data) and not (connection.paused or self.closed):
            size = min(len(data) - sent, self.room, connection.room, connection.frame_bytes)
            if size <= 0:
                break
            self.room -= size
            connection.room -= size
            connection.put(DATA, 0, self.number, data[sent : sent + size])
            sent += size
        self.backlog = b"" if self.closed else data[sent:]
        if self.backlog:
            connection.blocked[self] = None
        elif self._ending and not self.closed:
            connection.put(HEADERS, END_HEADERS | END_STREAM, self.number, self._ending)
            connection.close_stream(self, None if self.client_done else NO_ERROR)


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(
        self, accept: Callable[[Stream, dict[bytes, bytes]], Listener], everyone: set[Connection]
    ) -> None:
        self.room, self.frame_bytes = _DEFAULT_WINDOW, _DEFAULT_FRAME
        self.paused = False
        self.blocked: dict[Stream, None] = {}
        self._accept, self._everyone = accept, everyone
        self._streams: dict[int, Stream] = {}
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)
        self._first_room = _DEFAULT_WINDOW
        self._newest = self._unread = self._out_bytes = 0
        self._greeted = self._going = False
        # Input that is not yet a whole frame, and how long it must get before it can be.
        self._rest, self._needed = bytearray(), len(PREFACE)
        # A header block that is to be continued: its stream, its flags, and what there is of it.
        self._unfinished: tuple[int, int, bytes] | None = None
        self._out: list[bytes] = []
        self._loop = asyncio.get_running_loop()

    def put(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        """The frames of one turn of the loop leave in one write."""
        if not self._out:
            self._loop.call_soon(self._flush)
        self._out += _HEAD.pack(len(payload) << 8 | kind, flags, number), payload
        self._out_bytes += len(payload)
        if self._out_bytes > FLUSH_BYTES:
            self._flush()

    def close_stream(self, stream: Stream, code: int | None) -> None:
        if code is not None:
            self.put(RST_STREAM, 0, stream.number, _WORD.pack(code))
        stream.closed, stream.backlog = True, b""
        del self._streams[stream.number]
        self.blocked.pop(stream, None)
        stream.listener.on_reset()
        del stream.listener  # It refers to the stream.
        if self._going and not self._streams:
            self._close()

    def go_away(self) -> None:
        """Streams begun before the client has heard are served; the ping shows when that is."""
        self.put(GOAWAY, 0, 0, _WORD.pack(LARGEST) + _WORD.pack(NO_ERROR))
        self.put(PING, 0, 0, _GOING)
        if not self._greeted:
            self._close()

    def _flush(self) -> None:
        out, self._out, self._out_bytes = self._out, [], 0
        if out and not self.transport.is_closing():
            self.transport.write(b"".join(out))
            if self.paused and self.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
                self.transport.abort()

    def _close(self) -> None:
        self._flush()
        self.transport.close()

    def _read_frames(self, data: bytes) -> None:
        at, size = 0, len(data)
        if not self._greeted:
            if not data.startswith(PREFACE):
                raise Violation(PROTOCOL_ERROR)
            at, self._greeted = len(PREFACE), True
            self._greeting.cancel()
        self._needed = _HEAD.size
        while size - at >= _HEAD.size:
            word, flags, number = _HEAD.unpack_from(data, at)
            if word >> 8 > MAX_FRAME_BYTES:
                raise Violation(FRAME_SIZE_ERROR)
            end = at + _HEAD.size + (word >> 8)
            if end > size:
                self._needed = end - at
                break
            self._frame(word & 0xFF, flags, number & LARGEST, data[at + _HEAD.size : end])
            at = end
        self._rest += data[at:]

    def _frame(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        if self._unfinished:
            begun, first_flags, block = self._unfinished
            if kind != CONTINUATION or number != begun:
                raise Violation(PROTOCOL_ERROR)
            self._headers(first_flags | flags & END_HEADERS, number, block + payload)
        elif kind == DATA:
            self._data(flags, number, payload)
        elif kind == HEADERS:
            self._headers(flags, number, _unpadded(flags, payload)[5 if flags & PRIORITY else 0 :])
        elif _SIZES.get(kind, len(payload)) != len(payload):
            raise Violation(FRAME_SIZE_ERROR)
        elif kind == RST_STREAM and (stream := self._stream(number)):
            self.close_stream(stream, None)
        elif kind == WINDOW_UPDATE:
            self._more_room(number, _WORD.unpack(payload)[0] & LARGEST)
        elif kind in (PUSH_PROMISE, CONTINUATION) or (kind in (SETTINGS, PING) and number):
            raise Violation(PROTOCOL_ERROR)
        elif kind == SETTINGS and not flags & ACK:
            self._settings(payload)
        elif kind == PING and not flags & ACK:
            self.put(PING, ACK, 0, payload)
        elif kind == PING and payload == _GOING:
            self._going = True
            self.put(GOAWAY, 0, 0, _WORD.pack(self._newest) + _WORD.pack(NO_ERROR))
            if not self._streams:
                self._close()

    def _stream(self, number: int) -> Stream | None:
        """None once it is closed: frames that were on their way by then are no fault."""
        if not 0 < number <= self._newest:
            raise Violation(PROTOCOL_ERROR)
        return self._streams.get(number)

    def _data(self, flags: int, number: int, payload: bytes) -> None:
        # Only streams are held back, so that one that waits never stalls the others.
        self._unread += len(payload)
        if self._unread > LARGEST // 2:
            self.put(WINDOW_UPDATE, 0, 0, _WORD.pack(self._unread))
            self._unread = 0
        if stream := self._stream(number):
            stream.unread += len(payload)
            if stream.unread > WINDOW or stream.client_done:
                self.close_stream(stream, FLOW_CONTROL_ERROR)
            else:
                stream.client_done = bool(flags & END_STREAM)
                stream.listener.on_data(_unpadded(flags, payload), stream.client_done)

    def _headers(self, flags: int, number: int, block: bytes) -> None:
        if len(block) > MAX_HEADER_BYTES:
            raise Violation(ENHANCE_YOUR_CALM)
        self._unfinished = None if flags & END_HEADERS else (number, flags, block)
        if self._unfinished:
            return
        try:  # Even for a stream that is refused, since the block may change the shared table.
            fields = cast(list[tuple[bytes, bytes]], self._decoder.decode(block, raw=True))
        except hpack.HPACKError:
            raise Violation(COMPRESSION_ERROR) from None
        if not number % 2:
            raise Violation(PROTOCOL_ERROR)
        if number > self._newest:
            self._newest = number
            if self._going or len(self._streams) >= MAX_STREAMS:
                self.put(RST_STREAM, 0, number, _WORD.pack(REFUSED_STREAM))
                return
            self._streams[number] = stream = Stream(self, number, self._first_room)
            stream.listener = self._accept(stream, dict(fields))
        if flags & END_STREAM:
            self._data(END_STREAM, number, b"")

    def _settings(self, payload: bytes) -> None:
        if len(payload) % _SETTING.size:
            raise Violation(FRAME_SIZE_ERROR)
        given = dict(_SETTING.iter_unpack(payload))
        self.frame_bytes = given.get(_MAX_FRAME, self.frame_bytes)
        first_room = given.get(_INITIAL_WINDOW, self._first_room)
        if first_room > LARGEST or not _DEFAULT_FRAME <= self.frame_bytes < 1 << 24:
            raise Violation(PROTOCOL_ERROR)
        self.put(SETTINGS, ACK, 0, b"")
        if change := first_room - self._first_room:
            self._first_room = first_room
            for stream in self._streams.values():
                stream.room += change
            self._unblock(*self.blocked)

    def _more_room(self, number: int, room: int) -> None:
        if not number:
            was_full, self.room = self.room <= 0, self.room + room
            if was_full:
                self._unblock(*self.blocked)
        elif stream := self._stream(number):
            stream.room += room
            if stream in self.blocked:
                self._unblock(stream)

    def _unblock(self, *streams: Stream) -> None:
        """One that is still blocked goes to the back, so that all get their turn."""
        for stream in streams:
            if self.paused or self.room <= 0:
                return
            self.blocked.pop(stream, None)
            stream.drain()
            if not (stream.backlog or stream.closed):
                stream.listener.on_drained()

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._everyone.add(self)
        if raw := transport.get_extra_info("socket"):  # To notice a gateway whose host has died.
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._greeting = self._loop.call_later(GREETING_SECONDS, self.transport.abort)
        ours = {
            _MAX_STREAMS: MAX_STREAMS,
            _INITIAL_WINDOW: WINDOW,
            _MAX_FRAME: MAX_FRAME_BYTES,
            _MAX_HEADER_LIST: MAX_HEADER_BYTES,
        }
        self.put(SETTINGS, 0, 0, b"".join(_SETTING.pack(*each) for each in ours.items()))
        self.put(WINDOW_UPDATE, 0, 0, _WORD.pack(LARGEST - _DEFAULT_WINDOW))

    def data_received(self, data: bytes) -> None:
        if self._rest or len(data) < self._needed:
            self._rest += data
            if len(self._rest) < self._needed:
                return
            data, self._rest = bytes(self._rest), bytearray()
        try:
            self._read_frames(data)
        except Violation as violation:
            self.put(GOAWAY, 0, 0, _WORD.pack(self._newest) + _WORD.pack(violation.args[0]))
            self._flush()
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._everyone.discard(self)
        self._greeting.cancel()
        self._going = False
        for stream in list(self._streams.values()):
            self.close_stream(stream, None)

    def pause_writing(self) -> None:
        self.paused = True

    def resume_writing(self) -> None:
        self.paused = False
        self._unblock(*self.blocked)


def _unpadded(flags: int, payload: bytes) -> bytes:
    if not flags & PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise Violation(PROTOCOL_ERROR)
    return payload[1 : len(payload) - payload[0]]
