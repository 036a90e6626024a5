"""The state of a server's ranks as vLLM's Prometheus page."""

import time
from collections.abc import Sequence
from typing import Any

from warmroute.core import Metrics
from warmroute.sim.engine import Engine

MAX_ADAPTER_SERIES = 100


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


class MetricsPage:
    def __init__(self, engines: Sequence[Engine[Any]], model: str) -> None:
        self._engines, self._model = engines, _quoted(model)
        self._started_at = time.time()
        # vLLM keeps a series for every combination of adapters, valued by when it last held.
        self._adapter_series: dict[str, float] = {}

    def render(self, with_adapters: bool, asleep: bool = False) -> str:
        ranks = [engine.metrics() for engine in self._engines]
        families: dict[str, dict[str, Any]] = {"process_start_time_seconds": {"": self._started_at}}
        for rank, now in enumerate(ranks):
            for name, samples in self._of_rank(rank, now, asleep).items():
                families.setdefault(name, {}).update(samples)
        if with_adapters:
            # The series names no rank. In vLLM, it is that of the last rank to report.
            now = max(ranks, key=lambda each: each.running or 0)
            names = _quoted(",".join(sorted(now.running_adapters)))
            lists = f"running_lora_adapters={names},waiting_lora_adapters={names}"
            series = self._adapter_series
            series[f'{{max_lora="{now.max_adapters}",{lists}}}'] = time.time()
            if len(series) > MAX_ADAPTER_SERIES:
                del series[min(series, key=series.__getitem__)]
            families["vllm:lora_requests_info"] = series
        lines = []
        for name, samples in families.items():
            lines.append(f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}")
            lines += [f"{name}{key} {float(value)}" for key, value in samples.items()]
        return "\n".join(lines) + "\n"

    def _of_rank(self, rank: int, now: Metrics, asleep: bool) -> dict[str, dict[str, Any]]:
        engine, labels = self._engines[rank], f'{{engine="{rank}",model_name={self._model}}}'
        # vLLM sums the blocks over its ranks, and not the tokens.
        blocks = now.cache_tokens // now.block_tokens
        token_bytes = engine.spec.kv_token_bytes
        host_gib = f"{now.host_cache_tokens * token_bytes / 2**30:f}"
        sizes = (
            f'{{block_size="{now.block_tokens}",engine="{rank}",'
            f'kv_cache_size_tokens="{blocks * now.block_tokens}",'
            f'num_gpu_blocks="{blocks * len(self._engines)}",'
            f'kv_offloading_size="{host_gib if now.host_cache_tokens else None}"}}'
        )
        states = {"awake": not asleep, "weights_offloaded": asleep, "discard_all": False}
        families: dict[str, dict[str, Any]] = {
            "vllm:num_requests_running": {labels: now.running},
            "vllm:num_requests_waiting": {labels: now.waiting},
            "vllm:kv_cache_usage_perc": {labels: now.kv_usage},
            "vllm:prefix_cache_queries_total": {labels: engine.prompt_tokens},
            "vllm:prefix_cache_hits_total": {labels: engine.gpu_cached_tokens},
            "vllm:num_preemptions_total": {labels: engine.preemptions},
            "vllm:prompt_tokens_total": {labels: engine.prompt_tokens},
            "vllm:generation_tokens_total": {labels: engine.generated_tokens},
            "vllm:engine_sleep_state": {
                f'{labels[:-1]},sleep_state="{state}"}}': value for state, value in states.items()
            },
            "vllm:cache_config_info": {sizes: 1},
        }
        if (restored := now.restored_tokens) is not None:
            by_source = {"device": engine.gpu_cached_tokens, "host": restored}
            families["vllm:prompt_tokens_cached_by_source_total"] = {
                f'{labels[:-1]},source="{source}"}}': value for source, value in by_source.items()
            }
            families["vllm:kv_offload_load_bytes_total"] = {labels: restored * token_bytes}
            families["vllm:kv_offload_load_time_total"] = {labels: now.restore_seconds}
        return families
