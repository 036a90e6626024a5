"""One stream's way from a cut to its continuation, and the count of how each cut came out."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from warmroute.core import Endpoint, Leg, Refusal, Usage
from warmroute.core.api.faults import Fault
from warmroute.core.lifecycle.lifecycle import refusal_for
from warmroute.front.kept_streams import MemoryBudget, NotKept, ReplayBuffer
from warmroute.front.pacing import Ticket
from warmroute.front.routed import RoutedRequest
from warmroute.wire import body, continuation, sse, transcript, verdicts
from warmroute.wire.body import Fields
from warmroute.wire.continuation import Continuation, Next, Tokenized
from warmroute.wire.engines import dialect_of
from warmroute.wire.replies import read_usage
from warmroute.wire.splice import Seam, Splice
from warmroute.wire.transcript import CannotContinue, Transcript

# Puts a continuation's questions to a server, given whether an earlier one answered 404, and the
# stream's route. It gives the replies of /tokenize under their names, and the server's limit on
# the answer's tokens if it told one.
AskServer = Callable[
    [Endpoint, bool, Continuation, str], Awaitable[tuple[Mapping[str, Tokenized], int | None]]
]
# The depth was checked when the request came in.
ANY_DEPTH = 1 << 20
_NO_SERVER = "no other server could take it"
# Parsed in one turn of the event loop: about 500 events, or 2 ms that other streams wait.
_BLOCKS_PER_TURN = 4


class Resumption:
    """From the first text that a client is sent, until its request ends."""

    def __init__(self, routed: RoutedRequest, memory: MemoryBudget) -> None:
        self._lifecycle = lifecycle = routed.lifecycle
        self.first_leg = lifecycle.sent_leg
        # False if only the router asked for the usage. A whole answer then never waits for it.
        self._owes_usage = routed.usage_stripper is None
        self._api, self._counts = routed.api, routed.shared.telemetry.continuations
        self._engine_said = ""
        self._memory, self._team = memory, lifecycle.request.team
        self.kept = ReplayBuffer(memory, routed.body.data, lifecycle.request.token_ids, self._team)
        # Its place among the streams that are being continued, from a cut to the next reply.
        self._ticket: Ticket | None = None
        # False if the config routes without reading prompts.
        self._has_prompts = bool(lifecycle.request.prompts)
        self._seam: Seam | None = None
        self._splice: Splice | None = None
        self._obstacle: CannotContinue | None = None
        # Whether the router itself made the present break in the stream. That is no cut.
        self._gave_way = False
        # Only of a known engine can it be said that a stream without [DONE] has been cut.
        self.is_watched = dialect_of(self.first_leg.endpoint.metrics.engine).continues_streams
        if self.is_watched:
            lifecycle.can_resume = self.is_possible
        else:
            self.rule_out(CannotContinue("its engine is not known to do that safely"))

    @property
    def is_whole(self) -> bool:
        """Whether the client has been sent the end of the stream."""
        return sse.ends_with_done(self.kept.latest)

    @property
    def is_spliced(self) -> bool:
        """Whether events are rewritten, as those of a later server are."""
        return self._splice is not None

    @property
    def stopped_early(self) -> bool:
        """Whether the stream is whole although its server is still writing."""
        return self._splice is not None and self._splice.stopped

    @property
    def is_planned(self) -> bool:
        """Whether the request that continues it after the latest cut has been written."""
        return self._seam is not None

    @property
    def cause(self) -> Refusal:
        """What to tell the client if the rest does not come."""
        if self._gave_way:
            return Refusal(503, "backend_failed", "The request was stopped for more urgent ones.")
        return refusal_for(self.first_leg.fault or Fault.BROKEN)

    def fields(self) -> Fields:
        """The request's. Raises CannotContinue."""
        try:
            return body.parse(self.kept.body(), ANY_DEPTH)
        except Refusal:  # The body was passed on unread.
            raise CannotContinue("its request is not a JSON object") from None

    def pass_on(self, events: bytes) -> bytes:
        """Gives what the client is to get of whole events. Raises CannotContinue."""
        if self._splice:
            events = self._splice.feed(events)
        if events:
            self.kept.add(events)
        return events

    def heard_error(self, events: bytes) -> None:
        """If these begin with the engine's own error, a client that gets no more is told it."""
        with suppress(CannotContinue):
            match transcript.decode(next(sse.payloads(events), b"")):
                case {"error": {"message": str(message)}}:
                    self._engine_said = f' It said: "{message}".'

    def is_possible(self) -> bool:
        """After a failure. It is quick, because all the streams of a server fail at once.

        So it reads only the stream's start, where reasoning is, and its end, where tool calls are.
        """
        if not self._obstacle:
            try:
                fields, ending = self.fields(), self.kept.ending()
                events = next(self.kept.blocks()) + ending
                continuation.check(self._api, fields, events, verdicts.has_finished(ending))
                self._recall_prompt(fields)
            except CannotContinue as obstacle:
                self.rule_out(obstacle)
        return not self._obstacle

    def missing_end(self) -> bytes | None:
        """What the client still lacks, if that takes no server."""
        if self.is_whole:
            return b""
        try:
            if verdicts.has_finished(ending := self.kept.ending()):
                return self._end_without_server(self.fields(), transcript.read(ending))
        except CannotContinue as obstacle:
            self.rule_out(obstacle)
        return None

    def step_aside(self, is_streaming: bool) -> bool:
        """Prepares for a stop of any length. False means not now, and CannotContinue never."""
        if not self.kept.can_be_pinned:
            return False
        ending = self.kept.ending()
        transcript.check_plain(next(self.kept.blocks()) + ending)
        if verdicts.has_finished(ending):
            raise CannotContinue("it has finished")
        self._recall_prompt(self.fields())
        self.kept.pin()
        self._gave_way = self._gave_way or is_streaming
        self._leave_line()
        self.moved_on()
        return True

    def moved_on(self) -> None:
        """After a cut, the request has been placed again."""
        self._seam = self._splice = None

    async def plan(self, ask: AskServer) -> Next | bytes:
        """The next request, or the stream's last events. Raises CannotContinue."""
        sent = await self._read_in_turn()
        fields = self.fields()
        if (end := self._end_without_server(fields, sent)) is not None:
            return end
        rest = Continuation(self._api, self.kept.body(), fields, sent)
        legs = [attempt[0] for attempt in self._lifecycle.attempts]
        one_lacked_route = any(leg.fault is Fault.NOT_FOUND for leg in legs)
        step = rest.plan(*await ask(legs[-1].endpoint, one_lacked_route, rest, self._api.path))
        if isinstance(step, Next):
            self._seam = step.seam
        return step

    def taken_up(self) -> None:
        """The next server's reply begins."""
        assert self._seam is not None
        self._splice = Splice(self._seam)
        self._engine_said = ""
        self._leave_line()
        self.count("continued")
        self._gave_way = False

    def completed_by(self, end: bytes) -> None:
        """The router wrote the last events itself, so no leg has reported their counts."""
        self.count("completed")
        self._lifecycle.whole_usage = read_usage(end)

    def rule_out(self, obstacle: CannotContinue) -> None:
        self._obstacle = self._obstacle or obstacle.with_traceback(None)
        self.kept.release()
        self._leave_line()

    def gave_up(self, refusal: Refusal) -> Refusal:
        """Counts the cut, and adds to the error why the stream ends there."""
        obstacle = self._obstacle
        if obstacle is None or isinstance(obstacle, ServerDeclined):
            self.count("failed")
        else:
            self.count("not_kept" if isinstance(obstacle, NotKept) else "unsupported")
        why = f" The answer cannot be continued: {obstacle or _NO_SERVER}."
        message = refusal.message + self._engine_said + why
        return Refusal(refusal.status, refusal.code, message, refusal.reason)

    def count(self, outcome: str) -> None:
        """Giving way counts only if it loses the answer."""
        is_cut = not self._gave_way or outcome not in ("continued", "completed", "client_closed")
        if is_cut:
            self._counts[outcome] += 1
        if is_cut or outcome == "completed":  # No leg shows that such a request was answered.
            self._lifecycle.continuations += (outcome,)

    def end(self, last_leg: Leg) -> None:
        """The last leg's server took the text so far for prompt, so its counts are corrected."""
        self.kept.release()
        self._leave_line()
        if seam := self._seam:
            _, output, cached = last_leg.usage
            self._lifecycle.whole_usage = Usage(
                seam.prompt_tokens,
                None if output is None else seam.output_tokens + output,
                None if cached is None else min(cached, seam.prompt_tokens),
            )

    def _recall_prompt(self, fields: Fields) -> None:
        """The request forgot its prompt when the reply began, and needs it to be placed again."""
        request = self._lifecycle.request
        if self._has_prompts and self._api.read_prompts:
            request.prompts = self._api.read_prompts(fields)
        request.token_ids = self.kept.token_ids

    def _end_without_server(self, fields: Fields, sent: Transcript) -> bytes | None:
        return continuation.missing_end(fields if self._owes_usage else {}, sent)

    async def _read_in_turn(self) -> Transcript:
        """Waits until it may be parsed, and then until there is room for copies of its body."""
        legs, memory = self._lifecycle.attempts[-1], self._memory
        for leg in legs:  # Their servers have been sent nothing, so the silence is not theirs.
            leg.paused = True
        try:
            sent = await self._parse()
            size = len(self.kept.body())
            self._ticket = self._ticket or memory.continuing.join(self._team, size)
            await self._ticket.admitted.wait()
            return sent
        finally:
            for leg in legs:
                leg.paused = False

    async def _parse(self) -> Transcript:
        """In slices. A thread would hold the interpreter's lock just as much."""
        ticket, parts = self._memory.parsing.join(self._team), []
        try:
            await ticket.admitted.wait()
            for number, events in enumerate(self.kept.blocks()):
                if number % _BLOCKS_PER_TURN == 0:
                    await asyncio.sleep(0)
                transcript.check_plain(events)
                parts.append(transcript.read(events))
        finally:
            self._memory.parsing.leave(ticket)
        return transcript.joined(parts)

    def _leave_line(self) -> None:
        if ticket := self._ticket:
            self._ticket = None
            self._memory.continuing.leave(ticket)


class ServerDeclined(CannotContinue):
    """The next server works, but would not do what a continuation needs."""
