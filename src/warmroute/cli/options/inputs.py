"""The flags that say how to read a trace or a data set, and what commands tell of that reading."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from warmroute.cli.common import Failed, show_warnings, together
from warmroute.cli.options import agent_inputs
from warmroute.config.document import printable, suggest
from warmroute.workload import catalog, chats, formats, reader, traces
from warmroute.workload.catalog import Workload
from warmroute.workload.rows import TraceError

options = together(
    click.option(
        "--trace-time-unit",
        type=click.Choice(list(formats.TICKS_PER_SECOND)),
        help="The unit of a trace's timestamps.  [default: its format's]",
    ),
    click.option(
        "--trace-block-tokens",
        type=click.IntRange(1, formats.MAX_TOKENS),
        help="Tokens that each of a trace's hashes stands for.  [default: its format's]",
    ),
    click.option(
        "--trace-prompts",
        type=click.Choice(["added", "whole"]),
        help="Whether a session's rows give the tokens that each turn added, or whole prompts."
        "  [default: as the rows show]",
    ),
    click.option(
        "--read-requests",
        type=click.IntRange(2),
        help="Requests to read from the start of a trace or data set.  [default: as needed]",
    ),
)
FLAGS = ("trace_time_unit", "trace_block_tokens", "trace_prompts", "read_requests")


def reader_options(given: Mapping[str, Any], needed: int) -> reader.Options:
    unit, block_tokens, prompts, exactly = (given[name] for name in FLAGS)
    return reader.Options(unit or "", block_tokens or 0, needed, exactly or 0, prompts=prompts)


def workload(name: str, how: reader.Options, wants_whole: bool = False) -> Workload:
    """With `wants_whole`, and for a recording, a file of up to traces.MAX_BYTES is read whole."""
    if name in catalog.BUILT_IN:
        show_warnings(idle_flags(how, None))
        return catalog.BUILT_IN[name]
    if not Path(name).exists():
        hint = suggest(name, [*catalog.BUILT_IN, agent_inputs.BUILT_IN], "Built in")
        raise Failed(f'"{name}" is neither a workload nor a file. {hint}')
    return from_file(name, how, wants_whole)


def from_file(name: str, how: reader.Options, wants_whole: bool) -> Workload:
    path = Path(name)
    try:
        with reader.opened(path) as text:
            if path.is_file() and reader.unpacked_bytes(path) <= traces.MAX_BYTES:
                how = replace(how, whole=wants_whole, whole_if_recording=True)
            reading = reader.read(text, how)
        stem = Path(path.name.removesuffix(".gz")).stem
        if reading.format in chats.FORMAT_NAMES:
            if not reading.chats:
                raise TraceError(0, "holds no prompts")
            found = catalog.from_chats(stem, reading.chats)
        else:
            found = catalog.from_trace(stem, traces.in_order(reading.items))
    except TraceError as error:
        raise failure(name, error) from None
    show_warnings([*idle_flags(how, reading), *notes(name, reading)])
    return replace(found, reading=reading.summary())


def is_data_set(name: str) -> bool:
    # A pipe can be read only once, and that is for its requests.
    if name in catalog.BUILT_IN or not Path(name).is_file():
        return False
    try:
        with reader.opened(Path(name)) as text:
            return reader.is_data_set(text)
    except TraceError as error:
        raise failure(name, error) from None


def notes(name: str, reading: reader.Reading) -> list[str]:
    return [printable(f"{name}: {note}") for note in reading.notes()]


def idle_flags(how: reader.Options, reading: reader.Reading | None) -> Iterator[str]:
    if how.time_unit and not (reading and reading.items):
        yield "--trace-time-unit has no effect without a trace"
    if how.block_tokens and not (reading and reading.has_hashes):
        yield "--trace-block-tokens has no effect without a trace that has hash_ids"
    if how.prompts and not (reading and reading.has_sessions):
        yield "--trace-prompts has no effect without a trace whose rows share a session_id"
    if how.exactly and not reading:
        yield "--read-requests has no effect without a trace or a data set"


def described(found: Workload) -> dict[str, Any]:
    """What a command's JSON says of the file behind a workload."""
    return {"inputs": {found.name: found.reading}} if found.reading else {}


def failure(name: str, error: TraceError) -> Failed:
    place = f"{name}:{error.line}" if error.line else name
    return Failed(f"{place}: {printable(str(error), 400)}")
