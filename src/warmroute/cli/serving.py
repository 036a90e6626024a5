"""What `serve` and `sidecar` share: their common options, and running until told to stop."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import click

from warmroute.cli import common
from warmroute.cli.common import PORT, Failed, Seconds, Size
from warmroute.config.document import read_text
from warmroute.config.endpoints import from_urls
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


options = common.together(
    setting("--host", str, "Address for clients."),
    setting("--metrics-host", str, "Address for metrics, probes and debug views."),
    click.option(
        "--backend-key-file",
        type=FILE,
        help=f"Holds the key for reading servers' models and metrics. Or set {KEY_VARIABLE}.",
    ),
    setting("--backend-ca-file", FILE, "Certificates to trust for HTTPS servers."),
    setting("--bootstrap-port", PORT, "Of prefill servers, for sglang and mooncake."),
    setting("--retries", click.IntRange(0, 100), "Other servers to try before a reply has begun."),
    setting("--health-interval", Seconds(), "Between health checks."),
    setting("--health-timeout", Seconds(), "For a health check or a scrape."),
    setting("--connect-timeout", Seconds(), "For connecting to a server."),
    setting("--response-timeout", Seconds(), "Longest silence from a server."),
    setting("--client-timeout", Seconds(), "Longest stall of a client, sending or reading."),
    setting("--drain-delay", Seconds(allow_zero=True), "Keep accepting this long after SIGTERM."),
    setting("--drain-timeout", Seconds(allow_zero=True), "Then give open requests this long."),
    setting("--max-body-bytes", Size(), "Largest request body."),
    setting("--max-header-bytes", Size(), "Largest request head."),
    setting("--max-buffered-bytes", Size(), "Total of the bodies whose reply has not begun."),
    setting("--max-json-depth", click.IntRange(1, 256), "Deepest nesting in a body."),
    common.config_limit_option,
)


def settings(backend_key_file: Path | None, **given: Any) -> Settings:
    file = backend_key_file
    key = (read_text(file) if file else os.environ.get(KEY_VARIABLE, "")).strip()
    if not (key.isascii() and key.isprintable()) or (file and not key):
        raise Failed(f"{file or KEY_VARIABLE}: the key must be one line of ASCII text")
    return Settings(backend_key=key, **given)


def endpoints(flag: str, urls: Iterable[str]) -> list[Endpoint]:
    try:
        return from_urls(url for given in urls for url in given.split(",") if url.strip())
    except ValueError as error:
        raise Failed(f"{flag}: {error}") from None


async def run(runtime: Runtime, proxies: Sequence[Proxy]) -> None:
    signals, settings = common.stop_signals(), runtime.settings
    async with AsyncExitStack() as stack:
        stack.callback(runtime.stop)
        try:
            runtime.start()
        except OSError as error:
            raise Failed(f"cannot load a certificate file: {error}") from None
        except ValueError as error:
            raise Failed(str(error)) from None
        for proxy in proxies:
            try:
                await proxy.start()
            except OSError as error:
                raise common.cannot_listen(settings.host, proxy.port, "--port", error) from None
            stack.push_async_callback(proxy.stop)
            log.info("serving on %s:%d", settings.host, proxy.port)
        if settings.metrics_port is not None:
            try:
                runner = await admin.start(runtime)
            except OSError as error:
                host, port = settings.metrics_host, settings.metrics_port
                raise common.cannot_listen(host, port, "--metrics-port", error) from None
            stack.push_async_callback(runner.cleanup)
            log.info("metrics on http://%s:%d/metrics", *runner.addresses[0][:2])
        memory.tune()

        # At a terminal, no load balancer needs time to notice.
        delay = settings.drain_delay if await signals.get() == signal.SIGTERM else 0.0
        log.info("draining; signal again to stop at once")
        drains = [asyncio.create_task(proxy.drain(delay)) for proxy in proxies]
        waits = [asyncio.create_task(asyncio.wait(drains)), asyncio.create_task(signals.get())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
