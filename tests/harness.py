"""A router and its servers in the test's own event loop, all on loopback."""

import asyncio
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import yaml

from tests import processes
from warmroute.app import fronts
from warmroute.app.runtime import Runtime
from warmroute.config import load_text
from warmroute.config.endpoints import from_urls
from warmroute.config.loader import preset_text
from warmroute.config.settings import Settings
from warmroute.extproc.server import Options
from warmroute.mock.server import MockServer
from warmroute.observe.admin import server as admin
from warmroute.sim.spec import EngineSpec

FIXTURES = Path(__file__).parent / "fixtures"
HEAD = "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\n"
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
TOKEN = b'data: {"choices":[{"delta":{"content":"hi"}}]}\n\n'
PROMPT = {"model": "base", "prompt": "Say something.", "max_tokens": 2}


def config(*plugins, **sections):
    """Each plugin is a type, or a type and its parameters."""
    pairs = [(p, {}) if isinstance(p, str) else p for p in plugins]
    entries = [{"type": kind, "parameters": parameters} for kind, parameters in pairs]
    return HEAD + yaml.safe_dump({"plugins": entries, **sections})


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def reply(status=200, body=b"{}", lines=b""):
    return b"HTTP/1.1 %d X\r\n%bcontent-length: %d\r\n\r\n%b" % (status, lines, len(body), body)


def post(body=PROMPT, lines=b"", path=b"/v1/completions"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = b"POST %b HTTP/1.1\r\nhost: x\r\n%bcontent-length: %d\r\n\r\n" % (path, lines, len(body))
    return head + body


async def until(condition, timeout=10):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.003)


@dataclass
class Message:
    start: str
    headers: dict
    body: bytes

    @property
    def status(self):
        return int(self.start.split()[1])

    @property
    def json(self):
        return json.loads(self.body)


