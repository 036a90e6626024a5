"""How far a request's reply has come. It takes the server's bytes, and gives the client's.

The proxy and the Envoy picker move bytes, each in its own protocol. Everything else about a reply
happens here: judging it, watching for the first token and the usage, editing it, and telling the
lifecycle. Each request ends here, whether it is answered, refused or cancelled.
"""

from enum import StrEnum
from time import monotonic

from warmroute.core import Leg, Refusal
from warmroute.core.api.faults import Fault
from warmroute.core.lifecycle.lifecycle import refusal_for
from warmroute.core.lifecycle.phases import REPLYING
from warmroute.front.first_chunk import FirstChunkBuffer
from warmroute.front.kept_streams import MemoryBudget
from warmroute.front.resume import Resumption, ServerDeclined
from warmroute.front.routed import RoutedRequest
from warmroute.wire import adapter_calls, errors, sse, stream_errors, verdicts
from warmroute.wire.apis import CHAT, COMPLETIONS, INPUT_TOKENS, INVOCATIONS
from warmroute.wire.hidden_usage import UsageStripper
from warmroute.wire.relayed import OLLAMA_STREAM, LongBody, OllamaLines
from warmroute.wire.replies import Backlog, BodyWatcher, StreamWatcher, is_plain
from warmroute.wire.reply_edits import Editor
from warmroute.wire.transcript import CannotContinue
from warmroute.wire.verdicts import Failed

# A longer event is relayed in pieces rather than kept.
MAX_EVENT_BYTES = 4 << 20


class State(StrEnum):
    # The client has seen nothing, so any failure can be retried.
    BUFFERING = "buffering"
    # The server's bytes go to the client, whether or not they are events.
    STREAMING = "streaming"
    # The stream was cut or gave way, and another server is to write the rest.
    RESUMING = "resuming"
    DONE = "done"


# Plain names, because reading a member from its enum is slow on the request path.
BUFFERING, STREAMING, RESUMING, DONE = State

MOVES = {
    BUFFERING: {STREAMING, DONE},
    STREAMING: {RESUMING, DONE},
    RESUMING: {STREAMING, DONE},
    DONE: set[State](),
}

# What to write to the client, and a fault if the reply is to be cut after that. The transport
# then hangs up on the server and calls `lost`.
Output = tuple[bytes, Fault | None]


