"""SGLang."""

import re

import msgspec

from warmroute.wire.engines.dialect import AdapterRoutes, Dialect, MetricNames, Selection
from warmroute.wire.prometheus import Name

# The second is the name in older versions.
INFO_PATHS = (b"/server_info", b"/get_server_info")
# Its embeddings, scores, decisions and Ollama routes use the cache too, but have no salt.
_SALTED_ROUTES = """
    /v1/completions /v1/chat/completions /v1/responses /v1/messages /generate /vertex_generate
"""
_RANK_ROUTES = "/v1/completions /v1/chat/completions /v1/responses /v1/messages /invocations"


class _Widths(msgspec.Struct):
    dp_size: int
    # Older versions count the groups of data-parallel attention in `dp_size`.
    attn_dp_size: int | None = None


def read_rank_count(info: bytes) -> int | None:
    try:
        widths = msgspec.json.decode(info, type=_Widths)
    except (ValueError, RecursionError):
        return None
    return widths.dp_size * (widths.attn_dp_size or 1)


def read_bootstrap_port(info: bytes) -> int | None:
    try:
        fields = msgspec.json.decode(info, type=dict[str, msgspec.Raw])
        port = msgspec.json.decode(fields["disaggregation_bootstrap_port"], type=int)
    except (ValueError, KeyError, RecursionError):
        return None
    return port if 0 < port < 1 << 16 else None


def _names(prefix: bytes) -> MetricNames:
    return MetricNames(
        waiting=Name(prefix + b"num_queue_reqs"),
        running=Name(prefix + b"num_running_reqs"),
        kv_usage=(Name(prefix + b"token_usage"),),
        block_size=Name(prefix + b"page_size"),
        block_count=Name(prefix + b"num_pages"),
        cache_tokens=Name(prefix + b"max_total_num_tokens"),
        cache_info=Name(prefix + b"cache_config_info"),
        adapter_slots=Name(prefix + b"lora_pool_slots_total"),
        counter=Name(prefix + b"prompt_tokens_total"),
        # It moves at every step, whereas generation_tokens_total waits for a request's end.
        generated_tokens=Name(prefix + b"realtime_tokens_total", b'mode="decode"'),
        host_cache_tokens=Name(prefix + b"hicache_host_total_tokens"),
        restored_tokens=Name(prefix + b"load_back_tokens_total", b'pool="kv"'),
        restore_seconds=Name(prefix + b"load_back_duration_seconds_sum"),
    )


# It lists adapters by their bare names, but a request with one runs the base model.
_ROUTES = {
    "/v1/completions": Selection.COLON_OR_LORA_PATH,
    "/v1/chat/completions": Selection.COLON_OR_LORA_PATH,
    "/v1/embeddings": Selection.COLON_OR_LORA_PATH,
    "/invocations": Selection.COLON_OR_LORA_PATH,
    "/v1/messages": Selection.COLON,
    "/v1/score": Selection.COLON,
    "/v2/embed": Selection.COLON,
    # These two refuse an adapter on the models that cannot apply one.
    "/v1/decisions": Selection.COLON,
    "/v1/systemone": Selection.COLON,
    "/generate": Selection.LORA_PATH,
    "/encode": Selection.LORA_PATH,
    "/classify": Selection.LORA_PATH,
    "/vertex_generate": Selection.VERTEX_PARAMETERS,
    # It accepts an adapter's name here, and then does not apply it.
    "/v1/responses": Selection.BASE_ONLY,
}

# Newer exporters escape the colon.
SGLANG = Dialect(
    "sglang",
    metrics=(_names(b"sglang:"), _names(b"sglang_")),
    owner="sglang",
    renders_billing_block=True,
    routes=_ROUTES,
    other_routes=Selection.BASE_ONLY,
    ready_path=b"/ready",
    # Its /health generates a token, and waits up to 20 s for it.
    health_seconds=25.0,
    running_usage_alone=True,
    salted_routes=frozenset(_SALTED_ROUTES.split()),
    rank_header_routes=frozenset(_RANK_ROUTES.split()),
    rank_field_routes=frozenset({"/generate"}),
    # On several nodes, each has the metrics of its own ranks only.
    may_hide_ranks=True,
    guards_every_route=True,
    adapters=AdapterRoutes(
        load=b"/load_lora_adapter",
        unload=b"/unload_lora_adapter",
        name_in_use=re.compile("is already loaded|already exists"),
        name_unknown=re.compile("does not exist"),
        switched_off=re.compile("LoRA is not enabled|dp_size must be 1"),
        how_to_enable="start it with --enable-lora and without data parallelism",
        not_loaded=b"has never been loaded",
    ),
)
