"""From an HTTP request to a started flight: what the proxy and the Envoy picker have in common."""

import asyncio
import logging
import secrets
from collections.abc import Mapping
from hashlib import sha256
from itertools import count
from time import monotonic

import msgspec

from warmroute.app.runtime import Runtime
from warmroute.core import Refusal, Request
from warmroute.core.flight import Flight
from warmroute.wire import apis as routes
from warmroute.wire import body, headers
from warmroute.wire.body import Body

log = logging.getLogger(__name__)

MAX_REQUEST_ID_BYTES = 256


class Budget:
    """Room left for request bodies, over all clients."""

    __slots__ = ("free",)

    def __init__(self, size: int) -> None:
        self.free = size


class Intake:
    def __init__(self, runtime: Runtime) -> None:
        settings = runtime.settings
        self.routes = routes.table(settings.allow_route)
        self._runtime, self._dispatcher = runtime, runtime.dispatcher
        self._depth = settings.max_json_depth
        # Digests, so that the time a lookup takes says nothing about a key.
        self.keys = frozenset(sha256(key).digest() for key in settings.api_keys)
        self._ttft_target = (settings.ttft_target_ms or 0) / 1000
        self._tpot_target = (settings.tpot_target_ms or 0) / 1000
        # As unique as a UUID for each request, at a fraction of the cost.
        self._ids = map((secrets.token_hex(10) + "{:012x}").format, count())

    def find_route(self, target: bytes) -> tuple[routes.Route | None, bytes]:
        """Also respells the target, so that the server gets the very path that was checked."""
        path, mark, query = target.partition(b"?")
        if not path.startswith(b"/"):  # The absolute form. Its host is not ours to contact.
            path = b"/" + path.partition(b"://")[2].partition(b"/")[2]
        path = path.rstrip(b"/")
        return self.routes.get(path), (path or b"/") + mark + query

    def check_key(self, target: bytes, given: dict[bytes, bytes]) -> None:
        """Call it if there are `keys`. The client's key is replaced by the backend key, if any."""
        scheme, _, bearer = given.pop(b"authorization", b"").partition(b" ")
        offered = (bearer * (scheme.lower() == b"bearer"), given.pop(b"x-api-key", b""))
        known = any(sha256(key.strip()).digest() in self.keys for key in offered)
        if not known and target.partition(b"?")[0] != b"/health":
            raise Refusal(401, "invalid_api_key", "The API key is missing or wrong.")
        if key := self._runtime.settings.backend_key:
            given[b"authorization"] = b"Bearer " + key.encode()

    def answer(self, method: bytes, target: bytes) -> bytes:
        """The JSON for a request without a route. Raises Refusal, unless it is one of our own."""
        path, runtime = target.partition(b"?")[0], self._runtime
        if path not in (b"/health", b"/v1/models"):
            message = (
                "No such route. Other engine routes are closed unless --allow-route names them."
            )
            raise Refusal(404, "unknown_route", message)
        if method not in (b"GET", b"HEAD"):
            raise Refusal(405, "method_not_allowed", "This route takes GET.")
        if path == b"/v1/models":
            return msgspec.json.encode({"object": "list", "data": runtime.fleet.models()})
        if runtime.ready:
            return b'{"status":"ok"}'
        if runtime.draining:
            raise Refusal(503, "shutting_down", "The router is draining.")
        raise Refusal(503, "no_endpoints", "No model server is healthy.")

    def read(
        self, route: routes.Route, method: bytes, given: Mapping[bytes, bytes], data: Body
    ) -> tuple[Request, Body]:
        """The request, and the body to forward. Raises Refusal."""
        if method != b"POST" and (route.post_only or method == b"HEAD"):
            raise Refusal(405, "method_not_allowed", "This route does not take that method.")
        name = given.get(b"x-request-id")
        usable = name and len(name) <= MAX_REQUEST_ID_BYTES
        request = Request(name.decode("latin-1") if name and usable else next(self._ids))
        request.headers, request.size, request.runs_model = given, len(data), route.runs_model
        request.generates = route.runs_model and route.api != "embeddings"
        request.ttft_target, request.tpot_target = self._ttft_target, self._tpot_target
        objectives, model = self._dispatcher.objectives, ""
        if not headers.OURS.isdisjoint(given):
            model = headers.read_ours(request, objectives.priorities)
        if route.api not in self._runtime.config.apis:
            data = body.sanitize(data, self._depth)
            request.generates = request.generates and bool(body.raw_fields(data))
            return request, data
        data = body.read(data, route.api, request, self._depth)
        if objectives.rewrites:
            model = objectives.rewrite(request.model, self._dispatcher.rng) or model
        if model and model != request.model and request.model:
            data = body.with_model(data, model)
            request.client_model, request.model = request.model, model
        return request, data

    def start(self, flight: Flight, api: str, data: Body, now: float) -> asyncio.Task[None] | None:
        """If it must be tokenised first, gives that task, to be cancelled with the flight."""
        tokenizing, request, task = self._runtime.tokenizing, flight.request, None
        self._runtime.journal.started(flight)
        if tokenizing and request.prompts:
            task = tokenizing.begin(request, api, body.parse(data, self._depth))
        if task is None:
            flight.start(now)
        else:
            task.add_done_callback(lambda done: _start_late(done, flight, now))
        return task


def _start_late(task: asyncio.Task[None], flight: Flight, arrived_at: float) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("tokenising failed", exc_info=error)
    if not flight.over:
        flight.start(monotonic(), arrived_at)
