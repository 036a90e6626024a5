"""What one worker has seen since it was last asked. `history.py` adds up all workers' reports."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.lifecycle.result import RequestResult
from warmroute.observe.requests.request_log import Kind, RequestLog, milliseconds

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
        self._sample: deque[RequestResult] = deque(maxlen=SAMPLE)
        request_log.on_end.append(self._sample.append)

    def take(self, now: float) -> Report:
        request_log = self._request_log
        report = Report(Counter(request_log.counts), open=len(request_log.open))
        report.waiting = self._dispatcher.waiting
        report.timings = [timing for each in self._sample if (timing := _timing(each))]
        request_log.counts.clear()
        self._sample.clear()
        for lifecycle in request_log.open:
            result = lifecycle.result(now)
            if result.grade == "stuck":
                request, server = result.request, result.leg.endpoint.id if result.leg else ""
                has_target = result.verdict is not None
                report.stuck[Stuck(request.base_model, request.team, server, has_target)] += 1
        return report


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
    )
