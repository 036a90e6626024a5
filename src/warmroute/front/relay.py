"""One request and its reply, from the moment that it has been read until it is counted as ended.

The proxy and the Envoy picker move bytes, each in its own protocol. Everything else about a reply
happens here: telling the flight, watching for the first token and the usage, editing, and giving
back what the request held.
"""

import asyncio
import logging
from time import monotonic

from warmroute.core import Cycle, Endpoint, Leg, Refusal, Request
from warmroute.core.api.faults import Fault
from warmroute.core.fleet.health import TRIAL_EVENTS
from warmroute.core.lifecycle.lifecycle import Front, RequestLifecycle, refusal_for
from warmroute.core.lifecycle.phases import REPLYING
from warmroute.front import outgoing
from warmroute.front.budget import HeldBody
from warmroute.front.first_chunk import FirstChunkBuffer
from warmroute.front.replay_buffer import MemoryBudget
from warmroute.front.resume import Resumption, ServerDeclined
from warmroute.front.shared import Shared
from warmroute.front.stored import NO_NAMING, with_new_id
from warmroute.wire import adapter_calls, errors, verdicts, weights
from warmroute.wire.apis import CHAT, COMPLETIONS, Api
from warmroute.wire.engines import dialect_at
from warmroute.wire.hidden_usage import UsageStripper
from warmroute.wire.replies import BodyWatcher, StreamWatcher, is_plain
from warmroute.wire.reply_edits import Editor, Renames, replacing
from warmroute.wire.transcript import CannotContinue
from warmroute.wire.verdicts import Failed

log = logging.getLogger(__name__)

# A longer event is relayed in pieces rather than kept.
MAX_EVENT_BYTES = 4 << 20
# The refusals of a placement that had no candidates, and so ran no cycle.
_NOWHERE_TO_GO = ("no_endpoints", "model_unavailable")


