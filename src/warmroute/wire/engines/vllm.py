"""vLLM."""

import re

from warmroute.wire.engines.dialect import AdapterRoutes, Dialect, MetricNames, Selection
from warmroute.wire.prometheus import Name

# Its Cohere routes, /cohere/v2/chat and /v2/embed, drop the salt.
_SALTED_ROUTES = """
    /v1/completions /v1/chat/completions /v1/chat/completions/batch /v1/responses /v1/messages
    /inference/v1/generate /v1/embeddings /pooling /classify /rerank /v1/rerank /v2/rerank
    /score /v1/score /generative_scoring /v1/systemone
"""
# /v1/responses and the pooling routes ignore the header.
_RANK_ROUTES = """
    /v1/completions /v1/chat/completions /v1/chat/completions/batch /v1/messages /cohere/v2/chat
    /inference/v1/generate
"""


def _names(prefix: bytes) -> MetricNames:
    def sleep_state(state: bytes) -> Name:
        return Name(prefix + b"engine_sleep_state", b'sleep_state="%b"' % state)

    return MetricNames(
        waiting=Name(prefix + b"num_requests_waiting"),
        running=Name(prefix + b"num_requests_running"),
        kv_usage=(Name(prefix + b"kv_cache_usage_perc"), Name(prefix + b"gpu_cache_usage_perc")),
        cache_info=Name(prefix + b"cache_config_info"),
        lora_info=Name(prefix + b"lora_requests_info"),
        counter=Name(prefix + b"prompt_tokens_total"),
        generated_tokens=Name(prefix + b"generation_tokens_total"),
        awake=sleep_state(b"awake"),
        cache_discarded=(sleep_state(b"weights_offloaded"), sleep_state(b"discard_all")),
        restored_tokens=Name(prefix + b"prompt_tokens_cached_by_source_total", b'source="host"'),
        restored_bytes=Name(prefix + b"kv_offload_load_bytes_total"),
        # It adds up the times of tensor-parallel workers, which copy side by side.
        restore_seconds=Name(prefix + b"kv_offload_load_time_total"),
    )


_CHECKED_ROUTES = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/responses",
    "/v1/messages",
    "/cohere/v2/chat",
    "/inference/v1/generate",
    "/v1/embeddings",
    "/v2/embed",
    "/pooling",
    "/classify",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/score",
    "/v1/score",
    "/generative_scoring",
    "/v1/systemone",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/tokenize",
    "/detokenize",
    "/v1/completions/render",
    "/v1/completions/derender",
    "/v1/chat/completions/render",
    "/v1/chat/completions/derender",
    "/v1/responses/render",
)

# Newer exporters escape the colon.
VLLM = Dialect(
    "vllm",
    metrics=(_names(b"vllm:"), _names(b"vllm_")),
    owner="vllm",
    may_move_system_messages=True,
    routes={
        **dict.fromkeys(_CHECKED_ROUTES, Selection.CHECKED_NAME),
        "/invocations": Selection.SAGEMAKER_HEADER,
    },
    # /pause shows in no metric.
    pause_routes=((b"/is_sleeping", "is_sleeping"), (b"/is_paused", "is_paused")),
    continues_streams=True,
    # Versions without the field ignore it, since those of December 2024.
    stream_interval_routes=frozenset(("/v1/completions", "/v1/chat/completions")),
    salted_routes=frozenset(_SALTED_ROUTES.split()),
    rank_header_routes=frozenset(_RANK_ROUTES.split()),
    adapters=AdapterRoutes(
        load=b"/v1/load_lora_adapter",
        unload=b"/v1/unload_lora_adapter",
        name_in_use=re.compile("has already been loaded"),
        name_unknown=re.compile("cannot be found"),
        switched_off=re.compile("LoRA is not enabled"),
        how_to_enable="start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
    ),
)
