"""Recent requests, kept as they are and described only when someone asks."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import chain, islice
from time import monotonic, time
from typing import Any, TypeVar

from warmroute.core import Cycle, Endpoint, Leg, Producer, Request
from warmroute.core.api.shares import SharedRing
from warmroute.core.lifecycle.lifecycle import RequestLifecycle
from warmroute.core.lifecycle.result import Grade, RequestResult
from warmroute.observe.guard import leave_out

log = logging.getLogger(__name__)

_T = TypeVar("_T")
Facts = dict[str, Any]

# As a share of the log's size: the requests kept that were refused before routing.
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
    # A part of the id, or all of it between double quotes.
    id: str = ""
    # A key of `SHOWN`.
    show: str = ""
    # Any server that the request was sent to, even if another answered.
    server: str = ""
    team: str = ""
    # The name that it was sent with, or its base model's.
    model: str = ""

    def matches(self, result: RequestResult) -> bool:
        request, legs = result.request, chain.from_iterable(result.attempts)
        models = ("", request.model, request.client_model, request.catalog_name, request.base_model)
        return (
            (self.id in request.id or self.id == f'"{request.id}"')
            and self.team in ("", request.team)
            and self.model in models
            and (not self.server or any(self._names(leg.endpoint) for leg in legs))
            and (not self.show or result.grade in SHOWN[self.show])
        )

    def _names(self, endpoint: Endpoint) -> bool:
        return self.server in (endpoint.name, endpoint.server.name)


class RequestLog:
    def __init__(self, size: int) -> None:
        """It keeps the open requests, the last `size` that ended, and as many of each bad grade."""
        self.on_start: list[Callable[[Request], None]] = []
        self.on_end: list[Callable[[RequestResult], None]] = []
        self.open: dict[RequestLifecycle, None] = {}
        # By team, grade and code: those refused before routing since its reader last cleared it.
        self.early_counts = defaultdict[tuple[str, Grade, str], int](int)
        self._ring = SharedRing[RequestResult](size)
        # Apart, so that a flood of bad keys pushes out nothing else.
        bad: tuple[Grade, ...] = ("failed", "slow", "abandoned", "rejected")
        self._kept = {each: SharedRing[RequestResult](size) for each in bad}
        self._refused = SharedRing[RequestResult](max(1, int(size * REFUSED_SHARE)))

    def refused(self, result: RequestResult) -> None:
        """It was refused before routing. Its caller adds it to `early_counts`."""
        self._refused.append(result.request.team, result)

    def started(self, lifecycle: RequestLifecycle) -> None:
        self.open[lifecycle] = None
        if self.on_start:
            _tell(self.on_start, lifecycle.request)

    def ended(self, lifecycle: RequestLifecycle, result: RequestResult) -> None:
        self.open.pop(lifecycle, None)
        request, grade = result.request, result.grade
        if grade != "rejected":
            self._ring.append(request.team, result)
        if grade in self._kept:
            self._kept[grade].append(request.team, result)
        _tell(self.on_end, result)
        request.forget_text()

    def find(self, request_id: str, arrival: str = "") -> Facts | None:
        """Clients may repeat an id. Without an `arrival` from a search, this gives the latest."""

        def matches(result: RequestResult) -> bool:
            return result.request.id == request_id and arrival in ("", _arrival(result))

        found = self._latest(1, matches, self._shelves(""))
        return explain(found[0]) if found else None

    def recent(self, count: int) -> list[Facts]:
        return self.search(Search(count))

    def search(self, search: Search) -> list[Facts]:
        """Newest first."""
        found = self._latest(search.limit, search.matches, self._shelves(search.show))
        return [summary(result) | _judged(result) for result in found]

    def _shelves(self, show: str) -> list[Iterable[RequestResult]]:
        """Where such requests can be, each newest first."""
        kept = [each for how, each in self._kept.items() if not show or how in SHOWN[show]]
        ended, now = kept if show else [self._ring, *kept], monotonic()
        so_far = (lifecycle.result(now) for lifecycle in reversed(self.open))
        return [so_far, *(run for ring in (self._refused, *ended) for run in ring.newest_first())]

    @staticmethod
    def _latest(
        count: int, matches: Callable[[RequestResult], bool], shelves: list[Iterable[RequestResult]]
    ) -> list[RequestResult]:
        found = {result for shelf in shelves for result in islice(filter(matches, shelf), count)}
        return nlargest(count, found, key=lambda result: result.request.arrived_at)


def _tell(listeners: Sequence[Callable[[_T], None]], news: _T) -> None:
    for listener in listeners:
        try:
            listener(news)
        except Exception:
            # A fault in keeping records must not cost the client its reply.
            log.exception("recording a request failed")


def version_of(engine_name: str) -> str:
    """How users are shown an adapter's version: as the end of its name on the servers."""
    return engine_name.rpartition("--wr")[2]


