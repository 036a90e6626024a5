"""Recorded traffic: Mooncake's JSON Lines, our own recordings in the same form, and Azure's CSV."""

import csv
import json
import math
import re
from calendar import timegm
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from random import Random
from statistics import median
from typing import Any

import msgspec

from warmroute.workload.item import Item
from warmroute.workload.setup import KIND, Setup

MOONCAKE_BLOCK_TOKENS = 512
RECORDING, RECORDING_VERSION = "warmroute-trace", 2
MAX_TOKENS = 10_000_000
# Recordings stop here too by default, so that they can be read.
MAX_BYTES = 256 << 20

_AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_HEAD_CHARACTERS = 4096
_SETUP_TAG = re.compile(rf'"kind"\s*:\s*"{KIND}"')
# A line that a crash cut short does not match.
_FLAT_OBJECT = re.compile(r"\{[^{}]*\}")
_TIME = re.compile(
    r"(\d{4})[-/](\d\d)[-/](\d\d)[ T](\d\d?):(\d\d):(\d\d)([.,]\d+)? ?(?:Z|([+-]\d\d):?(\d\d))?"
)


class TraceError(ValueError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def parse(text: str) -> list[Item]:
    """Either format, in order of time, starting at 0."""
    rows = [(n, line.strip()) for n, line in enumerate(re.split(r"\r\n?|\n", text), 1)]
    rows = [(n, line) for n, line in rows if line.strip(",; \t") and not line.startswith("#")]
    is_json = any(line.startswith(("{", "[")) for _, line in rows[:2])
    items = sorted(_mooncake(rows) if is_json else _azure(rows), key=lambda item: item.at)
    if len(items) < 2 or items[0].at == items[-1].at:
        raise TraceError(0, "a trace needs at least two requests, at different times")
    times = list(_spread([item.at - items[0].at for item in items]))
    return [item._replace(at=at - times[0]) for item, at in zip(items, times, strict=True)]


def setup(text: str) -> Setup | None:
    """Of a recording's setup lines, the last with the most timings behind it."""
    if RECORDING not in text[:_HEAD_CHARACTERS]:
        return None
    found = []
    for line, row in enumerate(re.split(r"\r\n?|\n", text), 1):
        if _SETUP_TAG.search(row) and (match := _FLAT_OBJECT.search(row)):
            try:
                # Not strict, as for request lines: 2.0 and "2" are 2.
                found.append(msgspec.json.decode(match[0], type=Setup, strict=False))
            except msgspec.DecodeError as error:
                raise TraceError(line, f"is not a valid setup line: {error}") from None
    return max(reversed(found), key=lambda each: each.samples, default=None)


def _spread(times: Sequence[float]) -> Iterator[float]:
    """Requests that share a timestamp came during one tick of a coarse clock, not at once.

    Mooncake's conversation trace ticks every 3 s. Taken literally, it would be a series of
    bursts between two scrapes, which is unfair to policies that read metrics.
    """
    rng, ticks = Random(0), Counter(times)
    stamps = list(ticks)
    gaps = [later - earlier for earlier, later in pairwise(stamps)]
    usual = median(gaps)
    for stamp, gap in zip(stamps, [*gaps, usual], strict=True):
        width = min(gap, usual) if ticks[stamp] > 1 else 0.0
        yield from sorted(stamp + rng.random() * width for _ in range(ticks[stamp]))


def replay(trace: Sequence[Item], start: int) -> Iterator[Item]:
    """At one request a second, from request `start`, over and over with fresh text each time."""
    scale = (len(trace) - 1) / trace[-1].at
    for index in count(start):
        lap, item = index // len(trace), trace[index % len(trace)]
        at = (item.at - trace[start].at) * scale + lap * len(trace)
        segments = [(name + (lap << 40), tokens) for name, tokens in item.segments]
        yield item._replace(at=at, segments=segments)


def _mooncake(rows: Sequence[tuple[int, str]]) -> Iterator[Item]:
    names: dict[object, int] = {}
    block, is_ours = MOONCAKE_BLOCK_TOKENS, False
    for line, text in rows:
        try:
            row = json.loads(text)
        except (ValueError, RecursionError):
            row = None
        if is_ours and line == rows[-1][0] and "}" not in text.rpartition("]")[2]:
            return  # The router died while it wrote this line.
        if not isinstance(row, dict):
            raise TraceError(line, "is not a JSON object; a Mooncake trace has one on each line")
        row = {key.lower(): value for key, value in row.items()}
        if row.get("format") == RECORDING:
            if _tokens(row.get("version"), "version", line) > RECORDING_VERSION:
                message = f"is a recording of version {row.get('version')}, from a newer warmroute"
                raise TraceError(line, message)
            block, is_ours = _tokens(row.get("block_tokens"), "block_tokens", line), True
            continue
        if is_ours and row.get("kind") == KIND:
            continue
        if not isinstance(adapter := row.get("adapter") or "", str):
            raise TraceError(line, "adapter must be text")
        at = _number(row.get("timestamp"), "timestamp", line, math.inf) / 1000
        prompt = _tokens(row.get("input_length"), "input_length", line)
        ids = row.get("hash_ids")
        sizes = [block] * (prompt // block)
        sizes += filter(None, [prompt % block])
        if ids is None:
            ids = [(line, n) for n in range(len(sizes))]
        elif not isinstance(ids, list) or not all(isinstance(i, int | float | str) for i in ids):
            raise TraceError(line, "hash_ids must be a list of numbers")
        if len(ids) != len(sizes):
            blocks = f"{len(sizes)} blocks of {block}"
            raise TraceError(line, f"has {len(ids)} hash_ids, but {prompt} tokens are {blocks}")
        segments = [(names.setdefault(i, len(names)), n) for i, n in zip(ids, sizes, strict=True)]
        yield Item(at, segments, _tokens(row.get("output_length"), "output_length", line), adapter)


def _azure(rows: Sequence[tuple[int, str]]) -> Iterator[Item]:
    start, separator, columns = _azure_header(rows)
    for line, text in rows[start:]:
        cells = _cells(text, separator, line)
        if len(cells) <= max(columns):
            raise TraceError(line, f"has {len(cells)} columns, but needs {max(columns) + 1}")
        stamp, prompt, output = (cells[column] for column in columns)
        segment = (line, _tokens(prompt, "ContextTokens", line))
        yield Item(_seconds(stamp, line), [segment], _tokens(output, "GeneratedTokens", line))


def _azure_header(rows: Sequence[tuple[int, str]]) -> tuple[int, str, list[int]]:
    """Where the data starts, its separator and its columns. A title may come first."""
    for index, (line, text) in enumerate(rows[:10]):
        for separator in ",;\t|":
            names = [re.sub("[ _]", "", cell.lower()) for cell in _cells(text, separator, line)]
            if set(_AZURE_COLUMNS) <= set(names):
                if any(names.count(name) > 1 for name in _AZURE_COLUMNS):
                    raise TraceError(line, "names a column twice")
                return index + 1, separator, [names.index(name) for name in _AZURE_COLUMNS]
    raise TraceError(
        rows[0][0] if rows else 0,
        "is neither JSON Lines (Mooncake) nor a CSV with the columns TIMESTAMP, ContextTokens and"
        " GeneratedTokens (Azure)",
    )


def _cells(text: str, separator: str, line: int) -> list[str]:
    try:
        (cells,) = csv.reader([text], delimiter=separator, skipinitialspace=True)
    except csv.Error as error:
        raise TraceError(line, f"is not CSV: {error}") from None
    return [cell.strip() for cell in cells]


def _seconds(stamp: str, line: int) -> float:
    match = _TIME.fullmatch(stamp)
    parts = [int(part) for part in match.groups()[:6]] if match else []
    if not match or not (parts[0] and 1 <= parts[1] <= 12 and 1 <= parts[2] <= 31):
        raise TraceError(line, f'TIMESTAMP "{stamp}" should look like 2023-11-16 18:15:46.68')
    offset = int(match[8]) * 3600 + int(match[8][0] + match[9]) * 60 if match[8] else 0
    return timegm(tuple(parts)) - offset + float((match[7] or "0").replace(",", "."))


def _number(value: Any, name: str, line: int, limit: float) -> float:
    if value is None:
        raise TraceError(line, f"{name} is missing")
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < limit:
        bound = f" and below {limit:,}" if limit < math.inf else ""
        raise TraceError(line, f'{name} must be a number, 0 or more{bound}; found "{value}"')
    return number


def _tokens(value: Any, name: str, line: int) -> int:
    """A request with none still takes one."""
    number = _number(value, name, line, MAX_TOKENS)
    # "1.000" would pass for 1, but a spreadsheet may have meant a thousand.
    if not number.is_integer() or re.fullmatch(r"\d+\.000", str(value)):
        raise TraceError(line, f'{name} must be a whole number in plain digits; found "{value}"')
    return max(1, int(number))