class Response:
    __slots__ = (
        "_content_type",
        "_editor",
        "_error",
        "_half_event",
        "_has_failed",
        "_has_finished",
        "_judge",
        "_judged",
        "_latest",
        "_lifecycle",
        "_opening",
        "_replay_memory",
        "_response_id",
        "_routed",
        "_steady",
        "_stripper",
        "_watcher",
        "edits",
        "last_error",
        "relayed_bytes",
        "resumption",
        "state",
        "status",
        "streamed",
    )

    _watcher: StreamWatcher | BodyWatcher

    def __init__(self, routed: RoutedRequest, replay_memory: MemoryBudget | None = None) -> None:
        """Without `replay_memory`, a stream that is cut cannot be continued."""
        self.state = BUFFERING
        # Of the reply that the client gets; 0 until that has begun.
        self.status = self.relayed_bytes = 0
        # `edits` says whether the reply's length may differ from the server's.
        self.streamed = self.edits = False
        self.resumption: Resumption | None = None
        # The latest error that an engine has sent, for the client if no later server sends any.
        self.last_error: FirstChunkBuffer | None = None
        self._routed, self._lifecycle, self._replay_memory = routed, routed.lifecycle, replay_memory
        self._opening: FirstChunkBuffer | None = None
        self._editor: Editor | None = None
        self._stripper: UsageStripper | None = None
        self._half_event = self._latest = self._content_type = b""
        # An opening in which `buffer` has found no failure, until `feed` gets it.
        self._judged = b""
        # For a reply that is no event stream, and that `feed` gets in pieces.
        self._judge: LongBody | OllamaLines | None = None
        # The stream's watcher, for as long as plain events need only be counted and kept.
        self._steady: StreamWatcher | None = None
        # Whether the stream has said why it ended. A chat's is not looked at after its first text.
        self._has_finished = False
        # Whether the client has had our error event, which nothing may follow.
        self._has_failed = False
        self._error = self._response_id = ""

    @property
    def is_mid_answer(self) -> bool:
        """Whether the client has had the first token, and every event that has been read."""
        return self._watcher.has_text and not (self._half_event or self.held_back)

    @property
    def held_back(self) -> bytes:
        """What the client is still owed of a stream that has failed."""
        return self._stripper.held if self._stripper else b""

    @property
    def events_relayed(self) -> int:
        """By the latest server. Its comments do not count, since some clients do not see them."""
        return self._watcher.events if self.streamed else 0

    @property
    def is_between_events(self) -> bool:
        """Whether the client's stream has begun and not ended, and an event may be put into it."""
        self._catch_up()
        latest = self._latest
        is_open = self.streamed and self.state is not DONE and not verdicts.ends_stream(latest)
        return is_open and not self._has_failed and sse.whole_events_end(latest) == len(latest)

    @property
    def is_interruptible(self) -> bool:
        """Whether its server is still at work, and the client is owed nothing that has come."""
        if self.state is STREAMING:
            return self.is_between_events and self.is_mid_answer and not self._error
        return self._opening is None or self._opening.streamed

    def early_headers(self) -> dict[str, str]:
        """To add to a head that goes out before `begin`. A retry may yet change the server."""
        leg = self._lifecycle.leg
        if leg is None or leg.outcome is not None:
            return {}
        return self._routed.shared.dispatcher.ledger.responded(leg) | self._endpoint_header(leg)

    def error_event(self, refusal: Refusal) -> bytes:
        """Ends the client's stream. It is empty if an earlier one has."""
        if self._has_failed:
            return b""
        self._catch_up()
        self._has_failed, routed = True, self._routed
        response_id = self._response_id or f"resp_{routed.request.id}"
        return stream_errors.event(refusal, routed.api, response_id, self._latest)

    # Before the client sees a server's reply

    def begin_attempt(self, first: Leg) -> None:
        """Before the first leg of each attempt leaves."""
        if self._steady:
            self._catch_up()
        self._opening, self._steady, self._half_event = None, None, b""
        if self.resumption and self.state is STREAMING:
            self._move(RESUMING)
            self.resumption.moved_on()
        self._routed.prepare_attempt(first, self.state is RESUMING)

    def buffer(self, status: int, content_type: bytes, data: bytes, done: bool) -> bytes | None:
        """For a transport that can retry: more of a reply that `begin` has not yet seen.

        Gives all that has come once it is time for `begin`. Until then it gives None, and also if
        the request has moved on to another server.
        """
        lifecycle, opening = self._lifecycle, self._opening
        if opening is None:
            leg = lifecycle.sent_leg
            opening = self._opening = FirstChunkBuffer(status, content_type, leg.on_trial)
            if leg.on_trial:
                leg.progress = opening
        opening.data += data
        api = self._routed.api
        if status < 300 and not (
            verdicts.can_judge(api, content_type) or (api.generates and opening.has_lines)
        ):
            return opening.data
        if not opening.is_complete(done):
            return None
        if status >= 400:
            self.last_error = opening if done else None
            too_long = status == 400 and verdicts.says_too_long(opening.data)
            if too_long and lifecycle.outgrew(monotonic()):
                return None
        elif failed := opening.failure(done):
            if failed.fault is Fault.ERROR_EVENT:
                # Clients would not retry after the engine's own event in Messages or Responses.
                is_usable = not (opening.streamed and self._routed.api.typed_errors)
                self.last_error = opening if is_usable else None
                if not opening.streamed:  # No client looks for an error in a whole reply with 200.
                    opening.status = failed.status
            too_long = failed.status == 400 and verdicts.says_too_long(opening.data[failed.at :])
            if too_long and lifecycle.outgrew(monotonic()):
                return None
            if failed.blames_server and lifecycle.retry(failed.servers_fault, monotonic()):
                return None
            tells_client = failed.fault is Fault.ERROR_EVENT and opening.streamed
            if not tells_client and lifecycle.sent_leg.fault:
                lifecycle.fault(failed.fault, refusal_for(failed.fault), monotonic())
                return None
        elif opening.streamed and opening.data.endswith(b"\n\n"):
            self._judged = opening.data
        return opening.data

    def begin(
        self, status: int, content_type: bytes, cached_tokens: int | None = None, edit: bool = True
    ) -> dict[str, str] | None:
        """Gives the headers to add, or None if this reply is discarded for another try.

        `cached_tokens` is the prefill server's count, after a split.
        """
        routed, opening, leg = self._routed, self._opening, self._lifecycle.sent_leg
        streamed = content_type.startswith(sse.CONTENT_TYPE)
        keeps = self._replay_memory if streamed and status == 200 else None
        if keeps and self.state is BUFFERING and (routed.api is CHAT or routed.api is COMPLETIONS):
            self.resumption = Resumption(routed, keeps)
        error = opening.data if status == 400 and opening and routed.request.adapter else b""
        lacks_adapter = error and adapter_calls.says_not_loaded(leg.endpoint, error)
        added = self._lifecycle.respond(404 if lacks_adapter else status, monotonic())
        if added is None:
            return None
        if status == 405 and routed.api is INPUT_TOKENS:
            # An engine without it takes its name for an id. Clients count by themselves after 404.
            routed.abort(Refusal(404, "unknown_route", "This model's engine lacks this route."))
            return None
        if routed.check_weights and status < 300 and not routed.has_sound_weights():
            return None
        if resumption := self.resumption:
            if self.state is RESUMING:
                if status != 200 or not streamed:  # Its error may quote the prompt.
                    self.give_up(ServerDeclined(f"the next server answered with status {status}"))
                    return None
                if leg.fault:
                    self.give_up(ServerDeclined(f"the next server {leg.fault.value}"))
                    return None
                resumption.taken_up()
            routed.request.forget_prompt()  # After a cut, it is read again from the kept body.
        self._move(STREAMING)
        routed.body.release()
        self._opening = self.last_error = self._editor = None
        self.status, self.streamed, self._content_type = status, streamed, content_type
        if routed.api.generates and status < 300 and content_type.startswith(OLLAMA_STREAM):
            self._judge = OllamaLines()
        leg.progress = self._watcher = StreamWatcher() if streamed else BodyWatcher()
        renames = routed.renames()
        # A transcription as plain text is all the model's, even if it reads as JSON.
        is_protocol = streamed or not content_type or b"json" in content_type
        if edit and (cached_tokens is not None or renames) and is_protocol:
            self._editor = Editor(streamed, cached_tokens, renames)
        self._stripper = routed.usage_stripper if streamed else None
        self.edits = bool(self._editor or self._stripper)
        if status >= 400 and routed.job_may_be_running:
            added |= errors.DO_NOT_RETRY
        return added | self._endpoint_header(leg)

    # While it streams

    def took_plain(self, data: bytes) -> bool:
        """A shorter way than `feed` for most of a stream. If True, the client is to get `data`.

        If False, nothing has happened, and `data` is for `feed`. It nearly halves a chunk's
        instructions (docs/benchmarks.md, "Speed tricks").
        """
        watcher = self._steady
        if watcher is None or not is_plain(data):
            return False
        self._catch_up()
        self._note_plain(watcher, data)
        return True

    def defer(self, backlog: Backlog) -> None:
        """After `took_plain`, a transport may send on more such events by itself.

        They count as progress at once. All else waits until the response needs to know of them.
        """
        assert self._steady is not None
        self._steady.backlog = backlog
        if self.resumption:
            self.resumption.kept.before_read = self._catch_up

    def feed(self, data: bytes, done: bool) -> Output:
        """Takes more of the server's reply.

        The request ends before the client hears the last piece, so that the client's next request
        finds this one gone. It may also end without `done`, if the server reports a failure.
        """
        if self._steady:
            self._catch_up()
        if self._has_failed:
            return self._pass_on(b"", done)
        if self.streamed:
            if self._half_event or data[-2:] != b"\n\n":
                data = self._whole_events(data, done)
            had_text = self._watcher.has_text
            was_judged, self._judged = data is self._judged, b""
            failed = None if was_judged else verdicts.in_events(data, had_text)
            owes_text = not (had_text or self._has_finished or self._error)
            if not failed and owes_text and self._routed.api.generates and self.status < 300:
                failed = verdicts.ends_empty(data, done)
            if not failed and done and self._lacks_its_end(data):
                failed = Failed(Fault.BROKEN, sse.whole_events_end(data))
            if failed:
                return self._failed_in_stream(data, failed, done)
        elif (self._judge or not done) and (failed := self._judge_piece(data, done)):
            if failed.fault is not Fault.ERROR_EVENT or type(self._judge) is LongBody:
                return b"", failed.fault  # Its status has gone, so it must not seem to end.
            self._note(failed)
        if self._routed.check_weights and self.relayed_bytes and self.status < 300:
            is_ending = done or (self.streamed and verdicts.has_finished(data))
            if is_ending and not self._routed.has_sound_weights():
                return b"", None
        return self._pass_on(data, done)

    def judges_whole(self, content_type: bytes) -> bool:
        """Whether the reply that has begun is an answer only if its whole body says so."""
        is_whole = not self.streamed and self.status < 300
        return is_whole and verdicts.can_judge(self._routed.api, content_type)

    def judge_whole(self, data: bytes, content_type: bytes) -> Failed | None:
        """For a transport that cannot retry: the start of a reply that is not streamed."""
        failed = verdicts.in_body(data, content_type) if self.judges_whole(content_type) else None
        if failed:
            self._note(failed)
        return failed

    # When the server fails

    def lost(self, fault: Fault) -> bytes | None:
        """The connection to the server has failed. The request is retried, continued or refused.

        If instead the answer is whole already, this ends it and gives what the client lacks.
        """
        self._catch_up()
        lifecycle, resumption = self._lifecycle, self.resumption
        if resumption and lifecycle.phase is REPLYING:
            if (end := resumption.missing_end()) is not None:
                resumption.count("completed")
                lifecycle.retry(fault, monotonic())
                end = self._to_client(end, True)
                self._finish()
                return end
            if (
                not self._error
                and resumption.is_possible()
                and lifecycle.resume(fault, monotonic())
            ):
                return None
        lifecycle.fault(fault, refusal_for(fault), monotonic())
        return None

    def await_rest(self) -> None:
        """The stream has given way. What a later server is sent will be written anew."""
        if self.state is STREAMING:
            self._move(RESUMING)
        self._routed.body.release()

    def complete(self, end: bytes) -> bytes:
        """A cut stream turns out to lack only these last events. Gives what the client gets."""
        assert self.resumption is not None
        self._lifecycle.cancel(monotonic())
        self.resumption.completed_by(end)
        end = self._to_client(end, True)
        self._end("")
        return end

    def give_up(self, obstacle: CannotContinue) -> None:
        """A stream that was to go on elsewhere cannot after all."""
        assert self.resumption is not None
        self.resumption.rule_out(obstacle)
        self._routed.abort(self.resumption.cause)

    # Ends without an answer

    def refused(self, refusal: Refusal) -> Refusal:
        """A transport's `refuse` calls this first. Gives what to tell the client."""
        if self.resumption and (self.state is RESUMING or refusal.code.startswith("backend_")):
            refusal = self.resumption.gave_up(refusal)
        refusal.is_final = refusal.is_final or self._routed.job_may_be_running
        self._lifecycle.refused_for_client = refusal.blames_client
        self._end(refusal.code)
        return refusal

    def cancel(self, maybe_by_server: bool = False) -> None:
        """The client has gone. It does nothing if the request has ended.

        A gateway does not say who hung up. Clients leave every server alike, so such ends tell
        against one that has far more of them.
        """
        self._catch_up()
        lifecycle, may_be_cut = self._lifecycle, False
        if lifecycle.phase is REPLYING:
            # OpenAI's client hangs up at the last event, without waiting for the reply's end.
            if verdicts.ends_stream(self._latest):
                self._finish()
                return
            if may_be_cut := maybe_by_server and not self._error:
                lifecycle.ended_early(monotonic())
        lifecycle.cancel(monotonic())
        if self.resumption and self.state is RESUMING:
            self.resumption.count("client_closed")
        self._end(self._error or "client_closed", may_be_cut)

    def presume_ended(self) -> None:
        """For a reply that nobody reports. It is no error, and nothing is learned."""
        self._lifecycle.cancel(monotonic())
        self._end("")

    def _endpoint_header(self, leg: Leg) -> dict[str, str]:
        return (
            {"x-warmroute-endpoint": leg.endpoint.name} if self._routed.shared.name_endpoint else {}
        )

    def _catch_up(self) -> None:
        """Before anything reads what has been relayed, or changes how the rest is to be."""
        if (watcher := self._steady) and (backlog := watcher.backlog):
            watcher.backlog = None
            if self.resumption:
                self.resumption.kept.before_read = None
            if events := backlog.hand_over():
                self._note_plain(watcher, events)

    def _note_plain(self, watcher: StreamWatcher, events: bytes) -> None:
        watcher.count(events)
        if resumption := self.resumption:
            resumption.kept.add(events)
        self.relayed_bytes += len(events)
        self._latest = events

    def _whole_events(self, data: bytes, done: bool) -> bytes:
        """Clients parse each event as JSON, so half of one must never reach them."""
        data = self._half_event + data
        too_long = len(data) > MAX_EVENT_BYTES
        if resumption := self.resumption:
            if too_long:
                resumption.rule_out(CannotContinue("one of its events is too long"))
            done = done and (not resumption.is_watched or sse.ends_with_done(data))
        end = len(data) if done or too_long else sse.whole_events_end(data)
        self._half_event = data[end:]
        return data[:end]

    def _judge_piece(self, data: bytes, done: bool) -> Failed | None:
        api = self._routed.api
        if self._judge is None:
            if not (
                (api.generates or api is INVOCATIONS) and self.judges_whole(self._content_type)
            ):
                return None
            self._judge = LongBody()
        return None if self._error else self._judge.feed(data, done)

    def _lacks_its_end(self, last: bytes) -> bool:
        """A client of Messages would take half an answer for a whole one."""
        api = self._routed.api
        if not (api.typed_errors and api.generates) or self._error or self.status >= 300:
            return False
        has_finished = self._has_finished or verdicts.has_finished(last)
        return not (has_finished or verdicts.ends_stream(last or self._latest))

    def _failed_in_stream(self, data: bytes, failed: Failed, done: bool) -> Output:
        """The client gets the engine's own error, unless it would miss it or not retry after it."""
        resumption, api = self.resumption, self._routed.api
        # A leg that already has a fault failed in its opening, and could not be tried again.
        is_news = not (self._error or self._lifecycle.sent_leg.fault)
        if resumption and resumption.is_watched and is_news and failed.blames_server:
            resumption.heard_error(data[failed.at :])
            return self._pass_on(data[: failed.at], False, failed.servers_fault)
        self._note(failed)
        if failed.fault is Fault.ERROR_EVENT:
            refusal = stream_errors.to_replace(data[failed.at :], failed.status, api)
        else:
            refusal = refusal_for(failed.fault) if api.generates else None
        if refusal is None:
            return self._pass_on(data, done)
        refusal.is_final = self._routed.job_may_be_running
        # The events before it may be the ones that name the response.
        before, _ = self._pass_on(data[: failed.at], False)
        if self.state is DONE:
            return before, None
        last, cut = self._pass_on(self.error_event(refusal), done)
        return before + last, cut

    def _note(self, failed: Failed) -> None:
        """A failure that the client is going to see, in a reply whose status was 200."""
        if self._error:
            return
        if failed.blames_server:
            self._error = "backend_failed"
            self._lifecycle.retry(failed.servers_fault, monotonic())
        else:
            self._error, self.status = str(failed.status), failed.status

    def _pass_on(self, data: bytes, done: bool, cut: Fault | None = None) -> Output:
        if self._editor:
            data = self._editor.feed(data, done)
        watcher = self._watcher
        had_text = watcher.has_text
        watcher.feed(data)
        if watcher.has_text is not had_text:
            self._lifecycle.first_token(monotonic())
        api = self._routed.api
        if self.streamed and (api.typed_errors or not watcher.has_text):
            self._has_finished = self._has_finished or verdicts.has_finished(data)
            if not (had_text or self._response_id) and stream_errors.has_response_id(api):
                self._response_id = stream_errors.response_id_in(data)
        if resumption := self.resumption:
            try:
                data = resumption.pass_on(data)
            except CannotContinue as obstacle:
                self.give_up(obstacle)
                return b"", None
            if done and not (self._error or resumption.is_whole) and resumption.is_watched:
                cut, done = Fault.BROKEN, False
            done = done or resumption.stopped_early
        data = self._to_client(data, done)
        self._latest = data or self._latest
        if done:
            self._finish()
            return data, None
        if type(watcher) is StreamWatcher:
            is_spliced = resumption and resumption.is_spliced
            changes = self._editor or self._half_event or self.held_back or is_spliced or cut
            has_begun = watcher.is_steady and self.relayed_bytes
            self._steady = watcher if has_begun and not (changes or self._has_failed) else None
        return data, cut

    def _to_client(self, data: bytes, done: bool) -> bytes:
        if self._stripper:
            data = self._stripper.feed(data, done)
        self.relayed_bytes += len(data)
        return data

    def _finish(self) -> None:
        self._lifecycle.finish(self.status, monotonic(), self._watcher.usage)
        self._end(str(self.status) if self.status >= 400 else self._error)

    def _end(self, error: str, may_be_cut: bool = False) -> None:
        if self.state is DONE:
            return
        self._move(DONE)
        if self.resumption:
            self.resumption.end(self._lifecycle.sent_leg)
        self.resumption = self._steady = None
        self._routed.end(error, self.relayed_bytes, may_be_cut)

    def _move(self, state: State) -> None:
        if state not in MOVES[self.state]:
            raise RuntimeError(f"a response cannot go from {self.state} to {state}")
        if self._steady:
            self._catch_up()
        self.state = state
