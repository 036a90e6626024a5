"""Ties the core to real servers. A front end needs this and nothing else."""

import asyncio
import math
import ssl
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from random import Random
from time import monotonic
from urllib.parse import urlsplit

from warmroute.config import Config
from warmroute.core import Endpoint
from warmroute.core.dispatch import Dispatcher
from warmroute.live.client import IDLE_SECONDS, Origin
from warmroute.live.endpoints_file import EndpointsFile
from warmroute.live.monitor import Monitor, Scrape
from warmroute.live.outbox import Outbox
from warmroute.live.settings import Settings
from warmroute.live.telemetry import Telemetry
from warmroute.wire.connectors import CONNECTORS


class Runtime:
    def __init__(self, config: Config, endpoints: Sequence[Endpoint], settings: Settings) -> None:
        self.config = config
        self.settings = settings
        self.dispatcher = Dispatcher(
            config.scheduler, Random(), settings.retries, CONNECTORS[settings.connector].handoff
        )
        self.fleet = self.dispatcher.fleet
        self.telemetry = Telemetry(self.dispatcher)
        self.outbox = Outbox()
        self.draining = False
        self.origins: dict[Endpoint, Origin] = {}
        self._fixed = endpoints
        self._monitors: dict[Endpoint, Monitor] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._queue_timer: asyncio.TimerHandle | None = None
        self.dispatcher.queue.on_earlier = self._time_queue

    @property
    def ready(self) -> bool:
        return bool(self.fleet.healthy) and not self.draining

    def start(self) -> None:
        """Raises ConfigError for a bad endpoints file, and OSError for a bad certificate file."""
        settings, discovery = self.settings, self.config.discovery
        source = self.config.metrics_source
        if settings.backend_ca_file or (
            source and (source.ca_cert_path or source.client_cert_path)
        ):
            _ = self._tls, self._metrics_tls
        listed = []
        if path := settings.endpoints_file or (discovery and Path(discovery.path)):
            file = EndpointsFile(path, settings.max_config_bytes)
            listed = file.read()
            if settings.endpoints_file or (discovery and discovery.watch_file):
                watch = file.watch(settings.health_interval / 2, self.set_endpoints)
                self._tasks.append(asyncio.create_task(watch))
        self.set_endpoints(listed)
        self._tasks.append(asyncio.create_task(self._tidy()))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for monitor in self._monitors.values():
            monitor.stop()

    def set_endpoints(self, discovered: Sequence[Endpoint]) -> None:
        """Servers whose name and address are unchanged keep their state."""
        wanted = {endpoint.id: endpoint for endpoint in (*self._fixed, *discovered)}
        for current in list(self.fleet.endpoints.values()):
            if (new := wanted.get(current.id)) and new.url == current.url:
                self.fleet.set_labels(current, wanted.pop(current.id).labels)
            else:
                self.fleet.remove(current)
                self._monitors.pop(current).stop()
                del self.origins[current]
        for endpoint in wanted.values():
            self._add(endpoint)

    def origin_on_port(self, endpoint: Endpoint, port: int) -> Origin:
        """Another port of the endpoint's host."""
        url = urlsplit(endpoint.url)
        other = url._replace(netloc=f"{url.netloc.rpartition(':')[0]}:{port}").geturl()
        origins = self._monitors[endpoint].origins
        if other not in origins:
            tls = self.origins[endpoint].tls
            origins[other] = Origin(other, tls, self.settings.connect_timeout, self.outbox)
        return origins[other]

    def _time_queue(self, at: float) -> None:
        if self._queue_timer:
            self._queue_timer.cancel()
        delay = at - monotonic()
        # The loop's timers are in whole milliseconds, and an early one would spin.
        delay = delay + 0.001 if delay > 0 else 0
        self._queue_timer = asyncio.get_running_loop().call_later(delay, self._release_queue)

    def _release_queue(self) -> None:
        queue = self.dispatcher.queue
        try:
            queue.release(monotonic())
        finally:
            if queue.next_at < math.inf:
                self._time_queue(queue.next_at)

    def _add(self, endpoint: Endpoint) -> None:
        tls = self._tls if endpoint.url.startswith("https:") else None
        origin = self.origins[endpoint] = Origin(
            endpoint.url, tls, self.settings.connect_timeout, self.outbox
        )
        self.fleet.add(endpoint)
        scrape = self._scrape(endpoint, origin)
        self._monitors[endpoint] = Monitor(endpoint, origin, scrape, self.fleet, self.settings)

    def _scrape(self, endpoint: Endpoint, origin: Origin) -> Scrape | None:
        source, settings = self.config.metrics_source, self.settings
        if source is None:
            return None
        url = urlsplit(endpoint.url)
        scheme = source.scheme or url.scheme
        if scheme == "https" or scheme != url.scheme or source.port:
            address = f"{url.netloc.rpartition(':')[0]}:{source.port or url.port}"
            tls = self._metrics_tls if scheme == "https" else None
            origin = Origin(
                f"{scheme}://{address}{url.path}", tls, settings.connect_timeout, self.outbox
            )
        interval = settings.refresh_metrics_interval or min(
            self.config.scrape_seconds, settings.metrics_staleness_threshold / 2
        )
        return Scrape(origin, source.path.encode(), interval)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.settings.backend_ca_file)

    @cached_property
    def _metrics_tls(self) -> ssl.SSLContext:
        source = self.config.metrics_source
        if source is None:
            return self._tls
        tls = ssl.create_default_context(
            cafile=source.ca_cert_path or self.settings.backend_ca_file
        )
        if source.insecure_skip_verify:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if source.client_cert_path:
            tls.load_cert_chain(source.client_cert_path, source.client_key_path or None)
        return tls

    async def _tidy(self) -> None:
        stale_after = self.settings.metrics_staleness_threshold
        while True:
            await asyncio.sleep(min(0.5, stale_after / 4))
            now = monotonic()
            self.telemetry.fold()
            self.fleet.expire_metrics(now - stale_after)
            for monitor in self._monitors.values():
                for origin in monitor.origins.values():
                    origin.close_idle(now - IDLE_SECONDS)
