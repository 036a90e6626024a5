"""The last few minutes of all workers' requests, for the dashboard."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import time
from typing import NamedTuple

from warmroute.core import Endpoint
from warmroute.observe.requests.request_log import Facts
from warmroute.observe.status.tally import Ended, Open, tally_all
from warmroute.report.stats import spread

STEP_SECONDS = 2.0
# In steps: what the charts show, what tables and alerts go by, and what counts as now.
POINTS, WINDOW_STEPS, NOW_STEPS = 150, 30, 5
# Requests that a server's hit rate covers.
HIT_MEMORY = 50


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


class Pace(NamedTuple):
    """Of a server's running streams."""

    # The median stream's.
    seconds_per_event: float
    # How far back from the report that was measured.
    span_seconds: float


@dataclass
class Period:
    """What happened in a step, or in several."""

    seconds: float = 0.0
    ended: Counter[Ended] = field(default_factory=Counter)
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
    open: Counter[Open] = field(default_factory=Counter)
    # By server id.
    paces: Mapping[str, Pace] = field(default_factory=dict)
    # By pool.
    paused: Counter[str] = field(default_factory=Counter)
    adapter_troubles: Mapping[str, str] = field(default_factory=dict)
    # None without a store.
    store_connected: bool | None = None


class Window:
    """The first worker adds up all workers' reports here."""

    def __init__(self) -> None:
        self.step_seconds = STEP_SECONDS
        self.points: deque[Facts] = deque(maxlen=POINTS)
        # The latest of each worker that answered.
        self.reports: Sequence[Report] = ()
        self.open = Counter[Open]()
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
        self.open = sum((report.open for report in reports), Counter())
        self._steps.append((now, step))
        self.points.append({"time": time(), **self.figures(step)})

    def last(self, steps: int, now: float) -> Period:
        whole, since = Period(), now - (steps + 0.5) * self.step_seconds
        for ended_at, step in list(self._steps)[-steps:]:
            if ended_at > since:
                whole.add(step)
        return whole

    def figures(self, period: Period) -> Facts:
        """Of all requests. None means that there was nothing to measure."""
        tally, seconds = tally_all(period.ended, self.open), period.seconds
        return tally.columns() | {
            "ttft_ms": spread([each.ttft_ms for each in period.timings]),
            "tpot_ms": spread([each.tpot_ms for each in period.timings]),
            "requests_per_second": tally.ended / seconds if seconds else None,
            "failures_per_second": tally.failures.total() / seconds if seconds else None,
        }

    def hit_rate(self, endpoint: Endpoint) -> float | None:
        cached, prompt = endpoint.state.get(self, (0.0, 0.0))
        return cached / prompt if prompt else None

    def _count_hits(self, endpoint: Endpoint, cached_tokens: int, prompt_tokens: int) -> None:
        keep = 1 - 1 / HIT_MEMORY
        cached, prompt = endpoint.state.get(self, (0.0, 0.0))
        endpoint.state[self] = keep * cached + cached_tokens, keep * prompt + prompt_tokens
