import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import click

from warmroute.cli.admin_client import call, url_option
from warmroute.config.document import printable

_HEAD = ("ADAPTER", "STATE", "VERSION", "REQUESTS", "IN FLIGHT", "SERVERS")
# A list of all adapters names this many servers for each.
_SERVERS_SHOWN = 3


@click.command()
@click.argument("name", default="")
@url_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(name: str, url: str, as_json: bool) -> None:
    """Show the LoRA adapters of a running router's catalog, or the one called NAME.

    It also says which files of old and retired versions are safe to delete. Any token is read
    from WARMROUTE_DEBUG_TOKEN.
    """
    found = call(url, "/admin/adapters?" + urlencode({"name": name}, errors="replace"), "adapters")
    adapters = found["adapters"]
    if as_json:
        click.echo(json.dumps(found, indent=2))
        return
    if not adapters:
        click.echo("The catalog is empty.")
        return
    rows = [_HEAD, *(_cells(each, all_servers=bool(name)) for each in adapters)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    if notes := [printable(f"{a['name']}: {note}", 5000) for a in adapters for note in _notes(a)]:
        click.echo("\n" + "\n".join(notes))


def _cells(adapter: dict[str, Any], all_servers: bool) -> tuple[str, ...]:
    servers = adapter["servers"]
    shown = servers if all_servers else servers[:_SERVERS_SHOWN]
    more = f" and {len(servers) - len(shown)} more" if shown != servers else ""
    return (
        printable(adapter["name"]),
        adapter["state"],
        adapter["version"] or "-",
        f"{adapter['requests']:,}",
        f"{adapter['in_flight']:,}",
        ", ".join(map(printable, shown)) + more or "-",
    )


def _notes(adapter: dict[str, Any]) -> Iterator[str]:
    if adapter["last_error"]:
        yield adapter["last_error"]
    current = {each["path"] for each in adapter["versions"] if each["role"] != "old"}
    old = {each["path"]: each for each in adapter["versions"] if each["path"] not in current}
    for path, version in old.items():
        if version["safe_to_delete"]:
            yield f"{path} is safe to delete"
        elif version["servers"]:
            yield f"keep {path}, which is still loaded on {', '.join(version['servers'])}"
        else:
            yield f"keep {path}, which a server may still read"
