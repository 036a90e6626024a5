"""What one worker tells the dashboard in each step. It is worked out then, not as tokens pass."""

from collections import Counter, defaultdict, deque
from statistics import median
from typing import Any

from warmroute.core import Leg, Request
from warmroute.core.api.hold import PAUSED
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.lifecycle.result import LATE_WITHOUT_TARGET_SECONDS, RequestResult
from warmroute.observe.requests.request_log import RequestLog, milliseconds
from warmroute.observe.status.tally import Ended, Open
from warmroute.observe.status.window import Pace, Period, Report, Timing

# Requests in a report whose latency is read. Counts cover them all.
SAMPLE = 100


class Reporter:
    def __init__(self, request_log: RequestLog, dispatcher: Dispatcher) -> None:
        self._request_log, self._dispatcher = request_log, dispatcher
        self._sample: deque[RequestResult] = deque(maxlen=SAMPLE)
        self._period = Period()
        # By the fields of `Ended`, with the endpoint for its id. Plain tuples are far cheaper.
        self._counts = defaultdict[tuple[Any, ...], int](int)
        # For each running stream: when it was last seen to have moved, and its events then.
        self._marks: dict[Leg, tuple[float, int]] = {}
        request_log.on_end.append(self._ended)

    def take(self, now: float) -> Report:
        period, self._period = self._period, Period()
        period.ended = self._take_counts()
        period.timings = [timing for each in self._sample if (timing := _timing(each))]
        self._sample.clear()
        so_far = [lifecycle.result(now) for lifecycle in self._request_log.open]
        return Report(
            period,
            Counter(map(self._kind_of_open, so_far)),
            self._paces([result.leg for result in so_far if result.leg], now),
            self._dispatcher.admission.paused_by_group(),
        )

    def _ended(self, result: RequestResult) -> None:
        request, leg, grade = result.request, result.leg, result.grade
        self._counts[
            request.base_model if leg else self._model_of(request),
            request.team,
            leg.endpoint if leg else None,
            grade,
            result.verdict,
            result.error,
            grade == "cancelled" and _was_given_up(result),
        ] += 1
        self._sample.append(result)
        if request.history and (recomputed := result.recomputed()):
            period, pool = self._period, request.group
            period.turns[pool] += 1
            if cause := request.miss_cause:
                period.missed_turns[pool, cause.value] += 1
            else:
                period.cold_turns[pool] += recomputed.tokens > 0
            period.recomputed_tokens[pool] += recomputed.tokens

    def _take_counts(self) -> Counter[Ended]:
        ended, early = Counter[Ended](), self._request_log.early_counts
        for (model, team, endpoint, *how), count in self._counts.items():
            ended[Ended(model, team, endpoint.id if endpoint else "", *how)] += count
        for (team, grade, code), count in early.items():
            ended[Ended("", team, "", grade, None, code)] += count
        self._counts.clear()
        early.clear()
        return ended

    def _model_of(self, request: Request) -> str:
        """One that a team's limit refuses, or that is still being tokenised, is not resolved."""
        if request.base_model:
            return request.base_model
        fleet, probe = self._dispatcher.fleet, Request(model=request.model)
        fleet.resolve(probe)
        return fleet.pools.counted_as(probe.base_model)

    def _kind_of_open(self, result: RequestResult) -> Open:
        request, leg = result.request, result.leg
        wait = result.waits[-1] if result.waits and result.waits[-1].ended_at is None else None
        is_paused = wait is not None and wait.reason == PAUSED
        return Open(
            self._model_of(request),
            request.team,
            leg.endpoint.id if leg and not wait else "",
            not (is_paused or request.is_background),
            result.grade == "stuck",
            result.grade == "stuck" and result.verdict == "missed",
            result.is_late_on_server and not wait,
        )

    def _paces(self, legs: list[Leg], now: float) -> dict[str, Pace]:
        """Of the streams that have moved since the last look. Silence is the fleet's to judge."""
        old, self._marks = self._marks, {}
        moved = defaultdict[str, list[tuple[float, float]]](list)
        for leg in legs:
            if leg.first_token_at is None or leg.outcome or leg.paused:
                continue
            events = leg.progress.events
            then, before = old.get(leg, (now, events))
            if events > before and now > then:
                moved[leg.endpoint.id].append(((now - then) / (events - before), now - then))
            self._marks[leg] = (now, events) if events > before else (then, before)
        return {
            server: Pace(median(each for each, _ in streams), min(span for _, span in streams))
            for server, streams in moved.items()
        }


def _was_given_up(result: RequestResult) -> bool:
    """One that is cancelled sooner was most likely no longer needed, as a code completion is."""
    waited = result.until - result.request.arrived_at
    return waited > LATE_WITHOUT_TARGET_SECONDS and not result.request.is_background


def _timing(result: RequestResult) -> Timing | None:
    if (leg := result.leg) is None:
        return None
    return Timing(
        leg.endpoint.id,
        (leg.cycle.prefill or leg.endpoint).id,
        milliseconds(result.ttft_seconds),
        milliseconds(result.tpot_seconds),
        result.tokens().prompt,
        result.usage.cached_tokens if result.answered else None,
        result.paused_seconds * 1000,
    )
