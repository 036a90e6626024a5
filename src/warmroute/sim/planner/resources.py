"""What may limit a fleet, and how the planner relaxes each."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from warmroute.sim.agent_experiment import AgentExperiment
from warmroute.sim.experiment import Experiment
from warmroute.sim.planner.trial import Design

# About what the next generation of GPUs brings.
SPEED_FACTOR = 2
# Sizes are easier to raise than speeds. They must also be raised further to be told from decode
# speed: answers that take half the time hold memory and slots half as long.
SIZE_FACTOR = 4


class Setting(NamedTuple):
    base: Experiment
    design: Design


@dataclass(frozen=True)
class Resource:
    name: str
    # Completes "With ...".
    change: str
    remedy: str
    # Gives None if the fleet does not use the resource.
    relax: Callable[[Experiment, Design], Setting | None]
    # In a split fleet, the kind of server that it saves. None is both alike.
    role: Literal["prefill", "decode"] | None = None


def _faster(design: Design, *times: str) -> Design:
    spec = design.server.spec
    return design.with_spec(**{name: getattr(spec, name) / SPEED_FACTOR for name in times})


def _prefill(base: Experiment, design: Design) -> Setting:
    times = ("prefill_token_seconds", "prefill_position_seconds", "prefill_chunk_seconds")
    return Setting(base, _faster(design, *times))


def _decode(base: Experiment, design: Design) -> Setting:
    bend = tuple((tokens, seconds / SPEED_FACTOR) for tokens, seconds in design.server.spec.bend)
    faster = _faster(design, "step_seconds", "decode_seconds", "decode_context_seconds")
    return Setting(base, faster.with_spec(bend=bend))


def _kv_memory(base: Experiment, design: Design) -> Setting:
    spec = design.server.spec
    gpu, host = SIZE_FACTOR * spec.cache_tokens, SIZE_FACTOR * spec.host_cache_tokens
    return Setting(base, design.with_spec(cache_tokens=gpu, host_cache_tokens=host))


def _sequence_slots(base: Experiment, design: Design) -> Setting:
    spec = design.server.spec
    slots = SIZE_FACTOR * spec.max_sequences
    batch_tokens = max(spec.batch_tokens, slots)
    return Setting(base, design.with_spec(max_sequences=slots, batch_tokens=batch_tokens))


def _adapter_slots(base: Experiment, design: Design) -> Setting | None:
    spec = design.server.spec
    if _adapter_count(base) <= spec.adapter_slots:
        return None
    slots = SIZE_FACTOR * spec.adapter_slots
    # Host memory holds at least the adapters that are in slots.
    in_host = spec.host_adapters and max(spec.host_adapters, slots)
    return Setting(base, design.with_spec(adapter_slots=slots, host_adapters=in_host))


def _adapter_memory(base: Experiment, design: Design) -> Setting | None:
    in_host = design.server.spec.host_adapters
    if not 0 < in_host < _adapter_count(base):
        return None
    return Setting(base, design.with_spec(host_adapters=SIZE_FACTOR * in_host))


def _adapter_count(base: Experiment) -> int:
    names = {*base.workload.adapters} or {item.adapter for item in base.workload.trace}
    if isinstance(base, AgentExperiment):
        names.update(base.agents.adapters)
    return len(names - {""})


def _kv_transfers(base: Experiment, design: Design) -> Setting | None:
    if not design.prefill_share:
        return None
    near, far = (SIZE_FACTOR * n for n in (base.network.rack_gbps, base.network.cross_rack_gbps))
    network = replace(base.network, rack_gbps=near, cross_rack_gbps=far)
    return Setting(replace(base, network=network), design)


def _latency(base: Experiment, design: Design) -> Setting | None:
    if not design.server.spec.latency_seconds:
        return None
    return Setting(base, _faster(design, "latency_seconds"))


def _client_timeout(base: Experiment, design: Design) -> Setting | None:
    if base.client_timeout == math.inf:
        return None
    return Setting(replace(base, client_timeout=math.inf), design)


# Of two that do equally well, the first is named. So those that cost least to relax come first.
RESOURCES = (
    Resource(
        "the clients' timeout",
        "clients that wait for their whole answer",
        "Raise the timeout, or ask for shorter answers.",
        _client_timeout,
    ),
    Resource(
        "sequence slots",
        f"{SIZE_FACTOR} times the sequences at once",
        "Raise vLLM's --max-num-seqs.",
        _sequence_slots,
        "decode",
    ),
    Resource(
        "adapter slots",
        f"{SIZE_FACTOR} times the adapter slots",
        "Raise vLLM's --max-loras.",
        _adapter_slots,
    ),
    Resource(
        "host memory for adapters",
        f"{SIZE_FACTOR} times the adapters in host memory",
        "Raise vLLM's --max-cpu-loras.",
        _adapter_memory,
    ),
    Resource(
        "KV memory",
        f"{SIZE_FACTOR} times the KV cache",
        "Try an 8-bit KV cache, smaller weights, or GPUs with more memory.",
        _kv_memory,
    ),
    Resource(
        "KV transfers",
        f"a network {SIZE_FACTOR} times as fast",
        "Give the servers faster links, or do not split prefill from decode.",
        _kv_transfers,
    ),
    Resource(
        "latency before the engine",
        f"requests that reach the engine {SPEED_FACTOR} times as fast",
        "Move the router nearer to the servers, or give them more CPU for tokenizing.",
        _latency,
    ),
    Resource(
        "prefill",
        f"prompts computed {SPEED_FACTOR} times as fast",
        "Try GPUs with more compute, 8-bit weights, or prompts that share more of their start.",
        _prefill,
        "prefill",
    ),
    Resource(
        "decode",
        f"tokens generated {SPEED_FACTOR} times as fast",
        "Try GPUs with more memory bandwidth, smaller weights, or speculative decoding.",
        _decode,
        "decode",
    ),
)
