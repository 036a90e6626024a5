"""The life of a request: wait, pick, reserve, run the legs, retry, and release exactly once.

Front ends only translate. They are told to send, drop or refuse, and report what happened.
`phases.py` has the phases that a flight goes through.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from warmroute.core.dispatch import Dispatcher
from warmroute.core.gate import Gate
from warmroute.core.phases import (
    AT_GATE,
    HELD,
    MOVES,
    NEW,
    OVER,
    REPLYING,
    SENT,
    IllegalMove,
    Phase,
)
from warmroute.core.queue import Hold
from warmroute.core.records import NO_USAGE, Cycle, Endpoint, Leg, Outcome, Usage
from warmroute.core.request import Refusal, Request

# Statuses by which a server says "not me, not now". Any other would recur on the next one.
RETRY_STATUSES = frozenset({502, 503, 504})


class Front(Protocol):
    def send(self, leg: Leg) -> None:
        """Start the leg. An encode or prefill leg must not end before this returns."""

    def drop(self, leg: Leg) -> bool:
        """Hang up on a leg, and report nothing more about it. False if it had not left yet."""

    def refuse(self, refusal: Refusal) -> None: ...


class Flight:
    """One request, from `start` until `finish`, `cancel` or a refusal.

    `leg` answers the client. Before it run its helpers: every encode leg, then the prefill leg.
    """

    __slots__ = (
        "_dispatcher",
        "_front",
        "_gate",
        "_helpers",
        "_hold",
        "_may_hold",
        "_tried",
        "_unsent",
        "attempts",
        "error",
        "leg",
        "phase",
        "refused_cycle",
        "request",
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
        self._gate: Gate | None = None
        self._dispatcher = dispatcher
        self._front = front
        self._helpers: Sequence[Leg] = ()
        self._unsent: Sequence[Leg] = ()
        self._tried: tuple[Endpoint, ...] = ()
        self._hold: Hold | None = None
        self._may_hold = True

    @property
    def over(self) -> bool:
        return self.phase is OVER

    @property
    def sent_leg(self) -> Leg:
        """`leg`, for callers who know that the request has been sent."""
        if self.leg is None:
            raise IllegalMove(self.phase, REPLYING)
        return self.leg

    def start(self, now: float, arrived_at: float | None = None) -> None:
        """`arrived_at` is earlier than `now` if the prompt was tokenised first."""
        request, dispatcher = self.request, self._dispatcher
        request.arrived_at = now if arrived_at is None else arrived_at
        dispatcher.fleet.resolve(request)
        if dispatcher.gate and request.runs_model:
            self._move(AT_GATE)
            self._gate = gate = dispatcher.gate
            gate.enter(request, self._admitted, now)
            # Holding it again later would undo the order in which the gate lets requests go.
            self._may_hold = request not in gate.waiting
        elif request.priority < 0 and dispatcher.fleet.healthy and dispatcher.saturation(now) >= 1:
            message = "The model servers are saturated, and this request is sheddable."
            self._refuse(Refusal(429, "saturated", message, "rejected-saturated"), now)
        else:
            self._attempt(now)

    def helped(self, leg: Leg, outcome: Outcome, now: float, usage: Usage = NO_USAGE) -> None:
        """An encode or prefill leg has ended. REJECTED means that the request is at fault."""
        if leg.outcome is not None:
            return
        dispatcher = self._dispatcher
        dispatcher.ledger.finished(leg, now, outcome, usage)
        if outcome is Outcome.DONE:
            dispatcher.fleet.succeeded(leg.endpoint)
            self._send_next()
        elif self.phase is SENT:
            if outcome is not Outcome.REJECTED:
                dispatcher.fleet.failed(leg.endpoint, self.request.model, now)
            self._replace_helper(leg, now)

    def served_by(self, address: str, now: float) -> None:
        """The gateway says who answered, which may be one of the fallbacks."""
        leg, dispatcher = self.sent_leg, self._dispatcher
        if address == leg.endpoint.address or leg.cycle.primary_port:
            return
        if other := next((e for e in leg.cycle.candidates if e.address == address), None):
            dispatcher.ledger.finished(leg, now, Outcome.UNSENT)
            dispatcher.fleet.failed(leg.endpoint, self.request.model, now)
            self.leg = Leg(leg.cycle, leg.profile, other)
            self.attempts += ((self.leg,),)
            dispatcher.ledger.sent(self.leg)

    def respond(self, status: int, now: float) -> dict[str, str] | None:
        """The server answered. Gives headers to add, or None if the answer is to be discarded."""
        leg, dispatcher = self.sent_leg, self._dispatcher
        if status >= 400:
            if status >= 500:
                dispatcher.fleet.failed(leg.endpoint, self.request.model, now)
            # For a listed model: the adapter was unloaded since, or this engine lacks the route.
            elsewhere = status == 404 and self.request.model in (leg.endpoint.models or ())
            if (elsewhere or status in RETRY_STATUSES) and (others := self._alternatives(leg)):
                dispatcher.ledger.finished(leg, now, Outcome.REJECTED)
                self._retry(others, now)
                return None
        self._move(REPLYING)
        if self._helpers and dispatcher.handoff.delegated:
            for helper in self._helpers:
                dispatcher.ledger.finished(helper, now, _outcome(status))
        headers = dispatcher.ledger.responded(leg)
        self.request.forget_prompt()
        return headers

    def first_token(self, now: float) -> None:
        self._dispatcher.ledger.first_token(self.sent_leg, now)

    def finish(self, status: int, now: float, usage: Usage = NO_USAGE) -> None:
        leg = self.sent_leg
        if self.phase is OVER:
            return
        if status < 400:
            self._dispatcher.fleet.succeeded(leg.endpoint)
        self._dispatcher.ledger.finished(leg, now, _outcome(status), usage)
        if self._helpers:
            self._drop_open_legs(now)
        self._end()

    def fail(self, outcome: Outcome, refusal: Refusal, now: float) -> None:
        """`leg` got no whole answer. Try elsewhere if the client has seen none of it."""
        leg = self.leg
        if leg is None or self.phase is OVER:
            return
        self._dispatcher.ledger.finished(leg, now, outcome)
        self._dispatcher.fleet.failed(leg.endpoint, self.request.model, now)
        if others := self._alternatives(leg):
            self._retry(others, now)
        else:
            self._refuse(refusal, now)

    def cancel(self, now: float) -> None:
        """The client has gone."""
        if self.phase is OVER:
            return
        if self.phase is HELD and self._hold:
            self._dispatcher.queue.remove(self._hold)
        elif self.phase is AT_GATE and self._gate:
            self._gate.leave(self.request)
        self._drop_open_legs(now)
        self._end()

    def _move(self, phase: Phase) -> None:
        if phase not in MOVES[self.phase]:
            raise IllegalMove(self.phase, phase)
        self.phase = phase

    def _end(self) -> None:
        self._move(OVER)
        # The front points back at the flight, and the journal keeps flights for a long time.
        del self._front

    def _admitted(self, now: float, refusal: Refusal | None) -> None:
        if refusal:
            self._refuse(refusal, now)
        else:
            self._attempt(now)

    def _attempt(self, now: float) -> None:
        if self.phase is not NEW:  # The servers' lists may have changed while it waited.
            self._dispatcher.fleet.resolve(self.request)
        try:
            candidates = self._dispatcher.fleet.candidates(self.request.model)
            if self.request.subset is not None:
                candidates = _within(self.request.subset, candidates)
            self._place(candidates, now)
        except Refusal as refusal:
            self._refuse(refusal, now)

    def _place(self, candidates: Sequence[Endpoint], now: float, may_split: bool = True) -> None:
        dispatcher = self._dispatcher
        cycle = Cycle(self.request, candidates, now, dispatcher.rng)
        cycle.may_split = may_split and self.request.generates
        cycle.must_split = not dispatcher.handoff.local_fallback
        cycle.first = not (self._hold or self._tried)
        try:
            picks = dispatcher.scheduler.schedule(cycle)
        except Refusal:
            self.refused_cycle = cycle
            raise
        # A retry has waited enough.
        hold = cycle.hold if self._may_hold and not self._tried else None
        if hold and dispatcher.queue.add(hold, self._attempt, now):
            self._move(HELD)
            self._hold = hold
            return
        if cycle.must_split and self.leg and self.leg.cycle.prefill and not cycle.prefill:
            raise _helper_failure("prefill")
        self._move(SENT)
        self.leg = leg = Leg(cycle, cycle.primary, picks[0])
        self._helpers = _helper_legs(leg) if cycle.prefill or cycle.encoders else ()
        self.attempts += ((leg, *self._helpers),)
        dispatcher.ledger.sent(leg)
        for helper in reversed(self._helpers):
            dispatcher.ledger.sent(helper)
        if self._helpers and not dispatcher.handoff.delegated:
            self._unsent = [*self._helpers, leg]
            self._send_next()
        else:
            self._front.send(leg)

    def _send_next(self) -> None:
        """The next stage, once the one before has ended."""
        unsent = self._unsent
        if not unsent:
            return
        if any(leg.outcome is None and leg not in unsent for leg in self._helpers):
            return
        stage = unsent[0].stage
        together = stage == "prefill" and self._dispatcher.handoff.concurrent
        due = [leg for leg in unsent if together or leg.stage == stage]
        self._unsent, front = unsent[len(due) :], self._front
        for leg in due:
            front.send(leg)

    def _replace_helper(self, failed: Leg, now: float) -> None:
        """Plan again without it: with another helper while retries last, and then with none."""
        dispatcher = self._dispatcher
        again = failed.outcome is not Outcome.REJECTED and len(self._tried) < dispatcher.retries
        self._tried += (failed.endpoint,)
        others = self._untried()
        if others and (again or dispatcher.handoff.local_fallback):
            self._retry(others, now, may_split=again)
        else:
            self._refuse(_helper_failure(failed.stage), now)

    def _alternatives(self, leg: Leg) -> list[Endpoint]:
        if self.phase is REPLYING or len(self._tried) >= self._dispatcher.retries:
            return []
        self._tried += (leg.endpoint,)
        others, cycle = self._untried(), leg.cycle
        if len(cycle.results) > 1 or self._helpers:
            return others
        return [e for e in cycle.results[leg.profile].picks if e in others] or others

    def _untried(self) -> list[Endpoint]:
        try:
            serving = self._dispatcher.fleet.candidates(self.request.model)
        except Refusal:
            return []
        return [e for e in serving if e not in self._tried]

    def _retry(self, others: Sequence[Endpoint], now: float, may_split: bool = True) -> None:
        self._drop_open_legs(now)
        try:
            self._place(others, now, may_split)
        except Refusal as refusal:
            if refusal.status == 429:  # Filters left nobody, but the cause is the failed server.
                message = "The model server failed, and no other is eligible."
                refusal = Refusal(502, "backend_failed", message)
            self._refuse(refusal, now)

    def _drop_open_legs(self, now: float) -> None:
        unsent, self._unsent = self._unsent, ()
        for leg in (*self._helpers, self.leg):
            if leg and leg.outcome is None:
                left = leg not in unsent and self._front.drop(leg)
                outcome = Outcome.CANCELLED if left else Outcome.UNSENT
                self._dispatcher.ledger.finished(leg, now, outcome)

    def _refuse(self, refusal: Refusal, now: float) -> None:
        self._drop_open_legs(now)
        front = self._front
        self._end()
        front.refuse(refusal)


def _within(subset: frozenset[str], candidates: Sequence[Endpoint]) -> list[Endpoint]:
    if allowed := [e for e in candidates if e.address in subset or e.host.strip("[]") in subset]:
        return allowed
    message = "No healthy server is in the gateway's subset."
    raise Refusal(503, "no_endpoints", message, "rejected-no-endpoints")


def _outcome(status: int) -> Outcome:
    return Outcome.DONE if status < 400 else Outcome.REJECTED


def _helper_failure(stage: str) -> Refusal:
    return Refusal(502, "backend_failed", f"The {stage} server failed, and nothing can stand in.")


def _helper_legs(leg: Leg) -> list[Leg]:
    """In the order of execution. A server does not hand work to itself."""
    cycle = leg.cycle
    if not cycle.may_split or cycle.prefill is leg.endpoint:
        cycle.prefill = None
    reader = cycle.prefill or leg.endpoint
    cycle.encoders = [e for e in cycle.encoders if e is not reader and cycle.may_split]
    stages = [("encode", e) for e in cycle.encoders]
    if cycle.prefill:
        stages.append(("prefill", cycle.prefill))
    return [Leg(cycle, _profile_of(cycle, e), e, stage) for stage, e in stages]


def _profile_of(cycle: Cycle, helper: Endpoint) -> str:
    others = (
        name for name, r in cycle.results.items() if name != cycle.primary and helper in r.picks
    )
    return next(others, "")
