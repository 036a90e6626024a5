"""Recent requests, kept as they are and described only when someone asks."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import chain, islice
from time import monotonic, time
from typing import Any

from warmroute.core import Cycle, Leg, Producer
from warmroute.core.lifecycle.lifecycle import RequestLifecycle
from warmroute.core.lifecycle.tokens import tokens_of
from warmroute.observe.grades import Grade, grade
from warmroute.observe.guard import guarded
from warmroute.observe.targets import Verdict
from warmroute.observe.timeline import spent_ms

log = logging.getLogger(__name__)

Facts = dict[str, Any]
# A base model, a team, how the request went, and the error that ended it.
Kind = tuple[str, str, Grade, Verdict | None, str]

# As a share of the journal's size: the requests kept that were refused before routing.
REFUSED_SHARE = 0.1
# The grades that each filter shows.
SHOWN: dict[str, tuple[Grade, ...]] = {
    "failed": ("failed", "abandoned", "rejected"),
    "slow": ("slow", "abandoned", "stuck"),
}


@dataclass(frozen=True)
class Search:
    """An empty field matches every request."""

    limit: int
    # A part of the id.
    id: str = ""
    # A key of `SHOWN`.
    show: str = ""
    # Any server that the request was sent to, even if another answered.
    server: str = ""
    team: str = ""
    # The name that it was sent with, or its base model's.
    model: str = ""

    def matches(self, flight: RequestLifecycle, now: float) -> bool:
        request, legs = flight.request, chain.from_iterable(flight.attempts)
        models = ("", request.model, request.client_model, request.catalog_name, request.base_model)
        return (
            self.id in request.id
            and self.team in ("", request.team)
            and self.model in models
            and (not self.server or any(leg.endpoint.name == self.server for leg in legs))
            and (not self.show or grade(flight, now)[0] in SHOWN[self.show])
        )


class RequestLog:
    def __init__(self, size: int) -> None:
        """It keeps the open requests, the last `size` that ended, and as many of each bad grade."""
        self.on_start: list[Callable[[RequestLifecycle], None]] = []
        self.on_end: list[Callable[[RequestLifecycle], None]] = []
        self.open: dict[RequestLifecycle, None] = {}
        # The requests that have ended since its reader last cleared it.
        self.counts = defaultdict[Kind, int](int)
        self._ring: deque[RequestLifecycle] = deque(maxlen=size)
        # Apart, so that a flood of bad keys pushes out nothing else.
        bad: tuple[Grade, ...] = ("failed", "slow", "abandoned", "rejected")
        self._kept = {each: deque[RequestLifecycle](maxlen=size) for each in bad}
        self._refused: deque[RequestLifecycle] = deque(maxlen=max(1, int(size * REFUSED_SHARE)))

    def refused(self, flight: RequestLifecycle) -> None:
        """It was refused before routing. Its caller adds it to `counts`."""
        self._refused.append(flight)

    def started(self, flight: RequestLifecycle) -> None:
        self.open[flight] = None
        if self.on_start:
            _tell(self.on_start, flight)

    def ended(self, flight: RequestLifecycle, error: str) -> Verdict | None:
        """Gives its verdict, so that the metrics need not work that out again."""
        flight.error = error
        self.open.pop(flight, None)
        request, (how, verdict) = flight.request, grade(flight, 0.0)
        self.counts[request.base_model, request.team, how, verdict, error] += 1
        if how != "rejected":
            self._ring.append(flight)
        if how in self._kept:
            self._kept[how].append(flight)
        _tell(self.on_end, flight)
        # What is kept must be small, whatever the client sent.
        request.forget_prompt()
        request.headers, request.cache_salt = {}, ""
        request.model, request.client_model = request.model[:200], request.client_model[:200]
        return verdict

    def find(self, request_id: str) -> Facts | None:
        """The latest of that id, since clients may repeat one."""
        found = self._latest(1, lambda flight: flight.request.id == request_id, self._shelves(""))
        return explain(found[0]) if found else None

    def recent(self, count: int) -> list[Facts]:
        return self.search(Search(count))

    def search(self, search: Search) -> list[Facts]:
        """Newest first."""
        now, shelves = monotonic(), self._shelves(search.show)
        found = self._latest(search.limit, lambda flight: search.matches(flight, now), shelves)
        return [summary(flight) | _judged(flight, now) for flight in found]

    def _shelves(self, show: str) -> list[Iterable[RequestLifecycle]]:
        """Where such requests can be, each newest first."""
        kept = [each for how, each in self._kept.items() if not show or how in SHOWN[show]]
        ended = kept if show else [self._ring, *kept]
        return [reversed(self.open), reversed(self._refused), *map(reversed, ended)]

    @staticmethod
    def _latest(
        count: int,
        matches: Callable[[RequestLifecycle], bool],
        shelves: list[Iterable[RequestLifecycle]],
    ) -> list[RequestLifecycle]:
        found = {flight for shelf in shelves for flight in islice(filter(matches, shelf), count)}
        return nlargest(count, found, key=lambda flight: flight.request.arrived_at or monotonic())


def _tell(
    listeners: Sequence[Callable[[RequestLifecycle], None]], flight: RequestLifecycle
) -> None:
    for listener in listeners:
        try:
            listener(flight)
        except Exception:
            # A fault in keeping records must not cost the client its reply.
            log.exception("recording a request failed")


def version_of(engine_name: str) -> str:
    """How users are shown an adapter's version: as the end of its name on the servers."""
    return engine_name.rpartition("--wr")[2]


