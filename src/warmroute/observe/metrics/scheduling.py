"""Metrics of placements: where they went, what was predicted, and how long each plugin took."""

import math
from time import perf_counter

from warmroute.core import Leg, Plugin
from warmroute.core.scheduling.scheduler import Scheduler
from warmroute.observe.metrics.plugins import PREFIX
from warmroute.observe.metrics.requests import LABELS, PER_TOKEN, SECONDS, ModelStats
from warmroute.observe.metrics.series import STEP_SECONDS, Histogram, Layout, Number, Row, Table
from warmroute.plugins.predictions import LatencySource

# Pairs of model and server. Each prints one line.
MAX_ATTEMPT_SERIES = 10_000
# For each histogram. A series prints about 5 KB.
MAX_SERIES = 1000
# Timing every plugin call would add much to a decision, so one is timed in this long.
SAMPLE_SECONDS = 0.1

_PLUGIN = ("plugin_name", "plugin_type")

ATTEMPTS, PLUGINS, PREDICTIONS = Layout(), Layout(), Layout()
_ATTEMPTS = Number(ATTEMPTS, PREFIX + "scheduler_attempts_total", "counter", "Tries to place.")
_PLUGIN_SECONDS = Histogram(
    PLUGINS, PREFIX + "plugin_duration_seconds", STEP_SECONDS, "A sample of plugin calls."
)
_NAME = PREFIX + "request_predicted_%s_seconds"
_TTFT = Histogram(PREDICTIONS, _NAME % "ttft", SECONDS, "TTFT, as predicted for the pick.")
_TPOT = Histogram(PREDICTIONS, _NAME % "tpot", PER_TOKEN, "TPOT, as predicted for the pick.")


class SchedulingMetrics:
    """It is the scheduler's `Stopwatch` too."""

    def __init__(self) -> None:
        self.due_at = -math.inf
        self._lap_began = 0.0
        self._predictors: list[LatencySource] = []
        labels = ("target_model_name", "endpoint_name", "namespace", "port", "status")
        self._attempts = Table(ATTEMPTS, labels, MAX_ATTEMPT_SERIES, 1)
        self._plugins = Table(PLUGINS, (*_PLUGIN, "extension_point"), MAX_SERIES, 1)
        self._predictions = Table(PREDICTIONS, (*LABELS, *_PLUGIN), MAX_SERIES, 2)

    def watch(self, scheduler: Scheduler) -> None:
        scheduler.stopwatch = self
        self._predictors = [each for each in scheduler.plugins if isinstance(each, LatencySource)]

    def start(self, now: float) -> None:
        self.due_at, self._lap_began = now + SAMPLE_SECONDS, perf_counter()

    def lap(self, plugin: Plugin, point: str) -> None:
        seconds = perf_counter() - self._lap_began
        _PLUGIN_SECONDS.add(self._plugins.of((plugin.name, plugin.type, point)), seconds)
        self._lap_began = perf_counter()

    def placed(self, leg: Leg, stats: ModelStats) -> None:
        server, cycle = leg.endpoint, leg.cycle
        port = server.address.rpartition(":")[2]
        key = (stats.target, server.name, server.namespace, port, "success")
        _ATTEMPTS.add(self._attempts.of(key, cycle.request.team), 1)
        for predictor in self._predictors:
            if server in (predicted := cycle.data.get(predictor, ())):
                names = (*stats.key, predictor.name, predictor.type)
                series = self._predictions.of(names, cycle.request.team)
                _TTFT.add(series, predicted.get(cycle.prefill, predicted[server]).ttft)
                if tpot := predicted[server].tpot:
                    _TPOT.add(series, tpot)

    def failed(self, stats: ModelStats) -> None:
        _ATTEMPTS.add(self._attempts.of((stats.target, "", "", "", "failure")), 1)

    def rows(self) -> dict[str, list[Row]]:
        return {
            ATTEMPTS.name: self._attempts.rows(),
            PLUGINS.name: self._plugins.rows(),
            PREDICTIONS.name: self._predictions.rows(),
        }
