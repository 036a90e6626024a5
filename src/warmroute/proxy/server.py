"""The serving port: accepts clients, routes their requests, and drains."""

import asyncio
import logging
import secrets
import ssl
from itertools import count
from time import monotonic

import msgspec

from warmroute.core import Refusal, Request
from warmroute.live.runtime import Runtime
from warmroute.proxy import routes
from warmroute.proxy.connection import ClientConnection
from warmroute.proxy.exchange import Exchange
from warmroute.proxy.reader import Budget, Incoming
from warmroute.wire import body, headers

log = logging.getLogger(__name__)

MAX_REQUEST_ID_BYTES = 256


class Proxy:
    def __init__(
        self, runtime: Runtime, port: int | None = None, tls: ssl.SSLContext | None = None
    ) -> None:
        self.runtime = runtime
        self.settings = runtime.settings
        self.budget = Budget(self.settings.max_buffered_bytes)
        self.connections: set[ClientConnection] = set()
        self.port = self.settings.port if port is None else port
        self._tls = tls
        self._dispatcher = runtime.dispatcher
        self._routes = routes.table(self.settings.allow_route)
        self._apis = runtime.config.apis
        self._ttft_target = (self.settings.ttft_target_ms or 0) / 1000
        self._tpot_target = (self.settings.tpot_target_ms or 0) / 1000
        # As unique as a UUID for each request, at a fraction of the cost.
        self._ids = map((secrets.token_hex(10) + "{:012x}").format, count())

    async def start(self) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: ClientConnection(self),
            self.settings.host,
            self.port,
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
        route = self._routes.get(incoming.target) or self.find_route(incoming)
        try:
            if route is None:
                self._answer_locally(client, incoming)
                incoming.release(self.budget)
                return
            now = monotonic()
            request = self._read(incoming, route)
        except Refusal as refusal:
            incoming.release(self.budget)
            client.refuse(refusal, route.api if route else "")
            return
        client.exchange = exchange = Exchange(self, client, incoming, request, route.api, now)
        exchange.start()

    def _read(self, incoming: Incoming, route: routes.Route) -> Request:
        if incoming.method != b"POST" and (route.post_only or incoming.method == b"HEAD"):
            raise Refusal(405, "method_not_allowed", "This route does not take that method.")
        given = incoming.headers.get(b"x-request-id")
        usable = given and len(given) <= MAX_REQUEST_ID_BYTES
        request = Request(
            given.decode("latin-1") if given and usable else next(self._ids),
            headers=incoming.headers,
            runs_model=route.runs_model,
            generates=route.runs_model and route.api != "embeddings",
            ttft_target=self._ttft_target,
            tpot_target=self._tpot_target,
        )
        request.size = len(incoming.body)
        objectives, model = self._dispatcher.objectives, ""
        if not headers.OURS.isdisjoint(incoming.headers):
            model = headers.read_ours(request, objectives.priorities)
        depth = self.settings.max_json_depth
        if route.api in self._apis:
            incoming.body = body.read(incoming.body, route.api, request, depth)
            if objectives.rewrites:
                model = objectives.rewrite(request.model, self._dispatcher.rng) or model
            if model and model != request.model and request.model:
                incoming.body = body.with_model(incoming.body, model)
                request.client_model, request.model = request.model, model
        else:
            incoming.body = body.sanitize(incoming.body, depth)
            request.generates = request.generates and bool(body.raw_fields(incoming.body))
        return request

    def find_route(self, incoming: Incoming) -> routes.Route | None:
        """Also respells the target, so that the server gets the very path that was checked."""
        path, mark, query = incoming.target.partition(b"?")
        if not path.startswith(b"/"):  # The absolute form. Its host is not ours to contact.
            path = b"/" + path.partition(b"://")[2].partition(b"/")[2]
        path = path.rstrip(b"/")
        incoming.target = (path or b"/") + mark + query
        return self._routes.get(path)

    def _answer_locally(self, client: ClientConnection, incoming: Incoming) -> None:
        path = incoming.target.partition(b"?")[0]
        if path not in (b"/health", b"/v1/models"):
            message = (
                "No such route. Other engine routes are closed unless --allow-route names them."
            )
            raise Refusal(404, "unknown_route", message)
        if incoming.method not in (b"GET", b"HEAD"):
            raise Refusal(405, "method_not_allowed", "This route takes GET.")
        if path == b"/v1/models":
            listing = {"object": "list", "data": self.runtime.fleet.models()}
            client.answer(200, msgspec.json.encode(listing))
        elif self.runtime.ready:
            client.answer(200, b'{"status":"ok"}')
        elif self.runtime.draining:
            raise Refusal(503, "shutting_down", "The router is draining.")
        else:
            raise Refusal(503, "no_endpoints", "No model server is healthy.")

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
