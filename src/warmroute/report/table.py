"""A table of text, shown at a terminal or on a page."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from warmroute.report import page

# A cell of up to this many characters stays on one line.
LONGEST_WHOLE = 32
# Between two columns at a terminal.
_GAP = 2


class Bad(str):
    """A cell that the page draws in red."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    # Rows after this many are left off the terminal, and folded away on the page.
    leading: int | None = None

    def show(self) -> None:
        """Columns that do not fit the terminal go on in a second table, under the same names."""
        console = Console()
        if not console.is_terminal:
            console.width = 200
        title = f"{self.title}. {self.caption}" if self.caption else self.title
        console.print(Text(_printable(title)), soft_wrap=True)
        rows = [list(map(_printable, row)) for row in self.rows[: self.leading]]
        columns = [[_printable(name), *(r[n] for r in rows)] for n, name in enumerate(self.columns)]
        for part in _parts(columns, console.width - _GAP):
            console.print(_drawn(part, console.width - _GAP))
        if hidden := len(self.rows) - len(rows):
            console.print(f"{hidden:,} more rows are on the page.\n", highlight=False)

    def html(self) -> str:
        leading = self.rows[: self.leading]
        body = self._grid(leading)
        if rest := self.rows[len(leading) :]:
            body += f"<details><summary>{len(rest):,} more</summary>{self._grid(rest)}</details>"
        return f"<section>{page.heading(self.title, self.caption)}{body}</section>"

    def _grid(self, rows: Iterable[Sequence[str]]) -> str:
        head = "".join(f"<th>{escape(column)}</th>" for column in self.columns)
        body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
        return f'<div class="scroll" tabindex="0"><table><tr>{head}</tr>{body}</table></div>'


def show(conclusion: Iterable[str], tables: Iterable[Table]) -> None:
    """A report at a terminal."""
    console = Console()
    for number, sentence in enumerate(conclusion):
        console.print(Text(_printable(sentence), "" if number else "bold"), soft_wrap=True)
    console.print()
    for table in tables:
        table.show()


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:,.{1 if seconds < 0.1 else 0}f}"


def _cell(text: str) -> str:
    if len(text) > LONGEST_WHOLE:
        return f'<td class="long">{page.prose(text)}</td>'
    return (
        f'<td class="bad">{escape(text)}</td>' if type(text) is Bad else f"<td>{escape(text)}</td>"
    )


def _least_width(column: Sequence[str]) -> int:
    """A heading may break between its words."""
    return min(max(map(cell_len, ["-", *column[0].split(), *column[1:]])), LONGEST_WHOLE)


def _room_needed(columns: Iterable[Sequence[str]]) -> int:
    return sum(_least_width(column) + _GAP for column in columns)


def _parts(columns: Sequence[list[str]], width: int) -> Iterator[list[list[str]]]:
    part = [columns[0]]
    for column in columns[1:]:
        if len(part) > 1 and _room_needed([*part, column]) > width:
            yield part
            part = [columns[0]]
        part.append(column)
    yield part


def _drawn(columns: Sequence[list[str]], width: int) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, padding=0)
    spare = max(width - _room_needed(columns), 0)
    for index, column in enumerate(columns):
        least = _least_width(column)
        extra = min(max(1, *map(cell_len, column)) - least, spare)
        spare -= extra
        table.add_column(
            Text(column[0]),
            justify="right" if index else "left",
            overflow="fold",
            width=least + extra + bool(index),
        )
    for row in zip(*(column[1:] for column in columns), strict=True):
        # Text, so that a name in square brackets is not taken for markup.
        table.add_row(*map(Text, row))
    return table


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
