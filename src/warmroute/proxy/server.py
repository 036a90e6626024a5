"""The serving port: accepts clients, routes their requests, and drains."""

import asyncio
import logging
import socket
import ssl
from time import monotonic
from typing import Any, NamedTuple

from warmroute.backends.connections import Connections
from warmroute.config.settings import Settings
from warmroute.core import Refusal
from warmroute.core.fleet.readiness import Readiness
from warmroute.front.handler import RequestHandler
from warmroute.front.keep_alive import tick_seconds
from warmroute.front.kept_streams import MemoryBudget
from warmroute.proxy.connection import READ_BYTES, ClientConnection
from warmroute.proxy.exchange import Exchange
from warmroute.proxy.read_coalescer import ReadCoalescer
from warmroute.proxy.reader import Incoming, Reader
from warmroute.wire import errors, headers
from warmroute.wire.apis import PREFLIGHT, Api

log = logging.getLogger(__name__)


class Listener(NamedTuple):
    """Where clients connect."""

    port: int
    tls: ssl.SSLContext | None = None
    # Already bound to that port, for one of several workers.
    bound: socket.socket | None = None


class Proxy:
    flag = "--port"
    is_sidecar = False

    def __init__(
        self,
        listener: Listener,
        handler: RequestHandler,
        connections: Connections,
        readiness: Readiness,
        settings: Settings,
    ) -> None:
        self.port = listener.port
        self.connections: set[ClientConnection] = set()
        # A sidecar has only one server to decode on.
        continues = settings.continue_streams and not self.is_sidecar
        self.replay_memory = MemoryBudget(settings.max_continuation_bytes) if continues else None
        self._listener, self._handler, self._backends = listener, handler, connections
        self._readiness, self._settings = readiness, settings
        self._read_buffer = memoryview(bytearray(READ_BYTES))
        self._coalescer = (
            ReadCoalescer(settings.relay_interval) if settings.relay_interval else None
        )

    async def start(self) -> None:
        bound = self._listener.bound
        place: dict[str, Any] = {"host": self._settings.host, "port": self.port}
        self._server = await asyncio.get_running_loop().create_server(
            self._accept,
            **({"sock": bound} if bound else place),
            backlog=4096,
            ssl=self._listener.tls,
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self._ticker = asyncio.create_task(self._tick())

    async def drain(self, delay: float) -> None:
        """Fail readiness, accept for `delay` more while balancers notice, then finish up."""
        self._readiness.draining = True
        await asyncio.sleep(delay)
        self._server.close()
        self._handler.wind_down(self._settings.drain_timeout)
        deadline = monotonic() + self._settings.drain_timeout
        while self.connections and monotonic() < deadline:
            for connection in list(self.connections):
                connection.close_if_idle()
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        self._readiness.draining = True
        self._server.close()
        self._ticker.cancel()
        message = "The router is shutting down."
        for connection in list(self.connections):
            if connection.exchange:
                refusal = Refusal(503, "shutting_down", message, "rejected-shutting-down")
                connection.exchange.abort(refusal)
            connection.close()
        await asyncio.sleep(0.02)  # Lets those last answers leave.

    def needs_body(self, incoming: Incoming) -> bool:
        """Judges the head, so that only a request that may be forwarded takes buffer room."""
        handler = self._handler
        incoming.api = handler.routes.get(incoming.target) or self.find_route(incoming)
        if incoming.method == b"OPTIONS":
            incoming.api, incoming.target = handler.preflight(
                incoming.api, incoming.target, incoming.headers
            )
            if incoming.api is PREFLIGHT:
                return False
        if handler.keys:
            try:
                incoming.team = handler.check_key(incoming.target, incoming.headers)
            except Refusal as refusal:
                incoming.refusal = refusal.with_traceback(None)
                return False
            incoming.body.team = incoming.team.name
        return incoming.api is not None

    def handle(self, client: ClientConnection, incoming: Incoming) -> None:
        handler, api = self._handler, incoming.api
        if incoming.refusal:
            self._refuse(client, incoming.refusal, incoming)
            return
        try:
            if api is None:
                page = handler.answer(
                    incoming.method, incoming.target, incoming.headers, incoming.team
                )
                client.answer(200, page)
                return
            exchange = Exchange(
                client,
                incoming,
                self._backends,
                self._settings,
                self.replay_memory,
                self._coalescer,
                self.is_sidecar,
            )
            method, target, given = incoming.method, incoming.target, incoming.headers
            handler.handle(api, method, target, given, incoming.body, incoming.team, exchange)
        except Refusal as refusal:
            incoming.body.release()
            self._refuse(client, refusal, incoming)

    def find_route(self, incoming: Incoming) -> Api | None:
        api, incoming.target = self._handler.find_route(incoming.target)
        return api

    def _refuse(self, client: ClientConnection, refusal: Refusal, incoming: Incoming) -> None:
        named = errors.id_headers(self._note_refusal(refusal, incoming), incoming.api)
        client.refuse(refusal, incoming.api, headers.lines(named))

    def _note_refusal(self, refusal: Refusal, incoming: Incoming) -> str:
        refusals = self._handler.refusals
        return refusals.add(refusal, incoming.target, incoming.headers, incoming.team.name)

    def _accept(self) -> ClientConnection:
        most = self._settings.max_header_bytes
        return ClientConnection(
            Reader(most, self._handler.budget, self.needs_body, self._note_refusal),
            self.handle,
            self.connections,
            self._backends.outbox,
            self._readiness,
            self._read_buffer,
        )

    async def _tick(self) -> None:
        settings = self._settings
        shortest = min(settings.client_timeout, settings.response_timeout, settings.health_timeout)
        seconds = min(tick_seconds(settings.keep_alive_interval), shortest / 3)
        while True:
            await asyncio.sleep(seconds)
            for connection in list(self.connections):
                try:
                    connection.tick(seconds, settings.client_timeout)
                except Exception:
                    log.exception("closing a connection after an internal error")
                    connection.transport.abort()
