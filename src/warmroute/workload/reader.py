"""Reads the start of a trace or a data set, whatever its format, and counts what it skips."""

import io
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from warmroute.workload import chats, formats, session_rows
from warmroute.workload.chats import Chat
from warmroute.workload.formats import BadRow, Fields, NoRequest, Requests
from warmroute.workload.item import Item
from warmroute.workload.rows import GZIP_MAGIC, Row, Text, TraceError, rows
from warmroute.workload.session_rows import Prompts, SessionRequests
from warmroute.workload.setup import KIND

RECORDING, RECORDING_VERSION = "warmroute-trace", 3
# Beyond what a run needs, reading goes on until one of these is reached, so that seeds have
# different parts to choose from. Each costs about two seconds and under 200 MB.
SAMPLE_REQUESTS, SAMPLE_BLOCKS, SAMPLE_CHARACTERS = 100_000, 1_000_000, 64 << 20
# Some gigabytes of memory.
MAX_BLOCKS = 50_000_000
# One bad row is always few. So is this share of the rows.
BAD_SHARE = 0.02
# From this many bad rows on, the share is checked without waiting for the end.
_BAD_ROWS_TO_JUDGE = 100

_UNKNOWN = (
    "is neither JSON Lines, a JSON array, nor a CSV with the columns of Azure's traces (TIMESTAMP,"
    " ContextTokens, GeneratedTokens) or BurstGPT's (Timestamp, Request tokens, Response tokens)"
)
_UNKNOWN_ROW = (
    'has neither a trace\'s "input_length", nor a data set\'s "prompt", "messages" or'
    ' "conversations", nor a request\'s "model" and "input"'
)


@dataclass(frozen=True)
class Options:
    # "" and 0 leave these to the format.
    time_unit: str = ""
    block_tokens: int = 0
    # At least this many requests are read, if the file has them.
    needed: int = 0
    # Or exactly this many.
    exactly: int = 0
    whole: bool = False
    whole_if_recording: bool = False
    # Any bad row is an error, for a caller that cannot tell of skipped ones.
    strict: bool = False
    # A row that has both a prompt and a trace's fields is a data set's.
    wants_text: bool = False
    # Fill `Reading.exchanges`.
    keeps_exchanges: bool = False
    # What the rows of a session give. None leaves it to them.
    prompts: Prompts | None = None


@dataclass
class Reading:
    """A trace gives `items`, with the file's own times and order. A data set gives `chats`."""

    format: str = ""
    items: list[Item] = field(default_factory=list)
    chats: list[Chat] = field(default_factory=list)
    # For each chat, all its questions with their recorded answers.
    exchanges: list[list[tuple[str, str]]] = field(default_factory=list)
    is_whole: bool = True
    has_hashes: bool = False
    has_sessions: bool = False
    # Sound rows with nothing to send, by kind.
    skipped: Counter[str] = field(default_factory=Counter)
    bad_rows: int = 0
    first_bad: TraceError | None = None
    doubts: list[str] = field(default_factory=list)

    @property
    def requests(self) -> int:
        return len(self.items) + len(self.chats)

    @property
    def rows(self) -> int:
        return self.requests + self.bad_rows + self.skipped.total()

    def notes(self, with_cause: bool = True) -> Iterator[str]:
        """Each goes after the file's name."""
        of_all = f"of {self.rows:,} rows"
        for kind, count in self.skipped.items():
            yield f"skipped {count:,} {of_all}: {kind}"
        if bad := self.first_bad:
            cause = f": {bad}" * with_cause
            yield f"skipped {self.bad_rows:,} {of_all} as bad. The first is line {bad.line}{cause}"
        if not self.is_whole:
            yield f"read only the first {self.requests:,} requests; --read-requests sets how many"
        yield from self.doubts

    def summary(self) -> dict[str, Any]:
        """For a report's JSON. It quotes nothing from the file."""
        return {
            "format": self.format,
            "requests": self.requests,
            "whole_file": self.is_whole,
            "skipped_rows": dict(self.skipped),
            "bad_rows": self.bad_rows,
            "first_bad_line": self.first_bad.line if self.first_bad else None,
            "notes": list(self.notes(with_cause=False)),
        }