def summary(flight: RequestLifecycle) -> Facts:
    """It has no prompt text, no header and no tenant."""
    request, leg = flight.request, flight.leg
    start = request.arrived_at or monotonic()
    facts: Facts = {
        "id": request.id,
        "time": time() - (monotonic() - start),
        "model": request.model[:200],
        "client_model": request.client_model[:200] or None,
        "team": request.team or None,
        "priority": request.priority,
        "outcome": flight.error or ("done" if flight.over else "open" if leg else "waiting"),
        "retries": max(0, len(flight.attempts) - 1),
        "endpoint": leg.endpoint.name if leg else None,
    }
    if name := request.catalog_name:
        asked = facts["client_model"] if request.client_model != name else None
        facts |= {"model": name, "client_model": asked, "version": version_of(request.model)}
    if flight.continuations:
        facts["continuations"] = list(flight.continuations)
    tokens = tokens_of(flight)
    first_at, last_at = (leg.first_token_at, leg.finished_at) if leg else (None, None)
    steps = (leg.output_tokens if leg else 0) - 1
    return facts | {
        "held_ms": _ms(start, flight.attempts[0][0].sent_at if flight.attempts else None),
        "ttft_ms": _ms(start, first_at),
        "tpot_ms": _ms(first_at, last_at, steps) if steps > 0 else None,
        "duration_ms": _ms(start, last_at),
        "prompt_tokens": tokens.prompt if flight.over else None,
        "output_tokens": tokens.output if flight.over else None,
        "cached_tokens": tokens.cached or (leg.usage.cached_tokens if leg else None),
        "tokens_estimated": tokens.estimated,
    }


def log_entry(flight: RequestLifecycle) -> Facts:
    """The summary, which is flat so that a span can hold it, and each failed leg's fault."""
    faults = [
        {"endpoint": leg.endpoint.name, "stage": leg.stage, "fault": leg.fault.label}
        for legs in flight.attempts
        for leg in legs
        if leg.fault
    ]
    return summary(flight) | {"faults": faults}


def explain(flight: RequestLifecycle) -> Facts:
    facts, start = log_entry(flight), flight.request.arrived_at
    request, now = flight.request, monotonic()
    facts |= _judged(flight, now) | {
        "adapter": request.catalog_name or request.adapter[:200] or None,
        "ttft_target_ms": request.ttft_target * 1000 or None,
        "tpot_target_ms": request.tpot_target * 1000 or None,
        "spent_ms": spent_ms(flight, now),
    }
    facts["predicted_ttft_ms"] = facts["predicted_cached_tokens"] = None
    facts["attempts"] = [_attempt(legs[0].cycle, legs, start) for legs in flight.attempts]
    if refused := flight.refused_cycle:
        facts["attempts"].append(_attempt(refused, (), start))
    if leg := flight.leg:
        cycle, reader = leg.cycle, leg.cycle.prefill or leg.endpoint
        name = " > ".join(dict.fromkeys((reader.name, leg.endpoint.name)))
        reasons = cycle.results[leg.profile].picker.explain(cycle).get(name, {})
        if isinstance(ttft := reasons.get("ttft_ms"), float):
            facts["predicted_ttft_ms"] = round(ttft + (leg.sent_at - start) * 1000, 1)
        facts["predicted_cached_tokens"] = _cached(cycle).get(reader.name)
    return facts


def _judged(flight: RequestLifecycle, now: float) -> Facts:
    how, verdict = grade(flight, now)
    elapsed = _ms(flight.request.arrived_at or None, flight.ended_at or now)
    return {"grade": how, "verdict": verdict, "elapsed_ms": elapsed}


def _cached(cycle: Cycle) -> dict[str, int]:
    """Each candidate's tokens, by the best index that was asked. Empty if none was."""
    asked = [each for each in cycle.data if isinstance(each, Producer)]
    for producer in sorted(asked, key=lambda each: not each.precise):
        with guarded(producer, "cached_tokens"):
            if (tokens := producer.cached_tokens(cycle)) is not None:
                return {each.name: int(tokens.get(each, 0)) for each in cycle.candidates}
    return {}


def _attempt(cycle: Cycle, legs: Sequence[Leg], start: float) -> Facts:
    """Each profile also gets `servers`: its record turned into one row for each candidate."""
    record, cached = cycle.record(), _cached(cycle)
    for profile in record["profiles"].values():
        rows: dict[str, Facts] = {name: {} for name in record["candidates"]}
        for name, tokens in cached.items():
            rows[name]["cached_tokens"] = tokens
        for each in profile["filters"]:
            for name in each["dropped"]:
                rows[name]["dropped by"] = each["name"]
        for each in profile["scorers"]:
            for name, score in each["scores"].items():
                part = each["weight"] * (score if 0.0 <= score <= 1.0 else score > 1.0)
                rows[name][f"{each['name']} x {each['weight']:g}"] = part
        for name, total in profile["totals"].items() if profile["scorers"] else ():
            rows[name]["total"] = total
        for name, reasons in profile["reasons"].items():
            rows.setdefault(name, {}).update(reasons)
        profile["servers"] = rows
    return record | {"legs": [_leg(leg, start) for leg in legs]}


def _leg(leg: Leg, start: float) -> Facts:
    return {
        "stage": leg.stage,
        "endpoint": leg.endpoint.name,
        "outcome": leg.outcome.value if leg.outcome else "open",
        "fault": leg.fault.label if leg.fault else None,
        "picked_ms": _ms(start, leg.sent_at),
        "ended_ms": _ms(start, leg.finished_at),
    }


def _ms(start: float | None, end: float | None, over: int = 1) -> float | None:
    return None if start is None or end is None else round((end - start) * 1000 / over, 1)
