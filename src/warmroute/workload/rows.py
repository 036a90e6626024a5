"""The rows of a CSV, JSON Lines or JSON array file, gzipped or not, read a piece at a time."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

# Room for a chat with several images, or for the hashes of the longest prompt.
MAX_ROW_CHARACTERS = 16 << 20
# Text that may pass without a request in it. Real files have a few blank or failed rows in a run.
MAX_IDLE_CHARACTERS, MAX_IDLE_LINES = 2 * MAX_ROW_CHARACTERS, 200_000
# Published traces shrink up to twentyfold. A gzip bomb does so a thousandfold.
MAX_GZIP_RATIO = 300
# Four times the largest published trace.
MAX_CHARACTERS = 4 << 30
GZIP_MAGIC = b"\x1f\x8b"

_PIECE_CHARACTERS = 1 << 16
# A title may come before a CSV's header.
_HEADER_WITHIN_LINES = 10
_SPACE = re.compile(r"\s*")
# What a spreadsheet puts in a cell that it cannot show: #N/A, #DIV/0!, #NAME? or ####.
_CELL_ERROR = r"(?:N/A|[A-Z/0]++[!?]|#++)[,;\t|]"
# Empty cells, a comment or a Markdown fence.
_BLANK = re.compile(rf"[\s,;]*+$|\s*+(?://|```|#(?!{_CELL_ERROR}))")
# The body that makes a batch with Anthropic's API.
_BATCH = re.compile(r'\s*\{\s*"requests"\s*:\s*\[')
_DECODER = json.JSONDecoder()
_TOO_LONG = f"is longer than the limit of {MAX_ROW_CHARACTERS:,} characters for one row"


class TraceError(ValueError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Row(NamedTuple):
    line: int
    # By `key`. None if the row could not be taken apart, and `fault` says why.
    fields: dict[str, Any] | None
    fault: str = ""
    # The line stops before its object ends, as after a crash of the program that wrote it.
    is_cut: bool = False


@lru_cache(maxsize=256)
def _short_key(name: str) -> str:
    return re.sub(r"[\s_]", "", name.lower())


def key(name: str) -> str:
    """`Request tokens`, `request_tokens` and `RequestTokens` are one name."""
    return _short_key(name) if len(name) < 100 else name


class Text:
    """A file's characters. It refuses a file that goes on and on without giving a request."""

    def __init__(self, file: "io.BufferedReader") -> None:
        is_gzip = file.peek(2).startswith(GZIP_MAGIC)
        # A pipe cannot tell how much has been taken from it.
        self._packed = file if is_gzip and file.seekable() else None
        self._bytes: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
        self._text: io.TextIOWrapper | None = None
        self.characters = self._useful_characters = self._idle_lines = 0

    @classmethod
    def of(cls, data: bytes) -> "Text":
        return cls(io.BufferedReader(io.BytesIO(data)))

    def mark_useful(self) -> None:
        self._useful_characters, self._idle_lines = self.characters, 0

    def piece(self, size: int = _PIECE_CHARACTERS, *, to_line_end: bool = True) -> str:
        try:
            text = self._text or self._open()
            piece = text.readline(size) if to_line_end else text.read(size)
        except UnicodeError:
            raise TraceError(0, "is not UTF-8 text, nor that gzipped. Save it as UTF-8.") from None
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise TraceError(0, "is a gzip file that is damaged or cut short") from None
        self.characters += len(piece)
        self._idle_lines += 1
        if self.characters > MAX_ROW_CHARACTERS or self._idle_lines > MAX_IDLE_LINES:
            self._check_limits()
        return piece

    def first_piece(self) -> tuple[int, str]:
        """The start of the first line that is neither blank nor a comment, and its number."""
        number, piece = 1, self.piece()
        while _is_blank(piece) and piece.endswith("\n"):
            number, piece = number + 1, self.piece()
        return number, piece

    def lines(self, start: str, number: int) -> Iterator[tuple[int, str]]:
        """Those that are neither blank nor comments. `start` is a piece already taken."""
        line = start
        while line:
            if len(line) == _PIECE_CHARACTERS and line[-1] != "\n":
                line += self.piece(MAX_ROW_CHARACTERS + 1 - len(line))
                if len(line) > MAX_ROW_CHARACTERS:
                    raise TraceError(number, _TOO_LONG)
            if not _is_blank(line):
                yield number, line.rstrip("\n")
            line, number = self.piece(), number + 1

    def _open(self) -> io.TextIOWrapper:
        self._text = io.TextIOWrapper(self._bytes, json.detect_encoding(self._bytes.peek(4)))
        return self._text

    def _check_limits(self) -> None:
        if self._idle_lines > MAX_IDLE_LINES:
            raise TraceError(0, f"has over {MAX_IDLE_LINES:,} lines in a row without a request")
        if self.characters - self._useful_characters > MAX_IDLE_CHARACTERS:
            raise TraceError(0, f"has over {MAX_IDLE_CHARACTERS >> 20} MiB without a request")
        if self._packed and self.characters > MAX_GZIP_RATIO * self._packed.tell():
            raise TraceError(0, f"unpacks to over {MAX_GZIP_RATIO} times its size; unpack it first")
        if self.characters > MAX_CHARACTERS:
            raise TraceError(0, f"would be read past the limit of {MAX_CHARACTERS >> 30} GiB")


