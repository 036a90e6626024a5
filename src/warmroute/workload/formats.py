"""The published formats of traces, and how a row of each becomes a request."""

import math
import re
from calendar import timegm
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from warmroute.workload.item import Item, Segment
from warmroute.workload.rows import key

MAX_TOKENS = 10_000_000
TICKS_PER_SECOND = {"s": 1, "ms": 1000, "us": 10**6, "ns": 10**9}
# Thirty thousand years. It keeps sums of times finite.
_MAX_SECONDS = 1e12

_TIME = re.compile(
    r"(\d{4})[-/](\d\d)[-/](\d\d)[ T](\d\d?):(\d\d):(\d\d)([.,]\d+)? ?(?:Z|([+-]\d\d):?(\d\d))?"
)
# With three digits after it, a comma may mark thousands.
_DECIMAL_COMMA = re.compile(r"\d+,(?:\d\d?|\d{4,})")
_THOUSANDS = re.compile(r"\d+\.000")

Fields = Mapping[str, Any]


class BadRow(ValueError):
    """A row that cannot be understood. Many of them make the file an error."""


class NoRequest(Exception):
    """A sound row that holds nothing to send. Its text names the kind, for counting."""


@dataclass(frozen=True)
class Format:
    name: str
    prompt_field: str
    output_field: str
    # A key of TICKS_PER_SECOND, or "" for dates with the time of day.
    time_unit: str
    # The tokens that each of `hash_ids` stands for. 0 if the format has no hashes.
    block_tokens: int = 0
    # A row has at least one of these, where the fields above do not tell the format.
    marks: tuple[str, ...] = ()
    zero_output_is_failure: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        return "timestamp", key(self.prompt_field), key(self.output_field)

    def fits(self, fields: Fields) -> bool:
        is_marked = not self.marks or any(mark in fields for mark in self.marks)
        return is_marked and key(self.prompt_field) in fields


BAILIAN = Format("Bailian", "input_length", "output_length", "s", 16, marks=("parentchatid",))
MOONCAKE = Format("Mooncake", "input_length", "output_length", "ms", 512)
AZURE = Format("Azure", "ContextTokens", "GeneratedTokens", "")
BURSTGPT = Format("BurstGPT", "Request tokens", "Response tokens", "s", zero_output_is_failure=True)
# The first that fits a file's first row is the file's format.
FORMATS = (BAILIAN, MOONCAKE, AZURE, BURSTGPT)
CSV_HEADERS = (AZURE.columns, BURSTGPT.columns)
# Ours. Its first line names it, and gives its block size.
RECORDED = Format("recording", "input_length", "output_length", "ms", 512)


