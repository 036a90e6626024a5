"""The proxy's side of one request: sends its legs to servers, and the reply to the client."""

import asyncio
import logging
from functools import partial
from time import monotonic

from warmroute.backends.connections import Connections
from warmroute.config.settings import Settings
from warmroute.core import Cycle, Leg, Refusal
from warmroute.core.api.faults import Fault
from warmroute.front.giving_way import GivingWay
from warmroute.front.keep_alive import KeepAliveTimer
from warmroute.front.kept_streams import MemoryBudget
from warmroute.front.response import BUFFERING, DONE, RESUMING, STREAMING, Response
from warmroute.front.resume import AskServer, Resumption
from warmroute.front.routed import RoutedRequest
from warmroute.net.client import Connection, Failure, FetchError
from warmroute.proxy import batched_events, counting
from warmroute.proxy.batched_events import BatchedEvents
from warmroute.proxy.connection import ClientConnection
from warmroute.proxy.plain_relay import PlainRelay
from warmroute.proxy.read_coalescer import ReadCoalescer
from warmroute.proxy.reader import Incoming
from warmroute.proxy.split import SplitAttempt
from warmroute.wire import errors, headers, keep_alives, ranks, sse, verdicts
from warmroute.wire.apis import INVOCATIONS
from warmroute.wire.body import Body
from warmroute.wire.connectors import CONNECTORS
from warmroute.wire.continuation import Next
from warmroute.wire.transcript import CannotContinue

log = logging.getLogger(__name__)


