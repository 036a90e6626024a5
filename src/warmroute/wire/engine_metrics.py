"""Turns a server's metrics page into `Metrics`, by the names in its engine's dialect.

For several data-parallel ranks as a whole, counts are summed and KV usage is that of the fullest.
"""

import re
from collections.abc import Callable, Iterable

import msgspec

from warmroute.core import Metrics
from warmroute.wire.engines import DIALECTS, dialect_of
from warmroute.wire.engines.dialect import MetricNames
from warmroute.wire.prometheus import (
    Name,
    Series,
    decimal_label,
    find_series,
    listed_label,
    whole_label,
)

# Above the widest expert-parallel deployments. A page with more is read as one server's.
MAX_RANKS = 512

_Find = Callable[[Name | None], Series]

# By vLLM's label, or SGLang's.
_RANK = re.compile(rb'[{,](?:engine|dp_rank)="(\d{1,4})"')
_STARTED = Name(b"process_start_time_seconds")
# Ranks that differ only in these work on the same requests, and each reports them.
_SHARED_RANK = re.compile(rb'(?<![a-z_])(?:tp|pp|moe_ep)_rank="\d*"')
# With priority scheduling, SGLang gives the total under this label, and then its parts.
_CACHING = re.compile(rb'enable_prefix_caching="(True|False)"')
_ALL_PRIORITIES = re.compile(rb'(?<![a-z_])priority=""')


def read(page: bytes, likely_engine: str = "") -> Metrics:
    """The whole server's figures. `engine` is empty if none was recognised. Never raises.

    `likely_engine` is tried first, because each wrong guess searches the whole page.
    """
    return Page(page, likely_engine).whole()


class Page:
    """One scrape. It is searched once for each metric, however many ranks are read from it."""

    def __init__(self, text: bytes, likely_engine: str = "") -> None:
        self._text = text
        self._found: dict[Name | None, Series] = {}
        self._by_rank: dict[Name | None, dict[int | None, Series]] = {}
        self.engine, self._names = self._recognise(likely_engine)

    def whole(self) -> Metrics:
        return _read(self._find, self.engine, self._names, 1.0) if self._names else Metrics()

    @property
    def ranks(self) -> tuple[int, ...]:
        """The numbers of its data-parallel ranks, in order. Empty unless there are several."""
        if not (names := self._names):
            return ()
        # The sizes are there from the start, and the load perhaps only after a rank's first step.
        sources = (names.running, names.cache_info, names.cache_tokens)
        found = {rank for name in sources for rank in self._split(name) if rank is not None}
        return tuple(sorted(found)) if 1 < len(found) <= MAX_RANKS else ()

    def of_rank(self, rank: int) -> Metrics:
        """A series that names no rank holds for all of them."""
        if not self._names:
            return Metrics()

        def find(name: Name | None) -> Series:
            by_rank = self._split(name)
            return by_rank.get(rank) or by_rank.get(None, [])

        share = 1 / max(len(self._split(self._names.cache_info)), 1)
        metrics = _read(find, self.engine, self._names, share)
        if metrics.running is None:  # It has not had any work yet.
            metrics.running = metrics.waiting = metrics.kv_usage = 0.0
        return metrics

    def _recognise(self, likely_engine: str) -> tuple[str, MetricNames | None]:
        for dialect in (dialect_of(likely_engine), *DIALECTS.values()):
            for names in dialect.metrics:
                if self._find(names.waiting) or self._find(names.running):
                    return dialect.name, names
                # With several API processes, vLLM shows no load until it has had work.
                if len(self._split(names.cache_info)) > 1:
                    return dialect.name, names
        return "", None

    def _find(self, name: Name | None) -> Series:
        if name not in self._found:
            self._found[name] = find_series(self._text, name)
        return self._found[name]

    def _split(self, name: Name | None) -> dict[int | None, Series]:
        if name not in self._by_rank:
            by_rank = self._by_rank[name] = {}
            for series in self._find(name):
                said = _RANK.search(series[0])
                by_rank.setdefault(int(said[1]) if said else None, []).append(series)
        return self._by_rank[name]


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


def _read(find: _Find, engine: str, names: MetricNames, share: float) -> Metrics:
    """`share` is that of the server's ranks whose series `find` gives."""
    metrics = Metrics(_total(find(names.waiting)), _total(find(names.running)), engine=engine)
    for candidate in names.kv_usage:
        if (usage := _combine(max, find(candidate))) is not None:
            metrics.kv_usage = min(usage, 1.0)
            break
    metrics.block_tokens, metrics.cache_tokens = map(int, _cache_sizes(find, names, share))
    if (info := find(names.cache_info)) and (said := _CACHING.search(info[0][0])):
        metrics.caches_prefixes = said[1] == b"True"
    metrics.max_adapters = int(_combine(max, find(names.adapter_slots)) or 0)
    if adapters := find(names.lora_info):
        # Every past combination stays on the page, and the value is when it last held.
        newest = max(reversed(adapters), key=lambda series: series[1])[0]
        metrics.running_adapters = listed_label(newest, b"running_lora_adapters")
        metrics.waiting_adapters = listed_label(newest, b"waiting_lora_adapters")
        metrics.max_adapters = whole_label(newest, b"max_lora")
    metrics.started_at = _combine(max, find(_STARTED))
    metrics.work_done = _combine(sum, find(names.counter))
    metrics.generated_tokens = _total(find(names.generated_tokens))
    metrics.asleep = _combine(min, find(names.awake)) == 0
    metrics.cache_discarded = metrics.asleep and any(
        value for name in names.cache_discarded for _, value in find(name)
    )
    _read_host_cache(find, names, metrics)
    return metrics


def _read_host_cache(find: _Find, names: MetricNames, metrics: Metrics) -> None:
    metrics.host_cache_tokens = int(_total(find(names.host_cache_tokens)) or 0)
    if (seconds := _total(find(names.restore_seconds))) is None:
        return
    tokens = _total(find(names.restored_tokens))
    metrics.restored_tokens, metrics.restore_seconds = tokens, seconds
    # vLLM's page does not say how many bytes a token takes, so its first restore has to tell.
    if tokens and (restored_bytes := _total(find(names.restored_bytes))):
        sizes = find(names.cache_info)
        gib = sum(decimal_label(labels, b"kv_offloading_size") for labels, _ in sizes)
        metrics.host_cache_tokens = int(gib * 2**30 * tokens / max(restored_bytes, tokens))


def _cache_sizes(find: _Find, names: MetricNames, share: float) -> tuple[float, float]:
    """The tokens in a block and in the whole cache, or 0."""
    size = _combine(max, find(names.block_size)) or 0
    if tokens := size * (_total(find(names.block_count)) or 0):
        return size, tokens
    if info := find(names.cache_info):
        size = whole_label(info[0][0], b"block_size")
        by_rank = [(labels, whole_label(labels, b"kv_cache_size_tokens")) for labels, _ in info]
        # Each rank's count of blocks is already the sum over all ranks.
        blocks = round(share * whole_label(info[0][0], b"num_gpu_blocks"))
        if tokens := _total([*by_rank]) or size * blocks:
            return size, tokens
    tokens = _total(find(names.cache_tokens)) or 0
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
