"""Which plugin types exist: ours, those of installed packages, and those only llm-d has."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points

import warmroute.plugins
from warmroute.config.document import suggest
from warmroute.core.api.plugin import TYPES, Plugin

ENTRY_POINT_GROUP = "warmroute.plugins"

# llm-d's types, in any release, that have no counterpart here.
LLM_D_ONLY = frozenset(
    """
    dcgm-data-source dcgm-extractor destination-endpoint-served-verifier endpoint-attribute-filter
    endpoint-attribute-scorer eviction-priority-then-time-ordering eviction-sheddable-filter
    header-based-testing-filter header-label-affinity-scorer k8s-notification-source
    multicluster-approx-prefix-cache-producer multicluster-file-discovery
    multicluster-kv-cache-utilization-scorer multicluster-metrics-data-source
    multicluster-metrics-extractor multicluster-prefix-cache-scorer multicluster-queue-scorer
    multicluster-session-affinity-filter predicted-latency-scorer priority-holdback-policy
    priority-then-time-eviction-order-policy request-attribute-reporter session-id-producer
    sheddable-eviction-filter slo-aware-profile-handler slo-aware-routing vertexai-parser
    vllmgrpc-parser
    """.split()  # noqa: SIM905
)

# Those that both have.
SHARED_WITH_LLM_D = frozenset(
    """
    active-request-scorer agent-identity always-disagg-multimodal-decider always-disagg-pd-decider
    anthropic-parser approx-prefix-cache-producer burst-prefix-cache-producer by-label
    concurrency-detector context-length-aware core-metrics-extractor data-parallel-profile-handler
    decision-tree-filter decode-filter disagg-headers-handler disagg-profile-handler
    disaggregatedset-rollout-screener edf-ordering-policy encode-filter endpoint-notification-source
    fcfs-ordering-policy file-discovery global-strict-fairness-policy header-profile-handler
    inflight-load-producer kv-cache-utilization-scorer label-selector-filter latency-scorer
    latency-slo-admitter least-kv-cache-filter least-queue-filter load-aware-scorer
    lora-affinity-filter lora-affinity-scorer low-queue-filter max-score-picker metrics-data-source
    mm-embeddings-cache-producer mm-embeddings-cache-scorer models-data-extractor models-data-source
    no-hit-lru-scorer openai-parser p2p-source-producer passthrough-parser
    precise-prefix-cache-producer predicted-latency-producer prefill-filter prefix-based-pd-decider
    prefix-cache-affinity-filter prefix-cache-scorer probabilistic-admitter program-aware-fairness
    queue-scorer random-picker round-robin-fairness-policy running-requests-size-scorer
    session-affinity-filter session-affinity-scorer sglanghttp-parser single-profile-handler
    slo-deadline-ordering-policy slo-headroom-tier-filter soft-reflective-ceiling-policy
    static-usage-limit-policy token-load-scorer token-producer topology-affinity-filter
    topology-affinity-scorer topology-extractor utilization-detector utilization-filter
    vllmhttp-parser weighted-random-picker
    """.split()  # noqa: SIM905
)


@cache
def built_in() -> Mapping[str, type[Plugin]]:
    for module in pkgutil.walk_packages(warmroute.plugins.__path__, "warmroute.plugins."):
        import_module(module.name)
    return {name: cls for name, cls in TYPES.items() if cls.__module__.startswith("warmroute.")}


class UnknownType(Exception):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint


def find(name: str) -> type[Plugin]:
    """Another package's plugin is imported only when a config names its entry point."""
    built_in()
    if name in TYPES:
        return TYPES[name]
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name in installed.names:
        target = installed[name].value
        try:
            installed[name].load()
        except Exception as error:
            raise UnknownType(f'"{name}" could not be loaded from {target}: {error!r}') from error
        if name not in TYPES:
            raise UnknownType(f'{target} defines no plugin with type="{name}"')
        return TYPES[name]
    if name in LLM_D_ONLY:
        message = f'"{name}" is an llm-d plugin that warmroute does not support'
        raise UnknownType(message, "Remove it and the references to it.")
    raise UnknownType(f'unknown plugin type "{name}"', suggest(name, [*TYPES, *installed.names]))
