"""One request's ext_proc stream: pick for Envoy, then watch the reply go by."""

import asyncio
from collections.abc import Awaitable

from warmroute.core import Leg, Refusal, Request
from warmroute.core.api.faults import Fault
from warmroute.core.lifecycle.lifecycle import refusal_for
from warmroute.extproc import messages, paths, unedited
from warmroute.extproc.grpc import Call, Gone
from warmroute.extproc.messages import Message
from warmroute.front.budget import HeldBody
from warmroute.front.first_chunk import MAX_KEPT_BYTES
from warmroute.front.handler import RequestHandler
from warmroute.front.keep_alive import KeepAliveTimer
from warmroute.front.keys import NO_TEAM
from warmroute.front.response import DONE, Response
from warmroute.front.routed import RoutedRequest
from warmroute.wire import errors, headers, keep_alives, ranks
from warmroute.wire.apis import INVOCATIONS, PREFLIGHT, UNKNOWN, Api

# Without accept-encoding the reply comes uncompressed, so its usage can be read.
_REMOVED = headers.CONSUMED | {b"accept-encoding"}
# For a request whose end no gateway will report: guesses for a mid-sized model on one GPU.
UNSEEN_SECONDS_PER_BYTE = 25e-6
UNSEEN_SECONDS_PER_TOKEN = 0.025
UNSEEN_OUTPUT_TOKENS = 256


