import asyncio
import logging
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import click
import uvloop

from warmroute.cli import common
from warmroute.cli.common import PORT, Failed, Seconds, Size
from warmroute.config import Config, load_file, load_text
from warmroute.config.document import read_text
from warmroute.config.endpoints import from_urls
from warmroute.config.loader import preset_text
from warmroute.core import Endpoint
from warmroute.live import admin, memory
from warmroute.live.runtime import Runtime
from warmroute.live.settings import Settings
from warmroute.proxy.server import Proxy

log = logging.getLogger(__name__)

KEY_VARIABLE = "WARMROUTE_BACKEND_KEY"
FILE = click.Path(path_type=Path, exists=True, dir_okay=False)


def setting(flag: str, kind: Any, meaning: str) -> Callable[[Any], Any]:
    """An option whose default is that of the `Settings` field of the same name."""
    default = getattr(Settings, flag.removeprefix("--").replace("-", "_"))
    if isinstance(kind, Seconds) and default is not None:
        default = f"{default:g}s"
    return click.option(flag, type=kind, default=default, help=meaning)


@click.command(cls=common.ListCommand)
@click.option("--endpoints", multiple=True, metavar="URL...", help="The model servers.")
@setting("--endpoints-file", FILE, "A file that lists model servers. It is watched.")
@click.option("--config-file", type=click.Path(path_type=Path), help="An EndpointPickerConfig.")
@click.option("--config-text", help="The same, given inline.")
@setting("--ttft-target-ms", common.Positive(), "Time to first token that requests should meet.")
@setting("--tpot-target-ms", common.Positive(), "Time per output token that they should meet.")
@setting("--host", str, "Address for clients.")
@setting("--port", PORT, "Port for clients.")
@setting("--metrics-host", str, "Address for metrics, probes and debug views.")
@setting("--metrics-port", PORT, "Port for the same.")
@click.option(
    "--backend-key-file",
    type=FILE,
    help=f"Holds the key for reading servers' models and metrics. Or set {KEY_VARIABLE}.",
)
@setting("--backend-ca-file", FILE, "Certificates to trust for HTTPS servers.")
@click.option("--allow-route", multiple=True, metavar="PATH...", help="More routes to forward.")
@click.option("--name-endpoint", is_flag=True, help="Add x-warmroute-endpoint to replies.")
@setting("--retries", click.IntRange(0, 100), "Other servers to try before a reply has begun.")
@setting(
    "--refresh-metrics-interval",
    Seconds(),
    "Between scrapes of a busy server.  [default: 50ms if a plugin needs it, else 1s]",
)
@setting("--metrics-staleness-threshold", Seconds(), "Older metrics count as unknown.")
@setting("--health-interval", Seconds(), "Between health checks.")
@setting("--health-timeout", Seconds(), "For a health check or a scrape.")
@setting("--connect-timeout", Seconds(), "For connecting to a server.")
@setting("--response-timeout", Seconds(), "Longest silence from a server.")
@setting("--client-timeout", Seconds(), "Longest stall of a client, sending or reading.")
@setting("--drain-delay", Seconds(allow_zero=True), "Keep accepting this long after SIGTERM.")
@setting("--drain-timeout", Seconds(allow_zero=True), "Then give open requests this long.")
@setting("--max-body-bytes", Size(), "Largest request body.")
@setting("--max-header-bytes", Size(), "Largest request head.")
@setting("--max-buffered-bytes", Size(), "Total of the bodies whose reply has not begun.")
@setting("--max-json-depth", click.IntRange(1, 256), "Deepest nesting in a body.")
@common.config_limit_option
def command(
    endpoints: Sequence[str],
    config_file: Path | None,
    config_text: str | None,
    backend_key_file: Path | None,
    **options: Any,
) -> None:
    """Route OpenAI and Anthropic API requests to model servers."""
    settings = Settings(backend_key=_backend_key(backend_key_file), **options)
    config = _config(config_file, config_text, settings.max_config_bytes)
    common.show_warnings(config.warnings)
    try:
        fixed = from_urls(url for given in endpoints for url in given.split(",") if url.strip())
    except ValueError as error:
        raise Failed(f"--endpoints: {error}") from None
    if not (fixed or settings.endpoints_file or config.discovery):
        raise click.UsageError("Name the model servers with --endpoints or --endpoints-file.")
    if settings.endpoints_file and config.discovery:
        common.show_warnings(["--endpoints-file replaces the config's file-discovery"])
    has_targets = settings.ttft_target_ms or settings.tpot_target_ms
    if has_targets and not any(plugin.reads_targets for plugin in config.scheduler.plugins):
        common.show_warnings(
            ["latency targets have no effect: no plugin in this config reads them"]
        )
    if bad := [path for path in settings.allow_route if not path.startswith("/")]:
        raise Failed(f'--allow-route: "{bad[0]}" should be a path such as /v1/rerank')
    common.prepare_to_serve()
    uvloop.run(_serve(config, fixed, settings))


def _config(file: Path | None, text: str | None, max_bytes: int) -> Config:
    if file and text is not None:
        raise click.UsageError("Give --config-file or --config-text, not both.")
    if file:
        return load_file(file, max_bytes)
    return load_text(preset_text("default")) if text is None else load_text(text, "--config-text")


def _backend_key(file: Path | None) -> str:
    key = (read_text(file) if file else os.environ.get(KEY_VARIABLE, "")).strip()
    if not (key.isascii() and key.isprintable()) or (file and not key):
        raise Failed(f"{file or KEY_VARIABLE}: the key must be one line of ASCII text")
    return key


async def _serve(config: Config, endpoints: Sequence[Endpoint], settings: Settings) -> None:
    signals = common.stop_signals()
    runtime = Runtime(config, endpoints, settings)
    proxy = Proxy(runtime)
    async with AsyncExitStack() as stack:
        stack.callback(runtime.stop)
        try:
            runtime.start()
        except OSError as error:
            raise Failed(f"cannot load a certificate file: {error}") from None
        try:
            await proxy.start()
        except OSError as error:
            raise common.cannot_listen(settings.host, settings.port, "--port", error) from None
        stack.push_async_callback(proxy.stop)
        try:
            runner = await admin.start(runtime)
        except OSError as error:
            host, port = settings.metrics_host, settings.metrics_port
            raise common.cannot_listen(host, port, "--metrics-port", error) from None
        stack.push_async_callback(runner.cleanup)
        log.info("serving on http://%s:%d", settings.host, proxy.port)
        log.info("metrics on http://%s:%d/metrics", *runner.addresses[0][:2])
        memory.tune()

        # At a terminal, no load balancer needs time to notice.
        delay = settings.drain_delay if await signals.get() == signal.SIGTERM else 0.0
        log.info("draining; signal again to stop at once")
        waits = [asyncio.create_task(proxy.drain(delay)), asyncio.create_task(signals.get())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