def summary(result: RequestResult) -> Facts:
    """It has no prompt text and no tenant, and of the headers only the session's name."""
    request, leg = result.request, result.leg
    facts: Facts = {
        "id": request.id,
        "time": time() - (monotonic() - request.arrived_at),
        "model": request.model[:200],
        "client_model": request.client_model[:200] or None,
        "team": request.team or None,
        "session": request.session or None,
        "priority": request.priority,
        "outcome": result.error or ("done" if not result.is_open else "open" if leg else "waiting"),
        "retries": result.retries,
        "endpoint": leg.endpoint.name if leg else None,
    }
    if name := request.catalog_name:
        asked = facts["client_model"] if request.client_model != name else None
        facts |= {"model": name, "client_model": asked, "version": version_of(request.model)}
    if request.is_background:
        facts["background"], facts["gave_way"] = True, request.gave_way
    if result.continuations:
        facts["continuations"] = list(result.continuations)
    if result.waits and (paused := result.paused_seconds):
        facts["paused_ms"] = milliseconds(paused)
    if recomputed := result.recomputed():
        facts["recomputed_tokens"] = recomputed.tokens
        facts["recomputed_estimated"] = recomputed.estimated
        facts["recomputed_ms"] = milliseconds(recomputed.seconds)
    if request.miss_cause:
        facts["miss_cause"] = request.miss_cause.value
    tokens = result.tokens()
    return facts | {
        "held_ms": milliseconds(result.held_seconds),
        "ttft_ms": milliseconds(result.ttft_seconds),
        "tpot_ms": milliseconds(result.tpot_seconds),
        "duration_ms": milliseconds(result.duration_seconds),
        "prompt_tokens": None if result.is_open else tokens.prompt,
        "output_tokens": None if result.is_open else tokens.output,
        "cached_tokens": tokens.cached or result.usage.cached_tokens,
        "tokens_estimated": tokens.estimated,
    }


def log_entry(result: RequestResult) -> Facts:
    """The summary, which is flat so that a span can hold it, and each failed leg's fault."""
    faults = [
        {"endpoint": leg.endpoint.name, "stage": leg.stage, "fault": leg.fault.label}
        for legs in result.attempts
        for leg in legs
        if leg.fault
    ]
    return summary(result) | {"faults": faults}


def explain(result: RequestResult) -> Facts:
    facts, start = log_entry(result), result.request.arrived_at
    request = result.request
    facts |= _judged(result) | {
        "adapter": request.catalog_name or request.adapter[:200] or None,
        "ttft_target_ms": request.ttft_target * 1000 or None,
        "tpot_target_ms": request.tpot_target * 1000 or None,
        "spent_ms": result.spent_ms(),
        "session_endpoint": request.history.server if request.history else None,
    }
    facts["predicted_ttft_ms"] = facts["predicted_cached_tokens"] = None
    facts["attempts"] = [_attempt(legs[0].cycle, legs, result) for legs in result.attempts]
    if refused := result.refused_cycle:
        facts["attempts"].append(_attempt(refused, (), result))
    if leg := result.leg:
        cycle, reader = leg.cycle, leg.cycle.prefill or leg.endpoint
        name = " > ".join(dict.fromkeys((reader.name, leg.endpoint.name)))
        reasons = cycle.results[leg.profile].picker.explain(cycle).get(name, {})
        if isinstance(ttft := reasons.get("ttft_ms"), float):
            facts["predicted_ttft_ms"] = round(ttft + (leg.sent_at - start) * 1000, 1)
        cached = _within_prompt(predicted_cached_tokens(cycle), result)
        facts["predicted_cached_tokens"] = cached.get(reader.name)
    return facts


def _judged(result: RequestResult) -> Facts:
    elapsed = milliseconds(result.until - result.request.arrived_at)
    judged = {"grade": result.grade, "verdict": result.verdict}
    return judged | {"elapsed_ms": elapsed, "arrival": _arrival(result)}


def _arrival(result: RequestResult) -> str:
    """It tells requests of one id apart. All workers read the same clock."""
    return f"{round(result.request.arrived_at * 1e9):x}"


def _within_prompt(cached: dict[str, int], result: RequestResult) -> dict[str, int]:
    """An estimate by the text's size may exceed the server's count. Scaling keeps the order."""
    prompt, most = result.tokens().prompt, max(cached.values(), default=0)
    if not 0 < prompt < most:
        return cached
    return {name: tokens * prompt // most for name, tokens in cached.items()}


def predicted_cached_tokens(cycle: Cycle, only: Endpoint | None = None) -> dict[str, int]:
    """Each candidate's tokens, by the best index that was asked. Empty if none was.

    With `only`, the other candidates are not worked out.
    """
    wanted = (only,) if only else cycle.candidates
    asked = [each for each in cycle.data if isinstance(each, Producer)]
    if len(asked) > 1:
        asked.sort(key=lambda each: not each.precise)
    for producer in asked:
        try:
            if (tokens := producer.cached_tokens(cycle)) is not None:
                return _as_counted(cycle, wanted, tokens, producer.precise)
        except Exception as error:
            leave_out(producer, "cached_tokens", error)
    return {}


def _as_counted(
    cycle: Cycle, wanted: Iterable[Endpoint], tokens: Mapping[Endpoint, float], is_precise: bool
) -> dict[str, int]:
    """An estimate is scaled by what the server counted of the session's last turn."""
    history = cycle.request.history
    ratio = history.token_ratio if history and not is_precise else 1.0
    cached = {each.name: int(tokens.get(each, 0) * ratio) for each in wanted}
    if history and (stored := cycle.request.stored_hit_tokens) is not None:
        cached[history.server] = stored
    return cached


def _attempt(cycle: Cycle, legs: Sequence[Leg], result: RequestResult) -> Facts:
    """Each profile also gets `servers`: its record turned into one row for each candidate."""
    record, cached = cycle.record(), _within_prompt(predicted_cached_tokens(cycle), result)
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
    return record | {"legs": [_leg(leg, result.request.arrived_at) for leg in legs]}


def _leg(leg: Leg, start: float) -> Facts:
    return {
        "stage": leg.stage,
        "endpoint": leg.endpoint.name,
        "outcome": leg.outcome.value if leg.outcome else "open",
        "fault": leg.fault.label if leg.fault else None,
        "picked_ms": milliseconds(leg.sent_at - start),
        "ended_ms": None if leg.finished_at is None else milliseconds(leg.finished_at - start),
    }


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)
