"""A router's life: start, serve until a signal comes, drain and stop."""

import asyncio
import logging
import signal
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from time import monotonic
from typing import Protocol

import uvloop

from warmroute.app import process
from warmroute.app.errors import StartError, cannot_listen
from warmroute.app.heartbeat import Worker
from warmroute.app.runtime import Runtime
from warmroute.config import Config
from warmroute.config.settings import Settings
from warmroute.core import Endpoint
from warmroute.observe.admin import server

log = logging.getLogger(__name__)


class FrontEnd(Protocol):
    port: int
    # Names the flag that sets the port.
    flag: str

    async def start(self) -> None: ...

    async def drain(self, delay: float) -> None: ...

    async def stop(self) -> None: ...


MakeFronts = Callable[[Runtime], Sequence[FrontEnd]]


def serve(
    config: Config,
    endpoints: Sequence[Endpoint],
    settings: Settings,
    make_fronts: MakeFronts,
    worker: Worker | None = None,
) -> None:
    """Until a signal ends it. Raises StartError or ConfigError."""

    async def main() -> None:
        runtime = Runtime(config, endpoints, settings, worker)
        await _run(runtime, make_fronts(runtime), worker)

    uvloop.run(main())


async def start(runtime: Runtime, fronts: Sequence[FrontEnd], stack: AsyncExitStack) -> int | None:
    """Until `stack` closes. Gives the metrics port, if this process serves it."""
    settings = runtime.settings
    stack.callback(runtime.stop)
    try:
        runtime.start()
    except OSError as error:
        raise StartError(f"cannot load a certificate file: {error}") from None
    except ValueError as error:
        raise StartError(str(error)) from None
    if runtime.worker:
        # Connections wait for a worker that restarts, and must not find it knowing nothing.
        deadline = monotonic() + settings.health_timeout
        while not runtime.readiness.settled and monotonic() < deadline:
            await asyncio.sleep(0.005)
    for front in fronts:
        try:
            await front.start()
        except OSError as error:
            raise cannot_listen(settings.host, front.port, front.flag, error) from None
        except ValueError as error:
            raise StartError(str(error)) from None
        stack.push_async_callback(front.stop)
        if runtime.leads:
            log.info("serving on %s:%d", settings.host, front.port)
    if settings.metrics_port is not None and runtime.leads:
        try:
            runner = await server.start(runtime.views, runtime.readiness, settings)
        except OSError as error:
            host, port = settings.metrics_host, settings.metrics_port
            raise cannot_listen(host, port, "--metrics-port", error) from None
        except ValueError as error:
            raise StartError(str(error)) from None
        stack.push_async_callback(runner.cleanup)
        scheme = "https" if settings.metrics_cert_dir else "http"
        log.info("dashboard on %s://%s:%d/, and /metrics", scheme, *runner.addresses[0][:2])
        return int(runner.addresses[0][1])
    return None


async def _run(runtime: Runtime, fronts: Sequence[FrontEnd], worker: Worker | None) -> None:
    signals, settings = process.stop_signals(), runtime.settings
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, runtime.reloading.now)
    async with AsyncExitStack() as stack:
        await start(runtime, fronts, stack)
        process.tune_memory()
        if worker:
            worker.heartbeat.beat()

        # At a terminal, no load balancer needs time to notice.
        delay = settings.drain_delay if await signals.get() == signal.SIGTERM else 0.0
        log.info("draining; signal again to stop at once")
        drains = [asyncio.create_task(front.drain(delay)) for front in fronts]
        waits = [asyncio.create_task(asyncio.wait(drains)), asyncio.create_task(signals.get())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
