"""Reads the traces and data sets that a load test's config names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from warmroute.cli.common import Failed, show_warnings
from warmroute.cli.options import agent_inputs, inputs
from warmroute.loadgen import settings
from warmroute.loadgen.conversations import SPARE_TOKENS
from warmroute.loadgen.datasets import DataSets
from warmroute.loadgen.plan import Plan
from warmroute.loadgen.schema import BenchConfig, Stage
from warmroute.workload import chats, formats, reader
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
    found = [chat for data in sections if data.is_data_set for chat in files.reading(data).chats]
    for name in inputs.FLAGS:
        if any(getattr(data, name) for data in sections[1:]):
            show_warnings([f"{name} has no effect in an adapter's own data; set data.{name}"])
    show_warnings(inputs.idle_flags(how, next(iter(files.readings.values()), None)))
    for path, reading in files.readings.items():
        show_warnings(inputs.notes(path, reading))
    config = _with_api_for(found, config)
    read = {path: reading.summary() for path, reading in files.readings.items()}
    return Loaded(config, config.load.stages, None, files, read)


def _with_api_for(found: Sequence[chats.Chat], config: BenchConfig) -> BenchConfig:
    """Unless the user has named an API, requests go to the one that they were written for."""
    has_more_than_text = any(chat.verbatim for chat in found)
    if config.load.real_answers and has_more_than_text:
        show_warnings(["with real answers, only the text of each user's questions is sent"])
        has_more_than_text = False
    if "type" in config.api.model_fields_set:
        if config.api.type == "completion" and has_more_than_text:
            show_warnings(["content parts and tool calls need --api chat; only their text is sent"])
        return config
    api = chats.api_of(found) or "completion"
    if api == "completion" and has_more_than_text:
        api = "chat"
    if any(each.is_sure and each.api != api for chat in found if (each := chat.original)):
        show_warnings([f"the requests are for several APIs, and all go to {api}; see --api"])
    if api == "messages" and config.server.ignore_eos:
        show_warnings([settings.MESSAGES_END_EARLY])
    if api == config.api.type:
        return config
    return config.model_copy(update={"api": config.api.model_copy(update={"type": api})})
