"""Reads a bench config, lays flags over it, and checks what single fields cannot."""

from collections.abc import Mapping
from typing import Any

from warmroute.config.document import Document, Place
from warmroute.config.endpoints import from_url
from warmroute.config.validate import validate
from warmroute.loadgen.schema import DATA_SETS, MAX_REQUESTS, TEXT_SETS, BenchConfig, Data, Load
from warmroute.workload import split

MESSAGES_END_EARLY = (
    "messages cannot force an answer's length, so answers may be shorter than those asked for"
)
_USED_BY = {
    "path": DATA_SETS,
    "corpus_file_path": ("synthetic",),
    "input_distribution": ("random", "synthetic", *TEXT_SETS),
    "output_distribution": ("random", "synthetic", *TEXT_SETS),
    "shared_prefix": ("shared_prefix",),
    "conversation_replay": ("conversation_replay",),
    "visionarena": ("visionarena",),
    "multimodal": ("mock", "random", "synthetic", "shared_prefix", "conversation_replay"),
    "workload": ("workload",),
}


def read(document: Document, flags: Mapping[str, Any], default_url: str = "") -> BenchConfig:
    """`flags` are keyed by dotted path. Raises ConfigError; warnings stay on the document."""
    if document.data is None and not flags:
        document.error((), "is empty")
    elif not isinstance(document.data, dict | None):
        document.error((), "is not a mapping of keys to values")
    document.raise_errors()
    root = _lower(document.data)
    if isinstance(loadgen := root.pop("loadgen", None), dict | None):
        if loadgen and (both := _lower(loadgen).keys() & _lower(root.get("load")).keys()):
            document.error(("loadgen", min(both)), 'is also given under "load"')
        root["load"] = (
            _lower(loadgen) | _lower(root["load"])
            if loadgen and "load" in root
            else root.get("load", loadgen)
        )
    else:
        document.error(("loadgen",), "should be a mapping of keys to values")
    if default_url and isinstance(server := root.get("server"), dict | None):
        root["server"] = {"base_url": default_url} | _lower(server)
    for path, value in flags.items():
        *sections, key = path.split(".")
        holder = root
        for name in sections:
            holder[name] = _lower(holder.get(name))
            holder = holder[name]
        holder[key] = value
    config = _validate(root, document)
    document.raise_errors()
    assert config is not None
    return config


def replays_trace(config: BenchConfig) -> str:
    """The trace file or simulator workload that gives the requests, if one does."""
    trace = config.load.trace or config.data.trace
    return trace.file if trace else config.data.workload if config.data.type == "workload" else ""


def _lower(mapping: object) -> dict[str, Any]:
    return {key.lower(): v for key, v in mapping.items()} if isinstance(mapping, dict) else {}


def _validate(root: dict[str, Any], document: Document) -> BenchConfig | None:
    """If `data.multimodal` cannot be used, it warns and starts again without it."""
    errors, warnings = len(document.errors), len(document.warnings)
    if config := validate(BenchConfig, root, document, ()):
        _check(config, document)
    data = _lower(root.get("data"))
    for fault in document.errors[errors:]:
        if fault.place[:2] == ("data", "multimodal") and data.pop("multimodal", None) is not None:
            del document.errors[errors:], document.warnings[warnings:]
            document.warn(fault.place, f"{fault.message}. Running without multimodal.", fault.hint)
            return _validate(root | {"data": data}, document)
    return config


def _check(config: BenchConfig, document: Document) -> None:
    load = config.load
    try:
        from_url(config.server.base_url)
    except ValueError as error:
        document.error(("server", "base_url"), str(error))
    if load.type == "sessions":
        _check_sessions(config, document)
    else:
        _check_stages(load, bool(replays_trace(config)), document)
        _check_conversations(config, document)
    _check_split(load, bool(replays_trace(config)), document)
    _check_data(config.data, ("data",), document)
    if load.trace and config.data.trace and load.trace.file != config.data.trace.file:
        document.error(("data", "trace"), "names another file than load.trace")
    constraints = config.report.goodput.constraints
    if not config.api.streaming and (timed := constraints.keys() & {"ttft", "tpot", "itl"}):
        document.error(("report", "goodput"), f"a {min(timed)} target needs api.streaming")
    _check_sweep(load, bool(constraints), document)
    _check_media(config, document)
    if config.api.type == "messages" and config.server.ignore_eos:
        document.warn(("api", "type"), MESSAGES_END_EARLY)
    if load.sweep and load.type in ("concurrent", "trace_replay", "sessions"):
        document.error(("load", "sweep"), f"varies a rate, which a {load.type} load does not have")
    for name, value in (*config.api.headers.items(), ("api_key", config.server.api_key)):
        if not (name + value).isascii() or not (name + value).isprintable() or ":" in name:
            place = ("server", name) if name == "api_key" else ("api", "headers")
            document.error(place, "must be one line of ASCII text")


def _check_sweep(load: Load, has_targets: bool, document: Document) -> None:
    if not load.sweep:
        return
    if not has_targets:
        if load.stages:
            document.warn(
                ("load", "stages"), "has no effect: without targets, a probe sets the rates"
            )
        return
    for key in ("type", "num_requests", "timeout", "saturation_percentile"):
        if key in load.sweep.model_fields_set:
            document.warn(("load", "sweep", key), "has no effect: with targets, rates are bisected")


