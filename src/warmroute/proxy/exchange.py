"""One request's trip: tells the core what happens, and relays the server's reply."""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

from warmroute.core import Cycle, Leg, Outcome, Refusal, Request
from warmroute.core.flight import Flight
from warmroute.net.client import Connection, Failure
from warmroute.proxy.helpers import Helpers
from warmroute.proxy.reader import Incoming
from warmroute.wire import errors, headers
from warmroute.wire.replies import BodyWatcher, StreamWatcher
from warmroute.wire.reply_edits import Editor

if TYPE_CHECKING:
    from warmroute.proxy.connection import ClientConnection
    from warmroute.proxy.server import Proxy


class Exchange:
    __slots__ = (
        "_api",
        "_began_at",
        "_client",
        "_cycle",
        "_editor",
        "_flight",
        "_helpers",
        "_id_line",
        "_incoming",
        "_proxy",
        "_relayed",
        "_relayed_at_tick",
        "_silent_for",
        "_stats",
        "_tokenizing",
        "_upstream",
        "_watcher",
    )

    def __init__(
        self,
        proxy: Proxy,
        client: ClientConnection,
        incoming: Incoming,
        request: Request,
        api: str,
        now: float,
    ) -> None:
        self._proxy = proxy
        self._client = client
        self._incoming = incoming
        self._api = api
        self._began_at = now
        self._id_line = b"x-request-id: %b\r\n" % request.id.encode("latin-1")
        self._flight = Flight(proxy.runtime.dispatcher, request, self)
        self._stats = proxy.runtime.telemetry.model(request.model, request.client_model)
        self._tokenizing: asyncio.Task[None] | None = None
        self._upstream: Connection | None = None
        # Of the latest attempt.
        self._cycle: Cycle | None = None
        self._helpers: Helpers | None = None
        # Set when the reply starts.
        self._editor: Editor | None = None
        self._watcher: StreamWatcher | BodyWatcher | None = None
        self._relayed = self._relayed_at_tick = 0
        self._silent_for = 0.0

    def start(self) -> None:
        flight, intake = self._flight, self._proxy.intake
        self._stats.began(flight.request.size)
        self._tokenizing = intake.start(flight, self._api, self._incoming.body, self._began_at)

    def cancel(self) -> None:
        """The client has gone."""
        self._flight.cancel(monotonic())
        self._end("client_closed")

    def abort(self, refusal: Refusal) -> None:
        self._flight.cancel(monotonic())
        self.refuse(refusal)

    def pause(self, paused: bool) -> None:
        if self._upstream:
            self._upstream.pause(paused)

    def tick(self, seconds: float) -> None:
        if self._helpers:
            self._helpers.give_up_on_hung_servers()
        leg = self._flight.leg
        if self._relayed != self._relayed_at_tick or self._upstream is None or leg is None:
            self._relayed_at_tick, self._silent_for = self._relayed, 0.0
            return
        self._silent_for += seconds
        settings = self._proxy.settings
        # A long wait is normal, unless the server has stopped answering health checks too.
        hung = leg.endpoint.trouble == Failure.SILENT.value
        if self._silent_for >= (settings.health_timeout if hung else settings.response_timeout):
            self._hang_up()
            self.on_failure(Failure.SILENT)

    # What the core asks of a front end

    def send(self, leg: Leg) -> None:
        runtime, cycle = self._proxy.runtime, leg.cycle
        if cycle is not self._cycle:
            if self._cycle:
                runtime.telemetry.retries += 1
            runtime.telemetry.decided(cycle, monotonic())
            self._cycle, self._helpers = cycle, None
            if (cycle.prefill or cycle.encoders) and not runtime.dispatcher.handoff.delegated:
                self._helpers = Helpers(runtime, self._flight, self._incoming, self._api)
        helpers = self._helpers
        if helpers is None:
            self._send_decode(leg, self._id_line, self._incoming.body)
        elif leg.stage == "decode":
            helpers.when_ready(
                leg, lambda: self._send_decode(leg, helpers.id_line, helpers.decode_body())
            )
        else:
            helpers.start(leg)

    def drop(self, leg: Leg) -> bool:
        if self._helpers:
            self._helpers.drop(leg)
        if leg.stage != "decode":
            return True
        connected = bool(self._upstream and self._upstream.transport)
        self._hang_up()
        return connected

    def refuse(self, refusal: Refusal) -> None:
        self._end(refusal.code)
        client = self._client
        if self._watcher is None:
            client.refuse(refusal, self._api, self._id_line)
        elif isinstance(self._watcher, StreamWatcher):
            client.write(errors.event(refusal, self._api), True)
        else:
            client.close()  # Half a JSON body must not pass for a whole one.

    # What the server's connection reports

    def on_data(self, reply: Connection, data: bytes, done: bool) -> None:
        watcher = self._watcher
        if watcher is None:
            self._begin_reply(reply, data, done)
            return
        if self._editor:
            data = self._editor.feed(data, done)
        self._watch(watcher, reply, data, done)
        self._client.write(data, done)

    def on_failure(self, failure: Failure) -> None:
        self._upstream, leg = None, self._flight.leg
        assert leg is not None
        if failure is Failure.REFUSED:
            self._proxy.runtime.fleet.eject(leg.endpoint, failure.value, cache_lost=True)
        status, code = (
            (504, "backend_timeout") if failure is Failure.SILENT else (502, "backend_failed")
        )
        refusal = Refusal(status, code, f"The model server {failure.value}.")
        self._flight.fail(Outcome.BROKEN if failure.sent else Outcome.UNSENT, refusal, monotonic())

    def _send_decode(self, leg: Leg, lines: bytes, data: bytes | bytearray) -> None:
        runtime, incoming = self._proxy.runtime, self._incoming
        origin = runtime.origins.get(leg.endpoint)
        if origin is None:  # It left while its helpers worked.
            asyncio.get_running_loop().call_soon(self._fail_if_open, leg)
            return
        if runtime.dispatcher.handoff.delegated:
            lines += headers.lines(headers.for_sidecar(leg))
            if leg.cycle.primary_port:
                origin = runtime.servers.origin_on_port(leg.endpoint, leg.cycle.primary_port)
        lines = b"%b%bcontent-length: %d\r\n" % (
            headers.forwarded(incoming.headers),
            lines,
            len(data),
        )
        self._silent_for = 0.0
        self._upstream = origin.send(incoming.method, incoming.target, lines, data, self)

    def _fail_if_open(self, leg: Leg) -> None:
        if leg.outcome is None:
            self.on_failure(Failure.UNREACHABLE)

    def _begin_reply(self, reply: Connection, data: bytes, done: bool) -> None:
        """The head waited for this first data, so that until now a retry was still possible."""
        added = self._flight.respond(reply.status, monotonic())
        if added is None:
            if not done:
                reply.abandon()
            return
        leg = self._flight.leg
        assert leg is not None
        self._incoming.release(self._proxy.budget)
        by_name = dict(reply.headers)
        streamed = by_name.get(b"content-type", b"").startswith(b"text/event-stream")
        leg.progress = self._watcher = watcher = StreamWatcher() if streamed else BodyWatcher()
        if self._proxy.settings.name_endpoint:
            added["x-warmroute-endpoint"] = leg.endpoint.name
        lines = headers.relayed(reply.headers, by_name.get(b"connection", b"")) + self._id_line
        if added:
            lines += headers.lines(added)
        request, cached = self._flight.request, None
        if self._helpers:
            cached = self._helpers.cached_tokens
        if cached is not None or request.client_model:
            self._editor = Editor(cached, request.model, request.client_model)
            data = self._editor.feed(data, done)
        length = len(data) if done else None
        if not (done or streamed or self._editor) and b"content-length" in by_name:
            length = int(by_name[b"content-length"])
        self._watch(watcher, reply, data, done)
        self._client.start_reply(reply.status, lines, length, data, done)

    def _watch(
        self, watcher: StreamWatcher | BodyWatcher, reply: Connection, data: bytes, done: bool
    ) -> None:
        self._relayed += len(data)
        had_text = watcher.has_text
        watcher.feed(data)
        if watcher.has_text is not had_text:
            self._flight.first_token(monotonic())
        if done:
            self._upstream = None
            self._flight.finish(reply.status, monotonic(), watcher.usage)
            self._end(str(reply.status) if reply.status >= 400 else "")

    def _hang_up(self) -> None:
        if self._upstream:
            self._upstream.abandon()
            self._upstream = None

    def _end(self, error: str) -> None:
        if self._tokenizing:
            self._tokenizing.cancel()
            self._tokenizing = None
        self._incoming.release(self._proxy.budget)
        self._proxy.runtime.journal.ended(self._flight, error)
        self._stats.ended(self._flight.leg, self._began_at, self._relayed, error)
