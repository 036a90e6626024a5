"""vLLM."""

from warmroute.wire.engines.dialect import Dialect, MetricNames
from warmroute.wire.prometheus import Name


def _names(prefix: bytes) -> MetricNames:
    return MetricNames(
        waiting=Name(prefix + b"num_requests_waiting"),
        running=Name(prefix + b"num_requests_running"),
        kv_usage=(Name(prefix + b"kv_cache_usage_perc"), Name(prefix + b"gpu_cache_usage_perc")),
        cache_info=Name(prefix + b"cache_config_info"),
        lora_info=Name(prefix + b"lora_requests_info"),
        counter=Name(prefix + b"prompt_tokens_total"),
    )


# Newer exporters escape the colon.
VLLM = Dialect("vllm", metrics=(_names(b"vllm:"), _names(b"vllm_")))
