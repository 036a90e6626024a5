"""Metrics of flow control and of the prefix indexes, read from them when a page is asked for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from time import monotonic
from typing import TypeVar

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from warmroute.core.dispatch import Dispatcher
from warmroute.plugins.prefix.approx import ApproxPrefixCache
from warmroute.plugins.prefix.precise import PrecisePrefixCache
from warmroute.plugins.prefix.source import PrefixSource

PREFIX = "llm_d_epp_"

P = TypeVar("P")
Rows = Iterable[tuple[Sequence[str], float]]

_PER_SERVER = ["plugin_name", "model_server_endpoint"]
_ACCURACY = {
    "requests": ("requests", "Replies that reported their cached tokens."),
    "exact": ("exact_requests", "Those for which the prediction was right to the token."),
    "predicted": ("predicted_tokens", "Cached tokens that the index predicted for them."),
    "delivered": ("delivered_tokens", "Cached tokens that they reported."),
    "error": ("error_tokens", "The sum of the absolute differences."),
}


def gauge(name: str, meaning: str, labels: list[str], rows: Rows) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=labels)
    for values, value in rows:
        family.add_metric(values, value)
    return family


def counter(name: str, meaning: str, labels: list[str], rows: Rows) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=labels)
    for values, value in rows:
        family.add_metric(values, value)
    return family


def by_key(counts: Mapping[str, int], *first: str) -> Rows:
    return [([*first, key], count) for key, count in counts.items()]


def own(dispatcher: Dispatcher) -> Iterator[Metric]:
    """Those in which workers differ."""
    name, gate = PREFIX + "flow_control_", dispatcher.gate
    yield GaugeMetricFamily(name + "queue_size", "Requests waiting here.", dispatcher.waiting)
    if gate:
        yield GaugeMetricFamily(name + "queue_bytes", "Bodies waiting at the gate.", gate.size)
        yield counter(name + "requests", "How waits ended.", ["outcome"], by_key(gate.outcomes))
    sources = _plugins(dispatcher, PrefixSource)
    for field, (name, meaning) in _ACCURACY.items():
        rows = [
            ([source.name, endpoint.name], getattr(accuracy, field))
            for source in sources
            for endpoint, accuracy in source.accuracy.items()
        ]
        yield counter(f"warmroute_prefix_{name}", meaning, _PER_SERVER, rows)
    if precise := _plugins(dispatcher, PrecisePrefixCache):
        yield counter(
            "warmroute_prefix_fallbacks",
            "Requests placed on the estimate.",
            ["plugin_name", "missing"],
            [row for p in precise for row in by_key(p.fallbacks, p.name)],
        )
        yield counter(
            "warmroute_kv_events",
            "KV events, and troubles with them.",
            ["plugin_name", "kind"],
            [row for p in precise for row in by_key(p.caches.counts, p.name)],
        )


def common(dispatcher: Dispatcher) -> Iterator[Metric]:
    saturation = dispatcher.saturation(monotonic())
    yield GaugeMetricFamily(PREFIX + "flow_control_pool_saturation", "1 is full.", saturation)
    servers = dispatcher.fleet.endpoints.values()
    estimates = _plugins(dispatcher, ApproxPrefixCache)
    precise = _plugins(dispatcher, PrecisePrefixCache)
    sizes = [([p.name], sum(map(p.index.blocks, servers))) for p in estimates]
    sizes += [([p.name], p.caches.index.blocks) for p in precise]
    yield gauge(PREFIX + "prefix_indexer_size", "Blocks in the index.", ["plugin_name"], sizes)
    rows = [([p.name, e.name], p.capacity(e) * p.block_tokens) for p in estimates for e in servers]
    yield gauge("warmroute_prefix_capacity_tokens", "Of the estimate.", _PER_SERVER, rows)
    if precise:
        rows = [
            ([p.name, e.name], e in p.caches.servers and p.caches.servers[e].whole)
            for p in precise
            for e in servers
        ]
        yield gauge("warmroute_prefix_precise", "1 if events give it all.", _PER_SERVER, rows)


def _plugins(dispatcher: Dispatcher, kind: type[P]) -> list[P]:
    return [plugin for plugin in dispatcher.scheduler.plugins if isinstance(plugin, kind)]