class Requests:
    """Turns one file's rows into requests, and numbers their blocks and conversations."""

    def __init__(self, form: Format, time_unit: str = "", block_tokens: int = 0) -> None:
        self.format, self._unit = form, time_unit or form.time_unit
        self.block_tokens = form.block_tokens and (block_tokens or form.block_tokens)
        _, self._prompt_key, self._output_key = form.columns
        self._names: dict[object, int] = {}
        self._conversations: dict[object, int] = {}
        self._count = 0
        # What `doubt_of_time_unit` goes by.
        self.has_hashes = self._has_fractions = False
        self._first_stamp: float | None = None

    def item(self, line: int, fields: Fields) -> Item:
        """Raises BadRow or NoRequest."""
        return self.item_at(self.seconds(fields.get("timestamp")), line, fields)

    def item_at(self, at: float, line: int, fields: Fields) -> Item:
        form = self.format
        if not isinstance(adapter := fields.get("adapter") or "", str):
            raise BadRow("adapter must be text")
        prompt = whole_number(fields.get(self._prompt_key), form.prompt_field)
        output = whole_number(fields.get(self._output_key), form.output_field)
        if form.zero_output_is_failure and not output:
            raise NoRequest("failed request (0 response tokens)")
        self._count += 1
        # A request with no tokens still takes one.
        segments = self._segments(line, max(1, prompt), fields.get("hashids"))
        given = fields.get("durationms") if form is RECORDED else None
        duration = number(given or 0, "duration_ms", _MAX_SECONDS) / 1000
        conversation = self._conversation(fields)
        return Item(at, segments, max(1, output), adapter, conversation, duration=duration)

    def doubt_of_time_unit(self) -> tuple[str, bool]:
        """Why the times may not be Mooncake's milliseconds, and whether that is too likely.

        Other tools write Mooncake's fields with other units, and nothing in a row names them.
        """
        first = self._first_stamp or 0
        if 1e9 < first < 4e9 or first > 1e14:
            return "they look like Unix times in another unit", True
        is_mooncakes = self.has_hashes and self.block_tokens == MOONCAKE.block_tokens
        if self._has_fractions:
            return "they have fractions, as seconds do", not is_mooncakes
        return ("" if is_mooncakes else "the rows lack Mooncake's hash_ids"), False

    def seconds(self, stamp: Any) -> float:
        if not self._unit:
            return _date_seconds(str(stamp))
        per_second = TICKS_PER_SECOND[self._unit]
        if isinstance(stamp, str) and _DECIMAL_COMMA.fullmatch(stamp):
            stamp = stamp.replace(",", ".")
        ticks = number(stamp, "timestamp", math.inf)
        if ticks / per_second > _MAX_SECONDS:
            raise BadRow(f'timestamp "{stamp}" is too large; is --trace-time-unit {self._unit}?')
        if self._first_stamp is None:
            self._first_stamp = ticks
        self._has_fractions |= not ticks.is_integer()
        return ticks / per_second

    def _segments(self, line: int, prompt: int, ids: Any) -> list[Segment]:
        block = self.block_tokens
        if not block:
            # A JSON array may have all its rows on one line.
            return [(max(line, self._count), prompt)]
        if ids is None and block < MOONCAKE.block_tokens:  # Small blocks would only cost memory.
            return [(self._names.setdefault((self._count,), len(self._names)), prompt)]
        blocks = math.ceil(prompt / block)
        if ids is None:
            ids = [(self._count, n) for n in range(blocks)]
        elif not isinstance(ids, list) or not {int, float, str}.issuperset(map(type, ids)):
            raise BadRow("hash_ids must be a list of numbers")
        elif len(ids) != blocks:
            raise BadRow(
                f"has {len(ids)} hash_ids, but {prompt} tokens are {blocks} blocks of {block};"
                " if the blocks have another size, give --trace-block-tokens"
            )
        else:
            self.has_hashes = True
        names = self._names
        segments = [(names.setdefault(each, len(names)), block) for each in ids]
        segments[-1] = segments[-1][0], prompt - (blocks - 1) * block
        return segments

    def _conversation(self, fields: Fields) -> int | None:
        known = self._conversations
        if self.format is BAILIAN:
            # A turn names the turn before it, and a first turn names -1.
            first = known.get(str(fields.get("parentchatid")), self._count)
            if fields.get("chatid") not in (None, -1):
                known[str(fields["chatid"])] = first
            return first
        if self.format is BURSTGPT and "sessionid" in fields:
            session = fields["sessionid"]
            return known.setdefault(str(session), self._count) if session else self._count
        return None


def _date_seconds(stamp: str) -> float:
    match = _TIME.fullmatch(stamp)
    whole = _whole_seconds(match.groups()[:6]) if match else None
    if not match or whole is None:
        raise BadRow(
            f'TIMESTAMP "{stamp}" should look like 2023-11-16 18:15:46.68;'
            " for plain numbers, give --trace-time-unit"
        )
    offset = int(match[8]) * 3600 + int(match[8][0] + match[9]) * 60 if match[8] else 0
    return whole - offset + float((match[7] or "0").replace(",", "."))


@lru_cache(maxsize=16)  # Neighbouring rows mostly share their second.
def _whole_seconds(texts: tuple[str, ...]) -> int | None:
    year, month, day, hour, minute, second = parts = tuple(map(int, texts))
    is_date = year and 1 <= month <= 12 and 1 <= day <= 31
    is_time = (hour < 24 and minute < 60 and second <= 60) or parts[3:] == (24, 0, 0)
    return timegm(parts) if is_date and is_time else None


def number(value: Any, name: str, limit: float) -> float:
    if value is None or value == "":
        raise BadRow(f"{name} is missing")
    try:
        found = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        found = math.nan
    if not 0 <= found < limit:
        bound = f" and below {limit:,}" if limit < math.inf else ""
        raise BadRow(f'{name} must be a number, 0 or more{bound}; found "{value}"')
    return found


def whole_number(value: Any, name: str) -> int:
    found = number(value, name, MAX_TOKENS)
    # "1.000" would pass for 1, but a spreadsheet may have meant a thousand.
    if not found.is_integer() or (isinstance(value, str) and _THOUSANDS.fullmatch(value)):
        raise BadRow(f'{name} must be a whole number in plain digits; found "{value}"')
    return int(found)
