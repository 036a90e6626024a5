from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import uvloop

from warmroute.cli import common, serving
from warmroute.cli.common import PORT, Failed, Positive, Seconds
from warmroute.cli.serving import FILE, setting
from warmroute.config import Config, load_file, load_text
from warmroute.config.loader import preset_text
from warmroute.live.runtime import Runtime
from warmroute.plugins.producers.precise_prefix_cache import PrecisePrefixCache
from warmroute.plugins.producers.tokens import TokenEstimate
from warmroute.proxy.server import Proxy
from warmroute.wire.connectors import CONNECTORS


@click.command(cls=common.ListCommand)
@click.option("--endpoints", multiple=True, metavar="URL...", help="The model servers.")
@setting("--endpoints-file", FILE, "A file that lists model servers. It is watched.")
@setting("--objectives-file", FILE, "Priorities and model rewrites. It is watched.")
@click.option("--config-file", type=click.Path(path_type=Path), help="An EndpointPickerConfig.")
@click.option("--config-text", help="The same, given inline.")
@setting("--ttft-target-ms", Positive(), "Time to first token that requests should meet.")
@setting("--tpot-target-ms", Positive(), "Time per output token that they should meet.")
@setting("--port", PORT, "Port for clients.")
@setting("--metrics-port", PORT, "Port for metrics, probes and debug views.")
@click.option("--allow-route", multiple=True, metavar="PATH...", help="More routes to forward.")
@click.option("--name-endpoint", is_flag=True, help="Add x-warmroute-endpoint to replies.")
@setting("--connector", click.Choice(list(CONNECTORS)), "How a prefill reaches its decode server.")
@setting(
    "--refresh-metrics-interval",
    Seconds(),
    "Between scrapes of a busy server.  [default: 50ms if a plugin needs it, else 1s]",
)
@setting("--metrics-staleness-threshold", Seconds(), "Older metrics count as unknown.")
@serving.options
def command(
    endpoints: Sequence[str], config_file: Path | None, config_text: str | None, **given: Any
) -> None:
    """Route OpenAI and Anthropic API requests to model servers."""
    settings = serving.settings(**given)
    config = _config(config_file, config_text, settings.max_config_bytes)
    common.show_warnings(config.warnings)
    _require_extras(config)
    fixed = serving.endpoints("--endpoints", endpoints)
    if not (fixed or settings.endpoints_file or config.discovery):
        raise click.UsageError("Name the model servers with --endpoints or --endpoints-file.")
    if settings.endpoints_file and config.discovery:
        common.show_warnings(["--endpoints-file replaces the config's file-discovery"])
    has_targets = settings.ttft_target_ms or settings.tpot_target_ms
    if has_targets and not any(plugin.reads_targets for plugin in config.scheduler.plugins):
        common.show_warnings(["latency targets have no effect: no plugin here reads them"])
    if bad := [path for path in settings.allow_route if not path.startswith("/")]:
        raise Failed(f'--allow-route: "{bad[0]}" should be a path such as /v1/rerank')

    async def serve() -> None:
        runtime = Runtime(config, fixed, settings)
        await serving.run(runtime, [Proxy(runtime)])

    common.prepare_to_serve()
    uvloop.run(serve())


def _require_extras(config: Config) -> None:
    for plugin in config.scheduler.plugins:
        if isinstance(plugin, PrecisePrefixCache):
            common.require("zmq", "events")
        elif isinstance(plugin, TokenEstimate) and plugin.params.local:
            common.require("tokenizers", "tokenizer")
            common.require("jinja2", "tokenizer")


def _config(file: Path | None, text: str | None, max_bytes: int) -> Config:
    if file and text is not None:
        raise click.UsageError("Give --config-file or --config-text, not both.")
    if file:
        return load_file(file, max_bytes)
    return load_text(preset_text("default")) if text is None else load_text(text, "--config-text")
