"""Servers that answer at once, so that only the router's work is measured.

Usage: python -m benchmarks.instant EVENTS_PER_SECOND EVENTS_PER_STREAM PORT...
"""

import asyncio
import json
import sys
from random import Random

import uvloop
from httptools import HttpRequestParser

from tests.harness import STREAM_HEAD, chunk
from warmroute.core import Usage
from warmroute.mock.metrics_page import MetricsPage
from warmroute.mock.replies import Completion
from warmroute.sim.engine import Engine
from warmroute.sim.spec import EngineSpec

REAL_PAGE_BYTES = 73_000
REPLY = Completion("0123456789abcdef", "base", 1_800_000_000, include_usage=True)


def whole(body, kind=b"application/json", status=b"200 OK"):
    head = b"HTTP/1.1 %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
    return head % (status, kind, len(body)) + body


def metrics_page():
    """As long as vLLM's, with the wanted lines spread through it and the sizes at its end."""
    families = MetricsPage(Engine(EngineSpec(), Random(0)), "base").render(True).split("# TYPE")[1:]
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
streams = {}


class Server(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser = transport, HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def connection_lost(self, error):
        streams.pop(self.transport, None)

    def on_message_begin(self):
        self.url, self.size, self.streamed = b"", 0, False

    def on_url(self, url):
        self.url += url

    def on_body(self, data):
        self.size += len(data)
        # Before the prompt, or after it if a router has rewritten the body.
        if b'"stream":true' in data[:2048] + data[-2048:]:
            self.streamed = True

    def on_message_complete(self):
        if self.url != b"/v1/completions":
            self.transport.write(PAGES.get(self.url, NOT_FOUND))
        elif self.streamed:
            self.transport.write(STREAM_HEAD + chunk(REPLY.token(0)))
            streams[self.transport] = 1
        else:
            answer = REPLY.whole(Usage(self.size // 4, 1, 0))
            self.transport.write(whole(json.dumps(answer).encode()))


async def main(rate, length, *ports):
    loop = asyncio.get_running_loop()
    for port in ports:
        await loop.create_server(Server, "127.0.0.1", port, backlog=8192)
    token, last = chunk(REPLY.token(0)), chunk(REPLY.closing(Usage(256, length, 0))) + chunk(b"")
    due = loop.time()
    while True:
        due = max(due + 1 / rate, loop.time())
        await asyncio.sleep(due - loop.time())
        for transport, sent in list(streams.items()):
            streams[transport] = sent + 1
            if sent == length:
                del streams[transport]
            if not transport.is_closing():
                transport.write(token if sent < length else last)


if __name__ == "__main__":
    uvloop.run(main(*map(int, sys.argv[1:])))
