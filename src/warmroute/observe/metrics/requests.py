"""The metrics of requests, by model.

To add a family, declare it on `LAYOUT` and add to it in `ModelStats`. To add a label, put it in
`LABELS` and in the key that `RequestMetrics.of` builds. Each distinct key counts toward the cap.
"""

from collections.abc import Iterator
from time import monotonic

from warmroute.core.api.shares import Shares
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.lifecycle.lifecycle import RequestLifecycle
from warmroute.core.lifecycle.result import RequestResult
from warmroute.observe.metrics.plugins import PREFIX
from warmroute.observe.metrics.series import (
    OTHER,
    Histogram,
    Layout,
    Number,
    Row,
    Series,
    Split,
    Tally,
)

LABELS = ("model_name", "target_model_name")
# Room for 2,000 adapters, each under its own name and an alias. A series prints about 20 KB.
MAX_SERIES = 5000
# Names that nobody serves have room of their own, so that they cannot crowd out the real ones.
MAX_UNKNOWN_SERIES = 100
MAX_LABEL_CHARS = 200
_OTHER = (OTHER,) * len(LABELS)

SECONDS = (0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 1, 1.5, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600)
PER_TOKEN = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 5)
_BYTES = tuple(4**n for n in range(3, 14))
_TOKENS = tuple(2**n for n in range(3, 21))

LAYOUT = Layout()


def _histogram(name: str, bounds: tuple[float, ...], meaning: str) -> Histogram:
    return Histogram(LAYOUT, PREFIX + name, bounds, meaning)


_REQUESTS = Number(LAYOUT, PREFIX + "request_total", "counter", "Requests.")
_ERRORS = Tally(LAYOUT, PREFIX + "request_error_total", "error_code", "Requests that failed.")
_TARGETS = Split(
    LAYOUT, "warmroute_targets_total", "outcome", ("met", "missed"), "Requests by latency targets."
)
_DURATION = _histogram(
    "request_duration_seconds", SECONDS, "From a request's last byte to its reply's."
)
_TTFT = _histogram("request_ttft_seconds", SECONDS, "Time to the first token of streamed replies.")
_TPOT = _histogram("request_streaming_tpot_seconds", PER_TOKEN, "Time per token after the first.")
_NTPOT = _histogram("request_ntpot_seconds", PER_TOKEN, "Duration over output tokens.")
_REQUEST_BYTES = _histogram("request_size_bytes", _BYTES, "Request bodies.")
_RESPONSE_BYTES = _histogram("response_size_bytes", _BYTES, "Reply bodies.")
_INPUT = _histogram("request_input_tokens", _TOKENS, "Prompt tokens, as the server reported them.")
_OUTPUT = _histogram(
    "request_output_tokens", _TOKENS, "Output tokens, as the server reported them."
)
_CACHED = _histogram("request_cached_tokens", _TOKENS, "Prompt tokens that the server had cached.")


class ModelStats(Series):
    __slots__ = ("key", "open", "overdue", "target")

    def __init__(self, key: tuple[str, ...]) -> None:
        super().__init__(LAYOUT, dict(zip(LABELS, key, strict=True)))
        self.key, self.target = key, key[1]
        self.open: set[RequestLifecycle] = set()
        # Those of them that have been counted as misses.
        self.overdue: set[RequestLifecycle] = set()

    def began(self, lifecycle: RequestLifecycle) -> None:
        self.open.add(lifecycle)
        _REQUESTS.add(self, 1)
        _REQUEST_BYTES.add(self, lifecycle.request.size)

    def count_overdue(self, now: float) -> None:
        """Or a frozen fleet would miss nothing for as long as its clients wait."""
        for lifecycle in self.open - self.overdue:
            if lifecycle.result(now).verdict == "missed":
                self.overdue.add(lifecycle)
                _TARGETS.add(self, "missed")

    def ended(self, lifecycle: RequestLifecycle, result: RequestResult, reply_bytes: int) -> None:
        self.open.discard(lifecycle)
        if lifecycle in self.overdue:
            self.overdue.remove(lifecycle)
        elif result.verdict:
            _TARGETS.add(self, result.verdict)
        if result.error:
            _ERRORS.add(self, result.error)
        if not result.answered or (seconds := result.duration_seconds) is None:
            return
        _DURATION.add(self, seconds)
        _RESPONSE_BYTES.add(self, reply_bytes)
        prompt, output, cached = result.usage
        if prompt is not None:
            _INPUT.add(self, prompt)
        if cached is not None:
            _CACHED.add(self, cached)
        if output:
            _OUTPUT.add(self, output)
            _NTPOT.add(self, seconds / output)
        if result.ttft_seconds is not None:
            _TTFT.add(self, result.ttft_seconds)
        if result.tpot_seconds is not None:
            _TPOT.add(self, result.tpot_seconds)


def is_label(text: str) -> bool:
    return len(text) <= MAX_LABEL_CHARS and text.isprintable()


class RequestMetrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._series: dict[tuple[str, ...], ModelStats] = {}
        # A series counts for the team that first used its names.
        self._known, self._unknown = Shares(MAX_SERIES), Shares(MAX_UNKNOWN_SERIES)

    def __iter__(self) -> Iterator[ModelStats]:
        return iter(self._series.values())

    def has(self, key: tuple[str, ...]) -> bool:
        return key in self._series

    def of(self, name: str, asked: str, team: str) -> ModelStats:
        """`asked` is the client's name for the model, if that differs."""
        key: tuple[str, ...] = (asked or name, name)
        if stats := self._series.get(key):
            return stats
        shares = self._known if self._is_known(name, asked) else self._unknown
        if not (all(map(is_label, key)) and shares.take(team)):
            key = _OTHER
        return self._series.get(key) or self._series.setdefault(key, ModelStats(key))

    def rows(self) -> list[Row]:
        now = monotonic()
        for stats in self._series.values():
            if stats.open:
                stats.count_overdue(now)
        return [stats.copy() for stats in self._series.values()]

    def _is_known(self, name: str, asked: str) -> bool:
        fleet, aliases = self._dispatcher.fleet, self._dispatcher.objectives.rewrites
        # SGLang selects an adapter as base:adapter, but lists the two apart.
        listed = fleet.lists(name) or all(map(fleet.lists, name.split(":", 1)))
        return listed and (not asked or asked in aliases)
