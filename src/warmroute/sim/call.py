"""One simulated request: its client, and the router's front end for it.

It treats replies as `serve` does. It retries until the first token, holds back the start of a
trial, and continues a cut stream elsewhere with the text so far added to the prompt.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from warmroute.core import Leg, Outcome, Refusal, Request, Usage
from warmroute.core.api.faults import Fault
from warmroute.core.api.health_state import State
from warmroute.core.api.records import NO_USAGE
from warmroute.core.lifecycle.hold_back import may_show
from warmroute.core.lifecycle.lifecycle import RequestLifecycle, refusal_for
from warmroute.report.stats import Record
from warmroute.sim.engine import Job
from warmroute.sim.faults import MIDWAY, InjectedFault, Kind
from warmroute.sim.network import RACK_LABEL
from warmroute.sim.reporting_cache import Blocks
from warmroute.sim.stream import Stream, tokens_sent
from warmroute.sim.world import BASE_MODEL, World
from warmroute.workload.item import Item

# How long a server takes to fail a request that it does not run. A guess.
QUICK_FAILURE_SECONDS = 0.001
# The default of --response-timeout.
RESPONSE_TIMEOUT_SECONDS = 600.0
# A record's `refusal` if its client hung up.
CLIENT_TIMEOUT = "client_timeout"

_STATUSES = {Kind.TOO_MANY: 429, Kind.NOT_FOUND: 404, Kind.INTERNAL: 500, Kind.FULL: 503}
_HELPER_FAULTS = {404: Fault.NOT_FOUND, 429: Fault.BUSY, 503: Fault.BUSY}
# What a front end makes of each. The kinds that are in neither table are silence.
_SEEN_AS = {
    Kind.ERROR_EVENT: Fault.ERROR_EVENT,
    Kind.LATE_ERROR: Fault.ERROR_EVENT,
    Kind.ABORT: Fault.ABORTED,
    Kind.LATE_ABORT: Fault.ABORTED,
    Kind.EMPTY: Fault.EMPTY,
    Kind.CUT: Fault.BROKEN,
    Kind.CUT_EVENT: Fault.BROKEN,
    Kind.DEATH: Fault.REFUSED,
}


class Call:
    __slots__ = ("_relayed", "_shown", "flight", "item", "on_end", "record", "text", "world")

    def __init__(self, world: World, item: Item, session: str = "") -> None:
        self.world, self.item, self.text = world, item, item.text()
        self.record = Record(world.now, len(self.text) // 4, item.output_tokens, item.adapter)
        # The leg whose tokens the client is getting, and how many it got from earlier legs.
        self._shown: Leg | None = None
        self._relayed = 0
        self.on_end: Callable[[], None] | None = None
        clients = world.clients
        request = Request(
            model=item.adapter or item.base_model or BASE_MODEL,
            prompts=[[self.text]],
            stream=clients.stream,
            max_output_tokens=item.output_tokens if clients.state_lengths else None,
            ttft_target=clients.ttft_target,
            tpot_target=clients.tpot_target,
            size=len(self.text),
            priority=item.priority,
            tenant=item.tenant,
            token_ids=[self.text] if world.precise else (),
            session=session,
            max_pause_seconds=clients.max_pause,
        )
        self.flight = RequestLifecycle(world.dispatcher, request, self)
        if clients.can_give_way:
            self.flight.can_give_way = _always
        if clients.timeout < math.inf:
            world.later(clients.timeout, self._give_up)

    # What the flight asks for

    def send(self, leg: Leg) -> None:
        world, item = self.world, self.item
        engine = world.engines[leg.endpoint]
        request = self.flight.request
        adapter = request.model if request.catalog_name else item.adapter
        blocks = Blocks(self.text, engine.spec.block_tokens, adapter)
        # If only its end is missing, a stream goes on for one token with no text.
        output = max(item.output_tokens - self._relayed, 1) if leg.stage == "decode" else 1
        prompt = self.record.prompt_tokens + self._relayed
        fault = world.fault_for_request(leg.endpoint) if world.faults else None
        world.jobs[leg] = job = Job((self, leg, fault), adapter, blocks, prompt, output)
        if leg.stage == "decode":
            style = world.text_rng.random()
            if world.clients.stream:
                leg.progress = Stream(job, engine.spec.tokens_per_event)
            if engine.spec.cache_answers:
                job.answer_blocks = blocks.follow_with(item.answer_text(style))
        if not world.precise:
            blocks.forget_text()
        if leg.endpoint.health.state is State.REMOVED:  # It died while the prefill ran.
            world.later(0, partial(self.fail, leg, Fault.REFUSED))
        elif fault and not self._runs_despite(fault, leg, job):
            return
        elif request.catalog_name and adapter not in world.registered[leg.endpoint.first_rank]:
            world.later(QUICK_FAILURE_SECONDS, partial(self._answer_with_status, leg, 404))
        elif not engine.can_hold(job):
            world.later(0, partial(self._answer_with_status, leg, 400))
        elif leg.stage == "decode" and (source := leg.cycle.prefill):
            job.prefilled = True
            near = source.labels.get(RACK_LABEL) == leg.endpoint.labels.get(RACK_LABEL)
            seconds = world.network.transfer_seconds(engine.uncached_tokens(job), near)
            world.deliver(leg, seconds)
        else:
            world.deliver(leg)

    def drop(self, leg: Leg) -> bool:
        world = self.world
        if job := world.jobs.pop(leg, None):
            engine = world.engines[leg.endpoint]
            if leg is self._shown:
                self._shown = None
                self._relayed += tokens_sent(job, engine.spec.tokens_per_event)
            engine.abort(job, world.now)
            world.parked.pop(leg, None)
        self._may_have_ended()
        return True

    def refuse(self, refusal: Refusal) -> None:
        if refusal.code == "plugin_failed":
            raise refusal
        self.record.refusal = refusal.reason or refusal.code
        self._end()

    # What the servers do

    def first_token(self, leg: Leg, job: CallJob) -> None:
        if self.record.first_token_at is None and not self._relayed:
            if not job.prefilled:
                self.record.cached_tokens = job.cached_tokens
            if leg.stage == "decode":
                self.record.split = job.prefilled
        if leg.stage != "decode":
            return
        if not self.world.clients.stream:
            if job.owner[2] is None or job.owner[2].kind not in MIDWAY:
                self.record.first_token_at = self.world.now
        else:
            self._show_when_due(leg, job)

    def last_token(self, leg: Leg, job: CallJob) -> None:
        world, fault = self.world, job.owner[2]
        if leg not in world.jobs:  # Another job of the same step has led to its being dropped.
            return
        if fault and fault.kind in MIDWAY:
            if world.clients.stream and leg.stage == "decode":
                self._show_when_due(leg, job)
            if fault.kind in _SEEN_AS:
                self.fail(leg, _SEEN_AS[fault.kind])
            return
        # The leg points back at the job. With that cycle left to the garbage collector, a run
        # took a tenth longer.
        del world.jobs[leg], job.owner
        cached = self.record.cached_tokens if world.clients.cached_tokens else None
        usage = Usage(job.prompt_tokens, job.output_tokens, cached)
        if leg.stage != "decode":
            self.flight.helped(leg, Outcome.DONE, world.now, usage)
            return
        if world.clients.stream:
            self._show(leg)
        else:
            self.flight.respond(200, world.now)
        is_given = world.clients.usage or not world.clients.stream
        self.flight.finish(200, world.now, usage if is_given else NO_USAGE)
        self._end()

    def fail(self, leg: Leg, fault: Fault) -> None:
        if leg not in self.world.jobs:
            return
        flight, now, begun = self.flight, self.world.now, leg is self._shown
        self.drop(leg)
        if leg.stage != "decode":
            leg.fault = fault
            flight.helped(leg, Outcome.BROKEN if fault.sent else Outcome.UNSENT, now)
        elif not (begun and flight.resume(fault, now)):
            flight.fault(fault, refusal_for(fault), now)

    def _runs_despite(self, fault: InjectedFault, leg: Leg, job: CallJob) -> bool:
        """Arranges the failure. False if the engine never sees the request."""
        kind, later = fault.kind, self.world.later
        if kind in _STATUSES:
            later(QUICK_FAILURE_SECONDS, partial(self._answer_with_status, leg, _STATUSES[kind]))
        elif kind not in _SEEN_AS:
            later(RESPONSE_TIMEOUT_SECONDS, partial(self.fail, leg, Fault.SILENT))
        elif kind not in MIDWAY:
            later(QUICK_FAILURE_SECONDS, partial(self.fail, leg, _SEEN_AS[kind]))
        if kind in MIDWAY:
            job.output_tokens = fault.tokens_made(job.output_tokens)
        return kind in MIDWAY or kind is Kind.ASLEEP

    def _answer_with_status(self, leg: Leg, status: int) -> None:
        flight, now = self.flight, self.world.now
        if leg.stage != "decode" and status != 400:
            self.fail(leg, _HELPER_FAULTS.get(status, Fault.SERVER_ERROR))
        elif self.world.jobs.pop(leg, None) is None:
            return
        elif leg.stage != "decode":
            flight.helped(leg, Outcome.REJECTED, now)
        elif flight.respond(status, now) is not None:
            flight.finish(status, now)
            self._end()

    # What the client gets

    def _show_when_due(self, leg: Leg, job: CallJob) -> None:
        """Looks again after each of the engine's steps, for as long as the reply is held back."""
        world = self.world
        if leg not in world.jobs:
            return
        if may_show(leg.progress.events, True, leg.on_trial):
            self._show(leg)
        elif job.tokens < job.output_tokens:
            seconds = job.engine.next_step_at(world.now) - world.now
            world.later(max(seconds, 1e-6), partial(self._show_when_due, leg, job))

    def _show(self, leg: Leg) -> None:
        if self._shown is leg:
            return
        self._shown, flight, now = leg, self.flight, self.world.now
        flight.can_resume = _always
        flight.respond(200, now)
        flight.first_token(now)
        self.record.first_token_at = self.record.first_token_at or now

    def give_up_if_silent(self) -> None:
        if self._shown is None and not self._relayed:
            self._give_up()

    def _give_up(self) -> None:
        if not self.flight.over:
            self.record.refusal = CLIENT_TIMEOUT
            self.flight.cancel(self.world.now)
            self._end()

    def _end(self) -> None:
        """The record already has what only the engine knows, such as a whole reply's TTFT."""
        result, record = self.flight.result(self.world.now), self.record
        record.endpoint = result.leg.endpoint.name if result.leg else ""
        record.finished_at = result.until if result.answered else None
        if result.request.stream:
            record.first_token_at = result.first_token_at
        # A timer or a cycle may keep a call long after its end. With agents' prompts of 400 KB
        # kept too, 1,400 turns took 775 MB.
        self.text = b""
        result.request.forget_prompt()
        self._may_have_ended()

    def _may_have_ended(self) -> None:
        """The flight may be in the middle of a step, so it is asked afterwards."""
        if self.on_end:
            self.world.later(0, self._tell_if_ended)

    def _tell_if_ended(self) -> None:
        if self.flight.over and (on_end := self.on_end):
            self.on_end = None
            on_end()


# A job's owner: its call, its leg, and the fault that has struck it.
CallJob = Job[tuple[Call, Leg, InjectedFault | None]]


def _always() -> bool:
    return True
