"""llama.cpp's server."""

from warmroute.wire.engines.dialect import Dialect, MetricNames
from warmroute.wire.prometheus import Name

_NAMES = MetricNames(
    waiting=Name(b"llamacpp:requests_deferred"),
    running=Name(b"llamacpp:requests_processing"),
    kv_usage=(Name(b"llamacpp:kv_cache_usage_ratio"),),
    counter=Name(b"llamacpp:prompt_tokens_total"),
)

LLAMA_CPP = Dialect("llama.cpp", metrics=(_NAMES,))
