"""Each server's requests, failures, latency and speed, from the legs that run or end on it."""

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

# A speed is the median of so many samples. They are few because a slow server soon gets no more.
SAMPLES_KEPT, FEWEST_SAMPLES = 7, 3
FEWEST_TOKENS = 4
# Longer than the default policy leaves a slow server untried.
SPEED_MEMORY_SECONDS = 600.0
# Load alone makes one sound server up to about half as fast as another. The second number is
# higher so that a server near the first is logged only once.
SLOW_BELOW, RECOVERED_FROM = 0.25, 0.5


class _Samples:
    """Of answers and of running streams. It is kept in `Endpoint.state`, so a restart clears it."""

    def __init__(self) -> None:
        # Seconds for each token, and when the time that it covers began.
        self.kept: deque[tuple[float, float]] = deque(maxlen=SAMPLES_KEPT)
        self.last_at = 0.0
        # Until then its running streams tell its speed. An answer that ends is older news.
        self.streams_tell_until = 0.0
        # Of its latest streams. Some servers put several tokens in each event, and any may put a
        # whole tool call in one, so the least of these counts.
        self.tokens_per_event: deque[float] = deque(maxlen=SAMPLES_KEPT)
        self.is_slow = False

    def slower_since(self, seconds_per_token: float) -> float:
        """When the first of its samples above this began."""
        slow = (began_at for seconds, began_at in self.kept if seconds > seconds_per_token)
        return min(slow, default=self.last_at)


class ServerMetrics(Plugin):
    """It listens to the ledger. Counts are of its own legs, and speeds of its peers' too."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__("server metrics", Parameters())
        self._fleet = fleet
        self._series: dict[str, Series] = {}
        # By server, as of the latest `tick`. 1 is the median of its peers, and 0.1 is a tenth.
        self.speeds: dict[Endpoint, float] = {}
        # For those that are slow: when that began.
        self.slow_since: dict[Endpoint, float] = {}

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
            samples = endpoint.state.get(self) or endpoint.state.setdefault(self, _Samples())
            if events := leg.progress.events:
                samples.tokens_per_event.append(tokens / events)
            if ended_at > samples.streams_tell_until or len(samples.kept) < FEWEST_SAMPLES:
                began_at = leg.first_token_at or leg.sent_at
                samples.kept.append(((ended_at - began_at) / (tokens - 1), began_at))
                samples.last_at = ended_at

    def saw_streams(
        self, endpoint: Endpoint, seconds_per_event: float, since: float, now: float, step: float
    ) -> None:
        """A slow server's answers end late or never. The next look is due in `step` seconds."""
        samples = endpoint.state.get(self) or endpoint.state.setdefault(self, _Samples())
        tokens = max(min(samples.tokens_per_event, default=1.0), 1.0)
        samples.kept.append((seconds_per_event / tokens, since))
        samples.last_at, samples.streams_tell_until = now, now + 2 * step

    def tick(self, now: float) -> None:
        """Works out the speeds, and forgets the series of servers that have gone."""
        fleet, self.speeds = self._fleet, {}
        by_pool: dict[str, dict[Endpoint, float]] = {}
        for endpoint in fleet.healthy:
            if seconds := self._seconds_per_token(endpoint, now):
                by_pool.setdefault(endpoint.pool.name, {})[endpoint] = seconds
        for timed in by_pool.values():
            self.speeds |= _relative_speeds(timed)
        before, self.slow_since = self.slow_since, {}
        for endpoint, speed in self.speeds.items():
            if speed < SLOW_BELOW or (speed < RECOVERED_FROM and endpoint in before):
                usual = speed * by_pool[endpoint.pool.name][endpoint]
                since = endpoint.state[self].slower_since(usual / RECOVERED_FROM)
                self.slow_since[endpoint] = before.get(endpoint, since)
        names = {endpoint.name for endpoint in fleet.known}
        self._series = {name: each for name, each in self._series.items() if name in names}

    def log_changes(self) -> None:
        """After `tick`: one line when a server turns slow, and one when it has recovered."""
        for endpoint, speed in self.speeds.items():
            samples = endpoint.state[self]
            if speed < SLOW_BELOW and not samples.is_slow:
                samples.is_slow = True
                message = "%s is slow: it takes %.0f times as long for each token as its peers"
                log.warning(message, endpoint.name, 1 / speed)
            elif speed >= RECOVERED_FROM and samples.is_slow:
                samples.is_slow = False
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
        samples: _Samples | None = endpoint.state.get(self)
        if samples is None or len(samples.kept) < FEWEST_SAMPLES:
            return None
        is_recent = now - samples.last_at < SPEED_MEMORY_SECONDS
        return median(seconds for seconds, _ in samples.kept) if is_recent else None


def _relative_speeds(seconds_per_token: dict[Endpoint, float]) -> dict[Endpoint, float]:
    """Of two middle servers the faster is the measure, so that one of a pair can be slow."""
    if len(seconds_per_token) < 2:
        return {}
    usual = median_low(seconds_per_token.values())
    return {endpoint: usual / seconds for endpoint, seconds in seconds_per_token.items()}
