"""SGLang."""

import re

from warmroute.wire.engines.dialect import AdapterRoutes, Dialect, MetricNames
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
    adapters=AdapterRoutes(
        load=b"/load_lora_adapter",
        unload=b"/unload_lora_adapter",
        name_in_use=re.compile("is already loaded|already exists"),
        name_unknown=re.compile("does not exist"),
        switched_off=re.compile("LoRA is not enabled|dp_size must be 1"),
        how_to_enable="start it with --enable-lora and without data parallelism",
        # It lists bare names, but a request with one runs the base model.
        names_base_too=True,
        not_loaded=b"has never been loaded",
    ),
)