def rows(text: Text, headers: Sequence[Collection[str]], unknown: str) -> Iterator[Row]:
    """A CSV needs all the columns of one of `headers`, or is refused with the words `unknown`."""
    number, piece = text.first_piece()
    if re.match(r"\s*\[\s*(?:[{\]]|$)", piece):
        return _Json(text, piece, number).array()
    if piece.strip() == "{":
        piece += text.piece(to_line_end=False)
        if not _BATCH.match(piece):
            return _Json(text, piece, number).objects()
    if _BATCH.match(piece):
        return _Json(text, piece, number).array(closing="}")
    lines = text.lines(piece, number)
    head = list(islice(lines, 2))
    if any(line.lstrip().startswith(("{", "[")) for _, line in head):
        return (_json_line(number, line) for number, line in chain(head, lines))
    lines = chain(head, lines)
    for number, line in islice(lines, _HEADER_WITHIN_LINES):
        if header := _header(line, number, headers):
            return (_csv_line(number, line, header) for number, line in lines)
    raise TraceError(head[0][0] if head else 0, unknown)


def _is_blank(line: str) -> bool:
    return bool(_BLANK.match(line))


def _object(line: int, value: Any) -> Row:
    if not isinstance(value, dict):
        return Row(line, None, "is not a JSON object")
    return Row(line, {key(name): each for name, each in value.items()})


def _json_line(number: int, line: str) -> Row:
    try:
        return _object(number, json.loads(line.strip()))
    except (ValueError, RecursionError):
        fault = "is not a JSON object; JSON Lines has one on each line"
        return Row(number, None, fault, is_cut="}" not in line.rpartition("]")[2])


class _Json:
    """Parses one element at a time, so that a row means the same as in JSON Lines."""

    def __init__(self, text: Text, start: str, line: int) -> None:
        self._text, self._line = text, line
        self._held, self._at = start, 0

    def objects(self) -> Iterator[Row]:
        """Indented ones that follow each other, as jq prints them."""
        while self._next_character() not in ("", "`"):
            yield _object(self._line, self._element())

    def array(self, closing: str = "") -> Iterator[Row]:
        self._advance(self._held.index("[") + 1)
        while self._next_character() != "]":
            yield _object(self._line, self._element())
            if (after := self._next_character()) == ",":
                self._at += 1
            elif after != "]":
                raise TraceError(self._line, 'is not valid JSON: a "," or "]" is missing')
        self._at += 1
        if closing and self._next_character() == closing:
            self._at += 1
        if self._next_character() not in ("", "`"):
            raise TraceError(self._line, "is not valid JSON: text follows the array")

    def _element(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
            except (ValueError, RecursionError) as error:
                # The element may only be unfinished. Doubling keeps the retries linear.
                size = len(self._held) - self._at
                if size <= MAX_ROW_CHARACTERS and self._more(min(size, MAX_ROW_CHARACTERS // 2)):
                    continue
                at = getattr(error, "pos", self._at)
                line = self._line + self._held.count("\n", self._at, at)
                too_long = f", or {_TOO_LONG}" * (size > MAX_ROW_CHARACTERS)
                raise TraceError(line, f"is not valid JSON{too_long}") from None
            self._advance(end)
            return value

    def _next_character(self) -> str:
        """Passes white space. Gives "" at the end of the file."""
        while True:
            space = _SPACE.match(self._held, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._held) or not self._more(0):
                return self._held[self._at : self._at + 1]

    def _advance(self, to: int) -> None:
        self._line += self._held.count("\n", self._at, to)
        self._at = to

    def _more(self, size: int) -> bool:
        if piece := self._text.piece(max(size, _PIECE_CHARACTERS), to_line_end=False):
            self._held, self._at = self._held[self._at :] + piece, 0
        return bool(piece)


class _Header(NamedTuple):
    separator: str
    names: list[str]
    needed: Collection[str]

    def fits(self, cells: Sequence[str]) -> bool:
        """A row may differ from the header only where no needed cell can have moved."""
        width, needed = len(self.names), len(self.needed)
        if len(cells) < width:
            return len(cells) >= needed and set(self.names[:needed]) == set(self.needed)
        # A number such as 1,234 moves the others along. Text after a last number cannot be that.
        extra = next(filter(None, cells[width:]), "")
        return not extra or (self.names[-1] in self.needed and not extra[0].isdigit())


def _header(line: str, number: int, headers: Sequence[Collection[str]]) -> _Header | None:
    for separator in ",;\t|":
        try:
            names = [key(cell) for cell in _cells(line, separator)]
        except csv.Error:
            continue
        for wanted in headers:
            if all(name in names for name in wanted):
                if any(names.count(name) > 1 for name in wanted):
                    raise TraceError(number, "names a column twice")
                while not names[-1]:
                    names.pop()
                return _Header(separator, names, wanted)
    return None


def _csv_line(number: int, line: str, header: _Header) -> Row:
    names = header.names
    try:
        cells = _cells(line, header.separator)
    except csv.Error as error:
        return Row(number, None, f"is not CSV: {error}")
    if not header.fits(cells):
        return Row(number, None, f"has {len(cells)} columns, but the header has {len(names)}")
    return Row(number, dict(zip(names, cells, strict=False)))


def _cells(line: str, separator: str) -> list[str]:
    if '"' in line:
        (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    else:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]
