"""The life of a request: wait, pick, reserve, run the legs, retry, and release exactly once.

Front ends only translate. They are told to send, drop or refuse, and report what happened.
`phases.py` has the phases that it goes through. From `start`, its way is `_attempt`, `_place`
and `_depart`, then `respond`, `first_token` and `finish`. Every failure leads to `_retry` or
`_refuse`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from warmroute.core.adapters import Controller
from warmroute.core.admission.admission import Wait
from warmroute.core.api.faults import Fault
from warmroute.core.api.hold import BACKGROUND
from warmroute.core.api.records import NO_USAGE, Cycle, Endpoint, Leg, Outcome, Usage
from warmroute.core.api.request import Refusal, Request, model_not_found, model_unavailable
from warmroute.core.fleet.health import LAST_RESORT_SECONDS
from warmroute.core.fleet.parties import party_of
from warmroute.core.lifecycle import placement
from warmroute.core.lifecycle.attempts import Attempts
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.lifecycle.phases import (
    MOVES,
    NEW,
    OVER,
    REPLYING,
    SENT,
    WAITING,
    IllegalMove,
    Phase,
)
from warmroute.core.lifecycle.result import RequestResult
from warmroute.core.lifecycle.split import SplitLegs, helper_failure

# Enough for each server of a split request, and for several that turn out unable to load.
MAX_LOAD_WAITS = 16


class Front(Protocol):
    def send(self, leg: Leg) -> None:
        """Start the leg. An encode or prefill leg must not end before this returns."""

    def drop(self, leg: Leg) -> bool:
        """Hang up on a leg, and report nothing more about it. False if it had not left yet."""

    def refuse(self, refusal: Refusal) -> None: ...


class RequestLifecycle:
    """One request, from `start` until `finish`, `cancel` or a refusal.

    `leg` answers the client. Before it run its helpers: every encode leg, then the prefill leg.
    """

    __slots__ = (
        "_attempts",
        "_dispatcher",
        "_first",
        "_front",
        "_helpers",
        "_loads",
        "_reserved",
        "_split",
        "attempts",
        "can_give_way",
        "can_resume",
        "continuations",
        "ended_at",
        "error",
        "leg",
        "may_rescue",
        "on_wait",
        "phase",
        "refused_cycle",
        "refused_for_client",
        "request",
        "waits",
        "whole_usage",
    )

    def __init__(self, dispatcher: Dispatcher, request: Request, front: Front) -> None:
        self.request = request
        self.phase = NEW
        self.leg: Leg | None = None
        # For the record: each attempt's legs, decode first; a cycle that found no server; and
        # how it failed, in the front end's words.
        self.attempts: tuple[Sequence[Leg], ...] = ()
        self.refused_cycle: Cycle | None = None
        self.error = ""
        self.refused_for_client = False
        self.ended_at: float | None = None
        # How each cut in its stream came out, also in the front end's words.
        self.continuations: tuple[str, ...] = ()
        # The counts of a stream that was cut, which no one leg has.
        self.whole_usage: Usage | None = None
        # Its waits in the router, oldest first. `Admission` writes them.
        self.waits: tuple[Wait, ...] = ()
        # A front end sets this to hear of each wait as it begins.
        self.on_wait: Callable[[Wait], None] | None = None
        self._dispatcher = dispatcher
        self._front = front
        self._helpers: Sequence[Leg] = ()
        self._split: SplitLegs | None = None
        self._attempts = Attempts(dispatcher, request)
        # A front end that can continue a begun stream elsewhere sets this before `respond`.
        self.can_resume: Callable[[], bool] | None = None
        # A front end that can stop background work and send it again later, unseen, sets this.
        # Before it says True, it gives the request its prompts again.
        self.can_give_way: Callable[[], bool] | None = None
        # False if the front end cannot take a request back from its server.
        self.may_rescue = True
        # No cycle has run for it yet.
        self._first = True
        # How many times it has waited for its adapter to load.
        self._loads = 0
        # While it does: the legs that will then leave, decode first.
        self._reserved: Sequence[Leg] = ()

    @property
    def over(self) -> bool:
        return self.phase is OVER

    @property
    def sent_leg(self) -> Leg:
        """`leg`, for callers who know that the request has been sent."""
        if self.leg is None:
            raise IllegalMove(self.phase, REPLYING)
        return self.leg

    def result(self, now: float) -> RequestResult:
        """How it went. `now` matters only while it is open."""
        ended_at = self.ended_at
        return RequestResult(
            self.request,
            now if ended_at is None else ended_at,
            ended_at is None,
            self.error,
            self.refused_for_client,
            self.attempts,
            self.refused_cycle,
            self.waits,
            self.continuations,
            self.whole_usage,
        )

    def start(self, now: float, arrived_at: float | None = None) -> None:
        """`arrived_at` is earlier than `now` if the prompt was tokenised first."""
        request, dispatcher = self.request, self._dispatcher
        if self.phase is not NEW:
            raise IllegalMove(self.phase, SENT)
        request.arrived_at = now if arrived_at is None else arrived_at
        dispatcher.fleet.resolve(request)
        dispatcher.scheduler.announce(request)
        group = dispatcher.fleet.pools.of(request)
        request.group = group.name
        group.retry_budget.earn(request)
        dispatcher.admission.classify(request)
        dispatcher.demand.arrived(request)
        if dispatcher.admission.must_queue(request):
            self._move(WAITING)
            dispatcher.admission.queue(self, self._attempt, now)
        elif request.priority < 0 and group.healthy and dispatcher.saturation(now, group.name) >= 1:
            message = "The model servers are saturated, and this request is sheddable."
            self._refuse(Refusal(429, "saturated", message, "rejected-saturated"), now)
        else:
            self._attempt(now)

    def helped(self, leg: Leg, outcome: Outcome, now: float, usage: Usage = NO_USAGE) -> None:
        """An encode or prefill leg has ended. REJECTED means that the request is at fault.

        After any other failure, `leg.fault` may already say which.
        """
        if leg.outcome is not None:
            return
        if outcome is Outcome.DONE:
            self._dispatcher.ledger.finished(leg, now, outcome, usage)
            self._attempts.answered(leg, now)
            if self._split:
                self._split.send_next(now)
            return
        lost_adapter = leg.fault is Fault.NOT_FOUND and self._attempts.lost_its_adapter(leg, now)
        if outcome is not Outcome.REJECTED:
            self._attempts.faulted(leg, leg.fault or _fault_of(outcome), now)
        self._dispatcher.ledger.finished(leg, now, outcome, usage)
        if self.phase is SENT and lost_adapter:
            self._retry(self._attempts.untried(now), now)
        elif self.phase is SENT:
            others, may_split = self._attempts.without_helper(leg, now)
            if others:
                self._retry(others, now, may_split)
            else:
                self._refuse(helper_failure(leg.stage), now)

    def served_by(self, address: str, now: float) -> None:
        """The gateway says who answered, which may be one of the fallbacks."""
        leg, dispatcher = self.sent_leg, self._dispatcher
        if address == leg.endpoint.address or leg.cycle.primary_port:
            return
        if ranks := [e for e in leg.cycle.candidates if e.address == address]:
            other = next((e for e in ranks if e.rank_index == leg.rank_index), ranks[0])
            self._attempts.faulted(leg, Fault.UNREACHABLE, now)
            dispatcher.ledger.finished(leg, now, Outcome.UNSENT)
            self.leg = Leg(leg.cycle, leg.profile, other)
            self.leg.flight = self
            self.attempts += ((self.leg,),)
            dispatcher.ledger.sent(self.leg)

    def respond(self, status: int, now: float) -> dict[str, str] | None:
        """The client is about to see the reply. Gives headers to add, or None to discard it."""
        leg, dispatcher = self.sent_leg, self._dispatcher
        if status >= 300 and self.retry(self._attempts.fault_of(leg, status, now), now):
            return None
        if status == 404 and dispatcher.fleet.has_left(self.request.model):
            # An adapter, which no resolver plugin has found on the servers that remain.
            dispatcher.ledger.finished(leg, now, Outcome.REJECTED)
            self._front.drop(leg)
            self._refuse(model_unavailable(self.request.client_model or self.request.model), now)
            return None
        self._move(REPLYING)
        if self._helpers and dispatcher.handoff.delegated:
            for helper in self._helpers:
                dispatcher.ledger.finished(helper, now, _outcome(status))
        headers = dispatcher.ledger.responded(leg)
        if self.can_resume is None:
            self.request.forget_prompt()
        return headers

    def first_token(self, now: float) -> None:
        self._dispatcher.ledger.first_token(self.sent_leg, now)
        if flow_control := self._dispatcher.admission.last_flow_control:
            flow_control.first_token(self.request)
        if self._attempts.unsettled and self.sent_leg.fault is None:
            self._attempts.clear_request(now)

    def finish(self, status: int, now: float, usage: Usage = NO_USAGE) -> None:
        leg = self.sent_leg
        if self.phase is OVER:
            return
        outcome = Outcome.BROKEN if leg.fault and status < 400 else _outcome(status)
        self._dispatcher.ledger.finished(leg, now, outcome, usage)
        if outcome is Outcome.DONE and status < 300:
            self._attempts.answered(leg, now)
        if self._helpers:
            self._drop_open_legs(now)
        self._end(now)

    def retry(self, fault: Fault | None, now: float) -> bool:
        """`leg` gave no answer. True if the request has moved on, and its reply is to be dropped.

        If not, the front end passes on whatever the server sent, and calls `finish`.
        """
        if fault is None:
            return False
        self._attempts.faulted(self.sent_leg, fault, now)
        return self.phase is SENT and self.resume(fault, now)

    def outgrew(self, now: float) -> bool:
        """Like `retry`, for a request that is too long for `leg`'s server, which is not blamed."""
        return self._attempts.outgrew(self.sent_leg, now) and self.retry(Fault.REJECTED, now)

    def resume(self, fault: Fault, now: float) -> bool:
        """Like `retry`, for a stream that the client has seen part of, and that can go on."""
        leg = self.sent_leg
        self._attempts.faulted(leg, fault, now)
        fault = leg.fault or fault  # Its first fault is the one that counts.
        if others := self._attempts.others_for(leg, fault, now):
            self._dispatcher.ledger.finished(leg, now, _outcome_of(fault, leg))
            self._retry(others, now)
        return bool(others)

    def fault(self, fault: Fault, refusal: Refusal, now: float) -> None:
        """`leg` got no whole answer. Try elsewhere if the client has seen none, or else refuse."""
        leg = self.leg
        if leg and self.phase in (SENT, REPLYING) and not self.retry(fault, now):
            self._dispatcher.ledger.finished(leg, now, _outcome_of(fault, leg))
            self._refuse(refusal, now)

    def rescue(self, leg: Leg, now: float, last_resort: bool) -> None:
        """The leg's server has hung or gone. Unless it is the last resort, lose nothing by it."""
        if not self.may_rescue:
            return
        if leg.stage != "decode":
            if last_resort or not self._attempts.met_silence:
                leg.fault = Fault.SILENT
                self._front.drop(leg)
                self.helped(leg, Outcome.BROKEN, now)
            return
        can_move = self.phase is SENT or (self.can_resume is not None and self.can_resume())
        # A request that meets silence twice is probably slow itself, so it gets much longer.
        waited = last_resort or now - leg.heard_at >= LAST_RESORT_SECONDS
        can_move = can_move and (waited or not self._attempts.met_silence)
        others = self._attempts.others_for(leg, Fault.SILENT, now) if can_move else ()
        if others or last_resort:
            self._attempts.faulted(leg, Fault.SILENT, now)
            self._front.drop(leg)
            self._dispatcher.ledger.finished(leg, now, Outcome.BROKEN)
            if others:
                self._retry(others, now)
            else:
                self._refuse(refusal_for(Fault.SILENT), now)

    def give_way(self, now: float) -> bool:
        """Stops background work and queues it again, if it can be. That is nobody's failure."""
        leg, request = self.leg, self.request
        if leg is None or leg.flight is None or leg.fault or request.outlives_reply:
            return False
        if not (self.can_give_way and self.can_give_way()):
            return False
        request.gave_way += 1
        if leg.first_token_at is not None:
            request.progress_tokens += leg.output_tokens
        self._move(WAITING)
        self._drop_open_legs(now)
        self._helpers, self._loads = (), 0
        self._dispatcher.admission.take_back(self, self._attempt, now)
        return True

    def finds_room(self, now: float) -> bool:
        """A trial decision for background work. One that would be refused need wait no longer."""
        try:
            cycle, _ = self._choose(self._candidates(now), now, first=False, may_split=True)
        except Refusal:
            return True
        return not (cycle.hold and cycle.hold.reason == BACKGROUND)

    def ended_early(self, now: float) -> None:
        """Before `cancel`, if it is not known who hung up."""
        if self.sent_leg.fault is None:
            health, party = self._dispatcher.fleet.health, party_of(self.request)
            health.blame(self.sent_leg.endpoint, Fault.BROKEN, False, now, party)

    def cancel(self, now: float) -> None:
        """The client has gone."""
        if self.phase is OVER:
            return
        if self.phase is WAITING:
            self._dispatcher.admission.cancel(self.request, now)
        for leg in (*self._helpers, self.leg):
            if leg and leg.flight and self._dispatcher.fleet.health.was_overdue(leg, now):
                self._attempts.faulted(leg, Fault.ABANDONED, now)
        self._drop_open_legs(now)
        self._end(now)

    def _attempt(self, now: float, refusal: Refusal | None = None) -> None:
        """The first try at a server, and the next after each wait."""
        if refusal:
            self._refuse(refusal, now)
            return
        try:
            self._place(self._candidates(now), now)
        except Refusal as error:
            self._refuse(error, now)

    def _candidates(self, now: float) -> Sequence[Endpoint]:
        """Raises Refusal."""
        request, dispatcher = self.request, self._dispatcher
        if not self.leg:  # One that gave way keeps its adapter's version.
            if self.phase is not NEW:  # The servers' lists may have changed while it waited.
                dispatcher.fleet.resolve(request)
            if dispatcher.adapters:
                dispatcher.adapters.bind(request, now)
        if dispatcher.quarantine.suspects:
            dispatcher.quarantine.check(request, now)
        return self._attempts.candidates(now)

    def _choose(
        self, candidates: Sequence[Endpoint], now: float, first: bool, may_split: bool
    ) -> tuple[Cycle, Endpoint | Refusal]:
        return placement.choose(
            self._dispatcher,
            self.request,
            candidates,
            now,
            first=first,
            may_split=may_split,
            # Having waited for one copy of its adapter, it does not ask for another.
            may_load_elsewhere=not self._loads,
        )

    def _place(self, candidates: Sequence[Endpoint], now: float, may_split: bool = True) -> None:
        """Chooses servers, and then waits or departs. Raises Refusal."""
        request, dispatcher = self.request, self._dispatcher
        first, self._first = self._first, False
        cycle, pick = self._choose(candidates, now, first, may_split)
        if isinstance(pick, Refusal):
            self.refused_cycle = cycle
            raise pick
        admission = dispatcher.admission
        # A retry has waited enough.
        if cycle.hold and not self.leg and admission.may_hold(request, cycle.hold, now):
            self._move(WAITING)
            admission.hold(self, cycle.hold, self._attempt, now)
            return
        if cycle.must_split and self.leg and self.leg.cycle.prefill and not cycle.prefill:
            raise helper_failure("prefill")
        legs = placement.reserve(dispatcher, cycle, pick)
        adapters = dispatcher.adapters if request.catalog_name else None
        if adapters and (load := adapters.wait_for(request, [leg.endpoint for leg in legs], now)):
            # The legs stay reserved meanwhile, or others would take the slot that it loads.
            self._move(WAITING)
            self._reserved, self._loads = legs, self._loads + 1
            admission.wait(self, load, partial(self._after_load, adapters, may_split), now)
        else:
            self._depart(legs, now)

    def _after_load(self, adapters: Controller, may_split: bool, now: float) -> None:
        legs = self._reserved
        adapters.counters.load_wait_seconds += now - self.waits[-1].began_at
        if all(leg.endpoint.healthy and adapters.has(leg.endpoint, self.request) for leg in legs):
            self._reserved = ()
            self._depart(legs, now)
            return
        self._drop_open_legs(now)
        if self._loads >= MAX_LOAD_WAITS:
            message = f'No server could load the adapter "{self.request.catalog_name}" in time.'
            self._refuse(Refusal(503, "adapter_unavailable", message), now)
        elif self.leg:  # It keeps its version, since a server may have begun the answer.
            self._retry(self._attempts.untried(now), now, may_split)
        else:
            self._attempt(now)

    def _depart(self, legs: Sequence[Leg], now: float) -> None:
        self._move(SENT)
        leg, handoff = legs[0], self._dispatcher.handoff
        self.leg, self._helpers = leg, legs[1:]
        self.attempts += (legs,)
        if self._helpers and not handoff.delegated:
            self._split = SplitLegs(legs, handoff.concurrent, self, self._front.send)
            self._split.send_next(now)
        else:
            leg.flight, leg.heard_at = self, now
            self._front.send(leg)

    def _retry(self, others: Sequence[Endpoint], now: float, may_split: bool = True) -> None:
        """`others` is empty only for a request whose servers have lost its adapter."""
        if not others:
            message = "The model server failed, and no other could load the adapter."
            self._refuse(Refusal(502, "backend_failed", message), now)
            return
        self._drop_open_legs(now)
        try:
            self._place(others, now, may_split)
        except Refusal as refusal:
            if refusal.status == 429 and self._attempts.is_searching:
                refusal = model_not_found(self.request.client_model or self.request.model)
            elif refusal.status == 429:  # Filters left nobody, but the cause is the failed server.
                message = "The model server failed, and no other is eligible."
                refusal = Refusal(502, "backend_failed", message)
            self._refuse(refusal, now)

    def _drop_open_legs(self, now: float) -> None:
        reserved, self._reserved = self._reserved, ()
        for each in reserved:
            self._dispatcher.ledger.finished(each, now, Outcome.UNSENT)
        unsent, self._split = self._split.unsent if self._split else (), None
        for leg in (*self._helpers, self.leg):
            if leg and leg.outcome is None:
                left = leg not in unsent and self._front.drop(leg)
                outcome = Outcome.CANCELLED if left else Outcome.UNSENT
                self._dispatcher.ledger.finished(leg, now, outcome)

    def _refuse(self, refusal: Refusal, now: float) -> None:
        self._dispatcher.demand.refused(self.request, refusal)
        self._drop_open_legs(now)
        front = self._front
        self._end(now)
        front.refuse(refusal)

    def _move(self, phase: Phase) -> None:
        if phase not in MOVES[self.phase]:
            raise IllegalMove(self.phase, phase)
        self.phase = phase

    def _end(self, now: float) -> None:
        self._move(OVER)
        self.ended_at = now
        if flow_control := self._dispatcher.admission.last_flow_control:
            flow_control.ended(self.request, self.leg, now)
        if adapters := self._dispatcher.adapters:
            adapters.release(self.request)
        if self._attempts.unsettled:
            self._attempts.ended_unanswered(now)
        self.can_resume = self.can_give_way = self.on_wait = None
        # The front points back here, and the request log keeps lifecycles for a long time.
        del self._front


def refusal_for(fault: Fault) -> Refusal:
    """What the client is told when no server has sent an error of its own."""
    status, code = {
        Fault.SILENT: (504, "backend_timeout"),
        Fault.LOCAL: (503, "router_busy"),
    }.get(fault, (502, "backend_failed"))
    return Refusal(status, code, f"The model server {fault.value}.")


def _fault_of(outcome: Outcome) -> Fault:
    return Fault.UNREACHABLE if outcome is Outcome.UNSENT else Fault.BROKEN


def _outcome_of(fault: Fault, leg: Leg) -> Outcome:
    if not fault.sent:
        return Outcome.UNSENT
    may_have_run = fault in (Fault.BROKEN, Fault.GARBLED, Fault.SILENT)
    return Outcome.BROKEN if may_have_run or leg.first_token_at is not None else Outcome.REJECTED


def _outcome(status: int) -> Outcome:
    return Outcome.DONE if status < 400 else Outcome.REJECTED
