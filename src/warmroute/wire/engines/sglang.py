"""SGLang."""

from warmroute.wire.engines.dialect import Dialect, MetricNames
from warmroute.wire.prometheus import Name


def _names(prefix: bytes) -> MetricNames:
    return MetricNames(
        waiting=Name(prefix + b"num_queue_reqs"),
        running=Name(prefix + b"num_running_reqs"),
        kv_usage=(Name(prefix + b"token_usage"),),
        block_size=Name(prefix + b"page_size"),
        block_count=Name(prefix + b"num_pages"),
        cache_info=Name(prefix + b"cache_config_info"),
        counter=Name(prefix + b"prompt_tokens_total"),
    )


# Newer exporters escape the colon.
SGLANG = Dialect(
    "sglang",
    metrics=(_names(b"sglang:"), _names(b"sglang_")),
    ready_path=b"/ready",
    # Its /health generates a token, and waits up to 20 s for it.
    health_seconds=25.0,
)
