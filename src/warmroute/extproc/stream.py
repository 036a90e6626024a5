"""One request's ext_proc stream: pick for Envoy, then watch the reply go by."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from time import monotonic
from typing import TYPE_CHECKING

from warmroute.core import Leg, Refusal
from warmroute.core.flight import Flight
from warmroute.extproc import messages
from warmroute.extproc.calls import Call, Gone
from warmroute.extproc.messages import Message
from warmroute.observe.metrics import ModelStats
from warmroute.wire import errors, headers
from warmroute.wire.body import Body
from warmroute.wire.replies import BodyWatcher, StreamWatcher
from warmroute.wire.reply_edits import Editor

if TYPE_CHECKING:
    from warmroute.extproc.server import Picker

# Without accept-encoding the reply comes uncompressed, so its usage can be read.
_REMOVED = headers.ROUTING | headers.CONSUMED | {b"accept-encoding"}


class Stream:
    def __init__(self, picker: Picker, call: Call) -> None:
        self._picker, self._call = picker, call
        self._api = self._error = ""
        self._sees_reply_body = True
        self._subset: frozenset[str] | None = None
        self._has_trailers = False
        self._charged = self._relayed = self._status = 0
        self._began_at = 0.0
        self._flight: Flight | None = None
        self._stats: ModelStats | None = None
        self._verdict: Leg | Refusal | None = None
        self._tokenizing: asyncio.Task[None] | None = None

    async def run(self) -> None:
        try:
            if await self._route():
                await self._watch_reply()
        except Refusal as refusal:
            self._error, put = refusal.code, errors.headers(refusal)
            if self._flight:
                put["x-request-id"] = self._flight.request.id
            body = errors.body(refusal, self._api)
            await self._write(messages.immediate(refusal.status, body, headers.safe(put)))
        finally:
            self._end()

    # What the core asks of a front end

    def send(self, leg: Leg) -> None:
        self._picker.runtime.telemetry.decided(leg.cycle, monotonic())
        self._decide(leg)

    def drop(self, leg: Leg) -> bool:
        return not self._charged

    def refuse(self, refusal: Refusal) -> None:
        self._decide(refusal)

    def _decide(self, verdict: Leg | Refusal) -> None:
        self._verdict = verdict
        self._call.wake()

    # The request

    async def _route(self) -> bool:
        """False if the router has answered by itself."""
        picker, first = self._picker, await self._read()
        self._check_modes(first)
        given = messages.headers_of(first.request_headers)
        method, path = given.get(b":method", b"POST"), given.get(b":path", b"/")
        route, target = picker.intake.find_route(path)
        if picker.intake.keys:
            picker.intake.check_key(target, given)
        if route is None:
            await self._write(messages.immediate(200, picker.intake.answer(method, target), {}))
            return False
        self._api, self._subset = route.api, messages.subset_of(first)
        has_body = not first.request_headers.end_of_stream
        data = await self._read_body() if has_body else b""
        self._began_at = monotonic()
        request, data = picker.intake.read(route, method, given, data)
        request.subset = self._subset if picker.obeys_subsets else None
        # Without its body, a reply says no more than one that is not streamed.
        request.stream = request.stream and self._sees_reply_body
        self._flight = Flight(picker.runtime.dispatcher, request, self)
        self._stats = picker.runtime.telemetry.model(request.model, request.client_model)
        self._stats.began(request.size)
        self._tokenizing = picker.intake.start(self._flight, route.api, data, self._began_at)
        leg = await self._pick()
        put = headers.safe(headers.for_sidecar(leg) | {"x-request-id": request.id})
        if has_body:
            put["content-length"] = b"%d" % len(data)
        remove = _REMOVED & given.keys()
        if picker.intake.keys:
            remove |= {b"authorization", b"x-api-key"}
            if b"authorization" in given:
                put["authorization"] = given[b"authorization"]
        if target != path:
            put[":path"] = target
        await self._write(messages.routed(_destination(leg), put, remove))
        for piece in (
            messages.pieces("request_body", data, not self._has_trailers) if has_body else ()
        ):
            await self._write(piece)
        if self._has_trailers:
            await self._write(messages.trailers("request_trailers"))
        self._release()
        return True

    def _check_modes(self, first: Message) -> None:
        """Older Envoys do not say, and must have been set up right."""
        modes, duplex = first.protocol_config, messages.FULL_DUPLEX_STREAMED
        if first.HasField("protocol_config"):
            self._sees_reply_body = modes.response_body_mode != messages.NONE
            if modes.request_body_mode != duplex or modes.response_body_mode not in (
                duplex,
                messages.NONE,
            ):
                message = "Envoy's body modes must be FULL_DUPLEX_STREAMED, or NONE for replies."
                raise Refusal(500, "wrong_processing_mode", message)
        if not first.HasField("request_headers"):
            raise Refusal(500, "wrong_processing_mode", "Envoy must send the request's headers.")

    async def _read_body(self) -> Body:
        picker, parts = self._picker, []
        limit = picker.runtime.settings.max_body_bytes
        while True:
            message = await self._read()
            if (subset := messages.subset_of(message)) is not None:
                self._subset = subset
            self._has_trailers = message.HasField("request_trailers")
            parts.append(part := message.request_body.body)
            self._charged += len(part)
            picker.budget.free -= len(part)
            if self._charged > limit:
                raise errors.body_too_large(limit)
            if picker.budget.free < 0:
                raise errors.buffer_full()
            if self._has_trailers or message.request_body.end_of_stream:
                return b"".join(parts)

    async def _pick(self) -> Leg:
        # Envoy has nothing to say before the pick, unless it has given up on the request.
        while self._verdict is None and not self._call.readable:
            await self._call.change()
        if isinstance(self._verdict, Leg):
            return self._verdict
        raise self._verdict or Gone

    # The reply

    async def _watch_reply(self) -> None:
        flight = self._flight
        assert flight is not None
        message = await self._read()
        given, request = messages.headers_of(message.response_headers), flight.request
        status = given.get(b":status", b"200")
        self._status = int(status) if status.isdigit() else 502
        if served := messages.served_by(message):
            flight.served_by(served, monotonic())
        added, leg = flight.respond(self._status, monotonic()) or {}, flight.leg
        assert leg is not None
        streamed = given.get(b"content-type", b"").startswith(b"text/event-stream")
        leg.progress = watcher = StreamWatcher() if streamed else BodyWatcher()
        if self._picker.runtime.settings.name_endpoint:
            added["x-warmroute-endpoint"] = leg.endpoint.name
        edits = request.client_model and self._sees_reply_body
        editor = Editor(None, request.model, request.client_model) if edits else None
        put = headers.safe(added | {"x-request-id": request.id})
        await self._write(messages.reply_headers(put, [b"content-length"] if editor else ()))
        done = message.response_headers.end_of_stream
        while not done:
            message = await self._read()
            chunk, at_trailers = message.response_body, message.HasField("response_trailers")
            data, done = chunk.body, chunk.end_of_stream or at_trailers
            if editor:
                data = editor.feed(data, done)
            had_text = watcher.has_text
            watcher.feed(data)
            self._relayed += len(data)
            if watcher.has_text is not had_text:
                flight.first_token(monotonic())
            if done:  # Before the client hears, so that its next request finds this one gone.
                flight.finish(self._status, monotonic(), watcher.usage)
            if data or not at_trailers:
                for piece in messages.pieces("response_body", data, done and not at_trailers):
                    await self._write(piece)
            if at_trailers:
                await self._write(messages.trailers("response_trailers"))
        if not flight.over:
            flight.finish(self._status, monotonic())

    async def _read(self) -> Message:
        return messages.parse(await self._call.read())

    def _write(self, message: Message) -> Awaitable[None]:
        return self._call.write(message.SerializeToString())

    def _release(self) -> None:
        self._picker.budget.free += self._charged
        self._charged = 0

    def _end(self) -> None:
        if self._tokenizing:
            self._tokenizing.cancel()
        flight, self._flight, self._verdict = self._flight, None, None
        if flight and not flight.over:
            if self._status and not self._sees_reply_body:
                flight.finish(self._status, monotonic())
            else:
                flight.cancel(monotonic())
                self._error = "client_closed"
        self._release()
        if flight and self._stats:
            error = self._error or (str(self._status) if self._status >= 400 else "")
            self._picker.runtime.journal.ended(flight, error)
            self._stats.ended(flight.leg, self._began_at, self._relayed, error)


def _destination(leg: Leg) -> str:
    """With the fallbacks, if the picker gave any. A sidecar's one port serves all its ranks."""
    cycle = leg.cycle
    if cycle.primary_port:
        return f"{leg.endpoint.host}:{cycle.primary_port}"
    return ",".join(endpoint.address for endpoint in cycle.results[leg.profile].picks)
