"""Turns a server's metrics page into `Metrics`, by the names in its engine's dialect.

If a page has several data-parallel ranks, counts are summed and KV usage is that of the fullest.
"""

import re
from collections.abc import Callable, Iterable

import msgspec

from warmroute.core import Metrics
from warmroute.wire.engines import DIALECTS, dialect_of
from warmroute.wire.engines.dialect import MetricNames
from warmroute.wire.prometheus import Name, Series, find_series, listed_label, whole_label

_STARTED = Name(b"process_start_time_seconds")
# Ranks that differ only in these work on the same requests, and each reports them.
_SHARED_RANK = re.compile(rb'(?<![a-z_])(?:tp|pp|moe_ep)_rank="\d*"')
# With priority scheduling, SGLang gives the total under this label, and then its parts.
_CACHING = re.compile(rb'enable_prefix_caching="(True|False)"')
_ALL_PRIORITIES = re.compile(rb'(?<![a-z_])priority=""')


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


def of_rank(page: bytes, rank: int) -> bytes:
    """Without the series of the other data-parallel ranks, by vLLM's label or SGLang's."""
    return re.sub(rb'(?m)^.*[{,](?:engine|dp_rank)="(?!%d")\d+".*$' % rank, b"", page)


def is_records(page: bytes) -> bool:
    """Whether it is a JSON list, as no Prometheus page can be."""
    return page.startswith(b"[")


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
    metrics.block_tokens, metrics.cache_tokens = map(int, _cache_sizes(page, names))
    if (info := find_series(page, names.cache_info)) and (said := _CACHING.search(info[0][0])):
        metrics.caches_prefixes = said[1] == b"True"
    metrics.max_adapters = int(_combine(max, find_series(page, names.adapter_slots)) or 0)
    if adapters := find_series(page, names.lora_info):
        # Every past combination stays on the page, and the value is when it last held.
        newest = max(reversed(adapters), key=lambda series: series[1])[0]
        metrics.running_adapters = listed_label(newest, b"running_lora_adapters")
        metrics.waiting_adapters = listed_label(newest, b"waiting_lora_adapters")
        metrics.max_adapters = whole_label(newest, b"max_lora")
    metrics.started_at = _combine(max, find_series(page, _STARTED))
    metrics.work_done = _combine(sum, find_series(page, names.counter))
    metrics.generated_tokens = _total(find_series(page, names.generated_tokens))
    metrics.asleep = _combine(min, find_series(page, names.awake)) == 0
    metrics.cache_discarded = metrics.asleep and any(
        value for name in names.cache_discarded for _, value in find_series(page, name)
    )
    return metrics


def _cache_sizes(page: bytes, names: MetricNames) -> tuple[float, float]:
    """The tokens in a block and in the whole cache, or 0."""
    size = _combine(max, find_series(page, names.block_size)) or 0
    if tokens := size * (_total(find_series(page, names.block_count)) or 0):
        return size, tokens
    if info := find_series(page, names.cache_info):
        size = whole_label(info[0][0], b"block_size")
        by_rank = [(labels, whole_label(labels, b"kv_cache_size_tokens")) for labels, _ in info]
        # Each rank's count of blocks is already the sum over all ranks.
        if tokens := _total([*by_rank]) or size * whole_label(info[0][0], b"num_gpu_blocks"):
            return size, tokens
    tokens = _total(find_series(page, names.cache_tokens)) or 0
    return (size, tokens) if tokens else (0, 0)


def _combine(how: Callable[[Iterable[float]], float], series: Series) -> float | None:
    return how(value for _, value in series) if series else None


def _total(series: Series) -> float | None:
    if len(series) == 1:
        return series[0][1]
    totals = [each for each in series if _ALL_PRIORITIES.search(each[0])]
    # The first rank is the one that requests reach first, and so it is the one that counts.
    distinct = {
        _SHARED_RANK.sub(b"", labels): value for labels, value in sorted(totals or series)[::-1]
    }
    return sum(distinct.values()) if distinct else None