async def read_message(reader, with_body=True):
    """A parser of the test's own, so that the router's framing is checked by other code."""
    async with asyncio.timeout(10):
        start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
        headers = {k.lower(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
        if not with_body:
            return Message(start, headers, b"")
        body = await reader.readexactly(int(headers.get("content-length", 0)))
        while "transfer-encoding" in headers:
            size = int(await reader.readline(), 16)
            body += (await reader.readexactly(size + 2))[:-2]
            if not size:
                break
        return Message(start, headers, body)


async def ok(request, reader, writer):
    writer.write(reply())


async def hang(request, reader, writer):
    await reader.read()


def answers(data, close=False):
    async def script(request, reader, writer):
        writer.write(data)
        if close:
            writer.close()

    return script


class Scripted:
    """A server whose inference replies are written by `script`, byte for byte."""

    def __init__(self, script):
        self.script = script
        self.pages = {"/health": reply()}
        self.requests = []
        self.checks = []
        self.open_requests = 0
        self.frozen = False
        self._writers = set()

    async def start(self, port=0, tls=None):
        self._server = await asyncio.start_server(
            self._serve, "127.0.0.1", port, ssl=tls, limit=1 << 20
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.port}"

    def stop(self):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        try:
            while not writer.is_closing():
                request = await read_message(reader)
                method, path, _ = request.start.split()
                if self.frozen:
                    await reader.read()
                elif method == "GET":
                    self.checks.append(request)
                    writer.write(self.pages.get(path, reply(404)))
                else:
                    self.requests.append(request)
                    self.open_requests += 1
                    try:
                        await self.script(request, reader, writer)
                    finally:
                        self.open_requests -= 1
        except (asyncio.IncompleteReadError, OSError):
            pass
        finally:
            self._writers.discard(writer)
            writer.close()


def _introduce(servers, has_teams):
    """The router sends a team, or a name that others list, only to a server that it knows."""
    mocks = [server for server in servers if isinstance(server, MockServer)]
    for server in servers:
        if isinstance(server, Scripted) and (mocks or has_teams):
            owner = {} if "/metrics" in server.pages or not has_teams else {"owned_by": "vllm"}
            listing = {"data": [{"id": mocks[0].model if mocks else "base", **owner}]}
            server.pages.setdefault("/v1/models", reply(body=json.dumps(listing).encode()))


class Running:
    def __init__(self, stack, runtime, proxy, session, admin_port, port):
        """`proxy` is the front end: the proxy, or the picker behind the Envoy on `port`."""
        self.runtime, self.proxy, self.session, self.fleet = runtime, proxy, session, runtime.fleet
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.admin_url = f"http://127.0.0.1:{admin_port}"
        self._stack = stack

    @property
    def endpoints(self):
        return list(self.fleet.endpoints.values())

    @property
    def in_flight(self):
        return [endpoint.in_flight for endpoint in self.endpoints]

    async def connect(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self._stack.callback(writer.transport.abort)
        return reader, writer

    async def raw(self, data):
        reader, writer = await self.connect()
        writer.write(data)
        return await read_message(reader)

    async def post(self, body=PROMPT, path="/v1/completions", headers=None):
        async with self.session.post(self.url + path, json=body, headers=headers) as response:
            return Message(f"- {response.status}", response.headers, await response.read())

    async def get(self, path, admin=False):
        async with self.session.get((self.admin_url if admin else self.url) + path) as response:
            return Message(f"- {response.status}", response.headers, await response.read())

    async def metric(self, name, **labels):
        return processes.metric((await self.get("/metrics", True)).body, name, **labels)

    async def settled(self):
        """Everything that requests held has been given back."""
        await until(lambda: not any(self.in_flight))
        await until(
            lambda: self.runtime.handler.budget.free == self.runtime.settings.max_buffered_bytes
        )
        assert not any(endpoint.legs for endpoint in self.endpoints)


class Lab:
    def __init__(self, stack):
        self.stack = stack

    async def scripted(self, script=ok, **options):
        server = Scripted(script)
        await server.start(**options)
        self.stack.callback(server.stop)
        return server

    async def vllm(self, count=1, adapters=(), port=0, kv_events=None, ranks=1, **spec):
        spec = EngineSpec(**{"speed": 20, "block_tokens": 16, **spec})
        servers = [
            MockServer(spec, adapters=adapters, kv_events=kv_events, ranks=ranks)
            for _ in range(count)
        ]
        for server in servers:
            await server.start(port)
            self.stack.push_async_callback(server.stop)
        return servers

    async def picker(self, *servers, envoy=True, reply_bodies=True, grpc=None, **options):
        """`warmroute epp`, by default behind a real Envoy."""
        ports = {"grpc_port": 0, "grpc_health_port": 0, "secure_serving": False}
        front = partial(fronts.ext_proc, options=Options(**ports | (grpc or {})))
        running = await self.router(
            *servers, front=front, retries=0, connector="sidecar", **options
        )
        if envoy:
            started = processes.envoy(running.proxy.port, reply_bodies)
            program = await asyncio.to_thread(self.stack.enter_context, started)
            running.port, running.url = program.port, program.url
        return running

    async def router(self, *servers, config="default", wait=True, front=fronts.proxy, **options):
        options = {"health_interval": 0.03, "name_endpoint": True, **options}
        _introduce(servers, has_teams="teams_file" in options)
        settings = Settings(port=0, metrics_port=0, **options)
        text = config if "\n" in config else preset_text(config)
        runtime = Runtime(load_text(text), from_urls(s.url for s in servers), settings)
        runtime.start()
        self.stack.callback(runtime.stop)
        proxy = front(runtime)
        await proxy.start()
        self.stack.push_async_callback(proxy.stop)
        runner = await admin.start(runtime.views, runtime.readiness, settings)
        self.stack.push_async_callback(runner.cleanup)
        session = await self.stack.enter_async_context(aiohttp.ClientSession())
        if wait:
            await until(lambda: all(e.healthy for e in runtime.fleet.endpoints.values()))
        return Running(self.stack, runtime, proxy, session, runner.addresses[0][1], proxy.port)
