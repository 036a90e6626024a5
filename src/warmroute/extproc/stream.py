"""One request's ext_proc stream: pick for Envoy, then watch the reply go by."""

from collections.abc import Awaitable
from time import monotonic

from warmroute.core import Leg, Refusal
from warmroute.extproc import messages
from warmroute.extproc.grpc import Call, Gone
from warmroute.extproc.messages import Message
from warmroute.front.budget import HeldBody
from warmroute.front.intake import Intake
from warmroute.front.relay import Relay
from warmroute.wire import errors, headers
from warmroute.wire.apis import Api

# Without accept-encoding the reply comes uncompressed, so its usage can be read.
_REMOVED = headers.ROUTING | headers.CONSUMED | {b"accept-encoding"}


class Stream:
    def __init__(self, call: Call, intake: Intake, obeys_subsets: bool) -> None:
        self._call, self._intake, self._obeys_subsets = call, intake, obeys_subsets
        self._api: Api | None = None
        self._body = HeldBody(intake.budget)
        self._sees_reply_body = True
        self._subset: frozenset[str] | None = None
        self._has_trailers = self._handed_over = False
        self._relay: Relay | None = None
        self._verdict: Leg | Refusal | None = None

    async def run(self) -> None:
        try:
            if relay := await self._take_request():
                await self._watch_reply(relay)
        except Refusal as refusal:
            put = errors.headers(refusal)
            if self._relay:
                put["x-request-id"] = self._relay.flight.request.id
            body = errors.body(refusal, self._api)
            await self._write(messages.immediate(refusal.status, body, headers.safe(put)))
        finally:
            self._end()

    # What the relay asks for

    def send(self, leg: Leg) -> None:
        self._decide(leg)

    def drop(self, leg: Leg) -> bool:
        return self._handed_over

    def refuse(self, refusal: Refusal) -> None:
        self._decide(refusal)

    def _decide(self, verdict: Leg | Refusal) -> None:
        self._verdict = verdict
        self._call.wake()

    # The request

    async def _take_request(self) -> Relay | None:
        """Until Envoy has it back, with a destination. None if the router has answered it."""
        intake, first = self._intake, await self._read()
        self._check_modes(first)
        given = messages.headers_of(first.request_headers)
        method, path = given.get(b":method", b"POST"), given.get(b":path", b"/")
        api, target = intake.find_route(path)
        if intake.keys:
            intake.check_key(target, given)
        if api is None:
            await self._write(messages.immediate(200, intake.answer(method, target), {}))
            return None
        self._api, self._subset = api, messages.subset_of(first)
        has_body = not first.request_headers.end_of_stream
        if has_body:
            await self._read_body()
        self._relay = relay = intake.read(api, method, given, self._body)
        request = relay.flight.request
        request.subset = self._subset if self._obeys_subsets else None
        # Without its body, a reply says no more than one that is not streamed.
        request.stream = request.stream and self._sees_reply_body
        relay.flight.may_rescue = False  # Envoy holds the connection to the server.
        intake.start(relay, self)
        put = {":path": target} if target != path else {}
        await self._hand_over(relay, await self._pick(), given, put, has_body)
        return relay

    async def _hand_over(
        self,
        relay: Relay,
        leg: Leg,
        given: dict[bytes, bytes],
        put: dict[str, bytes],
        has_body: bool,
    ) -> None:
        data = self._body.data
        put |= headers.safe(headers.for_sidecar(leg) | {"x-request-id": leg.cycle.request.id})
        if has_body:
            put["content-length"] = b"%d" % len(data)
        remove = _REMOVED & given.keys()
        if self._intake.keys:
            remove |= {b"authorization", b"x-api-key"}
            if b"authorization" in given:
                put["authorization"] = given[b"authorization"]
        await self._write(messages.routed(_destination(relay, leg), put, remove))
        if has_body:
            for piece in messages.pieces("request_body", data, not self._has_trailers):
                await self._write(piece)
        if self._has_trailers:
            await self._write(messages.trailers("request_trailers"))
        self._handed_over = True
        self._body.release()  # Only Envoy can send it again.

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

    async def _read_body(self) -> None:
        while True:
            message = await self._read()
            if (subset := messages.subset_of(message)) is not None:
                self._subset = subset
            self._has_trailers = message.HasField("request_trailers")
            self._body.add(message.request_body.body)
            if self._has_trailers or message.request_body.end_of_stream:
                return

    async def _pick(self) -> Leg:
        # Envoy has nothing to say before the pick, unless it has given up on the request.
        while self._verdict is None and not self._call.readable:
            await self._call.change()
        if isinstance(self._verdict, Leg):
            return self._verdict
        raise self._verdict or Gone

    # The reply

    async def _watch_reply(self, relay: Relay) -> None:
        message = await self._read()
        given, flight = messages.headers_of(message.response_headers), relay.flight
        if served := messages.served_by(message):
            flight.served_by(served, monotonic())
        status, kind = given.get(b":status", b"200"), given.get(b"content-type", b"")
        if not self._sees_reply_body:  # Then nothing can be said about a stream's events.
            kind = b""
        added = relay.begin_reply(
            int(status) if status.isdigit() else 502, kind, edit=self._sees_reply_body
        )
        put = headers.safe((added or {}) | {"x-request-id": flight.request.id})
        await self._write(messages.reply_headers(put, [b"content-length"] if relay.edits else ()))
        if message.response_headers.end_of_stream:
            relay.judge_whole(b"", kind)
            relay.feed(b"", True)
        is_judged = relay.streamed
        while not flight.over:
            message = await self._read()
            chunk, at_trailers = message.response_body, message.HasField("response_trailers")
            done = chunk.end_of_stream or at_trailers
            if not is_judged and (chunk.body or done):
                is_judged = True
                relay.judge_whole(chunk.body, kind)
            data = relay.feed(chunk.body, done)
            if data or not at_trailers:
                for piece in messages.pieces("response_body", data, done and not at_trailers):
                    await self._write(piece)
            if at_trailers:
                await self._write(messages.trailers("response_trailers"))

    async def _read(self) -> Message:
        return messages.parse(await self._call.read())

    def _write(self, message: Message) -> Awaitable[None]:
        return self._call.write(message.SerializeToString())

    def _end(self) -> None:
        relay, self._relay, self._verdict = self._relay, None, None
        if relay and not relay.flight.over:
            if relay.status and not self._sees_reply_body:
                relay.feed(b"", True)  # The call's end is the only sign of the reply's.
            else:
                relay.cut_off()
        self._body.release()


def _destination(relay: Relay, leg: Leg) -> str:
    """With the fallbacks, if the picker gave any. A sidecar's one port serves all its ranks."""
    cycle = leg.cycle
    if cycle.primary_port:
        return f"{leg.endpoint.host}:{cycle.primary_port}"
    return ",".join(endpoint.address for endpoint in relay.destinations(leg))
