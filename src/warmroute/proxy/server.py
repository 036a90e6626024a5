"""The serving port: accepts clients, routes their requests, and drains."""

import asyncio
import logging
import ssl
from time import monotonic
from typing import Any

from warmroute.app.runtime import Runtime
from warmroute.core import Refusal
from warmroute.front.intake import Budget, Intake
from warmroute.proxy.connection import ClientConnection
from warmroute.proxy.exchange import Exchange
from warmroute.proxy.reader import Incoming
from warmroute.wire import apis as routes

log = logging.getLogger(__name__)


class Proxy:
    flag = "--port"

    def __init__(
        self, runtime: Runtime, port: int | None = None, tls: ssl.SSLContext | None = None
    ) -> None:
        self.runtime = runtime
        self.settings = runtime.settings
        self.budget = Budget(self.settings.max_buffered_bytes)
        self.connections: set[ClientConnection] = set()
        self.port = self.settings.port if port is None else port
        self._tls = tls
        self.intake = Intake(runtime)

    async def start(self) -> None:
        seat = self.runtime.seat
        place: dict[str, Any] = {"host": self.settings.host, "port": self.port}
        self._server = await asyncio.get_running_loop().create_server(
            lambda: ClientConnection(self),
            **({"sock": seat.clients} if seat else place),
            backlog=4096,
            ssl=self._tls,
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self._ticker = asyncio.create_task(self._tick())

    async def drain(self, delay: float) -> None:
        """Fail readiness, accept for `delay` more while balancers notice, then finish up."""
        self.runtime.draining = True
        await asyncio.sleep(delay)
        self._server.close()
        self.runtime.dispatcher.queue.close(monotonic())
        deadline = monotonic() + self.settings.drain_timeout
        while self.connections and monotonic() < deadline:
            for connection in list(self.connections):
                connection.close_if_idle()
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        self.runtime.draining = True
        self._server.close()
        self._ticker.cancel()
        message = "The router is shutting down."
        for connection in list(self.connections):
            if connection.exchange:
                refusal = Refusal(503, "shutting_down", message, "rejected-shutting-down")
                connection.exchange.abort(refusal)
            connection.close()
        await asyncio.sleep(0.02)  # Lets those last answers leave.

    def handle(self, client: ClientConnection, incoming: Incoming) -> None:
        route = self.intake.routes.get(incoming.target) or self.find_route(incoming)
        try:
            if self.intake.keys:
                self.intake.check_key(incoming.target, incoming.headers)
            if route is None:
                client.answer(200, self.intake.answer(incoming.method, incoming.target))
                incoming.release(self.budget)
                return
            now = monotonic()
            request, incoming.body = self.intake.read(
                route, incoming.method, incoming.headers, incoming.body
            )
        except Refusal as refusal:
            incoming.release(self.budget)
            client.refuse(refusal, route.api if route else "")
            return
        client.exchange = exchange = Exchange(self, client, incoming, request, route.api, now)
        exchange.start()

    def find_route(self, incoming: Incoming) -> routes.Route | None:
        route, incoming.target = self.intake.find_route(incoming.target)
        return route

    async def _tick(self) -> None:
        settings = self.settings
        shortest = min(settings.client_timeout, settings.response_timeout, settings.health_timeout)
        seconds = min(1.0, shortest / 3)
        while True:
            await asyncio.sleep(seconds)
            for connection in list(self.connections):
                try:
                    connection.tick(seconds)
                except Exception:
                    log.exception("closing a connection after an internal error")
                    connection.transport.abort()
