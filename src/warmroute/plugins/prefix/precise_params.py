"""The parameters of precise-prefix-cache-producer, nested as llm-d has them."""

from typing import Any

from pydantic import Field

from warmroute.core import Duration, Parameters
from warmroute.core.api.parameters import ignored

_OWN_KEYS = "blocks get keys of the router's own"
_IN_MEMORY = "the index is kept in memory"


class TokenProcessor(Parameters):
    block_size_tokens: Any = ignored("each server's block size is read from its events")
    block_size: Any = ignored("each server's block size is read from its events")
    hash_seed: Any = ignored(_OWN_KEYS)
    hash_algorithm: Any = ignored(_OWN_KEYS)


class Tier(Parameters):
    name: str = Field(min_length=1, description="The events' medium.")
    weight: float = Field(ge=0, le=1, description="What a block there is worth.")


class InMemory(Parameters):
    size: int = Field(
        100_000_000, gt=0, description="Most blocks. A server that passes it is forgotten."
    )
    pod_cache_size: Any = ignored("a block may have any number of holders")


class BlockIndexConfig(Parameters):
    in_memory_config: InMemory = Field(default_factory=InMemory)
    redis_config: Any = ignored(_IN_MEMORY)
    cost_aware_memory_config: Any = ignored(_IN_MEMORY)
    enable_metrics: Any = ignored("metrics are always exported")
    metrics_logging_interval: Any = ignored("metrics are exported, not logged")


class Indexer(Parameters):
    kv_cache_backend_configs: list[Tier] = Field(
        default_factory=list, description="By default gpu 1, cpu 0.8, and any other half of cpu."
    )
    kv_block_index_config: BlockIndexConfig = Field(default_factory=BlockIndexConfig)


class PodDiscovery(Parameters):
    socket_port: int | None = Field(
        None, ge=1, le=65535, description="Plus the rank. By default as the server says, or 5557."
    )
    replay_socket_port: int | None = Field(
        None, ge=1, le=65535, description="Plus the rank. By default as the server says, or none."
    )
    pod_label_selector: Any = ignored("every endpoint is followed")
    pod_namespace: Any = ignored("every endpoint is followed")


class KvEvents(Parameters):
    zmq_endpoint: str = Field(
        "", pattern=r"^((tcp|ipc)://[!-~]+)?$", description="Listen here for servers that connect."
    )
    discover_pods: bool | None = Field(
        None, description="Dial each server; by default unless zmqEndpoint is given."
    )
    topic_filter: str = Field("", description="Take only topics that start with this.")
    pod_discovery_config: PodDiscovery = Field(default_factory=PodDiscovery)
    concurrency: Any = ignored("events are applied in order, on one thread")
    engine_type: Any = ignored("the encoding is recognised from each event")

    @property
    def dials(self) -> bool:
        return not self.zmq_endpoint if self.discover_pods is None else self.discover_pods


class PreciseParams(Parameters):
    kv_events_config: KvEvents = Field(default_factory=KvEvents)
    speculative_indexing: bool = Field(
        False, description="Credit a pick at once, until its events can have come."
    )
    speculative_ttl: Duration = Field(
        2.0, alias="speculativeTTL", gt=0, description="How long that credit lasts."
    )
    indexer_config: Indexer = Field(default_factory=Indexer)
    token_processor_config: TokenProcessor = Field(default_factory=TokenProcessor)
