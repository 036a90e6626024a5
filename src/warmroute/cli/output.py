"""Progress bars and output files, for commands that take a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress

from warmroute.cli.common import Failed

force_option = click.option("--force", is_flag=True, help="Overwrite an existing output.")


@contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives the function that counts one step. It draws only on a terminal."""
    console = Console(stderr=True)
    # No refresh thread: worker processes are forked while the bar is up.
    bar = Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    with bar:
        task = bar.add_task(what, total=total)
        bar.refresh()
        yield lambda: bar.update(task, advance=1, refresh=True)


def check_writable(path: Path, force: bool) -> None:
    """Before the work, so that none is lost."""
    if path.exists() and not force:
        raise Failed(f"{path} exists. Choose another name, or add --force.")
    existed = path.exists()
    try:
        path.open("a").close()
    except OSError as error:
        raise Failed(f"cannot write {path}: {error.strerror}") from None
    if not existed:
        path.unlink()


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8", "backslashreplace")
    except OSError as error:
        raise Failed(f"cannot write {path}: {error.strerror}") from None
