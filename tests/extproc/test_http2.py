"""The gRPC transport against the h2 library, which checks every frame that we send."""

import asyncio
from collections import defaultdict

import pytest
from h2 import events
from h2.connection import H2Connection
from h2.settings import SettingCodes
from hypothesis import given
from hypothesis import strategies as st

from tests.extproc.wire import Wire, echo, frame
from warmroute.extproc import grpc as calls
from warmroute.extproc import http2

HEAD = [(":method", "POST"), (":scheme", "http"), (":authority", "picker")]


def framed(message):
    return b"\0" + len(message).to_bytes(4) + message


async def deaf(call):
    while not call._stream.closed:
        await call.change()


class Client:
    def __init__(self, window=65_535, piece=1 << 30):
        self.server = calls.GrpcServer({"/echo": echo, "/deaf": deaf}, 4 << 20).connection()
        self.wire, self.h2, self.piece = Wire(), H2Connection(), piece
        self.server.connection_made(self.wire)
        self.h2.initiate_connection()
        self.h2.update_settings(
            {SettingCodes.INITIAL_WINDOW_SIZE: window, SettingCodes.HEADER_TABLE_SIZE: 0}
        )
        self.received, self.status, self.events = defaultdict(bytes), {}, []
        self.gives_room = True

    def call(self, path="/echo", *headers, **options):
        number = self.h2.get_next_available_stream_id()
        self.h2.send_headers(number, [*HEAD, (":path", path), *headers], **options)
        return number

    async def settle(self):
        while True:
            sent = self.h2.data_to_send()
            for at in range(0, len(sent), self.piece):
                self.server.data_received(sent[at : at + self.piece])
            for _ in range(3):
                await asyncio.sleep(0)
            data, self.wire.written = bytes(self.wire.written), bytearray()
            if not (sent or data):
                return
            for event in self.h2.receive_data(data):
                self.events.append(event)
                if isinstance(event, events.DataReceived):
                    self.received[event.stream_id] += event.data
                    if self.gives_room:
                        self.h2.acknowledge_received_data(len(event.data), event.stream_id)
                elif isinstance(event, events.TrailersReceived):
                    self.status[event.stream_id] = dict(event.headers)[b"grpc-status"]

    async def send(self, number, data, padding=None):
        """Gives how much there was room for."""
        sent = 0
        while sent < len(data):
            room = min(self.h2.local_flow_control_window(number), self.h2.max_outbound_frame_size)
            if (room := room - 256) <= 0:
                break
            self.h2.send_data(number, data[sent : sent + room], pad_length=padding)
            sent += room
            await self.settle()
        return min(sent, len(data))

    async def close(self):
        self.server.connection_lost(None)
        for _ in range(3):
            await asyncio.sleep(0)
        assert len(asyncio.all_tasks()) == 1


@given(
    st.lists(st.lists(st.binary(max_size=60), max_size=4), min_size=1, max_size=3),
    st.integers(1, 100),
    st.integers(1, 40),
    st.none() | st.integers(0, 255),
)
def test_calls_are_whole_however_they_are_cut_padded_or_held_back(talks, window, piece, padding):
    async def run():
        client = Client(window, piece)
        await client.settle()
        sent = {client.call(priority_weight=7): b"".join(map(framed, talk)) for talk in talks}
        for at in range(0, 300, 23):
            for number, data in sent.items():
                await client.send(number, data[at : at + 23], padding)
        for number in sent:
            client.h2.end_stream(number)
        await client.settle()
        assert {number: client.received[number] for number in sent} == sent
        assert client.status == dict.fromkeys(sent, b"0")
        await client.close()

    asyncio.run(run())


async def test_a_message_larger_than_every_window_passes_after_continued_headers():
    client = Client()
    number, data = client.call("/echo", ("x-long", "~" * 20_000)), framed(bytes(3 << 20))
    await client.settle()
    assert await client.send(number, data) == len(data)
    assert client.received[number] == data
    await client.close()


@pytest.mark.parametrize("cause", ["the method does not read", "the client does not read"])
async def test_one_call_is_held_back_at_its_window_while_others_go_on(cause):
    client = Client(window=1000)
    client.gives_room = False
    stuck, other = client.call("/deaf" if "method" in cause else "/echo"), client.call()
    await client.settle()
    assert await client.send(stuck, framed(bytes(5000)) * 1000) <= http2.WINDOW
    await client.send(other, framed(b"hi"))
    assert client.received[other] == framed(b"hi")
    await client.close()


