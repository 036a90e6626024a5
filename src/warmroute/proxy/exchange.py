"""The proxy's side of one request: sends its legs to servers, and the reply to the client."""

import asyncio
from time import monotonic

from warmroute.backends.pools import Pools
from warmroute.config.settings import Settings
from warmroute.core import Cycle, Leg, Outcome, Refusal
from warmroute.front.relay import Relay
from warmroute.net.client import Connection, Failure
from warmroute.proxy.connection import ClientConnection
from warmroute.proxy.reader import Incoming
from warmroute.proxy.split import SplitAttempt
from warmroute.wire import errors, headers
from warmroute.wire.body import Body
from warmroute.wire.connectors import CONNECTORS


class Exchange:
    __slots__ = (
        "_client",
        "_cycle",
        "_id_line",
        "_incoming",
        "_pools",
        "_relay",
        "_relayed_at_tick",
        "_settings",
        "_silent_for",
        "_split",
        "_upstream",
    )

    def __init__(
        self,
        relay: Relay,
        client: ClientConnection,
        incoming: Incoming,
        pools: Pools,
        settings: Settings,
    ) -> None:
        self._relay = relay
        self._client = client
        self._incoming = incoming
        self._pools = pools
        self._settings = settings
        self._id_line = b"x-request-id: %b\r\n" % relay.flight.request.id.encode("latin-1")
        self._upstream: Connection | None = None
        # Of the latest attempt.
        self._cycle: Cycle | None = None
        self._split: SplitAttempt | None = None
        self._relayed_at_tick = 0
        self._silent_for = 0.0

    # What the client's connection reports

    def cancel(self) -> None:
        self._relay.cancel()

    def abort(self, refusal: Refusal) -> None:
        self._relay.abort(refusal)

    def pause(self, paused: bool) -> None:
        if self._upstream:
            self._upstream.pause(paused)

    def tick(self, seconds: float) -> None:
        if self._split:
            self._split.give_up_on_hung_servers()
        leg, relayed = self._relay.flight.leg, self._relay.relayed_bytes
        if relayed != self._relayed_at_tick or self._upstream is None or leg is None:
            self._relayed_at_tick, self._silent_for = relayed, 0.0
            return
        self._silent_for += seconds
        settings = self._settings
        # A long wait is normal, unless the server has stopped answering health checks too.
        hung = leg.endpoint.trouble == Failure.SILENT.value
        if self._silent_for >= (settings.health_timeout if hung else settings.response_timeout):
            self._hang_up()
            self.on_failure(Failure.SILENT)

    # What the relay asks for

    def send(self, leg: Leg) -> None:
        cycle = leg.cycle
        if cycle is not self._cycle:
            self._cycle, self._split = cycle, None
            if (cycle.prefill or cycle.encoders) and not self._has_sidecars:
                self._split = SplitAttempt(
                    self._relay, self._incoming, self._pools, self._settings, cycle.rng
                )
        split = self._split
        if split is None:
            self._send_decode(leg, self._id_line, self._relay.body.data)
        elif leg.stage == "decode":
            split.when_ready(
                leg, lambda: self._send_decode(leg, split.id_line, split.decode_body())
            )
        else:
            split.start(leg)

    def drop(self, leg: Leg) -> bool:
        if self._split:
            self._split.drop(leg)
        if leg.stage != "decode":
            return True
        connected = bool(self._upstream and self._upstream.transport)
        self._hang_up()
        return connected

    def refuse(self, refusal: Refusal) -> None:
        relay, client = self._relay, self._client
        if not relay.status:
            client.refuse(refusal, relay.api, self._id_line)
        elif relay.streamed:
            client.write(errors.event(refusal, relay.api), True)
        else:
            client.close()  # Half a JSON body must not pass for a whole one.

    # What the server's connection reports

    def on_data(self, reply: Connection, data: bytes, done: bool) -> None:
        if done:
            self._upstream = None
        if self._relay.status:
            self._client.write(self._relay.feed(data, done), done)
        else:
            self._begin_reply(reply, data, done)

    def on_failure(self, failure: Failure) -> None:
        self._upstream, flight = None, self._relay.flight
        self._pools.report(flight.sent_leg.endpoint, failure)
        status, code = (
            (504, "backend_timeout") if failure is Failure.SILENT else (502, "backend_failed")
        )
        refusal = Refusal(status, code, f"The model server {failure.value}.")
        flight.fail(Outcome.BROKEN if failure.sent else Outcome.UNSENT, refusal, monotonic())

    @property
    def _has_sidecars(self) -> bool:
        return CONNECTORS[self._settings.connector].handoff.delegated

    def _send_decode(self, leg: Leg, lines: bytes, data: Body) -> None:
        incoming, cycle = self._incoming, leg.cycle
        origin = self._pools.origins.get(leg.endpoint)
        if origin is None:  # It left while its helpers worked.
            asyncio.get_running_loop().call_soon(self._fail_if_open, leg)
            return
        if (cycle.prefill or cycle.encoders or cycle.primary_port) and self._has_sidecars:
            lines += headers.lines(headers.for_sidecar(leg))
            if cycle.primary_port:
                origin = self._pools.origin_on_port(leg.endpoint, cycle.primary_port)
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
        relay, by_name = self._relay, dict(reply.headers)
        cached_tokens = self._split.cached_tokens if self._split else None
        added = relay.begin_reply(reply.status, by_name.get(b"content-type", b""), cached_tokens)
        if added is None:
            if not done:
                reply.abandon()
            return
        lines = headers.relayed(reply.headers, by_name.get(b"connection", b"")) + self._id_line
        if added:
            lines += headers.lines(added)
        data = relay.feed(data, done)
        length = len(data) if done else None
        if not (done or relay.streamed or relay.edits) and b"content-length" in by_name:
            length = int(by_name[b"content-length"])
        self._client.start_reply(reply.status, lines, length, data, done)

    def _hang_up(self) -> None:
        if self._upstream:
            self._upstream.abandon()
            self._upstream = None
