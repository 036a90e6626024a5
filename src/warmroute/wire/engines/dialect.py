"""The records that an engine's file fills in."""

from dataclasses import dataclass

from warmroute.wire.prometheus import Name


@dataclass(frozen=True, slots=True)
class MetricNames:
    """Where an engine's page has each figure. A page with either of the first two is its own."""

    waiting: Name
    running: Name
    # The used share of the KV cache, from 0 to 1. The first that the page has is taken.
    kv_usage: tuple[Name, ...] = ()
    block_size: Name | None = None
    block_count: Name | None = None
    # A series whose labels hold the two sizes.
    cache_info: Name | None = None
    # A series whose labels name the running and waiting adapters, as vLLM's does.
    lora_info: Name | None = None
    # Any counter of work done. If it falls, the server has restarted.
    counter: Name | None = None
    # Output tokens, counted as they are made. One that waits for a request's end will not do.
    generated_tokens: Name | None = None
    # 0 while the engine sleeps.
    awake: Name | None = None
    # Any of these is 1 while the engine sleeps so deeply that its KV cache is gone.
    cache_discarded: tuple[Name, ...] = ()


@dataclass(frozen=True, slots=True)
class Dialect:
    # The value of `Metrics.engine` for its servers.
    name: str
    # One entry for each way in which its versions spell their metrics.
    metrics: tuple[MetricNames, ...]
    # A cheaper route than /health, for the versions that have it.
    ready_path: bytes = b""
    # How long its /health may take on a sound server, if that is longer than is usual.
    health_seconds: float = 0.0
    # Routes that say whether it is paused, each with the key in its JSON. The first found is used.
    pause_routes: tuple[tuple[bytes, str], ...] = ()
    # Whether it can write the rest of a cut chat or completion. That takes vLLM's /tokenize and
    # `continue_final_message`, and streams that end in [DONE].
    continues_streams: bool = False
