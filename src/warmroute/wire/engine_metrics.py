"""Turns a server's metrics page into `Metrics`, by the names in its engine's dialect.

With several engines behind one port, counts are summed and KV usage is that of the fullest.
"""

import re
from collections.abc import Callable, Iterable

import msgspec

from warmroute.core import Metrics
from warmroute.wire.engines import DIALECTS, dialect_of
from warmroute.wire.engines.dialect import MetricNames
from warmroute.wire.prometheus import Name, Series, find_series, listed_label, whole_label

_STARTED = Name(b"process_start_time_seconds")
_TP_RANK = re.compile(rb'(?<![a-z_])tp_rank="\d*"')


def read(page: bytes, likely_engine: str = "") -> Metrics:
    """The page's figures. `engine` is empty if none was recognised. Never raises.

    `likely_engine` is tried first, because each wrong guess searches the whole page.
    """
    for dialect in (dialect_of(likely_engine), *DIALECTS.values()):
        for names in dialect.metrics:
            waiting = find_series(page, names.waiting)
            running = find_series(page, names.running)
            if waiting or running:
                return _read(page, dialect.name, names, waiting, running)
    return Metrics()


def read_flag(body: bytes, key: str) -> bool | None:
    """From a reply such as {"is_paused": true}. None if it is anything else."""
    try:
        value = msgspec.json.decode(body, type=dict[str, object]).get(key)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, bool) else None


def _read(
    page: bytes, engine: str, names: MetricNames, waiting: Series, running: Series
) -> Metrics:
    metrics = Metrics(_total(waiting), _total(running), engine=engine)
    for candidate in names.kv_usage:
        if (usage := _combine(max, find_series(page, candidate))) is not None:
            metrics.kv_usage = min(usage, 1.0)
            break
    size = _combine(max, find_series(page, names.block_size))
    count = _total(find_series(page, names.block_count))
    if not (size and count) and (info := find_series(page, names.cache_info)):
        size = whole_label(info[0][0], b"block_size")
        count = _total([(labels, whole_label(labels, b"num_gpu_blocks")) for labels, _ in info])
    if size and count:
        metrics.block_tokens, metrics.cache_tokens = int(size), int(size * count)
    if adapters := find_series(page, names.lora_info):
        # Every past combination stays on the page, and the value is when it last held.
        newest = max(reversed(adapters), key=lambda series: series[1])[0]
        metrics.running_adapters = listed_label(newest, b"running_lora_adapters")
        metrics.waiting_adapters = listed_label(newest, b"waiting_lora_adapters")
        metrics.max_adapters = whole_label(newest, b"max_lora")
    metrics.started_at = _combine(max, find_series(page, _STARTED))
    metrics.work_done = _combine(sum, find_series(page, names.counter))
    metrics.generated_tokens = _combine(sum, find_series(page, names.generated_tokens))
    metrics.asleep = _combine(min, find_series(page, names.awake)) == 0
    metrics.cache_discarded = metrics.asleep and any(
        value for name in names.cache_discarded for _, value in find_series(page, name)
    )
    return metrics


def _combine(how: Callable[[Iterable[float]], float], series: Series) -> float | None:
    return how(value for _, value in series) if series else None


def _total(series: Series) -> float | None:
    if len(series) == 1:
        return series[0][1]
    # Tensor-parallel ranks each report the same requests.
    distinct = {_TP_RANK.sub(b"", labels): value for labels, value in series}
    return sum(distinct.values()) if distinct else None
