"""The records that an engine's file fills in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from warmroute.wire.prometheus import Name


class Selection(Enum):
    """How one route of an engine chooses the weights that answer."""

    # `model` names a base model or an adapter, and any other name is refused.
    CHECKED_NAME = auto()
    # The same, but SageMaker's adapter header replaces `model`, with null if it is absent.
    SAGEMAKER_HEADER = auto()
    # Not known. It is trusted with the names that it lists, and with no others.
    LISTED_NAME = auto()

    # The rest run the server's one base model whatever `model` says. They take the adapter from:
    # what follows the colon in `model`,
    COLON = auto()
    # that, or else `lora_path`,
    COLON_OR_LORA_PATH = auto()
    # `lora_path` alone,
    LORA_PATH = auto()
    # `parameters.lora_path`,
    VERTEX_PARAMETERS = auto()
    # `lora_request`,
    LORA_REQUEST = auto()
    # or no field that names one.
    BASE_ONLY = auto()

    @property
    def checks_names(self) -> bool:
        return self is Selection.CHECKED_NAME or self is Selection.SAGEMAKER_HEADER


@dataclass(frozen=True, slots=True)
class MetricNames:
    """Where an engine's page has each figure. A page with either of the first two is its own."""

    waiting: Name
    running: Name
    # The used share of the KV cache, from 0 to 1. The first that the page has is taken.
    kv_usage: tuple[Name, ...] = ()
    block_size: Name | None = None
    block_count: Name | None = None
    # The size of the KV cache, for versions that do not give both of those.
    cache_tokens: Name | None = None
    # A series for each data-parallel rank, whose labels hold the sizes as vLLM's do.
    cache_info: Name | None = None
    # A series whose labels name the running and waiting adapters, as vLLM's does.
    lora_info: Name | None = None
    # How many adapters fit in one batch, if there is no `lora_info`.
    adapter_slots: Name | None = None
    # Any counter of work done. If it falls, the server has restarted.
    counter: Name | None = None
    # Output tokens, counted as they are made. One that waits for a request's end will not do.
    generated_tokens: Name | None = None
    # 0 while the engine sleeps.
    awake: Name | None = None
    # Any of these is 1 while the engine sleeps so deeply that its KV cache is gone.
    cache_discarded: tuple[Name, ...] = ()
    # The size of the CPU tier. Without it, `cache_info` may give the size in GiB, as vLLM's does.
    host_cache_tokens: Name | None = None
    # Counters of what was copied from that tier to the GPU.
    restored_tokens: Name | None = None
    restored_bytes: Name | None = None
    restore_seconds: Name | None = None


@dataclass(frozen=True, slots=True)
class AdapterRoutes:
    """How an engine takes LoRA adapters while it runs. Both routes take `lora_name`."""

    load: bytes
    unload: bytes
    # Part of its error for a name that is loaded already, and for one that is not loaded.
    name_in_use: re.Pattern[str]
    name_unknown: re.Pattern[str]
    # Part of its error if it has the routes, but was started in a way that rules them out.
    switched_off: re.Pattern[str]
    # What to tell the user about such a server, or one that lacks the routes.
    how_to_enable: str
    # Part of its answer to a request for an adapter that it lacks, if the status is not 404.
    not_loaded: bytes = b""


@dataclass(frozen=True, slots=True)
class OtherPage:
    """Where an engine has its Prometheus metrics, if its /metrics is a list of JSON records."""

    path: bytes
    # What to tell the user about a server that lacks the path.
    how_to_enable: str


@dataclass(frozen=True, slots=True)
class Dialect:
    # The value of `Metrics.engine` for its servers.
    name: str
    # One entry for each way in which its versions spell their metrics.
    metrics: tuple[MetricNames, ...]
    # The `owned_by` in its list of models, which tells it apart before any page is read.
    owner: str = ""
    # How each of its routes chooses weights, by `Api.path`, as its source shows.
    routes: Mapping[str, Selection] = field(default_factory=dict)
    # For the routes that it lacks today, and those that --allow-route opens.
    other_routes: Selection = Selection.LISTED_NAME
    other_page: OtherPage | None = None
    # A cheaper route than /health, for the versions that have it.
    ready_path: bytes = b""
    # How long its /health may take on a sound server, if that is longer than is usual.
    health_seconds: float = 0.0
    # Routes that say whether it is paused, each with the key in its JSON. The first found is used.
    pause_routes: tuple[tuple[bytes, str], ...] = ()
    # Whether it can write the rest of a cut chat or completion. That takes vLLM's /tokenize and
    # `continue_final_message`, and streams that end in [DONE].
    continues_streams: bool = False
    # Whether `stream_options` that do not name `include_usage` ask for usage all the same.
    usage_by_default: bool = False
    # Whether `continuous_usage_stats` takes effect without `include_usage`.
    running_usage_alone: bool = False
    # The routes that take `stream_interval`. Another engine might refuse the field.
    stream_interval_routes: frozenset[str] = frozenset()
    # The routes on which a request's `cache_salt` reaches its prefix cache.
    salted_routes: frozenset[str] = frozenset()
    # The routes on which a data-parallel rank is chosen by header, and by `routed_dp_rank`.
    rank_header_routes: frozenset[str] = frozenset()
    rank_field_routes: frozenset[str] = frozenset()
    # Whether its page may lack some of its ranks, so that their number has to be asked for.
    may_hide_ranks: bool = False
    # Whether its API key closes all its inference routes, and not only those under /v1.
    guards_every_route: bool = False
    # On /v1/messages: whether a billing block reaches the prompt, and whether some chat templates
    # make it move a system message from mid-conversation to the front.
    renders_billing_block: bool = False
    may_move_system_messages: bool = False
    # None if it cannot load adapters while it runs.
    adapters: AdapterRoutes | None = None
