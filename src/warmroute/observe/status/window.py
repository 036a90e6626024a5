"""The last few minutes of all workers' requests, for the dashboard."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import time
from typing import NamedTuple

from warmroute.core import Endpoint
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.lifecycle.result import RequestResult
from warmroute.observe.requests.request_log import Facts, Kind, RequestLog, milliseconds
from warmroute.report.stats import spread

STEP_SECONDS = 2.0
# In steps: what the charts show, what tables and alerts go by, and what counts as now.
POINTS, WINDOW_STEPS, NOW_STEPS = 150, 30, 5
# Requests that a server's hit rate covers.
HIT_MEMORY = 50
# Requests in a report whose latency is read. Counts cover them all.
SAMPLE = 100


class Timing(NamedTuple):
    # The ids of the server that answered and of the one that computed the prompt.
    server: str
    prefiller: str
    ttft_ms: float | None
    tpot_ms: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    # The part of its TTFT that is no server's doing.
    paused_ms: float = 0.0


class Stuck(NamedTuple):
    """Open requests that are already late, by where they are."""

    model: str
    team: str
    # Its id. Empty while they wait in the router, or if they are late only by a pause.
    server: str
    has_target: bool


@dataclass
class Tally:
    """The requests of one model, of one team, or of all."""

    ended: int = 0
    met: int = 0
    # Stuck requests that have a target are among these.
    missed: int = 0
    failed: int = 0
    stuck: int = 0
    # By error code.
    failures: Counter[str] = field(default_factory=Counter)
    rejections: Counter[str] = field(default_factory=Counter)

    @property
    def attainment(self) -> float | None:
        return self.met / (self.met + self.missed) if self.met or self.missed else None

    def add(self, kind: Kind, count: int) -> None:
        _, _, grade, verdict, error = kind
        self.ended += count
        self.met += count * (verdict == "met")
        self.missed += count * (verdict == "missed")
        if grade in ("failed", "abandoned"):
            self.failed += count
            self.failures[error] += count
        elif grade == "rejected":
            self.rejections[error] += count

    def add_stuck(self, stuck: Stuck, count: int) -> None:
        self.stuck += count
        self.missed += count * stuck.has_target


@dataclass
class Period:
    """What happened in a step, or in several."""

    seconds: float = 0.0
    ended: Counter[Kind] = field(default_factory=Counter)
    timings: list[Timing] = field(default_factory=list)
    # By server id.
    answers: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    # By pool: turns that continued a session, those that had lost its cache, and their tokens.
    turns: Counter[str] = field(default_factory=Counter)
    cold_turns: Counter[str] = field(default_factory=Counter)
    recomputed_tokens: Counter[str] = field(default_factory=Counter)
    # By pool and likely cause: turns that missed a cache that had room. They are not `cold_turns`.
    missed_turns: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add(self, other: "Period") -> None:
        self.seconds += other.seconds
        self.ended.update(other.ended)
        self.timings += other.timings
        self.answers.update(other.answers)
        self.failures.update(other.failures)
        self.turns.update(other.turns)
        self.cold_turns.update(other.cold_turns)
        self.recomputed_tokens.update(other.recomputed_tokens)
        self.missed_turns.update(other.missed_turns)


@dataclass
class Report:
    """What one worker has seen since it was last asked."""

    period: Period
    # The rest is as of now.
    stuck: Counter[Stuck] = field(default_factory=Counter)
    open: int = 0
    waiting: int = 0
    # By pool.
    paused: Counter[str] = field(default_factory=Counter)
    adapter_troubles: Mapping[str, str] = field(default_factory=dict)
    # None without a store.
    store_connected: bool | None = None


class Reporter:
    """Each worker has one."""

    def __init__(self, request_log: RequestLog, dispatcher: Dispatcher) -> None:
        self._request_log, self._dispatcher = request_log, dispatcher
        self._sample: deque[RequestResult] = deque(maxlen=SAMPLE)
        self._period = Period()
        request_log.on_end.append(self._ended)

    def take(self, now: float) -> Report:
        request_log, admission = self._request_log, self._dispatcher.admission
        period, self._period = self._period, Period()
        period.ended = Counter(request_log.counts)
        period.timings = [timing for each in self._sample if (timing := _timing(each))]
        report = Report(period, open=len(request_log.open), waiting=admission.waiting)
        report.paused = admission.paused_by_group()
        request_log.counts.clear()
        self._sample.clear()
        for lifecycle in request_log.open:
            result = lifecycle.result(now)
            if result.grade == "stuck":
                request, leg = result.request, result.leg
                server = leg.endpoint.id if leg and result.is_late_on_server else ""
                has_target = result.verdict is not None
                report.stuck[Stuck(request.base_model, request.team, server, has_target)] += 1
        return report

    def _ended(self, result: RequestResult) -> None:
        self._sample.append(result)
        if result.request.history and (recomputed := result.recomputed()):
            period, pool = self._period, result.request.group
            period.turns[pool] += 1
            if cause := result.request.miss_cause:
                period.missed_turns[pool, cause.value] += 1
            else:
                period.cold_turns[pool] += recomputed.tokens > 0
            period.recomputed_tokens[pool] += recomputed.tokens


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


class Window:
    """The first worker adds up all workers' reports here."""

    def __init__(self) -> None:
        self.step_seconds = STEP_SECONDS
        self.points: deque[Facts] = deque(maxlen=POINTS)
        # The latest of each worker that answered.
        self.reports: Sequence[Report] = ()
        self._steps: deque[tuple[float, Period]] = deque(maxlen=WINDOW_STEPS)
        self._totals: dict[Endpoint, tuple[int, int]] = {}

    def add(self, reports: Sequence[Report], servers: Mapping[str, Endpoint], now: float) -> None:
        """Call it every `step_seconds`."""
        step = Period(now - self._steps[-1][0] if self._steps else self.step_seconds)
        for report in reports:
            step.add(report.period)
        totals = {each: (each.health.answers, each.health.failures) for each in servers.values()}
        for server, (answers, failures) in totals.items():
            old_answers, old_failures = self._totals.get(server, (0, 0))
            step.answers[server.id] = answers - old_answers
            step.failures[server.id] = failures - old_failures
        for timing in step.timings:
            if timing.cached_tokens is not None and (prefiller := servers.get(timing.prefiller)):
                self._count_hits(prefiller, timing.cached_tokens, timing.prompt_tokens or 0)
        self.reports, self._totals = reports, totals
        self._steps.append((now, step))
        self.points.append({"time": time(), **self.figures(step)})

    def last(self, steps: int, now: float) -> Period:
        whole, since = Period(), now - (steps + 0.5) * self.step_seconds
        for ended_at, step in list(self._steps)[-steps:]:
            if ended_at > since:
                whole.add(step)
        return whole

    def stuck(self) -> Iterator[tuple[Stuck, int]]:
        return (pair for report in self.reports for pair in report.stuck.items())

    def figures(self, period: Period) -> Facts:
        """Of all requests. None means that there was nothing to measure."""
        tally, seconds = Tally(), period.seconds
        for kind, count in period.ended.items():
            tally.add(kind, count)
        for stuck, count in self.stuck():
            tally.add_stuck(stuck, count)
        return {
            "attainment": tally.attainment,
            "ttft_ms": spread([each.ttft_ms for each in period.timings]),
            "tpot_ms": spread([each.tpot_ms for each in period.timings]),
            "requests_per_second": tally.ended / seconds if seconds else None,
            "failures_per_second": tally.failed / seconds if seconds else None,
            "ended": tally.ended,
            "missed": tally.missed,
            "failed": tally.failed,
            "stuck": tally.stuck,
            "open": sum(report.open for report in self.reports),
            "waiting": sum(report.waiting for report in self.reports),
        }

    def hit_rate(self, endpoint: Endpoint) -> float | None:
        cached, prompt = endpoint.state.get(self, (0.0, 0.0))
        return cached / prompt if prompt else None

    def _count_hits(self, endpoint: Endpoint, cached_tokens: int, prompt_tokens: int) -> None:
        keep = 1 - 1 / HIT_MEMORY
        cached, prompt = endpoint.state.get(self, (0.0, 0.0))
        endpoint.state[self] = keep * cached + cached_tokens, keep * prompt + prompt_tokens
