from pathlib import Path
from typing import Any

import click

from warmroute.app import fronts
from warmroute.cli import common
from warmroute.cli.options import routing, serving
from warmroute.cli.options.serving import setting
from warmroute.config.settings import Settings
from warmroute.wire.connectors import CONNECTORS

# Well under the shortest silence at which a server is suspected of having hung.
MAX_RELAY_INTERVAL_SECONDS = 0.2


def _short_enough(_: click.Context, __: click.Parameter, seconds: float) -> float:
    if seconds > MAX_RELAY_INTERVAL_SECONDS:
        most = f"{MAX_RELAY_INTERVAL_SECONDS * 1000:g}ms"
        raise click.BadParameter(f"{seconds:g} seconds is too long. The most is {most}.")
    return seconds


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
@setting(
    "--relay-interval",
    common.Seconds(allow_zero=True),
    "After a stream's first token, relay its tokens together this often, to save CPU.",
    callback=_short_enough,
)
@serving.options
@serving.proxy_options
def command(cert_path: Path | None, **given: Any) -> None:
    """Route OpenAI and Anthropic API requests to model servers."""
    tls = serving.tls(cert_path)
    routing.run(lambda runtime: [fronts.proxy(runtime, tls)], {"--port": given["port"]}, **given)
