"""A table of text, shown at a terminal or on a page."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def show(self) -> None:
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index, column in enumerate(self.columns):
            table.add_column(Text(column), justify="right" if index else "left", overflow="fold")
        for row in self.rows:
            # Text, so that a name in square brackets is not taken for markup.
            table.add_row(*(Text(_printable(cell)) for cell in row))
        console = Console()
        if not console.is_terminal:
            console.width = 200
        console.print(Text(_printable(self.title)), table)

    def html(self) -> str:
        head = "".join(f"<th>{escape(column)}</th>" for column in self.columns)
        body = "".join(
            f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in self.rows
        )
        return f"<p>{escape(self.title)}</p><table><tr>{head}</tr>{body}</table>"


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:,.{1 if seconds < 0.1 else 0}f}"


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
