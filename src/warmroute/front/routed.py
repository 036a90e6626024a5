"""A request that has been read: its body for each server, and what it holds until it ends."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import NamedTuple, Protocol

import msgspec

from warmroute.core import Endpoint, Leg, Outcome, Refusal, Request, Usage
from warmroute.core.admission.admission import Wait
from warmroute.core.api.hold import BACKGROUND
from warmroute.core.fleet import failed_turns
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.lifecycle.lifecycle import Front, RequestLifecycle
from warmroute.core.lifecycle.result import estimate_prompt
from warmroute.front.budget import HeldBody
from warmroute.front.stored import NO_NAMING, Naming, with_new_id
from warmroute.net.loop_batch import LoopBatch
from warmroute.observe.metrics.telemetry import Telemetry
from warmroute.observe.requests.request_log import RequestLog
from warmroute.wire import errors, hidden_usage, weights
from warmroute.wire.apis import Api
from warmroute.wire.body import raw_fields, with_model
from warmroute.wire.engines import dialect_at
from warmroute.wire.engines.dialect import Selection
from warmroute.wire.headers import SAGEMAKER_ADAPTER
from warmroute.wire.hidden_usage import UsageStripper
from warmroute.wire.reply_edits import Renames, replacing

log = logging.getLogger(__name__)

# The refusals of a placement that had no candidates, and so ran no cycle.
_NOWHERE_TO_GO = ("no_endpoints", "model_unavailable")


class Shared(NamedTuple):
    """What all requests of a router have in common."""

    dispatcher: Dispatcher
    request_log: RequestLog
    telemetry: Telemetry
    turn: LoopBatch
    # Whether replies say which server answered.
    name_endpoint: bool
    # Whether anything needs each request's tokens, so that streams are asked for them.
    counts_tokens: bool = False


class Transport(Front, Protocol):
    """The proxy's or the Envoy picker's side of one request. The lifecycle calls it directly."""

    # False if a gateway holds the connection to the server, so the request cannot be taken back.
    holds_connection: bool

    def attach(self, routed: "RoutedRequest") -> None:
        """The request has been read. This comes before any other call."""


class RoutedRequest:
    """`lifecycle` is for `front/` alone. A transport reports here, or to its `Response`."""

    __slots__ = (
        "_gave_way",
        "_is_retry",
        "_model_sent",
        "_preparing",
        "_retry_keys",
        "_stats",
        "_transport",
        "api",
        "body",
        "check_weights",
        "lifecycle",
        "naming",
        "on_placed",
        "request",
        "shared",
        "usage_stripper",
    )

    def __init__(
        self,
        shared: Shared,
        api: Api,
        request: Request,
        body: HeldBody,
        naming: Naming,
        transport: Transport,
    ) -> None:
        self.shared, self.api, self.request, self.naming = shared, api, request, naming
        # The body to forward. It is released once no retry can need it.
        self.body = body
        if body.team:
            body.on_evicted = self._evicted
        self.lifecycle = RequestLifecycle(shared.dispatcher, request, transport)
        self.lifecycle.may_rescue = transport.holds_connection
        if request.priority < 0:
            self.lifecycle.on_wait = self._began_to_wait
        # Set if the router has asked for the stream's usage, and the client has not.
        self.usage_stripper: UsageStripper | None = None
        # Told of each attempt's leg, if its team is charged for it.
        self.on_placed: Callable[[Leg], None] | None = None
        # Set if a server may read its adapter from files that can change. It raises Refusal.
        self.check_weights: Callable[[Request, Endpoint], None] | None = None
        # None after the end, which leaves no reference cycle behind.
        self._transport: Transport | None = transport
        self._preparing: asyncio.Task[None] | None = None
        # What the body calls the adapter, if the router has changed that.
        self._model_sent = ""
        self._is_retry = False
        # `request.gave_way` at the latest attempt.
        self._gave_way = 0
        # What a client's retry of it would be known by. They outlive the prompt.
        self._retry_keys: tuple[failed_turns.Key, ...] = ()
        self._stats = shared.telemetry.model(request.model, request.client_model, request.team)
        transport.attach(self)
        self._stats.began(self.lifecycle)
        shared.request_log.started(self.lifecycle)

    @property
    def leg(self) -> Leg:
        """The one that answers the client, once the request has been sent."""
        return self.lifecycle.sent_leg

    @property
    def job_may_be_running(self) -> bool:
        """After a failure. A client that tried again would then start it a second time."""
        fault = self.lifecycle.leg.fault if self.lifecycle.leg else None
        return self.request.outlives_reply and fault is not None and fault.may_have_begun

    def start(self, preparing: asyncio.Task[None] | None) -> None:
        """Places the request in this turn, or after `preparing`, which may be tokenising it."""
        self._preparing = preparing
        if preparing is None:
            self.shared.turn.placing.add(self._place, self._fail_internally)
        else:
            preparing.add_done_callback(self._start_prepared)

    def prepare_attempt(self, first: Leg, is_continuation: bool) -> None:
        """Writes the body for the server that is to answer. `first` may be its prefill."""
        request, telemetry = self.request, self.shared.telemetry
        if request.gave_way != self._gave_way:
            self._gave_way = request.gave_way
        elif self._is_retry:
            telemetry.retries += 1
        elif self.shared.counts_tokens:
            self._ask_for_tokens(first)
        self._is_retry = True
        if self.on_placed and not is_continuation:
            self.on_placed(self.leg)
        telemetry.decided(first, self._stats, monotonic())
        if (request.adapter or request.adapter_field) and not is_continuation:
            self._name_adapter(self.leg)
        if request.needs_stored_id:
            # A gateway holds the connection, so it alone knows whether a fallback will answer.
            is_sure = self.lifecycle.may_rescue or len(self.destinations(self.leg)) == 1
            server = self.leg.endpoint.server if is_sure else None
            self.body.data = with_new_id(self.body.data, request, server, self._model_names()[1])

    def destinations(self, leg: Leg) -> list[Endpoint]:
        """For a gateway: the pick, and those of its fallbacks that can take the same body now."""
        request = self.request
        if request.outlives_reply:  # It may fall back after the first has begun.
            return [leg.endpoint]
        picks, adapters = leg.cycle.results[leg.profile].picks, self.shared.dispatcher.adapters
        if request.adapter or request.adapter_field:
            picks = [e for e in picks if dialect_at(e) is dialect_at(leg.endpoint)]
        able = [e for e in picks if e is leg.endpoint or not adapters or adapters.has(e, request)]
        # All are asked for the same rank.
        blind, index = leg.cycle.blind_ranks, leg.rank_index
        able = [e for e in able if (None if e in blind else e.rank_index) == index]
        return list({endpoint.server: endpoint for endpoint in able}.values())

    def model_header(self, leg: Leg) -> dict[str, str]:
        """For /invocations, where vLLM reads no `model` in the body."""
        model = weights.model_for(leg.endpoint, Selection.SAGEMAKER_HEADER, self.request)
        model = model or weights.written_model(self.request)
        return {SAGEMAKER_ADAPTER.decode(): model} if weights.fits_header(model) else {}

    def renames(self) -> Renames:
        """The reply's fields that the client is to see otherwise than the server writes them."""
        sent, asked = self._model_names()
        renames = {"model": replacing(sent, asked)} if asked else {}
        if self.naming is NO_NAMING:
            return renames
        return {**renames, **self.naming.in_reply(self.leg.endpoint.server, asked)}

    def has_sound_weights(self) -> bool:
        """If its server may have read other weights than it asked for, this ends the request."""
        try:
            if self.check_weights:
                self.check_weights(self.request, self.leg.endpoint)
        except Refusal as refusal:
            self.abort(refusal.with_traceback(None))
            return False
        return True

    def helper_ended(self, leg: Leg, outcome: Outcome, usage: Usage) -> None:
        self.lifecycle.helped(leg, outcome, monotonic(), usage)

    def served_by(self, address: str) -> None:
        self.lifecycle.served_by(address, monotonic())

    def lose_sight(self) -> None:
        """Nobody will report the reply, so its silence must not tell against the server."""
        for leg in self.lifecycle.attempts[-1]:
            leg.flight = None

    def abort(self, refusal: Refusal) -> None:
        """Ends it for a reason of the router's own. It does nothing if the request has ended."""
        if transport := self._transport:
            self.lifecycle.cancel(monotonic())
            transport.refuse(refusal)

    def end(self, error: str, relayed_bytes: int, may_be_cut: bool = False) -> None:
        """Its `Response` calls this, once. `may_be_cut` if a gateway hid who ended the reply."""
        if error:
            self._expect_retry(may_be_cut)
        self._transport = None
        if self._preparing:
            self._preparing.cancel()
            self._preparing = None
        self.body.release()
        self.lifecycle.error = error
        self.shared.turn.accounting.add(partial(self._account, relayed_bytes))

    def _began_to_wait(self, wait: Wait) -> None:
        """One that has been sent is never refused for its body."""
        is_new = wait.reason == BACKGROUND and self.lifecycle.leg is None
        if is_new and not self.body.charge_to_background():
            self.shared.turn.finishing.add(self._refuse_if_unsent)

    def _refuse_if_unsent(self) -> None:
        if self.lifecycle.leg is None:
            self.abort(errors.buffer_full())

    def _evicted(self) -> None:
        """It happens while another request is being read, so this one ends a moment later."""
        self.shared.turn.finishing.add(self._end_evicted)

    def _end_evicted(self) -> None:
        is_sent = self.lifecycle.leg is not None
        # A body that a gateway is being given is about to be released anyway.
        if self.body.on_evicted and (self.lifecycle.may_rescue or not is_sent):
            refusal = errors.buffer_full()
            refusal.is_final = is_sent and self.request.outlives_reply
            self.abort(refusal)

    def _expect_retry(self, may_be_cut: bool) -> None:
        legs = (legs[0] for legs in self.lifecycle.attempts)
        failed = self.request.failed_on.union(leg.endpoint.server.id for leg in legs if leg.fault)
        servers = failed | {self.leg.endpoint.server.id} if may_be_cut else failed
        if servers:
            turns = self.shared.dispatcher.failed_turns
            turns.add(self._retry_keys, servers, monotonic(), is_certain=bool(failed))

    def _account(self, relayed_bytes: int) -> None:
        result = self.lifecycle.result(monotonic())
        self.shared.request_log.ended(self.lifecycle, result)
        if result.error and (result.refused_cycle or result.error in _NOWHERE_TO_GO):
            self.shared.telemetry.scheduling.failed(self._stats)
        self._stats.ended(self.lifecycle, result, relayed_bytes)

    def _ask_for_tokens(self, leg: Leg) -> None:
        request, body = self.request, self.body
        request.prompt_estimate = estimate_prompt(request)
        if not (request.stream and self.api.usage_on_request):
            return
        if self.api.takes_form:
            asking = hidden_usage.asking_in_form(body.data)
        else:
            dialect = dialect_at(leg.endpoint)
            asking = hidden_usage.asking(body.data, request.stream_options, dialect)
        if asking is not None:
            body.data, self.usage_stripper = asking, UsageStripper()

    def _name_adapter(self, leg: Leg) -> None:
        """An earlier attempt may have named it for another engine.

        The other legs of a split, and a continued stream, take their bodies from this one.
        """
        request, body = self.request, self.body
        selection = weights.selection_at(leg.endpoint, request.route)
        model = weights.model_for(leg.endpoint, selection, request)
        if model != self._model_sent:
            body.data = with_model(body.data, model or weights.written_model(request))
            self._model_sent = model
        if path := weights.lora_path_for(selection, request):
            fields = raw_fields(body.data)
            if selection is Selection.VERTEX_PARAMETERS:
                parameters = raw_fields(fields.get("parameters", b""))
                fields["parameters"] = parameters | {"lora_path": path}
            else:
                fields["lora_path"] = path
            body.data = msgspec.json.encode(fields)

    def _model_names(self) -> tuple[str, str]:
        """As the server was sent it, and as the client wrote it. Empty unless it was changed."""
        request = self.request
        if not (request.client_model or self._model_sent):
            return "", ""
        written = weights.written_model(request)
        asked = request.client_model.removesuffix(f":{request.adapter_field}") or written
        return self._model_sent or written, asked

    def _start_prepared(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Refusal):
            self.abort(error)
        elif error:
            log.error("preparing a request failed", exc_info=error)
        self._place()

    def _place(self) -> None:
        if not self._transport:
            return
        request, turns, now = self.request, self.shared.dispatcher.failed_turns, monotonic()
        if request.generates:
            self._retry_keys = failed_turns.keys_of(request, self._transport.holds_connection)
            if turns.recent:
                request.failed_on = turns.take(self._retry_keys, now)
        self.lifecycle.start(now, request.arrived_at)

    def _fail_internally(self) -> None:
        self.abort(Refusal(500, "internal_error", "The router met an internal error."))
