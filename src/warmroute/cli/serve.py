from pathlib import Path
from typing import Any

import click

from warmroute.app import fronts
from warmroute.cli import common, routing, serving
from warmroute.cli.serving import setting
from warmroute.config.settings import Settings
from warmroute.wire.connectors import CONNECTORS


@click.command(cls=common.ListCommand)
@routing.options
@setting("--port", common.PORT, "Port for clients.")
@setting(
    "--connector",
    click.Choice(list(CONNECTORS)),
    "How a prefill server hands its KV cache to a decode server.",
)
@click.option(
    "--cert-path",
    type=click.Path(path_type=Path),
    help="Serve TLS with tls.crt and tls.key from this folder.",
)
@click.option(
    "--continue-streams/--no-continue-streams",
    default=Settings.continue_streams,
    help="When a server fails in mid-answer, have another write the rest, where that is safe.",
)
@setting(
    "--max-continuation-bytes",
    common.Size(),
    "Largest total size of the prompts and answers that are kept for continuing streams.",
)
@serving.options
@serving.proxy_options
def command(cert_path: Path | None, **given: Any) -> None:
    """Route OpenAI and Anthropic API requests to model servers."""
    tls = serving.tls(cert_path)
    routing.run(lambda runtime: [fronts.proxy(runtime, tls)], {"--port": given["port"]}, **given)
