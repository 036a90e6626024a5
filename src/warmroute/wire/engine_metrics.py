"""Picks the few wanted lines from a Prometheus page.

A full parse of vLLM's 73 KB page takes milliseconds. With several engines behind
one port, counts are summed and KV usage is that of the fullest.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from warmroute.core import Metrics


class Name(NamedTuple):
    """A metric, narrowed to the series whose labels contain `having`."""

    name: bytes
    having: bytes = b""


class Engine(NamedTuple):
    waiting: Name
    running: Name
    kv_usage: tuple[Name, ...] = ()
    block_size: Name | None = None
    block_count: Name | None = None
    # A series whose labels hold the two sizes.
    cache_info: Name | None = None
    lora_info: Name | None = None
    counter: Name | None = None


def _vllm(prefix: bytes) -> Engine:
    return Engine(
        Name(prefix + b"num_requests_waiting"),
        Name(prefix + b"num_requests_running"),
        (Name(prefix + b"kv_cache_usage_perc"), Name(prefix + b"gpu_cache_usage_perc")),
        cache_info=Name(prefix + b"cache_config_info"),
        lora_info=Name(prefix + b"lora_requests_info"),
        counter=Name(prefix + b"prompt_tokens_total"),
    )


def _sglang(prefix: bytes) -> Engine:
    return Engine(
        Name(prefix + b"num_queue_reqs"),
        Name(prefix + b"num_running_reqs"),
        (Name(prefix + b"token_usage"),),
        Name(prefix + b"page_size"),
        Name(prefix + b"num_pages"),
        Name(prefix + b"cache_config_info"),
        counter=Name(prefix + b"prompt_tokens_total"),
    )


def _triton_block(kind: bytes) -> Name:
    return Name(b"nv_trt_llm_kv_cache_block_metrics", b'kv_cache_block_type="%b"' % kind)


ENGINES: list[tuple[str, Engine]] = [
    ("vllm", _vllm(b"vllm:")),
    ("sglang", _sglang(b"sglang:")),
    # Newer exporters escape the colon.
    ("vllm", _vllm(b"vllm_")),
    ("sglang", _sglang(b"sglang_")),
    (
        "trtllm-serve",
        Engine(
            Name(b"trtllm_num_requests_waiting"),
            Name(b"trtllm_num_requests_running"),
            (Name(b"trtllm_kv_cache_utilization"),),
            Name(b"trtllm_kv_cache_tokens_per_block"),
            Name(b"trtllm_kv_cache_max_blocks"),
        ),
    ),
    (
        "triton-tensorrt-llm",
        Engine(
            Name(b"nv_trt_llm_request_metrics", b'request_type="waiting"'),
            Name(b"nv_trt_llm_request_metrics", b'request_type="scheduled"'),
            (_triton_block(b"fraction"),),
            _triton_block(b"tokens_per"),
            _triton_block(b"max"),
        ),
    ),
    (
        "llama.cpp",
        Engine(
            Name(b"llamacpp:requests_deferred"),
            Name(b"llamacpp:requests_processing"),
            (Name(b"llamacpp:kv_cache_usage_ratio"),),
            counter=Name(b"llamacpp:prompt_tokens_total"),
        ),
    ),
]

_STARTED = Name(b"process_start_time_seconds")
_TP_RANK = re.compile(rb'(?<![a-z_])tp_rank="\d*"')
_ESCAPE = re.compile(r"\\(.)")

Series = list[tuple[bytes, float]]


def read(page: bytes) -> Metrics:
    """The page's figures. `engine` is empty if none was recognised. Never raises."""
    for name, engine in ENGINES:
        waiting = _series(page, engine.waiting)
        running = _series(page, engine.running)
        if waiting or running:
            return _read(page, name, engine, waiting, running)
    return Metrics()


def _read(page: bytes, name: str, engine: Engine, waiting: Series, running: Series) -> Metrics:
    metrics = Metrics(_total(waiting), _total(running), engine=name)
    for candidate in engine.kv_usage:
        if (usage := _combine(max, _series(page, candidate))) is not None:
            metrics.kv_usage = min(usage, 1.0)
            break
    size = _combine(max, _series(page, engine.block_size))
    count = _total(_series(page, engine.block_count))
    if not (size and count) and (info := _series(page, engine.cache_info)):
        size = _whole(info[0][0], b"block_size")
        count = _total([(labels, _whole(labels, b"num_gpu_blocks")) for labels, _ in info])
    if size and count:
        metrics.block_tokens, metrics.cache_tokens = int(size), int(size * count)
    if adapters := _series(page, engine.lora_info):
        # Every past combination stays on the page, and the value is when it last held.
        newest = max(reversed(adapters), key=lambda series: series[1])[0]
        metrics.running_adapters = _names(newest, b"running_lora_adapters")
        metrics.waiting_adapters = _names(newest, b"waiting_lora_adapters")
        metrics.max_adapters = _whole(newest, b"max_lora")
    metrics.started_at = _combine(max, _series(page, _STARTED))
    metrics.work_done = _combine(sum, _series(page, engine.counter))
    return metrics


def _series(page: bytes, wanted: Name | None) -> Series:
    """Labels and value of each sane series. The format keeps one metric's lines together."""
    if wanted is None:
        return []
    name, having = wanted
    needle, found = b"\n" + name, []
    # `at` is the newline before a line; -1 stands for the one before the page.
    if page.startswith(name):
        at = -1
    elif (at := page.find(needle)) < 0:
        return []
    while True:
        start = at + len(needle)
        end = page.find(b"\n", start)
        if end < 0:
            end = len(page)
        ours = page[start : start + 1] in (b"{", b" ")
        if ours:
            labels, _, rest = page[start:end].rpartition(b"}")
            try:
                value = float(rest.split()[0])
            except (ValueError, IndexError):
                value = math.nan
            if 0 <= value < 1e15 and having in labels:
                found.append((labels, value))
        if page.startswith(needle, end):
            at = end
        elif ours or (at := page.find(needle, end)) < 0:
            return found


def _combine(how: Callable[[Iterable[float]], float], series: Series) -> float | None:
    return how(value for _, value in series) if series else None


def _total(series: Series) -> float | None:
    if len(series) == 1:
        return series[0][1]
    # Tensor-parallel ranks each report the same requests.
    distinct = {_TP_RANK.sub(b"", labels): value for labels, value in series}
    return sum(distinct.values()) if distinct else None


def _label(labels: bytes, name: bytes) -> bytes:
    found = re.search(rb'[{,] ?%b="((?:[^"\\]|\\.)*)"' % name, labels)
    return found[1] if found else b""


def _whole(labels: bytes, name: bytes) -> int:
    value = _label(labels, name)
    return int(value) if value.isdigit() and len(value) < 12 else 0


def _names(labels: bytes, name: bytes) -> frozenset[str]:
    text = _ESCAPE.sub(r"\1", _label(labels, name).decode("utf-8", "replace"))
    return frozenset(filter(None, map(str.strip, text.split(","))))
