"""llama.cpp's server."""

from warmroute.wire.engines.dialect import Dialect, MetricNames, Selection
from warmroute.wire.prometheus import Name

_NAMES = MetricNames(
    waiting=Name(b"llamacpp:requests_deferred"),
    running=Name(b"llamacpp:requests_processing"),
    kv_usage=(Name(b"llamacpp:kv_cache_usage_ratio"),),
    counter=Name(b"llamacpp:prompt_tokens_total"),
)

# It only repeats `model` in the reply. Its adapters have numbers, and no names.
LLAMA_CPP = Dialect(
    "llama.cpp", metrics=(_NAMES,), owner="llamacpp", other_routes=Selection.BASE_ONLY
)
