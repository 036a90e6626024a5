import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any
from urllib.parse import quote

import click

from warmroute.cli.common import Failed
from warmroute.config.document import printable
from warmroute.config.endpoints import from_url
from warmroute.report.table import Table


@click.command()
@click.argument("request_id")
@click.option(
    "--url", default="http://127.0.0.1:9090", help="The URL of the router's metrics port."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def command(request_id: str, url: str, as_json: bool) -> None:
    """Show why a recent request went where it did.

    REQUEST_ID is its x-request-id. Any token is read from WARMROUTE_DEBUG_TOKEN.
    """
    found = _fetch(url, request_id)
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        for table in _tables(found):
            table.show()


def _fetch(url: str, request_id: str) -> dict[str, Any]:
    token = os.environ.get("WARMROUTE_DEBUG_TOKEN", "").strip()
    try:
        address = f"{from_url(url).url}/debug/decisions/{quote(request_id, safe='')}"
        request = urllib.request.Request(address)
        if token:
            request.add_unredirected_header("authorization", f"Bearer {token}")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            reply = opener.open(request, timeout=10)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            found: dict[str, Any] = json.load(reply)
        if "attempts" in found:
            return found
        if found["error"].get("code"):
            raise ValueError("that is the serving port")
        raise Failed(printable(found["error"]["message"]))
    except (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = printable(str(getattr(error, "reason", error)))
        raise Failed(f"no router's metrics port at --url {url}: {cause}") from None


def _tables(found: dict[str, Any]) -> Iterator[Table]:
    def cells(facts: dict[str, Any], *keys: str) -> list[str]:
        return [_cell(facts.get(key)) for key in keys]

    server = found["endpoint"] or "no server"
    yield Table(
        f"{found['id']}: {found['model']} on {server}, {found['outcome']}",
        ["", "held, ms", "TTFT, ms", "cached tokens"],
        [
            ["predicted", "", *cells(found, "predicted_ttft_ms", "predicted_cached_tokens")],
            ["actual", *cells(found, "held_ms", "ttft_ms", "cached_tokens")],
        ],
    )
    for number, attempt in enumerate(found["attempts"], 1):
        for name, profile in attempt["profiles"].items():
            servers = profile["servers"]
            columns = list(dict.fromkeys(key for facts in servers.values() for key in facts))
            yield Table(
                f"Attempt {number}, profile {name}; * is the pick",
                ["server", *(_heading(column) for column in columns)],
                [
                    [server + " *" * (server in profile["picks"][:1]), *cells(facts, *columns)]
                    for server, facts in servers.items()
                ],
            )
        if attempt["legs"]:
            keys = ("stage", "endpoint", "outcome", "picked_ms", "ended_ms")
            yield Table(
                f"Attempt {number}, legs",
                ["leg", "server", "outcome", "picked at, ms", "ended at, ms"],
                [cells(leg, *keys) for leg in attempt["legs"]],
            )


def _heading(key: str) -> str:
    return re.sub(r"_(ms|misses)$", r", \1", key).replace("_", " ")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 2}f}"
    return "" if value is None else str(value)
