"""Servers that answer at once, so that only the router's work is measured.

Usage: python -m benchmarks.instant EVENTS_PER_SECOND EVENTS_PER_STREAM PORT...
"""

import asyncio
import json
import re
import sys
from random import Random

import uvloop
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from tests.harness import STREAM_HEAD, chunk
from warmroute.core import Usage
from warmroute.mock.messages_reply import Messages
from warmroute.mock.metrics_page import MetricsPage
from warmroute.mock.replies import Chat, Completion
from warmroute.mock.responses_reply import Responses
from warmroute.sim.engine import Engine
from warmroute.sim.spec import EngineSpec

REAL_PAGE_BYTES = 73_000
REPLY = Completion("0123456789abcdef", "base", 1_800_000_000, include_usage=True)
WITHOUT_USAGE = Completion(REPLY.id, REPLY.model, REPLY.created, include_usage=False)
ASKS_FOR_USAGE = re.compile(rb'"include_usage": ?true')
STREAM_INTERVAL = re.compile(rb'"stream_interval": ?(\d+)')
# Fields stand before the prompt, or after it if a router has rewritten the body.
FIELDS_BYTES = 512
# Agents always ask for a stream. Theirs has one token, and comes in one piece.
AGENTS_REPLIES = {
    b"/v1/chat/completions": Chat,
    b"/v1/messages": Messages,
    b"/v1/responses": Responses,
}


def whole(body, kind=b"application/json", status=b"200 OK"):
    head = b"HTTP/1.1 %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
    return head % (status, kind, len(body)) + body


def metrics_page():
    """As long as vLLM's, with the wanted lines spread through it and the sizes at its end."""
    families = (
        MetricsPage([Engine(EngineSpec(), Random(0))], "base").render(True).split("# TYPE")[1:]
    )
    filler = 'vllm:request_latency_seconds_bucket{engine="0",le="0.5",model_name="base"} 0.0\n'
    padding = filler * (REAL_PAGE_BYTES // len(filler) // len(families))
    return "".join(f"{padding}# TYPE{family}" for family in families).encode()


MODELS = {"object": "list", "data": [{"id": "base", "object": "model", "owned_by": "vllm"}]}
PAGES = {
    b"/health": whole(b""),
    b"/metrics": whole(metrics_page(), b"text/plain"),
    b"/v1/models": whole(json.dumps(MODELS).encode()),
}
NOT_FOUND = whole(b"{}", status=b"404 Not Found")
# How many tokens each server's open stream has made.
streams = {}


class Server(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser = transport, HttpRequestParser(self)

    def data_received(self, data):
        try:
            self.parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):  # A peer tries HTTP/2 first.
            self.transport.close()

    def connection_lost(self, error):
        streams.pop(self, None)

    def on_message_begin(self):
        self.url, self.size, self.first, self.last = b"", 0, b"", b""

    def on_url(self, url):
        self.url += url

    def on_body(self, data):
        self.size += len(data)
        self.first += data[: FIELDS_BYTES - len(self.first)]
        self.last = (self.last + data[-FIELDS_BYTES:])[-FIELDS_BYTES:]

    def on_message_complete(self):
        if kind := AGENTS_REPLIES.get(self.url):
            reply, usage = (
                kind(REPLY.id, REPLY.model, REPLY.created, True),
                Usage(self.size // 4, 1),
            )
            events = reply.opening(usage) + reply.token(0) + reply.closing(usage)
            self.transport.write(STREAM_HEAD + chunk(events) + chunk(b""))
        elif self.url != b"/v1/completions":
            self.transport.write(PAGES.get(self.url, NOT_FOUND))
        elif b'"stream":true' in self.first + self.last:
            self.begin_stream()
        else:
            answer = REPLY.whole(Usage(self.size // 4, 1, 0))
            self.transport.write(whole(json.dumps(answer).encode()))

    def begin_stream(self):
        self.transport.write(STREAM_HEAD + chunk(REPLY.token(0)))
        self.per_event = self.asked_interval()
        self.event = chunk(REPLY.tokens(range(self.per_event)))
        streams[self] = 1

    def asked_interval(self):
        """The tokens that each event after the first waits for, as in vLLM."""
        asked = STREAM_INTERVAL.search(self.first + self.last)
        return int(asked[1]) if asked else 1

    def write_next(self, sent, length):
        """`sent` tokens have been made. The last event takes those that are left."""
        if sent == length:
            left = (length - 1) % self.per_event
            last = chunk(REPLY.tokens(range(left))) if left else b""
            self.transport.write(last + self.ending(length))
        elif sent % self.per_event == 0:
            self.transport.write(self.event)

    def ending(self, tokens):
        """As from vLLM: a chunk for each event, and the usage only if it was asked for."""
        reply = REPLY if ASKS_FOR_USAGE.search(self.first + self.last) else WITHOUT_USAGE
        events = reply.closing(Usage(self.size // 4, tokens, 0)).split(b"\n\n")[:-1]
        return b"".join(chunk(event + b"\n\n") for event in events) + chunk(b"")


async def main(rate, length, *ports):
    loop = asyncio.get_running_loop()
    for port in ports:
        await loop.create_server(Server, "127.0.0.1", port, backlog=8192)
    due = loop.time()
    while True:
        due = max(due + 1 / rate, loop.time())
        await asyncio.sleep(due - loop.time())
        for server, sent in list(streams.items()):
            streams[server] = sent + 1
            if sent == length:
                del streams[server]
            if not server.transport.is_closing():
                server.write_next(sent, length)


if __name__ == "__main__":
    uvloop.run(main(*map(int, sys.argv[1:])))
