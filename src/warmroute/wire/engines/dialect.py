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


@dataclass(frozen=True, slots=True)
class Dialect:
    # The value of `Metrics.engine` for its servers.
    name: str
    # One entry for each way in which its versions spell their metrics.
    metrics: tuple[MetricNames, ...]
