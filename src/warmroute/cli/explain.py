import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import click

from warmroute.cli.admin_client import call, url_option
from warmroute.report.table import Table


@click.command()
@click.argument("request_id")
@url_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def command(request_id: str, url: str, as_json: bool) -> None:
    """Show why a recent request went where it did.

    REQUEST_ID is its x-request-id. Any token is read from WARMROUTE_DEBUG_TOKEN.
    """
    found = call(url, f"/debug/decisions/{quote(request_id, safe='')}", "attempts")
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        for table in _tables(found):
            table.show()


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
            servers, pick = profile["servers"], profile["picks"][:1]
            found_keys = list(dict.fromkeys(key for facts in servers.values() for key in facts))
            details = [key for key in found_keys if _is_detail(key)]
            for title, columns in (
                (
                    f"profile {name}; * is the pick",
                    [key for key in found_keys if key not in details],
                ),
                ("the terms of the price, and the policy's check of itself", details),
            ):
                rows = [
                    [server + " *" * (server in pick), *cells(facts, *columns)]
                    for server, facts in servers.items()
                    if columns is not details or facts.keys() & details
                ]
                if rows:
                    headings = ["server", *map(_heading, columns)]
                    yield Table(f"Attempt {number}, {title}", headings, rows)
        if attempt["legs"]:
            keys = ("stage", "endpoint", "outcome", "fault", "picked_ms", "ended_ms")
            yield Table(
                f"Attempt {number}, legs",
                ["leg", "server", "outcome", "fault", "picked at, ms", "ended at, ms"],
                [cells(leg, *keys) for leg in attempt["legs"]],
            )


def _is_detail(key: str) -> bool:
    """The default policy's row would be too wide for a terminal with these in it."""
    return key.endswith("_term_misses") or key in ("mode", "prediction_error", "chosen_by")


def _heading(key: str) -> str:
    return re.sub(r"_(ms|misses)$", r", \1", key).replace("_", " ")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 2}f}"
    return "" if value is None else str(value)