@contextmanager
def opened(path: Path) -> Iterator[Text]:
    try:
        with path.open("rb") as file:
            yield Text(file)
    except OSError as error:
        raise TraceError(0, f"cannot be read: {error.strerror}") from None


def unpacked_bytes(path: Path) -> int:
    """Of a regular file. A gzip file ends with that size, modulo 4 GiB."""
    with path.open("rb") as file:
        is_gzip, size = file.read(2) == GZIP_MAGIC, file.seek(0, io.SEEK_END)
        file.seek(max(0, size - 4))
        return max(size, int.from_bytes(file.read(), "little") * is_gzip)


def read(text: Text, options: Options) -> Reading:
    """Raises TraceError."""
    reader = _Reader(text, options)
    for row in rows(text, formats.CSV_HEADERS, _UNKNOWN):
        if reader.has_enough():
            reader.reading.is_whole = False
            break
        reader.take(row)
    return reader.finish()


def is_data_set(text: Text) -> bool:
    """Raises TraceError."""
    return format_name(text) in chats.FORMAT_NAMES


def format_name(text: Text) -> str:
    """By the first row that tells, or "" if none near the start does. Raises TraceError."""
    for row in islice(rows(text, formats.CSV_HEADERS, _UNKNOWN), _BAD_ROWS_TO_JUDGE):
        fields = row.fields or {}
        if fields.get("format") == RECORDING:
            return formats.RECORDED.name
        trace = next((form.name for form in formats.FORMATS if form.fits(fields)), "")
        if name := trace or chats.format_name(fields):
            return name
    return ""


