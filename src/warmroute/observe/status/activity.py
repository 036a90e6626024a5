"""What one worker has seen since it was last asked. `history.py` adds up all workers' reports."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from warmroute.core import Outcome
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.lifecycle.lifecycle import RequestLifecycle
from warmroute.observe.grades import grade
from warmroute.observe.requests.request_log import Kind, RequestLog, summary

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


class Stuck(NamedTuple):
    """Open requests that are already late, by where they are."""

    model: str
    team: str
    # Its id. Empty while they wait in the router.
    server: str
    has_target: bool


@dataclass
class Report:
    ended: Counter[Kind] = field(default_factory=Counter)
    timings: list[Timing] = field(default_factory=list)
    # The rest is as of now.
    stuck: Counter[Stuck] = field(default_factory=Counter)
    open: int = 0
    waiting: int = 0
    adapter_troubles: Mapping[str, str] = field(default_factory=dict)
    # None without a store.
    store_connected: bool | None = None


class Activity:
    def __init__(self, request_log: RequestLog, dispatcher: Dispatcher) -> None:
        self._request_log, self._dispatcher = request_log, dispatcher
        self._sample: deque[RequestLifecycle] = deque(maxlen=SAMPLE)
        request_log.on_end.append(self._sample.append)

    def take(self, now: float) -> Report:
        request_log = self._request_log
        report = Report(Counter(request_log.counts), open=len(request_log.open))
        report.waiting = self._dispatcher.waiting
        report.timings = [timing for each in self._sample if (timing := _timing(each))]
        request_log.counts.clear()
        self._sample.clear()
        for flight in request_log.open:
            how, verdict = grade(flight, now)
            if how == "stuck":
                request, server = flight.request, flight.leg.endpoint.id if flight.leg else ""
                report.stuck[Stuck(request.base_model, request.team, server, bool(verdict))] += 1
        return report


def _timing(flight: RequestLifecycle) -> Timing | None:
    if (leg := flight.leg) is None:
        return None
    row, prefiller = summary(flight), leg.cycle.prefill or leg.endpoint
    cached = row["cached_tokens"] if leg.outcome is Outcome.DONE else None
    return Timing(
        leg.endpoint.id, prefiller.id, row["ttft_ms"], row["tpot_ms"], row["prompt_tokens"], cached
    )
