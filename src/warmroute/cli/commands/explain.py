import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import click

from warmroute.cli.admin_client import call, url_option
from warmroute.config.document import printable
from warmroute.observe.requests import explanation
from warmroute.observe.requests.explanation import cell, heading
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
        return
    explained = explanation.of(found)
    click.echo("\n".join(map(printable, explained.sentences)) + "\n")
    _outcome(found).show()
    for ranking in explained.rankings:
        Table(f"{ranking.title}. {ranking.rule}", ranking.columns, ranking.rows).show()
    for number, attempt in enumerate(found["attempts"], 1):
        for table in _details(f"Attempt {number}", attempt):
            table.show()


def _outcome(found: dict[str, Any]) -> Table:
    server = found["endpoint"] or "no server"
    return Table(
        f"{found['id']}: {found['model']} on {server}, {found['outcome']}",
        ["", "held, ms", "TTFT, ms", "cached tokens"],
        [
            ["predicted", "", *_cells(found, "predicted_ttft_ms", "predicted_cached_tokens")],
            ["actual", *_cells(found, "held_ms", "ttft_ms", "cached_tokens")],
        ],
    )


def _details(title: str, attempt: dict[str, Any]) -> Iterator[Table]:
    for profile in attempt["profiles"].values():
        # The default policy works these out only for the servers that could win.
        close = {name: row for name, row in profile["reasons"].items() if "harm_misses" in row}
        if close:
            keys = dict.fromkeys(key for row in close.values() for key in row)
            rows = [[heading(key), *(cell(row.get(key)) for row in close.values())] for key in keys]
            yield Table(f"{title}, the policy's figures", ["", *close], rows)
    if attempt["legs"]:
        columns = ("stage", "endpoint", "outcome", "fault", "picked_ms", "ended_ms")
        yield Table(
            f"{title}, legs",
            ["leg", "server", "outcome", "fault", "picked at, ms", "ended at, ms"],
            [_cells(leg, *columns) for leg in attempt["legs"]],
        )


def _cells(facts: dict[str, Any], *keys: str) -> list[str]:
    return [cell(facts.get(key)) for key in keys]