def _check_media(config: BenchConfig, document: Document) -> None:
    if config.api.type == "chat" or replays_trace(config):
        return
    key = "lora_traffic_split" if config.load.lora_traffic_split else "traffic_split"
    sections: dict[Place, Data | None] = {("data",): config.data}
    for index, share in enumerate(getattr(config.load, key)):
        sections["load", key, index, "data"] = share.data
    for place, data in sections.items():
        if data and data.multimodal:
            document.error((*place, "multimodal"), "needs api.type chat")
        elif data and data.has_media:
            document.error(("api", "type"), "must be chat, to send images, audio or video")


def _check_conversations(config: BenchConfig, document: Document) -> None:
    """What real conversations need of the rest."""
    load, trace = config.load, replays_trace(config)
    own = [share.data for share in load.lora_traffic_split or load.traffic_split if share.data]
    used = [] if trace else [config.data, *own]
    is_real = any(map(load.waits_for_answers, used)) or (load.real_answers and trace == "chat")
    if load.real_answers and not is_real:
        hint = "Use --turns, --data or --workload chat."
        document.error(("load", "real_answers"), "needs prompts that are conversations", hint)
    if is_real and load.sweep:
        why = "cannot set the rate of real conversations, which slow down with the server"
        document.error(("load", "sweep"), why, "List stages instead.")
    if is_real and trace and load.users:
        document.warn(("load", "users"), "has no effect: the chat workload has its own number")
    for place, value in {
        ("load", "think_time"): load.think_time,
        ("load", "users"): load.users,
        ("api", "session_token_header_key"): config.api.session_token_header_key,
    }.items():
        if value and not is_real:
            document.warn(place, "has no effect without real conversations (--real-answers)")


def _check_sessions(config: BenchConfig, document: Document) -> None:
    load, no_effect = config.load, "has no effect on a sessions load"
    if not replays_trace(config):
        document.error(("data",), "a sessions load needs a workload", "Use --workload agent.")
    if config.api.type == "completion":
        document.error(("api", "type"), "must be chat, messages or responses, for agents")
    if not load.stages:
        document.error(("load",), "has no stages", "Add one, such as {sessions: 8, duration: 600}.")
    for index, stage in enumerate(load.stages):
        if not (stage.sessions and stage.duration):
            document.error(("load", "stages", index), "needs sessions and duration")
        for key in sorted(stage.model_fields_set - {"sessions", "duration"}):
            document.warn(("load", "stages", index, key), no_effect)
    for key in sorted(load.model_fields_set & {"arrivals", "think_time", "users"}):
        document.warn(("load", key), no_effect)
    if config.api.session_token_header_key:
        document.warn(("api", "session_token_header_key"), no_effect)


def _check_stages(load: Load, has_trace: bool, document: Document) -> None:
    if load.cut_pauses:
        document.warn(("load", "cut_pauses"), "has no effect without agents (--sessions)")
    if load.type == "trace_replay":
        if not has_trace:
            document.error(("load",), "trace_replay needs load.trace")
        return
    if not load.stages and not load.sweep:
        document.error(("load",), "has no stages", "Add one, such as {rate: 1, duration: 30}.")
    closed = load.type == "concurrent"
    for index, stage in enumerate(load.stages):
        place = ("load", "stages", index)
        if closed and not (stage.concurrency_level and stage.num_requests):
            document.error(place, "a concurrent stage needs concurrency_level and num_requests")
        elif not closed and not (stage.rate and (stage.duration or stage.num_requests)):
            document.error(place, "needs rate and duration")
        elif not 1 <= stage.count <= MAX_REQUESTS:
            document.error(
                place, f"makes {stage.count:,} requests; the range is 1 to {MAX_REQUESTS:,}"
            )
        for key in (
            ("rate", "duration", "sessions") if closed else ("concurrency_level", "sessions")
        ):
            if getattr(stage, key):
                document.warn((*place, key), f"has no effect on a {load.type} load")


def _check_split(load: Load, has_trace: bool, document: Document) -> None:
    given = [key for key in ("lora_traffic_split", "traffic_split") if getattr(load, key)]
    if len(given) + (load.zipf is not None) > 1:
        document.error(
            ("load",), "gives more than one of lora_traffic_split, traffic_split and zipf"
        )
    for key in given:
        shares = getattr(load, key)
        try:
            split.normalized([(share.name, share.split) for share in shares])
        except ValueError as error:
            document.error(("load", key), str(error))
        for index, share in enumerate(shares):
            place = ("load", key, index, "data")
            if share.data and (has_trace or share.data.trace or share.data.type == "workload"):
                document.error(place, "an adapter's own data cannot be, or be mixed with, a trace")
            elif share.data:
                _check_data(share.data, place, document)


def _check_data(data: Data, place: Place, document: Document) -> None:
    if data.type == "jsonl" and not data.path:
        document.error(place, f"{data.type} data needs the path of a local file")
    if data.type == "workload" and not data.workload:
        document.error(place, '"workload" is missing')
    if data.multimodal and data.type not in _USED_BY["multimodal"]:
        document.error((*place, "multimodal"), f"cannot be added to {data.type} data")
    for key in data.bounds_rows_by:
        if getattr(data, key).model_fields_set - {"min", "max"}:
            document.warn((*place, key), "only min and max have an effect: they choose the rows")
    if data.path:
        for key in sorted(data.visionarena.model_fields_set):
            if key.startswith("hf_"):
                document.warn((*place, "visionarena", key), "has no effect with a path")
    for key, types in _USED_BY.items():
        if key in data.model_fields_set and (data.type not in types or data.trace):
            why = "with a trace" if data.trace else f"on {data.type} data"
            document.warn((*place, key), f"has no effect {why}")
