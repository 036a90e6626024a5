"""Reads published agent sessions: one JSON file each, in a folder or an archive.

The format is that of callanjfox/kv-cache-tester, which SemiAnalysis's AgentX uses too.
"""

from __future__ import annotations

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path, PurePosixPath
from typing import IO, Annotated

import msgspec

from warmroute.workload.agents import FIRST_OWN_RUN, Agents, Session, Turn
from warmroute.workload.formats import MAX_TOKENS
from warmroute.workload.item import Item
from warmroute.workload.prompt_runs import PromptRuns

# The largest published file is a tenth of this, and all of them are a tenth of the next.
MAX_FILE_BYTES = 256 << 20
MAX_TOTAL_BYTES = 8 << 30
# Of all prompts together. A session's grow with the square of its turns. About 160 MB.
MAX_RUNS = 20_000_000
MAX_SUB_AGENT_DEPTH = 8

_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".txz", ".zip")
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
    NotImplementedError,  # An unknown compression.
    RuntimeError,  # A password.
    ValueError,  # A name that is not text.
    OverflowError,  # An offset beyond any file.
)
# The files do not say what they share. Agents of one depth are given one system prompt.
_MAIN_DEPTH = 0

_Tokens = Annotated[int, msgspec.Meta(ge=0, lt=MAX_TOKENS)]
# Thirty years. It keeps sums of times finite.
_Seconds = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]


class SessionFileError(Exception):
    """Its text names the file."""


class _Entry(msgspec.Struct):
    """A request, or a sub-agent with `requests` of its own."""

    prompt_tokens: _Tokens | None = msgspec.field(default=None, name="in")
    output_tokens: _Tokens = msgspec.field(default=0, name="out")
    hash_ids: list[int] = []
    think_time: _Seconds | None = None
    requests: list[_Entry] | None = None
    duration_ms: Annotated[float, msgspec.Meta(ge=0)] | None = None
    tool_tokens: _Tokens = 0
    system_tokens: _Tokens = 0


class _File(msgspec.Struct):
    block_size: Annotated[int, msgspec.Meta(ge=1)]
    requests: list[_Entry]
    tool_tokens: _Tokens = 0
    system_tokens: _Tokens = 0


def holds_sessions(path: Path) -> bool:
    """As opposed to a trace or a data set."""
    if path.is_dir() or path.name.lower().endswith(_ARCHIVES):
        return True
    if not (path.suffix.lower() == ".json" and path.is_file()):
        return False
    try:
        with path.open("rb") as file:
            return b'"hash_id_scope"' in file.read(4096)
    except OSError:  # The reader of traces says why.
        return False


def read(path: Path) -> Agents:
    """Each session is named after its file. Raises SessionFileError."""
    sessions, runs = [], 0
    try:
        for name, data in _files(path):
            place = name if path.is_dir() or name == str(path) else f"{path}: {name}"
            session = _parse(place, data)._replace(name=PurePosixPath(name).stem)
            runs += sum(len(item.segments) for item in session.items())
            if runs > MAX_RUNS:
                raise SessionFileError(f"{path}: has too many turns to hold; give fewer files")
            sessions += [session] * bool(session.turns)
    except OSError as error:
        raise SessionFileError(f"{error.filename or path}: {error.strerror or error}") from None
    except _DAMAGE as error:
        raise SessionFileError(f"{path}: cannot be unpacked: {error}") from None
    if not sessions:
        raise SessionFileError(f"{path}: holds no .json file with an agent's requests")
    return Agents(sorted(sessions, key=lambda session: session.name))


def _files(path: Path) -> Iterator[tuple[str, bytes]]:
    total = 0
    for name, size, file in _members(path):
        if (total := total + size) > MAX_TOTAL_BYTES:
            raise SessionFileError(f"{path}: is over {MAX_TOTAL_BYTES >> 30} GiB; give fewer files")
        if file:
            if size > MAX_FILE_BYTES:
                raise SessionFileError(f"{path}: {name} is over {MAX_FILE_BYTES >> 20} MiB")
            yield name, file.read(size)


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """A tar's other members come too, with no file, as passing over them takes time."""
    if path.is_dir() or path.suffix.lower() == ".json":
        for each in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if _is_session(each.name) and each.is_file():
                with each.open("rb") as file:
                    yield str(each), each.stat().st_size, file
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            for info in zipped.infolist():
                if _is_session(info.filename):
                    with zipped.open(info) as member:
                        yield info.filename, info.file_size, member
    else:
        with tarfile.open(path) as tar:
            for entry in tar:
                is_wanted = entry.isfile() and _is_session(entry.name)
                yield entry.name, entry.size, tar.extractfile(entry) if is_wanted else None


def _is_session(name: str) -> bool:
    # macOS adds a hidden twin of each file to its archives.
    return name.lower().endswith(".json") and not PurePosixPath(name).name.startswith(".")


def _parse(place: str, data: bytes) -> Session:
    try:
        file = msgspec.json.decode(data.decode("utf-8-sig"), type=_File, strict=False)
        prompts = PromptRuns(file.block_size, count(FIRST_OWN_RUN))
        return _session(file, file.requests, prompts, _MAIN_DEPTH)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise SessionFileError(f"{place}: is not an agent's session: {error}") from None


def _session(
    agent: _File | _Entry, entries: Sequence[_Entry], prompts: PromptRuns, depth: int
) -> Session:
    if depth > MAX_SUB_AGENT_DEPTH:
        raise ValueError(f"its sub-agents are nested over {MAX_SUB_AGENT_DEPTH} deep")
    shared = agent.tool_tokens + agent.system_tokens
    opening = [(depth, shared)] if shared else []
    turns: list[Turn] = []
    sub_agents: list[Session] = []
    delegated_seconds = 0.0
    for number, entry in enumerate(entries, 1):
        if entry.requests is not None:
            sub_agent = _session(entry, entry.requests, prompts, depth + 1)
            sub_agents += [sub_agent] * bool(sub_agent.turns)
            delegated_seconds = max(delegated_seconds, (entry.duration_ms or 0) / 1000)
            continue
        if entry.prompt_tokens is None:
            raise ValueError(f'request {number} has no "in"')
        # A request with no tokens still takes one.
        segments = prompts.add(entry.hash_ids, max(entry.prompt_tokens, 1), opening)
        # The recorded pause includes the wait for sub-agents.
        pause = max((entry.think_time or 0) - delegated_seconds, 0.0)
        turns.append(Turn(pause, Item(0.0, segments, max(entry.output_tokens, 1)), sub_agents))
        sub_agents, delegated_seconds = [], 0.0
    # No turn waits for sub-agents that come last, so theirs are taken as the session's own.
    return Session(turns + [turn for each in sub_agents for turn in each.turns])
