"""Makes a simulated experiment from the values of `scenario_flags`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from warmroute.cli.common import (
    Failed,
    show_warnings,
)
from warmroute.cli.options import agent_inputs, inputs, recording
from warmroute.cli.options.scenario_flags import CONTEXT_TOKENS
from warmroute.config import load_text
from warmroute.config.document import printable, read_text, suggest
from warmroute.config.loader import preset_names, preset_text
from warmroute.sim import faults, profiles, spec_file
from warmroute.sim.agent_experiment import AgentExperiment
from warmroute.sim.experiment import Experiment
from warmroute.sim.faults import InjectedFault
from warmroute.sim.network import Network, labels
from warmroute.sim.simulation import SimulatedServer
from warmroute.sim.spec import EngineSpec
from warmroute.workload import catalog, reader, split
from warmroute.workload.catalog import Workload

# The flags that replace the field of the same name in each server's EngineSpec.
_ENGINE_FLAGS = (
    "cache_tokens",
    "host_cache_tokens",
    "block_tokens",
    "batch_tokens",
    "adapter_slots",
    "adapter_cost",
    "stream_interval",
    "tokens_per_step",
    "cache_answers",
    "late_gauges",
)
_ONLY_FOR_AGENTS = ("cut_pauses", "context_tokens", "duration", "no_session_ids", "chat_rate")
_NOT_FOR_AGENTS = ("burst", "shift_every", "wait_for_answers", "max_requests", "peak_seconds")


def experiment(given: dict[str, Any], wants_whole_trace: bool = False) -> Experiment:
    how = inputs.reader_options(given, given["requests"])
    if names_agents := agent_inputs.names_agents(given["workload"]):
        show_warnings(inputs.idle_flags(how, None))
        workload = catalog.from_trace(Path(given["workload"]).name or given["workload"], ())
    else:
        workload = inputs.workload(given["workload"], how, wants_whole_trace)
    workload = replace(workload, burst=given["burst"])
    for kind in ("ttft", "tpot"):
        if milliseconds := given[f"{kind}_target_ms"]:
            workload = replace(workload, **{f"{kind}_target": milliseconds / 1000})
    shares = _shares(workload, given["shares"], given["adapters"], given["zipf"])
    servers = [_with_adapter_memory(server, given) for server in _servers(given)]
    workload = replace(workload, adapters=shares, shift_every=given["shift_every"] or 0)
    show_warnings(_idle_adapter_flags(given, workload, servers))
    injected = injected_faults(given["fault_texts"], len(servers))
    if any(fault.starts_at >= 1 or 1 < fault.ends_at < math.inf for fault in injected):
        raise Failed("--fault: here, from and until are shares of the run, between 0 and 1")
    if given["no_usage"] and given["no_stream"]:
        show_warnings(["--no-usage has no effect with --no-stream: a whole reply has its usage"])
    if names_agents or given["sessions"]:
        show_warnings(f"{flag} has no effect with agents" for flag in _given(_NOT_FOR_AGENTS))
        make = _agent_experiment(given, workload, servers)
    else:
        show_warnings(f"{flag} has no effect without agents" for flag in _given(_ONLY_FOR_AGENTS))
        make = Experiment
        workload = _with_conversations(workload) if given["wait_for_answers"] else workload
    token_bytes = servers[0].spec.kv_token_bytes
    return make(
        workload,
        servers,
        given["requests"],
        given["seed"],
        tell_targets=not given["hide_targets"],
        stream=not given["no_stream"],
        network=Network(given["rack_gbps"], given["cross_rack_gbps"], bytes_per_token=token_bytes),
        faults=injected,
        client_timeout=given["client_timeout"] or math.inf,
        usage=not given["no_usage"],
        cached_tokens=not given["no_cached_tokens"],
        wait_for_answers=given["wait_for_answers"],
        max_pause=given["max_pause"],
    )


def refuse_rate(base: Experiment, rate: float | None) -> None:
    if rate and isinstance(base, AgentExperiment):
        raise click.UsageError("Agents set their own pace: give --sessions, and no --rate.")


def _agent_experiment(
    given: dict[str, Any], workload: Workload, servers: Sequence[SimulatedServer]
) -> Callable[..., Experiment]:
    name = given["workload"]
    if agent_inputs.names_agents(name):
        agents = agent_inputs.load(name)
    else:
        agents = agent_inputs.of_trace(name, workload.trace)
    # An engine keeps room for one more step.
    room = min(s.spec.cache_tokens - math.ceil(s.spec.tokens_per_step) for s in servers)
    most_tokens = min(given["context_tokens"] or CONTEXT_TOKENS, room)
    return partial(
        AgentExperiment,
        agents=agent_inputs.fitted(name, agents, most_tokens, given["cut_pauses"]),
        seconds=given["duration"],
        sends_ids=not given["no_session_ids"],
        chats_per_second=given["chat_rate"] or 0.0,
    )


def _with_conversations(workload: Workload) -> Workload:
    if workload.trace:
        workload = replace(workload, trace=catalog.with_conversations(workload.trace))
    if not workload.has_conversations():
        show_warnings([f"--wait-for-answers has no effect: {workload.name} has no conversations"])
    return workload


def _given(names: Sequence[str]) -> list[str]:
    """Those of the flags that are on the command line."""
    if not (context := click.get_current_context(silent=True)):
        return []
    given = (n for n in names if context.get_parameter_source(n) is ParameterSource.COMMANDLINE)
    return [f"--{name.replace('_', '-')}" for name in given]


def load_workload(name: str) -> Workload:
    return inputs.workload(name, reader.Options())


def engine_specs(given: dict[str, Any], default: EngineSpec, servers: int) -> list[EngineSpec]:
    """One for each server, with the speed and noise of `default`."""
    if len(given["engine"]) > servers:
        raise Failed(f"--engine is given more often than there are servers ({servers})")
    changes = {name: given[name] for name in _ENGINE_FLAGS if given[name] is not None}
    if given["latency_ms"] is not None:
        changes["latency_seconds"] = given["latency_ms"] / 1000
    if given["restore_gbps"] is not None:
        changes["restore_bytes_per_second"] = given["restore_gbps"] * 1e9 / 8
    if given["hide_host_cache"]:
        changes["lists_host_cache"] = False
    engines = [_load_engine(name, default) for name in given["engine"]] or [default]
    specs = [replace(e, speed=default.speed, noise=default.noise, **changes) for e in engines]
    for spec in specs:
        if spec.block_tokens > spec.cache_tokens:
            raise Failed("--block-tokens cannot exceed --cache-tokens")
        if spec.batch_tokens < spec.max_sequences:
            most = spec.max_sequences
            raise Failed(f"--batch-tokens must be at least {most}, the engine's most sequences")
    show_warnings(_idle_host_cache_flags(specs))
    return [specs[n % len(specs)] for n in range(servers)]


def _idle_host_cache_flags(specs: Sequence[EngineSpec]) -> Iterator[str]:
    if not any(spec.host_cache_tokens for spec in specs):
        for flag in _given(("restore_gbps", "hide_host_cache")):
            yield f"{flag} has no effect without --host-cache-tokens"
    if any(0 < spec.host_cache_tokens <= spec.cache_tokens for spec in specs):
        yield "a CPU tier that is no larger than the GPU's cache adds little: it holds copies"


def _load_engine(name: str, default: EngineSpec) -> EngineSpec:
    if name in profiles.names():
        return replace(profiles.load(name), block_tokens=default.block_tokens)
    if not Path(name).exists():
        hint = suggest(name, profiles.names(), "Built in")
        raise Failed(f'--engine: "{printable(name, 200)}" is neither an engine nor a file. {hint}')
    return spec_file.load(Path(name))


def injected_faults(texts: Sequence[str], servers: int) -> list[InjectedFault]:
    found = []
    for text in texts:
        try:
            found.append(faults.parse(text))
        except ValueError as error:
            raise Failed(f'--fault "{printable(text, 80)}": {error}') from None
    try:
        faults.check_schedule(found, servers)
    except ValueError as error:
        raise Failed(f"--fault: {error}") from None
    return found


def policy_text(name: str) -> str:
    """A preset or a config file, checked."""
    if name in preset_names():
        return preset_text(name)
    if not Path(name).exists():
        hint = suggest(name, preset_names(), "Presets")
        raise Failed(f'"{name}" is neither a preset nor a file. {hint}')
    text = read_text(Path(name))
    show_warnings(load_text(text, name).warnings)
    return text


def _shares(
    workload: Workload, shares: str | None, count: int | None, exponent: float | None
) -> dict[str, float]:
    if shares is not None:
        if count is not None or exponent is not None:
            raise click.UsageError("Give --split, or --adapters and --zipf, not both.")
        try:
            named = split.parse(shares)
        except ValueError as error:
            raise Failed(f"--split: {error}") from None
        return {"" if name == "base" else name: share for name, share in named.items()}
    if exponent is not None and not (count or workload.adapters):
        raise click.UsageError("--zipf needs --adapters.")
    names = list(workload.adapters) if count is None else catalog.adapter_names(count)
    return split.zipf(names, 1.0 if exponent is None else exponent)


def _with_adapter_memory(server: SimulatedServer, given: dict[str, Any]) -> SimulatedServer:
    spec = replace(server.spec, host_adapters=given["host_adapters"] or server.spec.host_adapters)
    if given["adapter_read_ms"] is not None:
        spec = replace(spec, adapter_read_seconds=given["adapter_read_ms"] / 1000)
    if 0 < spec.host_adapters < spec.adapter_slots:
        raise Failed(f"--host-adapters must be at least {spec.adapter_slots}, the adapter slots")
    return replace(server, spec=spec, starts_empty=given["start_empty"])


def _idle_adapter_flags(
    given: dict[str, Any], workload: Workload, servers: Sequence[SimulatedServer]
) -> Iterator[str]:
    if given["shift_every"] and sum(map(bool, workload.adapters)) < 2:
        yield "--shift-every has no effect without two adapters from --adapters or --split"
    if not (any(workload.adapters) or any(item.adapter for item in workload.trace)):
        for name in ("start_empty", "host_adapters"):
            if given[name]:
                yield f"--{name.replace('_', '-')} has no effect: {workload.name} has no adapters"
    reads_disk = any(server.starts_empty or server.spec.host_adapters for server in servers)
    if given["adapter_read_ms"] is not None and not reads_disk:
        yield "--adapter-read-ms has no effect without --host-adapters or --start-empty"


def _servers(given: dict[str, Any]) -> Sequence[SimulatedServer]:
    speeds, count = given["speeds"] or (1.0,), given["servers"]
    if len(given["die_at"]) > count:
        raise Failed(f"--die-at is given more often than there are servers ({count})")
    total = count + len(given["join_at"])
    if given["prefill"] >= count:
        raise Failed(f"--prefill must leave some of the {count} servers to decode")
    default = EngineSpec(noise=given["noise"])
    if not given["engine"]:
        default = recording.engine(given["workload"], default)
    servers = [
        SimulatedServer(
            replace(spec, speed=speeds[n % len(speeds)]),
            labels(n, given["prefill"], 0, given["racks"]),
            ranks=given["ranks"],
        )
        for n, spec in enumerate(engine_specs(given, default, total))
    ]
    for index, at in enumerate(given["die_at"]):
        servers[index] = replace(servers[index], dies_at=at)
    for index, at in enumerate(given["join_at"], count):
        servers[index] = replace(servers[index], joins_at=at)
    return servers