class _Reader:
    def __init__(self, text: Text, options: Options) -> None:
        self.reading, self._text, self._options = Reading(), text, options
        self._trace: Requests | None = None
        self._blocks = 0
        # A recording's last line may be cut short, if the router died while it wrote it.
        self._cut: Row | None = None

    def has_enough(self) -> bool:
        options, requests = self._options, self.reading.requests
        if options.exactly:
            return requests >= options.exactly
        is_recording = self.reading.format == formats.RECORDED.name
        if options.whole or (options.whole_if_recording and is_recording):
            return False
        has_sample = (
            requests >= SAMPLE_REQUESTS
            or self._blocks >= SAMPLE_BLOCKS
            or self._text.characters >= SAMPLE_CHARACTERS
        )
        return has_sample and requests >= max(options.needed, 2)

    def take(self, row: Row) -> None:
        if cut := self._cut:
            self._cut = None
            self._count_bad(cut.line, cut.fault)
        if row.is_cut and self.reading.format == formats.RECORDED.name:
            self._cut = row
        elif row.fields is None:
            self._count_bad(row.line, row.fault)
        else:
            try:
                self._add(row.line, row.fields)
            except NoRequest as kind:
                self.reading.skipped[str(kind)] += 1
            except BadRow as fault:
                self._count_bad(row.line, str(fault))

    def finish(self) -> Reading:
        reading = self.reading
        reading.has_hashes = bool(self._trace and self._trace.has_hashes)
        if self._cut:
            reading.skipped["last line, cut short"] += 1
        if reading.first_bad and (self._are_many_bad() or reading.requests < 2):
            raise self._refusal(reading.first_bad)
        if self._trace and self._trace.format is formats.MOONCAKE and not self._options.time_unit:
            self._check_time_unit(self._trace)
        if isinstance(self._trace, SessionRequests):
            self._link_sessions(self._trace)
        reading.doubts += chats.notes(reading.chats)
        # A session's later turns stand beside its first, whenever they are sent.
        starts = (
            item
            for place, item in enumerate(reading.items)
            if not reading.has_sessions or item.conversation == place
        )
        is_sorted = all(a.at <= b.at for a, b in pairwise(starts))
        # A recording's lines are in the order in which requests ended, which is close enough.
        if not (reading.is_whole or is_sorted or reading.format == formats.RECORDED.name):
            reading.doubts.append("the rows are not in order of time, so that part may have gaps")
        return reading

    def _link_sessions(self, trace: SessionRequests) -> None:
        reading = self.reading
        reading.items = trace.linked(reading.items, self._options.prompts, MAX_BLOCKS)
        reading.doubts += trace.doubts
        reading.has_sessions = any(item.conversation is not None for item in reading.items)
        if any(item.pause is not None for item in reading.items):
            reading.format = session_rows.NAME

    def _add(self, line: int, fields: Fields) -> None:
        reading = self.reading
        if fields.get("format") == RECORDING and not reading.chats:
            self._begin_recording(line, fields)
            return
        if reading.format == formats.RECORDED.name and fields.get("kind") == KIND:
            return
        if not reading.format:
            self._choose_format(fields)
        if self._trace:
            reading.items.append(item := self._trace.item(line, fields))
            self._blocks += len(item.segments)
        else:
            chat = chats.chat(fields)
            if self._options.keeps_exchanges:
                reading.exchanges.append(chats.exchanges(fields))
            reading.chats.append(chat)
        if self._blocks > MAX_BLOCKS:
            raise TraceError(line, f"passes the limit of {MAX_BLOCKS:,} blocks in all")
        self._text.mark_useful()

    def _choose_format(self, fields: Fields) -> None:
        form = next((each for each in formats.FORMATS if each.fits(fields)), None)
        if self._options.wants_text and chats.format_name(fields):
            form = None
        if form is formats.MOONCAKE:
            self._trace = SessionRequests(self._options.time_unit, self._options.block_tokens)
        elif form:
            self._trace = Requests(form, self._options.time_unit, self._options.block_tokens)
        self.reading.format = form.name if form else chats.format_name(fields)
        if not self.reading.format:
            raise BadRow(_UNKNOWN_ROW)

    def _begin_recording(self, line: int, fields: Fields) -> None:
        try:
            version = formats.whole_number(fields.get("version"), "version")
            if version > RECORDING_VERSION:
                raise BadRow(f"is a recording of version {version}, from a newer warmroute")
            block = max(1, formats.whole_number(fields.get("blocktokens"), "block_tokens"))
        except BadRow as fault:
            raise TraceError(line, str(fault)) from None
        self._trace = self._trace or Requests(formats.RECORDED, self._options.time_unit)
        self._trace.block_tokens = self._options.block_tokens or block
        self.reading.format = formats.RECORDED.name

    def _count_bad(self, line: int, fault: str) -> None:
        reading = self.reading
        reading.bad_rows += 1
        reading.first_bad = reading.first_bad or TraceError(line, fault[:300])
        if self._options.strict or (
            reading.bad_rows >= _BAD_ROWS_TO_JUDGE and self._are_many_bad()
        ):
            raise self._refusal(reading.first_bad)

    def _are_many_bad(self) -> bool:
        return self.reading.bad_rows > max(1, BAD_SHARE * self.reading.rows)

    def _refusal(self, first: TraceError) -> TraceError:
        bad, total = self.reading.bad_rows, self.reading.rows
        others = f" ({bad:,} of the {total:,} rows read are bad, too many to skip)" * (bad > 1)
        return TraceError(first.line, f"{first}{others}")

    def _check_time_unit(self, trace: Requests) -> None:
        why, is_likely = trace.doubt_of_time_unit()
        fix = "Give --trace-time-unit."
        if is_likely:
            raise TraceError(0, f"the times may not be milliseconds as in Mooncake: {why}. {fix}")
        if why:
            self.reading.doubts.append(f"times were read as milliseconds, though {why}. {fix}")
