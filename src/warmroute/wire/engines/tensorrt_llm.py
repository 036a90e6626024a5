"""TensorRT-LLM, behind its own server or behind Triton."""

from warmroute.wire.engines.dialect import Dialect, MetricNames, OtherPage, Selection
from warmroute.wire.prometheus import Name


def _triton_block(kind: bytes) -> Name:
    return Name(b"nv_trt_llm_kv_cache_block_metrics", b'kv_cache_block_type="%b"' % kind)


_SERVE_NAMES = MetricNames(
    waiting=Name(b"trtllm_num_requests_waiting"),
    running=Name(b"trtllm_num_requests_running"),
    kv_usage=(Name(b"trtllm_kv_cache_utilization"),),
    block_size=Name(b"trtllm_kv_cache_tokens_per_block"),
    block_count=Name(b"trtllm_kv_cache_max_blocks"),
)
_TRITON_NAMES = MetricNames(
    waiting=Name(b"nv_trt_llm_request_metrics", b'request_type="waiting"'),
    running=Name(b"nv_trt_llm_request_metrics", b'request_type="scheduled"'),
    kv_usage=(_triton_block(b"fraction"),),
    block_size=_triton_block(b"tokens_per"),
    block_count=_triton_block(b"max"),
)
_TEXT_ROUTES = ("/v1/completions", "/v1/chat/completions")

TRTLLM_SERVE = Dialect(
    "trtllm-serve",
    metrics=(_SERVE_NAMES,),
    owner="tensorrt_llm",
    routes=dict.fromkeys(_TEXT_ROUTES, Selection.LORA_REQUEST),
    other_routes=Selection.BASE_ONLY,
    # Reading its /metrics takes the records away from whoever else collects them.
    other_page=OtherPage(b"/prometheus/metrics", "turn on its return_perf_metrics"),
    usage_by_default=True,
    # Its completions refuse the field, and its Responses and Messages ignore it.
    salted_routes=frozenset({"/v1/chat/completions"}),
)
TRITON = Dialect(
    "triton-tensorrt-llm",
    metrics=(_TRITON_NAMES,),
    routes=dict.fromkeys(_TEXT_ROUTES, Selection.CHECKED_NAME),
)
