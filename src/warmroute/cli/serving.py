"""What `serve`, `epp` and `sidecar` share: their common options, and running until told to stop."""

import asyncio
import logging
import os
import signal
import ssl
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

import click

from warmroute.app import memory
from warmroute.app.runtime import Runtime
from warmroute.cli import common
from warmroute.cli.common import PORT, Failed, Seconds, Size
from warmroute.config.document import read_text
from warmroute.config.endpoints import from_urls
from warmroute.config.settings import Settings
from warmroute.core import Endpoint
from warmroute.net.tls import renewing
from warmroute.observe import admin

log = logging.getLogger(__name__)

KEY_VARIABLE, TOKEN_VARIABLE = "WARMROUTE_BACKEND_KEY", "WARMROUTE_DEBUG_TOKEN"
FILE = click.Path(path_type=Path, exists=True, dir_okay=False)


def setting(flag: str, kind: Any, meaning: str, **more: Any) -> Callable[[Any], Any]:
    """An option whose default is that of the `Settings` field of the same name."""
    default = getattr(Settings, flag.removeprefix("--").replace("-", "_"))
    if isinstance(kind, Seconds) and default is not None:
        default = f"{default:g}s"
    elif isinstance(kind, Size):
        default = f"{default >> 20}Mi" if default >> 20 else f"{default >> 10}Ki"
    return click.option(flag, type=kind, default=default, help=meaning, **more)


options = common.together(
    setting("--host", str, "Address for clients.", envvar="WARMROUTE_HOST", show_envvar=True),
    setting(
        "--metrics-host",
        str,
        "Address for metrics, probes and debug views.",
        envvar="WARMROUTE_METRICS_HOST",
        show_envvar=True,
    ),
    click.option(
        "--backend-key-file",
        type=FILE,
        help=f"Holds the key for reading servers' models and metrics. Or set {KEY_VARIABLE}.",
    ),
    click.option(
        "--debug-token-file",
        type=FILE,
        help=f"Holds the token for debug views and the dashboard. Or set {TOKEN_VARIABLE}.",
    ),
    setting("--backend-ca-file", FILE, "Certificates to trust for HTTPS servers."),
    setting("--health-interval", Seconds(), "Between health checks."),
    setting("--health-timeout", Seconds(), "For a health check or a scrape."),
    setting("--connect-timeout", Seconds(), "For connecting to a server."),
    setting("--drain-delay", Seconds(allow_zero=True), "Keep accepting this long after SIGTERM."),
    setting("--drain-timeout", Seconds(allow_zero=True), "Then give open requests this long."),
    setting("--max-body-bytes", Size(), "Largest request body."),
    setting("--max-buffered-bytes", Size(), "Total of the bodies whose reply has not begun."),
    setting("--max-json-depth", click.IntRange(1, 256), "Deepest nesting in a body."),
    common.config_limit_option,
)
proxy_options = common.together(
    setting("--bootstrap-port", PORT, "Of prefill servers, for sglang and mooncake."),
    setting("--retries", click.IntRange(0, 100), "Other servers to try before a reply has begun."),
    setting("--response-timeout", Seconds(), "Longest silence from a server."),
    setting("--client-timeout", Seconds(), "Longest stall of a client, sending or reading."),
    setting("--max-header-bytes", Size(), "Largest request head."),
)


class FrontEnd(Protocol):
    port: int
    # Names the flag that sets the port.
    flag: str

    async def start(self) -> None: ...

    async def drain(self, delay: float) -> None: ...

    async def stop(self) -> None: ...


def settings(
    backend_key_file: Path | None, debug_token_file: Path | None, **given: Any
) -> Settings:
    def one(file: Path | None, variable: str) -> str:
        if len(found := secrets(file, variable)) > 1:
            raise Failed(f"{file or variable}: the key must be one line of ASCII text")
        return "".join(found)

    key, token = one(backend_key_file, KEY_VARIABLE), one(debug_token_file, TOKEN_VARIABLE)
    return Settings(backend_key=key, debug_token=token, **given)


def secrets(file: Path | None, variable: str) -> list[str]:
    """One on each line of the file, or else of the environment variable."""
    text = read_text(file) if file else os.environ.get(variable, "")
    found = list(filter(None, map(str.strip, text.splitlines())))
    if not all(key.isascii() and key.isprintable() for key in found) or (file and not found):
        raise Failed(f"{file or variable}: the key must be one line of ASCII text")
    return found


def tls(folder: Path | None) -> ssl.SSLContext | None:
    try:
        return renewing(folder, ["http/1.1"]) if folder else None
    except ValueError as error:
        raise Failed(str(error)) from None


def endpoints(flag: str, urls: Iterable[str]) -> list[Endpoint]:
    try:
        return from_urls(url for given in urls for url in given.split(",") if url.strip())
    except ValueError as error:
        raise Failed(f"{flag}: {error}") from None


async def start(runtime: Runtime, fronts: Sequence[FrontEnd], stack: AsyncExitStack) -> int | None:
    """Until `stack` closes. Gives the metrics port, if this process serves it."""
    settings = runtime.settings
    stack.callback(runtime.stop)
    try:
        runtime.start()
    except OSError as error:
        raise Failed(f"cannot load a certificate file: {error}") from None
    except ValueError as error:
        raise Failed(str(error)) from None
    if runtime.seat:
        # Connections wait for a worker that restarts, and must not find it knowing nothing.
        deadline = monotonic() + settings.health_timeout
        while not runtime.settled and monotonic() < deadline:
            await asyncio.sleep(0.005)
    leads = not (runtime.seat and runtime.seat.number)
    for front in fronts:
        try:
            await front.start()
        except OSError as error:
            raise common.cannot_listen(settings.host, front.port, front.flag, error) from None
        except ValueError as error:
            raise Failed(str(error)) from None
        stack.push_async_callback(front.stop)
        if leads:
            log.info("serving on %s:%d", settings.host, front.port)
    if settings.metrics_port is not None and leads:
        try:
            runner = await admin.start(runtime)
        except OSError as error:
            host, port = settings.metrics_host, settings.metrics_port
            raise common.cannot_listen(host, port, "--metrics-port", error) from None
        stack.push_async_callback(runner.cleanup)
        log.info("dashboard on http://%s:%d/, and /metrics", *runner.addresses[0][:2])
        return int(runner.addresses[0][1])
    return None


async def run(runtime: Runtime, fronts: Sequence[FrontEnd]) -> None:
    signals, settings = common.stop_signals(), runtime.settings
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, runtime.reloading.now)
    async with AsyncExitStack() as stack:
        await start(runtime, fronts, stack)
        memory.tune()

        # At a terminal, no load balancer needs time to notice.
        delay = settings.drain_delay if await signals.get() == signal.SIGTERM else 0.0
        log.info("draining; signal again to stop at once")
        drains = [asyncio.create_task(front.drain(delay)) for front in fronts]
        waits = [asyncio.create_task(asyncio.wait(drains)), asyncio.create_task(signals.get())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