class Stream:
    holds_connection = False

    # From `attach` on.
    _routed: RoutedRequest
    _response: Response

    def __init__(self, call: Call, handler: RequestHandler, obeys_subsets: bool) -> None:
        self._call, self._handler, self._obeys_subsets = call, handler, obeys_subsets
        self._api: Api | None = None
        self._team = NO_TEAM
        # The request's headers as they came.
        self._given: dict[bytes, bytes] = {}
        self._body = HeldBody(handler.budget)
        self._sees_reply_body = True
        # Whether the gateway has said that it sends a reply's body before its headers are answered.
        self._sends_reply_unasked = False
        self._subset: frozenset[str] | None = None
        self._has_trailers = self._is_attached = self._handed_over = False
        # A gateway that sends no path, as NGINX Gateway Fabric does, takes only the destination.
        self._only_picks = False
        self._verdict: Leg | Refusal | None = None
        self._keep_alive_timer: KeepAliveTimer | None = None

    async def run(self) -> None:
        try:
            if await self._take_request() and not self._only_picks:
                await self._watch_reply()
        except Refusal as refusal:
            if self._is_attached:
                request_id = self._routed.request.id
            else:
                path = self._given.get(b":path", b"")
                request_id = self._handler.refusals.add(refusal, path, self._given, self._team.name)
            put = errors.headers(refusal) | errors.id_headers(request_id, self._api)
            body = errors.body(refusal, self._api)
            await self._write(messages.immediate(refusal.status, body, headers.safe(put)))
        finally:
            self._end()

    def attach(self, routed: RoutedRequest) -> None:
        self._routed, self._response, self._is_attached = routed, Response(routed), True
        request = routed.request
        request.subset = self._subset if self._obeys_subsets else None
        request.may_name_rank = not self._only_picks
        # Without its body, a reply says no more than one that is not streamed.
        request.stream = request.stream and self._sees_reply_body

    def keep_alive(self, interval: float, tick_seconds: float) -> None:
        """Envoy takes a piece of a reply from us only once it has sent us one of the server's."""
        if not (self._is_attached and self._response.relayed_bytes):
            return
        routed, response = self._routed, self._response
        timer = self._keep_alive_timer = self._keep_alive_timer or KeepAliveTimer(
            response, interval, routed.request.arrived_at
        )
        if timer.is_due(tick_seconds) and response.is_between_events:
            life = keep_alives.for_client(routed.api, self._given)
            (piece,) = messages.pieces("response_body", life, False)
            self._call.write_if_idle(piece.SerializeToString())

    # What the lifecycle asks for

    def send(self, leg: Leg) -> None:
        self._response.begin_attempt(leg)
        self._decide(leg)

    def drop(self, leg: Leg) -> bool:
        return self._handed_over

    def refuse(self, refusal: Refusal) -> None:
        self._decide(self._response.refused(refusal))

    def _decide(self, verdict: Leg | Refusal) -> None:
        self._verdict = verdict
        self._call.wake()

    # The request

    async def _take_request(self) -> bool:
        """Until Envoy has it back, with a destination. False if there is nothing to route."""
        handler, first = self._handler, await self._read()
        if first.HasField("response_headers"):
            await self._pass_local_reply(first)
            return False
        self._check_modes(first)
        self._given = messages.headers_of(first.request_headers)
        headers.refuse_websocket(self._given)
        given = dict(self._given)  # The handler edits these.
        method, path = given.get(b":method", b"POST"), given.get(b":path", b"")
        self._subset, self._only_picks = messages.subset_of(first), not path
        has_body = not first.request_headers.end_of_stream
        if self._only_picks:
            await self._take_pathless(given, has_body)
            return True
        prefix, target = paths.split_prefix(path, self._is_open)
        api, target = handler.find_route(target)
        if method == b"OPTIONS":
            api, target = handler.preflight(api, target, given)
        if handler.keys and api is not PREFLIGHT:
            self._team = handler.check_key(target, given)
        if api is None:
            await self._write(
                messages.immediate(200, handler.answer(method, target, given, self._team), {})
            )
            return False
        self._api = api
        if has_body:
            await self._read_body()
        handler.handle(api, method, target, given, self._body, self._team, self)
        target = self._routed.naming.target or target
        put = {":path": prefix + target} if prefix + target != path else {}
        await self._hand_over(await self._pick(), given, put, has_body)
        return True

    async def _take_pathless(self, given: dict[bytes, bytes], has_body: bool) -> None:
        handler = self._handler
        if handler.keys:
            self._team = handler.check_key(b"", given)
        if has_body:
            await self._read_body()
        target = paths.guess(given, self._body.data, self._is_open) if self._body.data else b""
        self._api = api = handler.find_route(target)[0] or UNKNOWN
        self._sees_reply_body = False
        unedited.check(self._team, given, self._body.data)
        handler.handle(api, b"POST", target, given, self._body, self._team, self)
        await self._hand_over(await self._pick(), given, {}, has_body)

    def _is_open(self, target: bytes) -> bool:
        return self._handler.find_route(target)[0] is not None or self._handler.answers(target)

    async def _hand_over(
        self, leg: Leg, given: dict[bytes, bytes], put: dict[str, bytes], has_body: bool
    ) -> None:
        data = ranks.with_field(self._body.data, leg)
        put |= headers.safe(ranks.header(leg))
        put |= headers.safe(headers.for_sidecar(leg) | {"x-request-id": leg.cycle.request.id})
        if self._routed.api is INVOCATIONS:
            put |= headers.safe(self._routed.model_header(leg))
        if leg.traceparent:
            put["traceparent"] = leg.traceparent.encode()
        if has_body:
            put["content-length"] = b"%d" % len(data)
        came = self._given
        put |= {name.decode(): value for name, value in given.items() if came.get(name) != value}
        remove = (_REMOVED & came.keys()) | headers.reserved(came) | (came.keys() - given.keys())
        if self._handler.keys:
            remove |= {b"authorization", b"x-api-key"}
            if b"authorization" in given:
                put["authorization"] = given[b"authorization"]
        await self._write(messages.routed(_destination(self._routed, leg), put, remove))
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
            self._sends_reply_unasked = modes.response_body_mode == duplex
            if modes.request_body_mode != duplex or modes.response_body_mode not in (
                duplex,
                messages.NONE,
            ):
                message = "Envoy's body modes must be FULL_DUPLEX_STREAMED, or NONE for replies."
                raise Refusal(500, "wrong_processing_mode", message)
        if not first.HasField("request_headers"):
            raise Refusal(500, "wrong_processing_mode", "Envoy must send the request's headers.")

    async def _read_body(self) -> None:
        self._body.team = self._team.name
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
        # A gateway that only picks has said all that it will, and gives up by a reset.
        call = self._call
        while self._verdict is None and not (call.closed if self._only_picks else call.readable):
            await call.change()
        if isinstance(self._verdict, Leg):
            return self._verdict
        raise self._verdict or Gone

    # The reply

    async def _watch_reply(self) -> None:
        message = await self._read()
        given, response = messages.headers_of(message.response_headers), self._response
        if served := messages.served_by(message):
            self._routed.served_by(served)
        status, kind = given.get(b":status", b"200"), given.get(b"content-type", b"")
        if not self._sees_reply_body:  # Then nothing can be said about a stream's events.
            kind = b""
        added = response.begin(
            int(status) if status.isdigit() else 502, kind, edit=self._sees_reply_body
        )
        if isinstance(self._verdict, Refusal):  # The router's own answer replaces the server's.
            raise self._verdict
        put = headers.safe(
            (added or {}) | errors.id_headers(self._routed.request.id, self._routed.api)
        )
        is_empty = message.response_headers.end_of_stream
        opening: list[Message] = []
        is_judged = not response.judges_whole(kind)
        if not is_judged and self._sends_reply_unasked:
            opening = [] if is_empty else await self._read_opening()
            data = b"".join(each.response_body.body for each in opening)
            if await self._answered_failure(data, kind, put):
                return
            is_judged = True
        may_resize = response.edits or response.streamed  # A stream may get keep-alives.
        await self._write(messages.reply_headers(put, [b"content-length"] if may_resize else ()))
        if is_empty:
            response.judge_whole(b"", kind)
            response.feed(b"", True)
        while response.state is not DONE:
            message = opening.pop(0) if opening else await self._read()
            chunk, at_trailers = message.response_body, message.HasField("response_trailers")
            done = chunk.end_of_stream or at_trailers
            if not is_judged and (chunk.body or done):
                is_judged = True
                # If the gateway has passed the status on, it can only reset the reply.
                if await self._answered_failure(chunk.body, kind, put):
                    return
            plain = not done and response.took_plain(chunk.body)
            data, cut = (chunk.body, None) if plain else response.feed(chunk.body, done)
            if cut:
                response.lost(cut)
            if isinstance(self._verdict, Refusal):  # The gateway resets a reply that has begun.
                raise self._verdict
            if data or not at_trailers:
                for piece in messages.pieces("response_body", data, done and not at_trailers):
                    await self._write(piece)
            if at_trailers:
                await self._write(messages.trailers("response_trailers"))

    async def _answered_failure(
        self, data: bytes, content_type: bytes, put: dict[str, bytes]
    ) -> bool:
        """Puts an error in place of a whole reply that is no answer. Raises Refusal for ours."""
        if not (failed := self._response.judge_whole(data, content_type)):
            return False
        self._response.feed(data, True)
        if failed.fault is not Fault.ERROR_EVENT:
            raise refusal_for(failed.fault)
        await self._write(messages.immediate(failed.status, data, put))
        return True

    async def _read_opening(self) -> list[Message]:
        """A reply that is not streamed, while its status can still be changed."""
        opening, size = [], 0
        while size <= MAX_KEPT_BYTES:
            opening.append(message := await self._read())
            size += len(message.response_body.body)
            if message.response_body.end_of_stream or message.HasField("response_trailers"):
                break
        return opening

    async def _pass_local_reply(self, message: Message) -> None:
        """An earlier filter has answered. Envoy keeps no copy of the body that it sends us."""
        await self._write(messages.reply_headers({}, ()))
        done = message.response_headers.end_of_stream
        while not done:
            message = await self._read()
            if message.HasField("response_trailers"):
                await self._write(messages.trailers("response_trailers"))
                return
            done = message.response_body.end_of_stream
            for piece in messages.pieces("response_body", message.response_body.body, done):
                await self._write(piece)

    async def _read(self) -> Message:
        return messages.parse(await self._call.read())

    def _write(self, message: Message) -> Awaitable[None]:
        return self._call.write(message.SerializeToString())

    def _end(self) -> None:
        if self._is_attached and (response := self._response).state is not DONE:
            if self._only_picks and self._handed_over:
                self._routed.lose_sight()
                seconds = _likely_seconds(self._routed.request)
                asyncio.get_running_loop().call_later(seconds, response.presume_ended)
            elif response.status and not self._sees_reply_body:
                response.feed(b"", True)  # The call's end is the only sign of the reply's.
            else:
                response.cancel(maybe_by_server=True)
        self._verdict = None  # A refusal's traceback leads back here.
        self._body.release()


def _likely_seconds(request: Request) -> float:
    tokens = min(request.max_output_tokens or UNSEEN_OUTPUT_TOKENS, UNSEEN_OUTPUT_TOKENS)
    # A large body is mostly media, which takes far less time than as much text would.
    decode = UNSEEN_OUTPUT_TOKENS * UNSEEN_SECONDS_PER_TOKEN
    prefill = min(request.size * UNSEEN_SECONDS_PER_BYTE, decode)
    return prefill + request.generates * tokens * UNSEEN_SECONDS_PER_TOKEN


def _destination(routed: RoutedRequest, leg: Leg) -> str:
    """With the fallbacks, if the picker gave any. A sidecar's one port serves all its ranks."""
    cycle = leg.cycle
    if cycle.primary_port:
        return f"{leg.endpoint.host}:{cycle.primary_port}"
    return ",".join(endpoint.address for endpoint in routed.destinations(leg))
