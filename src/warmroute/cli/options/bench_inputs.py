"""Reads the traces and data sets that a load test's config names."""

from dataclasses import replace
from typing import Any, NamedTuple

from warmroute.cli.common import Failed, show_warnings
from warmroute.cli.options import agent_inputs, inputs
from warmroute.loadgen import settings
from warmroute.loadgen.conversations import SPARE_TOKENS
from warmroute.loadgen.datasets import DataSets
from warmroute.loadgen.plan import Plan
from warmroute.loadgen.schema import BenchConfig, Stage
from warmroute.workload import formats, reader
from warmroute.workload.agents import Agents
from warmroute.workload.catalog import Workload


class Loaded(NamedTuple):
    config: BenchConfig
    stages: list[Stage]
    workload: Workload | None
    data_sets: DataSets
    # The summary of each file's reading, by its name.
    read: dict[str, Any]
    agents: Agents | None = None


def load(config: BenchConfig) -> Loaded:
    stages, is_replay = config.load.stages, config.load.type == "trace_replay"
    needed = 0 if is_replay else sum(stage.count for stage in stages)
    how = inputs.reader_options(dict(config.data), needed)
    if not (name := settings.replays_trace(config)):
        return _with_data_sets(config, how)
    has_agents = config.load.type == "sessions"
    if agent_inputs.names_agents(name):
        if not has_agents:
            raise Failed(f'"{name}" holds sessions. Say how many run at once: --sessions N')
        show_warnings(inputs.idle_flags(how, None))
        return Loaded(config, stages, None, DataSets(), {}, agent_inputs.load(name))
    workload = inputs.workload(name, how, wants_whole=is_replay or has_agents)
    if is_replay:
        if not (trace := workload.trace):
            raise Failed(f'trace_replay needs a trace, and "{name}" has no times of its own')
        rate = (len(trace) - 1) / trace[-1].at
        stages = [Stage.model_construct(rate=rate, num_requests=len(trace))]
        workload = replace(workload, random_start=False)
    read = {name: workload.reading} if workload.reading else {}
    agents = agent_inputs.of_trace(name, workload.trace) if has_agents else None
    return Loaded(config, stages, workload, DataSets(), read, agents)


def fitted(agents: Agents, plan: Plan) -> Agents:
    """To the shortest context that the server lists."""
    context = min(filter(None, plan.contexts.values()), default=formats.MAX_TOKENS)
    name, cut_seconds = settings.replays_trace(plan.config), plan.config.load.cut_pauses
    return agent_inputs.fitted(name, agents, context - SPARE_TOKENS, cut_seconds)


def _with_data_sets(config: BenchConfig, how: reader.Options) -> Loaded:
    shares = config.load.lora_traffic_split or config.load.traffic_split
    sections = [config.data, *(share.data for share in shares if share.data)]
    files = DataSets(replace(how, keeps_exchanges=config.load.real_answers))
    chats = [chat for data in sections if data.is_data_set for chat in files.reading(data).chats]
    for name in inputs.FLAGS:
        if any(getattr(data, name) for data in sections[1:]):
            show_warnings([f"{name} has no effect in an adapter's own data; set data.{name}"])
    show_warnings(inputs.idle_flags(how, next(iter(files.readings.values()), None)))
    for path, reading in files.readings.items():
        show_warnings(inputs.notes(path, reading))
    if config.load.real_answers and any(chat.verbatim for chat in chats):
        show_warnings(["with real answers, only the text of each user's questions is sent"])
    elif config.api.type == "completion" and any(chat.verbatim for chat in chats):
        if "type" in config.api.model_fields_set:
            show_warnings(["content parts and tool calls need --api chat; only their text is sent"])
        else:
            api = config.api.model_copy(update={"type": "chat"})
            config = config.model_copy(update={"api": api})
    read = {path: reading.summary() for path, reading in files.readings.items()}
    return Loaded(config, config.load.stages, None, files, read)