class Relay:
    __slots__ = (
        "_began_at",
        "_cycle",
        "_editor",
        "_error",
        "_finished_without_text",
        "_front",
        "_half_event",
        "_latest",
        "_model_sent",
        "_opening",
        "_preparing",
        "_shared",
        "_stats",
        "_steady",
        "_usage_stripper",
        "_watcher",
        "api",
        "body",
        "cut",
        "flight",
        "last_error",
        "naming",
        "relayed_bytes",
        "resumption",
        "room",
        "status",
        "streamed",
    )

    _watcher: StreamWatcher | BodyWatcher

    def __init__(
        self, shared: Shared, api: Api, request: Request, body: HeldBody, began_at: float
    ) -> None:
        self.api = api
        # The body to forward. It is released once no retry can need it.
        self.body = body
        self.flight = RequestLifecycle(shared.dispatcher, request, self)
        # Of the reply that the client gets; 0 until that has begun.
        self.status = 0
        self.streamed = False
        self.relayed_bytes = 0
        self.naming = NO_NAMING
        # A front end that can continue a cut stream gives the memory for that before the reply.
        self.room: MemoryBudget | None = None
        self.resumption: Resumption | None = None
        # Set by `feed`: the stream has failed, and the front end is to hang up and call `lost`.
        self.cut: Fault | None = None
        self._shared = shared
        self._began_at = began_at
        self._stats = shared.telemetry.model(request.model, request.client_model)
        # None before the start and after the end, which leaves no reference cycle behind.
        self._front: Front | None = None
        self._preparing: asyncio.Task[None] | None = None
        # Of the latest attempt.
        self._cycle: Cycle | None = None
        self._editor: Editor | None = None
        # Set if the router has asked for the stream's usage, and the client has not.
        self._usage_stripper: UsageStripper | None = None
        # What the body calls the adapter, if the router has changed that.
        self._model_sent = ""
        self._opening: FirstChunkBuffer | None = None
        # The latest error that an engine has sent, for the client if no later server sends any.
        self.last_error: FirstChunkBuffer | None = None
        self._half_event = self._latest = b""
        # The stream's watcher, for as long as plain events need only be counted and kept.
        self._steady: StreamWatcher | None = None
        self._finished_without_text = False
        self._error = ""

    @property
    def edits(self) -> bool:
        """Whether the reply's length may differ from the server's."""
        return self._editor is not None or (self.streamed and self._usage_stripper is not None)

    @property
    def is_mid_answer(self) -> bool:
        """Whether the client has had the first token, and every event that has been read."""
        return self._watcher.has_text and not (self._half_event or self.held_back)

    @property
    def held_back(self) -> bytes:
        """What the client is still owed of a stream that has failed."""
        return self._usage_stripper.held if self._usage_stripper else b""

    def start(self, front: Front, preparing: asyncio.Task[None] | None) -> None:
        """Places the request in this turn, or after `preparing`, which may be tokenising it."""
        self._front = front
        self._stats.began(self.flight)
        self._shared.request_log.started(self.flight)
        self.flight.request.arrived_at, self._preparing = self._began_at, preparing
        if refusal := self._charge_group():
            self.abort(refusal)
        elif preparing is None:
            self._shared.turn.placing.add(self._place, self._fail_internally)
        else:
            preparing.add_done_callback(self._start_prepared)

    def turn_away(self, front: Front, refusal: Refusal) -> None:
        """In place of `start`. The request is counted and logged like any other."""
        self._front, self.flight.request.arrived_at = front, self._began_at
        self._stats.began(self.flight)
        self._shared.request_log.started(self.flight)
        self.abort(refusal)

    def destinations(self, leg: Leg) -> list[Endpoint]:
        """For a gateway: the pick, and those of its fallbacks that can take the same body now."""
        if self.flight.request.outlives_reply:  # It may fall back after the first has begun.
            return [leg.endpoint]
        picks, adapters = leg.cycle.results[leg.profile].picks, self._shared.dispatcher.adapters
        request = leg.cycle.request
        if request.adapter or request.adapter_field:
            picks = [e for e in picks if dialect_at(e) is dialect_at(leg.endpoint)]
        return [e for e in picks if e is leg.endpoint or not adapters or adapters.has(e, request)]

    # What the front end reports

    def take(self, status: int, content_type: bytes, data: bytes, done: bool) -> bytes | None:
        """For a front end that can retry: more of a reply that `begin_reply` has not yet seen.

        Gives all that has come once it is time for `begin_reply`. Until then it gives None, and
        also if the request has moved on to another server.
        """
        flight, opening = self.flight, self._opening
        if opening is None:
            leg = flight.sent_leg
            opening = self._opening = FirstChunkBuffer(
                status, content_type, TRIAL_EVENTS * leg.on_trial
            )
            if leg.on_trial:
                leg.progress = opening
        opening.data += data
        if status < 300 and not self._can_judge(content_type):
            return opening.data
        if not opening.is_complete(done):
            return None
        if status >= 400:
            self.last_error = opening if done else None
            if self._outgrew(status, opening.data):
                return None
        elif failed := opening.failure(done):
            if failed.fault is Fault.ERROR_EVENT:
                self.last_error = opening
                if not opening.streamed:  # No client looks for an error in a whole reply with 200.
                    opening.status = failed.status
            if self._outgrew(failed.status, opening.data[failed.at :]):
                return None
            if failed.blames_server and flight.retry(failed.servers_fault, monotonic()):
                return None
            tells_client = failed.fault is Fault.ERROR_EVENT and opening.streamed
            if not tells_client and flight.sent_leg.fault:
                flight.fault(failed.fault, refusal_for(failed.fault), monotonic())
                return None
        return opening.data

    def begin_reply(
        self, status: int, content_type: bytes, cached_tokens: int | None = None, edit: bool = True
    ) -> dict[str, str] | None:
        """Gives the headers to add, or None if this reply is discarded for another try.

        `cached_tokens` is the prefill server's count, after a split.
        """
        flight, streamed = self.flight, content_type.startswith(b"text/event-stream")
        if self.room and streamed and status == 200 and not self.resumption:
            self._keep(self.room)
        added = flight.respond(404 if self._lacks_adapter(status) else status, monotonic())
        if added is None:
            return None
        if (resumption := self.resumption) and resumption.cut:
            if status != 200 or not streamed:  # Its error may quote the prompt.
                self.give_up(ServerDeclined(f"the next server answered with status {status}"))
                return None
            if fault := flight.sent_leg.fault:
                self.give_up(ServerDeclined(f"the next server {fault.value}"))
                return None
            resumption.taken_up()
        leg, request = flight.sent_leg, flight.request
        self.body.release()
        if resumption:  # After a cut, it reads the prompt again from the body that it keeps.
            request.forget_prompt()
        self._opening = self.last_error = self._editor = self._steady = None
        self.status, self.streamed = status, streamed
        leg.progress = self._watcher = StreamWatcher() if self.streamed else BodyWatcher()
        renames = self._renames()
        # A transcription as plain text is all the model's, even if it reads as JSON.
        is_protocol = streamed or not content_type or b"json" in content_type
        if edit and (cached_tokens is not None or renames) and is_protocol:
            self._editor = Editor(streamed, cached_tokens, renames)
        if status >= 400 and self._job_may_be_running():
            added |= errors.DO_NOT_RETRY
        if self._shared.name_endpoint:
            added["x-warmroute-endpoint"] = leg.endpoint.name
        return added

    def took_plain(self, data: bytes) -> bool:
        """A shorter way than `feed` for most of a stream. If True, the client is to get `data`.

        If False, nothing has happened, and `data` is for `feed`.
        """
        watcher = self._steady
        if watcher is None or not is_plain(data):
            return False
        watcher.events += data.count(b"data:")
        if resumption := self.resumption:
            resumption.kept.add(data)
        self.relayed_bytes += len(data)
        self._latest = data
        return True

    def feed(self, data: bytes, done: bool) -> bytes:
        """Takes more of the server's reply, and gives what the client is to get.

        The flight ends before the client hears the last piece, so that the client's next request
        finds this one gone. It may also end without `done`, if the server reports a failure.
        """
        if self.streamed:
            if self._half_event or data[-2:] != b"\n\n":
                data = self._whole_events(data, done)
            had_text = self._watcher.has_text
            if failed := verdicts.in_events(data, had_text) or self._ends_empty(data, done):
                return self._failed_in_stream(data, failed, done)
        return self._pass_on(data, done)

    def lost(self, fault: Fault) -> None:
        """The connection to the server has failed."""
        self.cut = None
        if self.flight.phase is not REPLYING or not self._interrupted(fault):
            self.flight.fault(fault, refusal_for(fault), monotonic())

    def missing_end(self, fault: Fault) -> bytes | None:
        """Before `lost`. If the answer is whole, this ends it and gives what the client lacks."""
        resumption, flight = self.resumption, self.flight
        if not resumption or flight.phase is not REPLYING:
            return None
        if (end := resumption.missing_end()) is not None:
            resumption.count("completed")
            flight.retry(fault, monotonic())
            end = self._last_events(end)
            self._finish()
        return end

    def complete(self, end: bytes) -> bytes:
        """A cut stream turns out to lack only these last events. Gives what the client gets."""
        assert self.resumption is not None
        self.flight.cancel(monotonic())
        self.resumption.completed_by(end)
        end = self._last_events(end)
        self._end("")
        return end

    def give_up(self, obstacle: CannotContinue) -> None:
        """A stream that was to go on elsewhere cannot after all."""
        assert self.resumption is not None
        self.resumption.rule_out(obstacle)
        self.abort(refusal_for(self.resumption.first_leg.fault or Fault.BROKEN))

    def judges_whole(self, content_type: bytes) -> bool:
        """Whether the reply that has begun is an answer only if its whole body says so."""
        return not self.streamed and self.status < 300 and self._can_judge(content_type)

    def judge_whole(self, data: bytes, content_type: bytes) -> Failed | None:
        """For a front end that cannot retry: the start of a reply that is not streamed."""
        failed = verdicts.in_body(data, content_type) if self.judges_whole(content_type) else None
        if failed:
            self._note(failed)
        return failed

    def cancel(self) -> None:
        """The client has gone. It does nothing if the request has ended."""
        if self._has_relayed_the_end():
            self._finish()
            return
        self.flight.cancel(monotonic())
        self._end(self._error or "client_closed")

    def cut_off(self) -> None:
        """It has ended early, and the front end cannot tell whether by the client or the server.

        Clients leave every server alike, so such ends tell against one that has far more of them.
        """
        if self.flight.phase is REPLYING and not (self._error or self._has_relayed_the_end()):
            self.flight.ended_early(monotonic())
        self.cancel()

    def lose_sight(self) -> None:
        """Nobody will report the reply, so its silence must not tell against the server."""
        for leg in self.flight.attempts[-1]:
            leg.flight = None

    def presume_ended(self) -> None:
        """After `lose_sight`: give back its load. It is no error, and nothing is learned."""
        self.flight.cancel(monotonic())
        self._end("")

    def abort(self, refusal: Refusal) -> None:
        """End it for a reason of the router's own."""
        self.flight.cancel(monotonic())
        self.refuse(refusal)

    # What the flight asks for

    def send(self, leg: Leg) -> None:
        if leg.cycle is not self._cycle:
            telemetry = self._shared.telemetry
            if self._cycle:
                telemetry.retries += 1
            elif self._shared.counts_tokens:
                self._usage_stripper = outgoing.ask_for_tokens(leg, self.api, self.body)
            self._cycle, self._opening, self._half_event = leg.cycle, None, b""
            self._steady = None
            telemetry.decided(leg, self._stats, monotonic())
            if self.resumption:
                self.resumption.moved_on()
            elif leg.cycle.request.adapter or leg.cycle.request.adapter_field:
                answering = self.flight.sent_leg
                self._model_sent = outgoing.name_adapter(answering, self.body, self._model_sent)
            if leg.cycle.request.needs_stored_id:
                self._name_response(self.flight.sent_leg)  # `leg` may be its prefill.
        if self._front:
            self._front.send(leg)

    def drop(self, leg: Leg) -> bool:
        return self._front is not None and self._front.drop(leg)

    def refuse(self, refusal: Refusal) -> None:
        if front := self._front:
            if self.resumption and (self.resumption.cut or refusal.code.startswith("backend_")):
                refusal = self.resumption.gave_up(refusal)
            refusal.is_final = refusal.is_final or self._job_may_be_running()
            self.flight.refused_for_client = refusal.blames_client
            self._end(refusal.code)
            front.refuse(refusal)

    def _renames(self) -> Renames:
        """The reply's fields that the client is to see otherwise than the server writes them."""
        sent, asked = self._model_names()
        renames = {"model": replacing(sent, asked)} if asked else {}
        if self.naming is NO_NAMING:
            return renames
        return {**renames, **self.naming.in_reply(self.flight.sent_leg.endpoint, asked)}

    def _model_names(self) -> tuple[str, str]:
        """As the server was sent it, and as the client wrote it. Empty unless it was changed."""
        request = self.flight.request
        if not (request.client_model or self._model_sent):
            return "", ""
        written = weights.written_model(request)
        asked = request.client_model.removesuffix(f":{request.adapter_field}") or written
        return self._model_sent or written, asked

    def _last_events(self, end: bytes) -> bytes:
        end = self._usage_stripper.feed(end, True) if self._usage_stripper else end
        self.relayed_bytes += len(end)
        return end

    def _charge_group(self) -> Refusal | None:
        """With several models, the bodies of one may not fill the whole buffer."""
        fleet, request = self._shared.dispatcher.fleet, self.flight.request
        if len(fleet.pools.by_name) > 1:
            fleet.resolve(request)
            if not self.body.charge_to(fleet.pools.of(request).name):
                return errors.buffer_full()
        return None

    def _lacks_adapter(self, status: int) -> bool:
        if status != 400 or not (self.flight.request.adapter and self._opening):
            return False
        return adapter_calls.says_not_loaded(self.flight.sent_leg.endpoint, self._opening.data)

    def _outgrew(self, status: int, error: bytes) -> bool:
        return status == 400 and verdicts.says_too_long(error) and self.flight.outgrew(monotonic())

    def _job_may_be_running(self) -> bool:
        """After a failure. A client that tried again would then start it a second time."""
        fault = self.flight.leg.fault if self.flight.leg else None
        return self.flight.request.outlives_reply and fault is not None and fault.may_have_begun

    def _name_response(self, leg: Leg) -> None:
        # A gateway holds the connection, so it alone knows whether a fallback will answer.
        is_sure = self.flight.may_rescue or len(self.destinations(leg)) == 1
        server, asked = leg.endpoint if is_sure else None, self._model_names()[1]
        self.body.data = with_new_id(self.body.data, leg.cycle.request, server, asked)

    def _keep(self, room: MemoryBudget) -> None:
        if self.api is CHAT or self.api is COMPLETIONS:
            counts = self._shared.telemetry.continuations
            self.resumption = Resumption(self.flight, self.api, self.body.data, room, counts)
            self.resumption.owes_usage = self._usage_stripper is None
            if not self.resumption.is_ruled_out:
                self.flight.can_resume = self.resumption.is_possible

    def _pass_on(self, data: bytes, done: bool) -> bytes:
        if self._editor:
            data = self._editor.feed(data, done)
        watcher = self._watcher
        had_text = watcher.has_text
        watcher.feed(data)
        if watcher.has_text is not had_text:
            self.flight.first_token(monotonic())
        if not watcher.has_text and self.streamed and verdicts.has_finished(data):
            self._finished_without_text = True
        if resumption := self.resumption:
            try:
                data = resumption.pass_on(data)
            except CannotContinue as obstacle:
                self.give_up(obstacle)
                return b""
            if done and not (self._error or resumption.is_whole) and resumption.is_watched:
                self.cut, done = Fault.BROKEN, False
            done = done or resumption.stopped_early
        if self._usage_stripper and self.streamed:
            data = self._usage_stripper.feed(data, done)
        self.relayed_bytes += len(data)
        self._latest = data
        if done:
            self._finish()
        elif type(watcher) is StreamWatcher:
            self._steady = watcher if watcher.is_steady and self._changes_nothing() else None
        return data

    def _changes_nothing(self) -> bool:
        """Whether the next plain events would leave `feed` as they came."""
        is_spliced = self.resumption and self.resumption.is_spliced
        busy = self._editor or self._half_event or self.held_back or is_spliced
        return bool(self.relayed_bytes) and not (busy or self.cut or self.flight.over)

    def _has_relayed_the_end(self) -> bool:
        """OpenAI's client hangs up at the last event, without waiting for the reply's end."""
        return self.flight.phase is REPLYING and verdicts.ends_stream(self._latest)

    def _finish(self) -> None:
        flight, watcher = self.flight, self._watcher
        flight.finish(self.status, monotonic(), watcher.usage)
        self._end(str(self.status) if self.status >= 400 else self._error)

    def _whole_events(self, data: bytes, done: bool) -> bytes:
        """Clients parse each event as JSON, so half of one must never reach them."""
        data = self._half_event + data
        too_long = len(data) > MAX_EVENT_BYTES
        if resumption := self.resumption:
            if too_long:
                resumption.rule_out(CannotContinue("one of its events is too long"))
            done = done and (not resumption.is_watched or data.rstrip().endswith(b"[DONE]"))
        end = len(data) if done or too_long else verdicts.whole_events_end(data)
        self._half_event = data[end:]
        return data[:end]

    def _can_judge(self, content_type: bytes) -> bool:
        if self.api.raw_reply:  # Ollama's routes give plain JSON unless they stream.
            return self.api.generates and content_type.startswith(b"application/json")
        return self.api.read_prompts is not None

    def _ends_empty(self, data: bytes, done: bool) -> Failed | None:
        if self._watcher.has_text or self._finished_without_text or self._error:
            return None
        return verdicts.ends_empty(data, done) if self.api.generates and self.status < 300 else None

    def _failed_in_stream(self, data: bytes, failed: Failed, done: bool) -> bytes:
        """The client gets the engine's own error, or ours for an abort, which looks like an end."""
        resumption = self.resumption
        # A leg that already has a fault failed in its opening, and could not be tried again.
        is_news = not (self._error or self.flight.sent_leg.fault)
        if resumption and resumption.is_watched and is_news and failed.blames_server:
            self.cut = failed.servers_fault
            resumption.heard_error(data[failed.at :])
            return self._pass_on(data[: failed.at], False)
        self._note(failed)
        if failed.fault is not Fault.ERROR_EVENT and self.api.generates:
            data = data[: failed.at] + errors.event(refusal_for(failed.fault), self.api)
        return self._pass_on(data, done)

    def _interrupted(self, fault: Fault) -> bool:
        """A stream that the client has seen part of has failed. True if it goes on elsewhere."""
        resumption = self.resumption
        return bool(
            resumption
            and not self._error
            and resumption.is_possible()
            and self.flight.resume(fault, monotonic())
        )

    def _note(self, failed: Failed) -> None:
        """A failure that the client is going to see, in a reply whose status was 200."""
        if self._error:
            return
        if failed.blames_server:
            self._error = "backend_failed"
            self.flight.retry(failed.servers_fault, monotonic())
        else:
            self._error, self.status = str(failed.status), failed.status

    def _start_prepared(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Refusal):
            self.abort(error)
        elif error:
            log.error("preparing a request failed", exc_info=error)
        self._place()

    def _place(self) -> None:
        if not self.flight.over:
            self.flight.start(monotonic(), self._began_at)

    def _fail_internally(self) -> None:
        self.abort(Refusal(500, "internal_error", "The router met an internal error."))

    def _end(self, error: str) -> None:
        if self._front is None:
            return
        self._front = self._steady = None
        if self._preparing:
            self._preparing.cancel()
            self._preparing = None
        self.body.release()
        if self.resumption:
            self.resumption.end(self.flight.sent_leg)
            self.resumption = self.cut = None
        self.flight.error = error
        self._shared.turn.accounting.add(self._account)

    def _account(self) -> None:
        result = self.flight.result(monotonic())
        self._shared.request_log.ended(self.flight, result)
        if result.error and (result.refused_cycle or result.error in _NOWHERE_TO_GO):
            self._shared.telemetry.scheduling.failed(self._stats)
        self._stats.ended(self.flight, result, self.relayed_bytes)
