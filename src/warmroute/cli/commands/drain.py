import time
from typing import Any
from urllib.parse import quote

import click

from warmroute.cli.admin_client import Unreachable, call, url_option
from warmroute.cli.common import Seconds
from warmroute.config.document import printable

POLL_SECONDS = 0.25
# A peer's requests drop out of the count for a moment when one of its messages is lost.
EMPTY_POLLS = 2


@click.command()
@click.argument("server")
@url_option
@click.option("--undo", is_flag=True, help="Let the server take requests again.")
@click.option(
    "--timeout",
    type=Seconds(),
    default="10m",
    help="How long to wait. After that the command fails, and the server stays drained.",
)
def command(server: str, url: str, undo: bool, timeout: float) -> None:
    """Stop new requests to a server, and wait until it is empty.

    SERVER is its name in /debug/endpoints. It stays drained, even across its own restart, until
    you run this again with --undo. Any token is read from WARMROUTE_DEBUG_TOKEN.
    """
    name, deadline = printable(server), time.monotonic() + timeout
    found = call(url, _path(server), "drained", "DELETE" if undo else "PUT")
    for warning in found["warnings"]:
        click.echo(f"Warning: {name}: {printable(warning)}.", err=True)
    path, said, empty_polls = _path(found["id"]), "", 0
    left = _left(found, undo)
    while (empty_polls := 0 if left else empty_polls + 1) < EMPTY_POLLS:
        if left and time.monotonic() >= deadline:
            stays = "" if undo else " It stays drained; --undo reverses that."
            raise click.ClickException(
                f"after {timeout:g} s, {name} still waits for {left}.{stays}"
            )
        if left and left != said:
            click.echo(f"{name}: waiting for {(said := left)}", err=True)
        time.sleep(POLL_SECONDS)
        try:
            found = call(url, path, "drained")
        except Unreachable:  # The worker that serves this port may be restarting.
            left = "the router to answer again"
            continue
        if found["drained"] == undo:
            raise click.ClickException(f"{name} was {'drained again' if undo else 'undrained'}.")
        left = _left(found, undo)
    if undo:
        state = (found["state"] or "not listed").replace("_", " ")
        click.echo(f"{name} is no longer drained. It is now {printable(state)}.")
    else:
        click.echo(f"{name} is empty, and gets no requests until you run this with --undo.")


def _path(server: str) -> str:
    return f"/admin/drains/{quote(server, safe='')}"


def _left(found: dict[str, Any], undo: bool) -> str:
    """What is still to happen, or nothing."""
    if not undo and found["in_flight"]:
        return f"{_count(found['in_flight'], 'request')} to end"
    if found["store_connected"] is False:
        return "the store, without which other replicas cannot be told"
    if found["unconfirmed_peers"]:
        return f"{_count(found['unconfirmed_peers'], 'other router process')} to confirm"
    if not undo and found["in_engine"]:
        return f"{_count(found['in_engine'], 'request')} that only the engine reports"
    return ""


def _count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{plural * (number != 1)}"
