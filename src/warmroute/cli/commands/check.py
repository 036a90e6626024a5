from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from warmroute.backends import adapter_folder
from warmroute.cli import file_kinds
from warmroute.cli.common import Failed, config_limit_option, show_warnings
from warmroute.cli.options import agent_inputs, inputs
from warmroute.config import (
    adapters,
    endpoints,
    key_edits,
    load_text,
    objectives,
    store_keys,
    teams,
)
from warmroute.config.describe import pipeline
from warmroute.config.document import ConfigError, Document, printable, read_text
from warmroute.config.validate import names_within, without_secrets
from warmroute.loadgen import settings
from warmroute.loadgen.datasets import DataSets
from warmroute.loadgen.request_spec import BenchError
from warmroute.loadgen.schema import BenchConfig, Data
from warmroute.sim import spec_file
from warmroute.workload import reader, traces
from warmroute.workload.rows import TraceError

# A load test's config may leave its URL to the command line. Nothing is sent to this one.
_ANY_URL = "http://server.invalid"
# The sections of such a config that hold keys and tokens.
_SECRET_SECTIONS = ("server", "api", "tokenizer")


def _config(text: str, name: str) -> str:
    config = load_text(text, name)
    show_warnings(config.warnings)
    return pipeline(config)


def _endpoints(text: str, name: str) -> str:
    found, problems = endpoints.from_text(text, name)
    if problems:
        raise ConfigError(problems)
    return _lines((f"{each.name} ({each.url})" for each in found), "No endpoints.")


def _adapters(text: str, name: str) -> str:
    found = adapters.from_text(text, name, has_folder=True)
    show_warnings(
        f'"{a.name}" has no path, so it needs --adapters-dir' for a in found if not a.path
    )
    return _lines(map(_listed_adapter, found), "No adapters.")


def _listed_adapter(entry: adapters.Listed) -> str:
    facts = {"path": entry.path, "base model": entry.base_model, "copies": entry.min_copies}
    said = "; ".join(f"{what}: {value}" for what, value in facts.items() if value)
    return f"{entry.name} ({said})" if said else entry.name


def _adapter_config(text: str, name: str) -> str:
    try:
        base = adapter_folder.base_model_in(text.encode())
    except adapter_folder.Unfit as why:
        raise Failed(printable(f"{name}: {why}")) from None
    if not base:
        return "It names no base model. If the servers have several, set its baseModel."
    return printable(
        f'For "{base}". If the servers run that under another name, set its baseModel.'
    )


def _teams(text: str, name: str) -> str:
    return teams.describe(key_edits.read_teams(text, name))


def _objectives(text: str, name: str) -> str:
    found, document = objectives.from_text(text, name)
    show_warnings(document.warnings)
    lines = [f"objective {each}: priority {value}" for each, value in found.priorities.items()]
    for model, split in found.rewrites.items():
        targets = ", ".join(map("{} x {}".format, split.models, split.weights))
        lines.append(f"rewrite of {model or 'other models'}: {targets}")
    return _lines(lines, "No objects.")


def _keys(text: str, name: str) -> str:
    return f"keys: {len(key_edits.read_keys(text, name)):,}"


def _store_keys(text: str, name: str) -> str:
    summary = _keys(text, name)
    try:
        keys = store_keys.from_lines(list(filter(None, map(str.strip, text.splitlines()))))
    except ValueError as error:
        raise Failed(f"{name}: {error}") from None
    show_warnings(store_keys.warnings(keys, has_store=True))
    return summary


def _engine(text: str, name: str) -> str:
    figures = spec_file.calibrated(spec_file.loads(text, name))
    return _lines(f"{what}: {value}" for what, value in figures.items())


def _bench(text: str, name: str) -> str:
    known = names_within(BenchConfig)
    try:
        document = Document(text, name)
        config = settings.read(document, {}, default_url=_ANY_URL)
    except ConfigError as error:
        raise ConfigError(
            each
            if each.place and str(each.place[0]).lower() not in _SECRET_SECTIONS
            else without_secrets(each, known)
            for each in error.problems
        ) from None
    show_warnings(document.warnings)
    load, has_url = config.load, config.server.base_url != _ANY_URL
    return _lines(
        [
            f"server: {endpoints.from_url(config.server.base_url).url if has_url else 'not named'}",
            f"api: {config.api.type}",
            f"data: {settings.replays_trace(config) or config.data.type}",
            f"load: {load.type} ({'a sweep' if load.sweep else f'stages: {len(load.stages)}'})",
        ]
    )