class Exchange:
    __slots__ = (
        "_batches",
        "_client",
        "_coalescer",
        "_connections",
        "_cycle",
        "_giving_way",
        "_head_sent",
        "_heard_at_tick",
        "_id_line",
        "_incoming",
        "_is_sidecar",
        "_keep_alive_timer",
        "_keeping_alive",
        "_paused",
        "_planning",
        "_refused",
        "_replay_memory",
        "_response",
        "_routed",
        "_settings",
        "_silent_for",
        "_split",
        "_unplanned",
        "_upstream",
    )

    holds_connection = True

    def __init__(
        self,
        client: ClientConnection,
        incoming: Incoming,
        connections: Connections,
        settings: Settings,
        replay_memory: MemoryBudget | None,
        coalescer: ReadCoalescer | None,
        is_sidecar: bool,
    ) -> None:
        self._client = client
        self._incoming = incoming
        self._connections = connections
        self._settings = settings
        self._replay_memory = replay_memory
        self._coalescer = coalescer
        # Set if the latest attempt has asked its engine for several tokens in each event.
        self._batches: BatchedEvents | None = None
        self._is_sidecar = is_sidecar
        self._keep_alive_timer: KeepAliveTimer | None = None
        self._giving_way: GivingWay | None = None
        self._upstream: Connection | None = None
        # Of the latest attempt.
        self._cycle: Cycle | None = None
        self._split: SplitAttempt | None = None
        self._head_sent = self._keeping_alive = False
        self._paused = self._refused = False
        # After a cut, the legs wait here while the continuation's body is worked out.
        self._planning: asyncio.Task[None] | None = None
        self._unplanned: tuple[Leg, ...] = ()
        self._heard_at_tick = 0
        self._silent_for = 0.0

    def attach(self, routed: RoutedRequest) -> None:
        self._routed, self._response = routed, Response(routed, self._replay_memory)
        named = errors.id_headers(routed.request.id, routed.api).items()
        self._id_line = "".join([f"{name}: {value}\r\n" for name, value in named]).encode("latin-1")
        self._client.exchange = self

    # What the client's connection reports

    def cancel(self) -> None:
        self._response.cancel()
        self._hang_up()

    def abort(self, refusal: Refusal) -> None:
        self._routed.abort(refusal)

    def pause(self, paused: bool) -> None:
        self._paused = paused
        if self._upstream:
            self._routed.leg.paused = paused
            self._upstream.pause(paused)

    def tick(self, seconds: float) -> None:
        if interval := self._settings.keep_alive_interval:
            timer = self._keep_alive_timer = self._keep_alive_timer or KeepAliveTimer(
                self._response, interval, self._routed.request.arrived_at
            )
            if timer.is_due(seconds):
                self._keep_alive()
        self._time_silence(seconds)

    def _time_silence(self, seconds: float) -> None:
        """The bound on a server's silence. `core.health` ends most of them far sooner."""
        response = self._response
        # A keep-alive comment is no progress.
        heard = self._routed.leg.progress.events if response.streamed else response.relayed_bytes
        if heard != self._heard_at_tick or self._upstream is None:
            self._heard_at_tick, self._silent_for = heard, 0.0
            return
        self._silent_for += seconds
        if self._silent_for >= self._settings.response_timeout:
            self._hang_up()
            self.on_failure(Failure.SILENT)

    # What the lifecycle asks for

    def send(self, leg: Leg) -> None:
        cycle, response = leg.cycle, self._response
        if cycle is not self._cycle:
            self._cycle, self._split = cycle, None
            response.begin_attempt(leg)
            if cycle.request.is_background and not (self._giving_way or self._is_sidecar):
                self._giving_way = GivingWay(self._routed, response)
        if response.state is RESUMING and (rest := response.resumption) and not rest.is_planned:
            self._unplanned += (leg,)
            self._planning = self._planning or asyncio.create_task(self._plan(rest))
            return
        if (cycle.prefill or cycle.encoders) and not (self._split or self._has_sidecars):
            self._split = SplitAttempt(
                self._routed, self._incoming, self._connections, self._settings, cycle.rng
            )
        split = self._split
        if split is None:
            self._send_decode(leg, self._id_line)
        elif leg.stage == "decode":
            split.when_ready(
                leg, lambda: self._send_decode(leg, split.id_line, split.decode_body())
            )
        else:
            split.start(leg)

    def drop(self, leg: Leg) -> bool:
        if self._planning:
            self._planning.cancel()
            self._planning, self._unplanned = None, ()
        if self._split:
            self._split.drop(leg)
        if leg.stage != "decode":
            return True
        connected = bool(self._upstream and self._upstream.transport)
        self._hang_up()
        return connected

    def refuse(self, refusal: Refusal) -> None:
        response, client, self._refused = self._response, self._client, True
        refusal = response.refused(refusal)
        error = response.last_error if refusal.code.startswith("backend_") else None
        if self._head_sent and not (response.streamed or self._keeping_alive):
            client.close()  # Half a JSON body must not pass for a whole one.
        elif self._head_sent and error and not response.streamed:
            client.write(
                error.data if error.streamed else self._as_event(error.status, error.data), True
            )
        elif self._head_sent:
            client.write(response.held_back + response.error_event(refusal), True)
        elif error:
            kind = b"content-type: %b\r\n" % error.content_type if error.content_type else b""
            size = len(error.data)
            client.start_reply(error.status, kind + self._id_line, size, error.data, True)
        else:
            client.refuse(refusal, self._routed.api, self._id_line)

    # What the server's connection reports

    def on_data(self, reply: Connection, data: bytes, done: bool) -> None:
        response = self._response
        if done:
            self._upstream = None
        if not done and response.took_plain(data):
            client = self._client
            client.write_more(data)
            if client.chunked:
                response.defer(PlainRelay(reply, client, self._connections.outbox, self._coalescer))
        elif response.state is not STREAMING:
            self._open_reply(reply, data, done)
            return
        else:
            self._pass_on(*response.feed(data, done))
            if self._batches:
                self._batches.judge(monotonic())
            if self._coalescer and verdicts.has_finished(data):
                self._coalescer = None  # The last events follow at once.
            if self._upstream is not reply or not response.is_mid_answer:
                return
        if self._coalescer:
            self._coalescer.add(reply, len(data))

    def on_failure(self, failure: Failure) -> None:
        self._upstream = None
        self._connections.report(self._routed.leg.endpoint, failure)
        if (end := self._response.lost(failure)) is not None:
            self._client.write(end, True)

    def _pass_on(self, data: bytes, cut: Fault | None) -> None:
        if cut:
            self._client.write(data, False)
            self._hang_up()
            self.on_failure(cut)
        elif self._response.state is not DONE:
            self._client.write(data, False)
        elif not self._refused:
            self._hang_up()  # The router may have ended the stream before the server did.
            self._client.write(data, True)

    async def _plan(self, resumption: Resumption) -> None:
        """The server that is to write the rest of the answer counts its tokens first."""
        response = self._response
        step: Next | bytes | FetchError | CannotContinue
        try:
            step = await resumption.plan(self._asker())
        except (FetchError, CannotContinue) as error:
            step = error
        except Exception:
            log.exception("planning a continuation failed")
            step = CannotContinue("the router met an internal error")
        legs, self._planning, self._unplanned = self._unplanned, None, ()
        if isinstance(step, FetchError):
            self.on_failure(step.failure)
        elif isinstance(step, CannotContinue):
            response.give_up(step)
        elif isinstance(step, bytes):
            self._client.write(response.complete(step), True)
        else:
            self._routed.body.data = step.body
            for leg in legs:
                self.send(leg)

    def _asker(self) -> AskServer:
        lines = headers.forwarded(self._incoming.headers)
        return partial(counting.tokenize, self._connections, lines, self._settings.response_timeout)

    @property
    def _has_sidecars(self) -> bool:
        return CONNECTORS[self._settings.connector].handoff.delegated

    def _send_decode(self, leg: Leg, lines: bytes, data: Body = b"") -> None:
        """Without `data`, it sends the body that is held."""
        incoming, cycle, held = self._incoming, leg.cycle, self._routed.body
        origin = self._connections.origins.get(leg.endpoint)
        if origin is None:  # It left while its helpers worked.
            asyncio.get_running_loop().call_soon(self._fail_if_open, leg)
            return
        helped = cycle.prefill or cycle.encoders or cycle.kv_source
        if (helped or cycle.primary_port) and self._has_sidecars:
            lines += headers.lines(headers.for_sidecar(leg))
            if cycle.primary_port:
                origin = self._connections.origin_on_port(leg.endpoint, cycle.primary_port)
        if leg.endpoint.rank is not None:
            lines += headers.lines(ranks.header(leg))
            data = ranks.with_field(data or held.data, leg)
        if interval := self._settings.relay_interval:
            is_new = self._response.state is BUFFERING
            self._batches = batched_events.plan(leg, interval, monotonic()) if is_new else None
            data = self._batches.asked_for(data or held.data) if self._batches else data
        if self._is_sidecar and (rank := cycle.request.header(ranks.HEADER)).isdecimal():
            lines += headers.lines({ranks.HEADER: rank})  # The router's choice.
        if self._routed.api is INVOCATIONS:
            lines += headers.lines(self._routed.model_header(leg))
        pieces = (data,) if data else held.pieces()
        lines = b"%b%bcontent-length: %d\r\n" % (
            headers.forwarded(incoming.headers, leg.traceparent),
            lines,
            sum(map(len, pieces)),
        )
        self._silent_for = 0.0
        target = self._routed.naming.target or incoming.target
        may_repeat = not cycle.request.outlives_reply
        self._upstream = origin.send(incoming.method, target, lines, pieces, self, may_repeat)

    def _fail_if_open(self, leg: Leg) -> None:
        if leg.outcome is None:
            self.on_failure(Failure.UNREACHABLE)

    def _open_reply(self, reply: Connection, data: bytes, done: bool) -> None:
        """The head waits with the reply's opening, so that a retry is still possible."""
        response, by_name = self._response, dict(reply.headers)
        leg, content_type = self._routed.leg, by_name.get(b"content-type", b"")
        opening, added = response.buffer(reply.status, content_type, data, done), None
        if opening is not None:
            cached_tokens = self._split.cached_tokens if self._split else None
            added = response.begin(reply.status, content_type, cached_tokens)
        if opening is None or added is None:
            if leg.outcome is not None and not done:  # The request has moved on, or ended.
                reply.abandon()
            return
        if self._giving_way and not done:
            self._giving_way.reply_began(self._asker())
        if self._coalescer:
            self._choose_relay(leg, opening, done)
        if done and not (self._head_sent or response.streamed):
            # By then `reply` may be carrying another request.
            lines = self._head_lines(reply, by_name, headers.lines(added) if added else b"")
            finish = partial(self._send_whole, reply.status, lines, opening)
            self._connections.outbox.turn.finishing.add(finish, self._client.transport.abort)
            return
        if self._head_sent and not response.streamed:
            self._hang_up()
            self._client.write(self._as_event(reply.status, response.feed(opening, True)[0]), True)
            return
        data, cut = response.feed(opening, done)
        if self._head_sent:
            self.pause(self._paused)
            self._pass_on(data, cut)
            return
        if cut:
            self._send_head(reply, by_name, headers.lines(added), None, b"", False)
            self._pass_on(data, cut)
            return
        length = len(data) if done else None
        if not (done or response.streamed or response.edits) and b"content-length" in by_name:
            length = int(by_name[b"content-length"])
        self._send_head(reply, by_name, headers.lines(added) if added else b"", length, data, done)

    def _choose_relay(self, leg: Leg, opening: bytes, done: bool) -> None:
        """Tokens that have waited in the engine must not wait here too."""
        batched_events.note_opening(leg, opening)
        if self._batches and self._batches.follow(leg):
            self._coalescer = None
            return
        self._batches = None
        if not done:
            leg.read_interval = self._settings.relay_interval

    def _keep_alive(self) -> None:
        """The first may have to open the stream, and so settles its status."""
        response, routed, reply = self._response, self._routed, self._upstream
        # A sidecar's client is a router, which would take an event for the engine's progress.
        life = (
            keep_alives.COMMENT
            if self._is_sidecar
            else keep_alives.for_client(routed.api, self._incoming.headers)
        )
        if response.state is not BUFFERING:
            if response.is_between_events:
                self._client.write(life, False)
        elif self._head_sent:
            self._client.write(life, False)
        elif reply and _begins_stream(reply):
            self._open_stream(self._head_lines(reply, dict(reply.headers), b""), life)
        elif keep_alives.may_open_stream(routed.request) and not self._is_sidecar:
            self._open_stream(headers.lines(keep_alives.HEADERS) + self._id_line, life)

    def _open_stream(self, lines: bytes, life: bytes) -> None:
        self._head_sent = self._keeping_alive = True
        lines += headers.lines(self._response.early_headers())
        self._client.start_reply(200, lines, None, life, False)

    def _as_event(self, status: int, data: bytes) -> bytes:
        """A reply that is no stream, for a client whose stream a keep-alive has opened."""
        if status < 300:
            return sse.event(b" ".join(data.splitlines()))
        return self._response.error_event(errors.from_engine(status, data))

    def _send_head(
        self,
        reply: Connection,
        by_name: dict[bytes, bytes],
        added: bytes,
        length: int | None,
        data: bytes,
        done: bool,
    ) -> None:
        self._head_sent = True
        lines = self._head_lines(reply, by_name, added)
        self._client.start_reply(reply.status, lines, length, data, done)

    def _send_whole(self, status: int, lines: bytes, data: bytes) -> None:
        if self._response.state is not DONE:
            (data, _), self._head_sent = self._response.feed(data, True), True
            self._client.start_reply(status, lines, len(data), data, True)

    def _head_lines(self, reply: Connection, by_name: dict[bytes, bytes], added: bytes) -> bytes:
        lines = headers.relayed(reply.headers, by_name.get(b"connection", b""))
        return lines + self._id_line + added

    def _hang_up(self) -> None:
        if self._upstream:
            self._upstream.abandon()
            self._upstream = None


def _begins_stream(reply: Connection) -> bool:
    content_type = dict(reply.headers).get(b"content-type", b"")
    return reply.status == 200 and content_type.startswith(sse.CONTENT_TYPE)
