"""Metrics of flow control and of plugins, read from them when a page is asked for."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from warmroute.core import PluginMetric
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.observe.guard import guarded

PREFIX = "llm_d_epp_"
# Autoscalers still read a few gauges under it.
OLDER_PREFIX = "inference_extension_"

Rows = Iterable[tuple[Sequence[str], float]]

_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_]*")
# The router's own metrics start so. Those of the indexes and the policy come from plugins.
_RESERVED = re.compile(
    r"process_|inference_extension_flow_control_|(llm_d_epp|warmroute)_(?!prefix_|kv_events|policy_)"
)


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
    if flow_control := dispatcher.admission.flow_control:
        name = PREFIX + "flow_control_requests"
        yield counter(name, "How waits ended.", ["outcome"], by_key(flow_control.outcomes))
    yield from _from_plugins(dispatcher, differs_by_worker=True)


def common(dispatcher: Dispatcher) -> Iterator[Metric]:
    yield from _from_plugins(dispatcher, differs_by_worker=False)


def _from_plugins(dispatcher: Dispatcher, differs_by_worker: bool) -> Iterator[Metric]:
    """Plugins that give a name the same kind and labels share it. Otherwise the first has it."""
    endpoints = list(dispatcher.fleet.endpoints.values())
    found: dict[str, tuple[PluginMetric, dict[tuple[str, ...], float]]] = {}
    for plugin in dispatcher.scheduler.plugins:
        given: list[PluginMetric] = []
        with guarded(plugin, "metrics"):
            given = list(plugin.metrics(endpoints))
        for metric in given:
            with guarded(plugin, "metrics"):
                _check(metric)
                rows = {(plugin.name, *key): float(value) for key, value in metric.values.items()}
                # A counter is shown with this ending, so "x" and "x_total" are one name.
                first, merged = found.setdefault(metric.name.removesuffix("_total"), (metric, {}))
                if _shape(first) != _shape(metric) or merged.keys() & rows.keys():
                    raise ValueError(f"the name {metric.name!r} is taken by another metric")
                merged.update(rows)
    for metric, rows in found.values():
        if bool(metric.differs_by_worker) == differs_by_worker:
            family = counter if metric.kind == "counter" else gauge
            yield family(metric.name, metric.meaning, ["plugin_name", *metric.labels], rows.items())


def _shape(metric: PluginMetric) -> object:
    return metric.name, metric.kind, tuple(metric.labels), metric.differs_by_worker


def _check(metric: PluginMetric) -> None:
    """Raises if it would spoil the page."""
    name, labels = metric.name, ["plugin_name", "worker", *metric.labels]
    if bad := [each for each in (name, *labels) if not _NAME.fullmatch(each)]:
        raise ValueError(f"{bad[0]!r} should be a letter, then letters, digits and underscores")
    if _RESERVED.match(name):
        raise ValueError(f"the name {name!r} starts like the router's own metrics")
    if metric.kind not in ("counter", "gauge"):
        raise ValueError(f"{name} should be a counter or a gauge")
    if len(set(labels)) < len(labels):
        raise ValueError(f"{name} repeats a label; the router adds plugin_name and worker")
    if any(not isinstance(key, tuple) or len(key) != len(metric.labels) for key in metric.values):
        raise ValueError(f"each key of {name} should be a tuple with one value for each label")
    for text in (metric.meaning, *(part for key in metric.values for part in key)):
        if not isinstance(text, str):
            raise ValueError(f"the meaning and the label values of {name} should be text")
        text.encode()  # A lone surrogate fails here, and not when the whole page is encoded.
