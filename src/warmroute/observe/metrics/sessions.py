"""Metrics of sessions, by base model. Clients choose sessions' names, so no label holds one."""

from collections import Counter
from collections.abc import Iterator
from time import monotonic

from prometheus_client.metrics_core import Metric

from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.lifecycle.result import RequestResult
from warmroute.core.prediction.session_census import warm_sessions
from warmroute.core.prediction.speeds import model_groups
from warmroute.observe.metrics.plugins import by_key, counter, gauge

_MODEL = ["model_name"]
# A cache is "missed" if it had room, so that more servers would not help.
_CACHE = ("kept", "lost", "missed")


class SessionMetrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        # By pool. Only servers add names.
        self._turns: Counter[tuple[str, str]] = Counter()
        self._recomputed_tokens: Counter[str] = Counter()
        self._paused_seconds: dict[str, float] = {}

    def ended(self, result: RequestResult) -> None:
        pool = result.request.group
        if result.waits and (seconds := result.paused_seconds):
            self._paused_seconds[pool] = self._paused_seconds.get(pool, 0.0) + seconds
        if result.request.history and (recomputed := result.recomputed()):
            loss = "missed" if result.request.miss_cause else "lost"
            self._turns[pool, loss if recomputed.tokens else "kept"] += 1
            self._recomputed_tokens[pool] += recomputed.tokens

    def own(self) -> Iterator[Metric]:
        """Each model has a row, so that a query finds 0 and a first count has a rate."""
        models = model_groups(self._dispatcher.scheduler.plugins)
        paused = self._dispatcher.admission.paused_by_group()
        meaning = "Sessions whose turn waits for room in a cache."
        rows = [([name], paused[name]) for name in models]
        yield gauge("warmroute_paused_sessions", meaning, _MODEL, rows)
        meaning = "Time for which turns were paused."
        seconds = [([name], self._paused_seconds.get(name, 0.0)) for name in models]
        yield counter("warmroute_paused_seconds", meaning, _MODEL, seconds)
        meaning = "Turns after a session's first, by whether they found its cache."
        rows = [([n, cache], self._turns[n, cache]) for n in models for cache in _CACHE]
        yield counter("warmroute_session_turns", meaning, [*_MODEL, "cache"], rows)
        meaning = "Prompt tokens that sessions had cached, and that had to be computed again."
        rows = [([name], self._recomputed_tokens[name]) for name in models]
        yield counter("warmroute_recomputed_tokens", meaning, _MODEL, rows)

    def common(self) -> Metric:
        """Every worker knows all sessions, so the first speaks for all."""
        warm = warm_sessions(self._dispatcher.scheduler.plugins, monotonic())
        meaning = "Sessions at work whose context is in a server's cache."
        return gauge("warmroute_warm_sessions", meaning, _MODEL, by_key(warm))
