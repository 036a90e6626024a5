"""Each server's requests, failures, latency and speed, from the legs that end on it."""

import logging
from collections import deque
from collections.abc import Iterator
from statistics import median, median_low

from prometheus_client.metrics_core import Metric

from warmroute.core import Endpoint, Leg, Outcome, Parameters, Plugin
from warmroute.core.api.faults import Fault
from warmroute.core.fleet.fleet import Fleet
from warmroute.observe.metrics.plugins import gauge
from warmroute.observe.metrics.requests import SECONDS
from warmroute.observe.metrics.series import Histogram, Layout, Number, Row, Series

log = logging.getLogger(__name__)

LABEL = "model_server_endpoint"
LAYOUT = Layout()
_REQUESTS = Number(LAYOUT, "warmroute_endpoint_requests_total", "counter", "Attempts that ended.")
_FAILURES = Number(LAYOUT, "warmroute_endpoint_failures_total", "counter", "Attempts it failed.")
_LATENCY = Histogram(
    LAYOUT,
    "warmroute_endpoint_latency_seconds",
    SECONDS,
    "From sending to the first token, or to the end of a reply that is not streamed.",
)
# These may be the router's or the client's doing, such as a search for a mistyped model.
_NOT_FAILURES = (Fault.LOCAL, Fault.NOT_FOUND, Fault.REJECTED)

# A speed is the median of so many answers. They are few because a slow server soon gets no more.
ANSWERS_KEPT, FEWEST_ANSWERS = 7, 3
FEWEST_TOKENS = 4
# Longer than the default policy leaves a slow server untried.
SPEED_MEMORY_SECONDS = 600.0
# Load alone makes one sound server up to about half as fast as another. The second number is
# higher so that a server near the first is logged only once.
SLOW_BELOW, RECOVERED_FROM = 0.25, 0.5


class _Answers:
    """It is kept in `Endpoint.state`, so a restart clears it."""

    def __init__(self) -> None:
        self.seconds_per_token: deque[float] = deque(maxlen=ANSWERS_KEPT)
        self.last_at = 0.0
        self.is_slow = False


class ServerMetrics(Plugin):
    """It listens to the ledger. Counts are of its own legs, and speeds of its peers' too."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__("server metrics", Parameters())
        self._fleet = fleet
        self._series: dict[str, Series] = {}
        # By server, as of the latest `tick`. 1 is the median of its peers, and 0.1 is a tenth.
        self.speeds: dict[Endpoint, float] = {}

    def on_finish(self, leg: Leg) -> None:
        endpoint, ended_at = leg.endpoint, leg.finished_at
        if ended_at is None or not leg.cycle.request.runs_model:
            return
        done = leg.outcome is Outcome.DONE
        if not leg.remote and (leg.fault or leg.outcome is not Outcome.UNSENT):
            series = self._series.get(endpoint.name) or self._add(endpoint.name)
            _REQUESTS.add(series, 1)
            if leg.fault and leg.fault not in _NOT_FAILURES:
                _FAILURES.add(series, 1)
            elif done or leg.first_token_at is not None:
                _LATENCY.add(series, (leg.first_token_at or ended_at) - leg.sent_at)
        if done and (tokens := leg.output_tokens) >= FEWEST_TOKENS:
            answers = endpoint.state.get(self) or endpoint.state.setdefault(self, _Answers())
            seconds = ended_at - (leg.first_token_at or leg.sent_at)
            answers.seconds_per_token.append(seconds / (tokens - 1))
            answers.last_at = ended_at

    def tick(self, now: float) -> None:
        """Works out the speeds, and forgets the series of servers that have gone."""
        fleet, self.speeds = self._fleet, {}
        by_pool: dict[str, dict[Endpoint, float]] = {}
        for endpoint in fleet.healthy:
            if seconds := self._seconds_per_token(endpoint, now):
                by_pool.setdefault(endpoint.pool.name, {})[endpoint] = seconds
        for timed in by_pool.values():
            self.speeds |= _relative_speeds(timed)
        names = {endpoint.name for endpoint in fleet.known}
        self._series = {name: each for name, each in self._series.items() if name in names}

    def log_changes(self) -> None:
        """After `tick`: one line when a server turns slow, and one when it has recovered."""
        for endpoint, speed in self.speeds.items():
            answers = endpoint.state[self]
            if speed < SLOW_BELOW and not answers.is_slow:
                answers.is_slow = True
                message = "%s is slow: it takes %.0f times as long for each token as its peers"
                log.warning(message, endpoint.name, 1 / speed)
            elif speed >= RECOVERED_FROM and answers.is_slow:
                answers.is_slow = False
                log.info("%s is no longer slow", endpoint.name)

    def rows(self) -> list[Row]:
        """Every server has one from the start, so that Prometheus sees its first failure rise."""
        for endpoint in self._fleet.endpoints.values():
            if endpoint.name not in self._series:
                self._add(endpoint.name)
        return [series.copy() for series in self._series.values()]

    def families(self) -> Iterator[Metric]:
        rows = {(endpoint.name,): speed for endpoint, speed in self.speeds.items()}
        meaning = "How fast a server makes tokens. 1 is the median of its peers."
        yield gauge("warmroute_endpoint_relative_speed", meaning, [LABEL], rows.items())

    def _add(self, name: str) -> Series:
        series = self._series[name] = Series(LAYOUT, {LABEL: name})
        return series

    def _seconds_per_token(self, endpoint: Endpoint, now: float) -> float | None:
        answers: _Answers | None = endpoint.state.get(self)
        if answers is None or len(answers.seconds_per_token) < FEWEST_ANSWERS:
            return None
        is_recent = now - answers.last_at < SPEED_MEMORY_SECONDS
        return median(answers.seconds_per_token) if is_recent else None


def _relative_speeds(seconds_per_token: dict[Endpoint, float]) -> dict[Endpoint, float]:
    """Of two middle servers the faster is the measure, so that one of a pair can be slow."""
    if len(seconds_per_token) < 2:
        return {}
    usual = median_low(seconds_per_token.values())
    return {endpoint: usual / seconds for endpoint, seconds in seconds_per_token.items()}
