"""The life of a request: wait, pick, reserve, send, retry, and release exactly once.

Front ends only translate. They are told to send or refuse, and report back what happened.
"""

from __future__ import annotations

from collections.abc import Sequence
from random import Random
from typing import Protocol

from warmroute.core.cycle import Cycle
from warmroute.core.endpoint import Endpoint
from warmroute.core.fleet import Fleet
from warmroute.core.ledger import NO_USAGE, Ledger, Leg, Outcome, Usage
from warmroute.core.queue import Hold, Queue
from warmroute.core.request import Refusal, Request
from warmroute.core.scheduler import Scheduler

# Statuses by which a server says "not me, not now". Any other would recur on the next one.
RETRY_STATUSES = frozenset({502, 503, 504})


class Front(Protocol):
    def send(self, leg: Leg) -> None: ...

    def refuse(self, refusal: Refusal) -> None: ...


class Dispatcher:
    def __init__(self, scheduler: Scheduler, rng: Random, retries: int = 2) -> None:
        self.scheduler = scheduler
        self.rng = rng
        self.retries = retries
        self.ledger = Ledger(scheduler.plugins)
        self.fleet = Fleet(self.ledger)
        self.queue = Queue()


class Flight:
    """One request, from `start` until `finish`, `cancel` or a refusal."""

    __slots__ = ("_dispatcher", "_front", "_hold", "_replying", "_tried", "leg", "request")

    def __init__(self, dispatcher: Dispatcher, request: Request, front: Front) -> None:
        self.request = request
        self.leg: Leg | None = None
        self._dispatcher = dispatcher
        # None once the flight is over, which also breaks the reference cycle with the front.
        self._front: Front | None = front
        self._tried: tuple[Endpoint, ...] = ()
        self._replying = False
        self._hold: Hold | None = None

    @property
    def retries(self) -> int:
        return len(self._tried)

    def start(self, now: float) -> None:
        self.request.arrived_at = now
        self._attempt(now)

    def respond(self, status: int, now: float) -> dict[str, str] | None:
        """The server answered. Gives headers to add, or None if the answer is to be discarded."""
        leg = self.leg
        assert leg is not None
        if status >= 500:
            self._dispatcher.fleet.failed(leg.endpoint, self.request.model, now)
        # A 404 for a listed model: the adapter was unloaded since, or this engine lacks the route.
        elsewhere = status == 404 and self.request.model in (leg.endpoint.models or ())
        if (elsewhere or status in RETRY_STATUSES) and (others := self._alternatives(leg)):
            self._dispatcher.ledger.finished(leg, now, Outcome.REJECTED)
            self._retry(others, now)
            return None
        self._replying = True
        headers = self._dispatcher.ledger.responded(leg)
        self.request.forget_prompt()
        return headers

    def first_token(self, now: float) -> None:
        assert self.leg is not None
        self._dispatcher.ledger.first_token(self.leg, now)

    def finish(self, status: int, now: float, usage: Usage = NO_USAGE) -> None:
        leg = self.leg
        assert leg is not None
        self._front = None
        if status < 400:
            self._dispatcher.fleet.succeeded(leg.endpoint)
        outcome = Outcome.DONE if status < 400 else Outcome.REJECTED
        self._dispatcher.ledger.finished(leg, now, outcome, usage)

    def fail(self, outcome: Outcome, refusal: Refusal, now: float) -> None:
        """The leg got no whole answer. Try elsewhere if the client has seen none of it."""
        leg = self.leg
        if leg is None or self._front is None:
            return
        self._dispatcher.ledger.finished(leg, now, outcome)
        self._dispatcher.fleet.failed(leg.endpoint, self.request.model, now)
        if others := self._alternatives(leg):
            self._retry(others, now)
        else:
            self._refuse(refusal)

    def cancel(self, now: float, *, sent: bool = True) -> None:
        """The client has gone."""
        self._front = None
        if self._hold:
            self._dispatcher.queue.remove(self._hold)
        if self.leg is not None:
            outcome = Outcome.CANCELLED if sent else Outcome.UNSENT
            self._dispatcher.ledger.finished(self.leg, now, outcome)

    def _attempt(self, now: float) -> None:
        try:
            self._place(self._dispatcher.fleet.candidates(self.request.model), now)
        except Refusal as refusal:
            self._refuse(refusal)

    def _place(self, candidates: Sequence[Endpoint], now: float) -> None:
        dispatcher = self._dispatcher
        cycle = Cycle(self.request, candidates, now, dispatcher.rng)
        picks = dispatcher.scheduler.schedule(cycle)
        # A retry has waited enough.
        if cycle.hold and not self._tried and dispatcher.queue.add(cycle.hold, self._attempt, now):
            self._hold = cycle.hold
            return
        self.leg = leg = Leg(cycle, cycle.primary, picks[0])
        dispatcher.ledger.sent(leg)
        assert self._front is not None
        self._front.send(leg)

    def _alternatives(self, leg: Leg) -> list[Endpoint]:
        if self._replying or len(self._tried) >= self._dispatcher.retries:
            return []
        self._tried += (leg.endpoint,)
        try:
            serving = self._dispatcher.fleet.candidates(self.request.model)
        except Refusal:
            return []
        others = [e for e in serving if e not in self._tried]
        fallbacks = [e for e in leg.cycle.results[leg.profile].picks if e in others]
        return fallbacks or others

    def _retry(self, others: Sequence[Endpoint], now: float) -> None:
        try:
            self._place(others, now)
        except Refusal as refusal:
            if refusal.status == 429:  # Filters left nobody, but the cause is the failed server.
                message = "The model server failed, and no other is eligible."
                refusal = Refusal(502, "backend_failed", message)
            self._refuse(refusal)

    def _refuse(self, refusal: Refusal) -> None:
        front, self._front = self._front, None
        assert front is not None
        front.refuse(refusal)