def _trace(path: Path, how: reader.Options) -> str:
    if path.suffix.lower() == ".parquet":
        reading = DataSets(how).reading(Data(type="jsonl", path=str(path)))
        show_warnings(inputs.notes(str(path), reading))
        return f"{reading.format} (requests: {reading.requests:,})"
    found = inputs.from_file(str(path), how, wants_whole=True)
    assert found.reading
    facts = [f"requests: {found.reading['requests']:,}"]
    if trace := found.trace:
        if conversations := {item.conversation for item in trace} - {None}:
            facts.append(f"conversations: {len(conversations):,}")
        facts.append(f"seconds: {trace[-1].at:,.6g}")
        if path.is_file():
            _check_setup(path)
    items = trace or found.items(found.reading["requests"], seed=0)
    facts.append(f"prompt tokens: {sum(item.prompt_tokens for item in items):,}")
    facts.append(f"output tokens: {sum(item.output_tokens for item in items):,}")
    return f"{found.reading['format']} ({'; '.join(facts)})"


def _check_setup(path: Path) -> None:
    try:
        with reader.opened(path) as text:
            traces.setup(text)
    except TraceError as error:
        raise inputs.failure(str(path), error) from None


def _sessions(path: Path, _: reader.Options) -> str:
    agents = agent_inputs.from_files(path)
    return f"sessions: {len(agents.sessions):,}; turns: {agents.turn_count:,}"


def _adapters_dir(path: Path, _: reader.Options) -> str:
    """Or the folder of one adapter."""
    one = (
        {(real := path.resolve()).name: str(real)}
        if (path / adapter_folder.CONFIG).exists()
        else {}
    )
    scan = adapter_folder.AdapterFolder(None if one else path, settle_seconds=0).scan(0, one)
    troubles = {name: "it has no weights" for name in one if name not in scan.paths} | scan.troubles
    if scan.error or troubles:
        raise Failed(_lines([scan.error] if scan.error else map(": ".join, troubles.items())))
    found = sorted(scan.adapters.items())
    return _lines(
        (f"{n} (base model: {a.base_model or 'not named'})" for n, a in found), "No adapters."
    )


def _lines(lines: Iterable[str], if_none: str = "") -> str:
    return "\n".join(map(printable, lines)) or if_none


# Each kind's reader, which gives a summary. These take the file's text and name.
_OF_TEXT: dict[str, Callable[[str, str], str]] = {
    "config": _config,
    "endpoints": _endpoints,
    "adapters": _adapters,
    "adapter-config": _adapter_config,
    "teams": _teams,
    "objectives": _objectives,
    "keys": _keys,
    "store-keys": _store_keys,
    "engine": _engine,
    "bench": _bench,
}
_OF_PATH = {"trace": _trace, "sessions": _sessions, "adapters-dir": _adapters_dir}
_KINDS = [*_OF_TEXT, *_OF_PATH]


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--kind",
    type=click.Choice(_KINDS),
    help="What FILE is. A data set counts as a trace.  [default: as it looks]",
)
@config_limit_option
@inputs.options
def command(file: Path, kind: str | None, max_config_bytes: int, **given: Any) -> None:
    """Validate any file that the other commands read, offline, and print what it holds.

    Exits with 0 if FILE is valid, and with 2 and a list of its problems if not.
    """
    kind, text = kind or file_kinds.of_path(file), ""
    if kind not in _OF_PATH:
        if not (text := read_text(file, max_config_bytes)).strip():
            raise Failed(f"{file}: is empty")
        if not (kind := kind or file_kinds.of_text(text)):
            raise Failed(f"{file}: cannot tell what it is. Give --kind: {', '.join(_KINDS)}.")
        if kind == "trace":
            raise Failed(f"{file}: a pipe can be read only once, so a trace needs --kind trace")
    click.echo(f"Checking {printable(str(file))} as --kind {kind}", err=True)
    how = inputs.reader_options(given, needed=0)
    if kind != "trace":
        show_warnings(inputs.idle_flags(how, None))
    try:
        summary = _OF_PATH[kind](file, how) if kind in _OF_PATH else _OF_TEXT[kind](text, str(file))
    except BenchError as error:
        raise Failed(str(error)) from None
    click.echo(summary)