async def test_nothing_is_sent_while_the_socket_is_full_and_all_of_it_after():
    client = Client()
    numbers = [client.call() for _ in range(3)]
    await client.settle()
    client.server.pause_writing()
    for number in numbers:
        await client.send(number, framed(b"a") + framed(b"b"))
    assert not client.received
    client.server.resume_writing()
    await client.settle()
    assert client.received == dict.fromkeys(numbers, framed(b"a") + framed(b"b"))
    await client.close()


async def test_a_client_that_only_pings_and_never_reads_is_dropped(monkeypatch):
    monkeypatch.setattr(http2, "MAX_UNREAD_BYTES", 1000)
    client = Client()
    client.h2.ping(b"12345678")
    await client.settle()
    assert any(isinstance(event, events.PingAckReceived) for event in client.events)
    client.server.pause_writing()
    client.server.data_received(frame(http2.PING, 0, 0, bytes(8)) * 100)
    await asyncio.sleep(0)
    assert client.wire.closed


async def test_streams_past_the_limit_are_refused_and_a_reset_makes_room(monkeypatch):
    client = Client()
    await client.settle()
    monkeypatch.setattr(http2, "MAX_STREAMS", 1)
    first, second = client.call(), client.call()
    client.h2.reset_stream(first)
    await client.send(third := client.call(), framed(b"hi"))
    resets = [e for e in client.events if isinstance(e, events.StreamReset)]
    assert [(e.stream_id, e.error_code) for e in resets] == [(second, http2.REFUSED_STREAM)]
    assert client.received[third] == framed(b"hi")
    await client.close()


async def test_a_call_that_crosses_the_goodbye_is_served_before_the_connection_closes():
    client = Client()
    await client.settle()
    client.server.go_away()
    client.h2.send_data(number := client.call(), framed(b"hi"))
    client.server.data_received(client.h2.data_to_send() + frame(http2.PING, 1, 0, b"draining"))
    assert not client.wire.closed
    client.server.data_received(frame(http2.DATA, http2.END_STREAM, number))
    await asyncio.sleep(0)
    assert frame(http2.GOAWAY, 0, 0, number.to_bytes(4) + bytes(4)) in client.wire.written
    assert framed(b"hi") in client.wire.written and client.wire.closed


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (frame(http2.DATA, 0, 9), http2.PROTOCOL_ERROR),
        (frame(http2.DATA, http2.PADDED, 1, b"\x05ab"), http2.PROTOCOL_ERROR),
        (frame(http2.HEADERS, http2.END_HEADERS, 2), http2.PROTOCOL_ERROR),
        (frame(http2.HEADERS, http2.END_HEADERS, 3, b"\xff\x7f"), http2.COMPRESSION_ERROR),
        (frame(http2.HEADERS, 0, 3) + frame(http2.DATA, 0, 1), http2.PROTOCOL_ERROR),
        (
            frame(http2.HEADERS, 0, 3) + frame(http2.CONTINUATION, 0, 3, bytes(9000)) * 8,
            http2.ENHANCE_YOUR_CALM,
        ),
        (frame(http2.CONTINUATION, http2.END_HEADERS, 1), http2.PROTOCOL_ERROR),
        (frame(http2.PING, 0, 0, b"short"), http2.FRAME_SIZE_ERROR),
        (frame(http2.SETTINGS, 0, 0, b"\0\5\0\0\0\0"), http2.PROTOCOL_ERROR),
        (b"\xff\xff\xff" + bytes(6), http2.FRAME_SIZE_ERROR),
    ],
    ids=range(10),
)
async def test_a_broken_frame_ends_the_connection_with_its_code(data, code):
    client = Client()
    client.call()
    await client.settle()
    client.server.data_received(data)
    assert client.wire.closed and client.wire.written.endswith(code.to_bytes(4))
    await client.close()


async def test_plain_http_is_turned_away():
    client = Client()
    client.server.data_received(b"GET / HTTP/1.1\r\nhost: picker\r\n\r\n")
    assert client.wire.closed
