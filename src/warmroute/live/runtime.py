"""Ties the core to real servers. A front end needs this and nothing else."""

import asyncio
import logging
import math
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from time import monotonic
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

from warmroute.config import Config, ConfigError
from warmroute.config import endpoints as endpoints_file
from warmroute.config import objectives as objectives_file
from warmroute.config.endpoints import from_url
from warmroute.core import Endpoint
from warmroute.core.dispatch import Dispatcher
from warmroute.core.objectives import Objectives
from warmroute.live.client import IDLE_SECONDS, Origin
from warmroute.live.monitor import Monitor, Scrape
from warmroute.live.outbox import Outbox
from warmroute.live.settings import Settings
from warmroute.live.telemetry import Telemetry
from warmroute.live.tokenizing import Tokenizing
from warmroute.live.watched_file import WatchedFile
from warmroute.plugins.producers.precise_prefix_cache import PrecisePrefixCache
from warmroute.plugins.producers.tokens import TokenEstimate
from warmroute.plugins.sources.page import Page
from warmroute.wire.connectors import CONNECTORS

if TYPE_CHECKING:
    from warmroute.live.kv_subscriber import Subscriber

log = logging.getLogger(__name__)

T = TypeVar("T")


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
        self.tokenizing: Tokenizing | None = None
        if gate := self.dispatcher.gate:
            # Or low priorities could fill the buffer, and high ones be refused unread.
            gate.max_bytes = min(gate.max_bytes, settings.max_buffered_bytes // 2)
        self._subscribers: list[Subscriber] = []
        self._contexts: dict[Page, ssl.SSLContext] = {}
        self._fixed = endpoints
        self._monitors: dict[Endpoint, Monitor] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._queue_timer: asyncio.TimerHandle | None = None
        self.dispatcher.queue.on_earlier = self._time_queue

    @property
    def ready(self) -> bool:
        return bool(self.fleet.healthy) and not self.draining

    def start(self) -> None:
        """Raises ConfigError for a bad file, OSError for a bad certificate, and ValueError."""
        settings, discovery = self.settings, self.config.discovery
        for page in (self.config.metrics_source, self.config.models_source):
            if page and (settings.backend_ca_file or page.ca_cert_path or page.client_cert_path):
                self._tls(page)
        self._start_cache_knowledge()
        if settings.objectives_file:
            self._follow(settings.objectives_file, "objectives", _objectives, self._set_objectives)
        if path := settings.endpoints_file or (discovery and Path(discovery.path)):
            watch = bool(settings.endpoints_file or (discovery and discovery.watch_file))
            self._follow(path, "endpoints", _endpoints, self.set_endpoints, watch)
        else:
            self.set_endpoints([])
        self._tasks.append(asyncio.create_task(self._tidy()))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for monitor in self._monitors.values():
            monitor.stop()
        for subscriber in self._subscribers:
            subscriber.stop()
        if self.tokenizing:
            self.tokenizing.stop()

    def set_endpoints(self, discovered: Sequence[Endpoint]) -> None:
        """Servers whose name and address are unchanged keep their state."""
        wanted = {endpoint.id: endpoint for endpoint in (*self._fixed, *discovered)}
        for current in list(self.fleet.endpoints.values()):
            if (new := wanted.get(current.id)) and new.url == current.url:
                self.fleet.set_labels(current, wanted.pop(current.id).labels)
            else:
                self._remove(current)
        for endpoint in wanted.values():
            self._add(endpoint)

    def origin_on_port(self, endpoint: Endpoint, port: int) -> Origin:
        """Another port of the endpoint's host."""
        url = urlsplit(endpoint.url)
        other = url._replace(netloc=f"{url.netloc.rpartition(':')[0]}:{port}").geturl()
        origins = self._monitors[endpoint].origins
        if other not in origins:
            origins[other] = self._origin(other)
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

    def _follow(
        self,
        path: Path,
        what: str,
        parse: Callable[[str, str], T],
        apply: Callable[[T], None],
        watch: bool = True,
    ) -> None:
        file = WatchedFile(path, self.settings.max_config_bytes, parse)
        apply(file.read())
        if watch:
            watching = file.watch(self.settings.health_interval / 2, what, apply)
            self._tasks.append(asyncio.create_task(watching))

    def _set_objectives(self, objectives: Objectives) -> None:
        self.dispatcher.objectives = objectives
        if not self.dispatcher.gate and any(p > 0 for p in objectives.priorities.values()):
            log.warning("priorities above 0 have no effect without the flowControl feature gate")

    def _start_cache_knowledge(self) -> None:
        plugins = self.config.scheduler.plugins
        if precise := [p for p in plugins if isinstance(p, PrecisePrefixCache)]:
            from warmroute.live.kv_subscriber import Subscriber  # pyzmq is optional.

            for producer in precise:
                self._subscribers.append(Subscriber(producer, self.settings))
        for plugin in plugins:
            if isinstance(plugin, TokenEstimate) and (precise or plugin.params.has_source):
                params, key = plugin.params, self.settings.backend_key
                origin = self._origin(from_url(params.engine.url).url) if params.engine else None
                self.tokenizing = Tokenizing(params, origin, self.fleet, self.origins, key)
                self.telemetry.tokenizations = self.tokenizing.outcomes
                if params.has_source:
                    break

    def _add(self, endpoint: Endpoint) -> None:
        config, settings, scrape = self.config, self.settings, None
        origin = self.origins[endpoint] = self._origin(endpoint.url)
        self.fleet.add(endpoint)
        if source := config.metrics_source:
            interval = settings.refresh_metrics_interval or min(
                config.scrape_seconds, settings.metrics_staleness_threshold / 2
            )
            scrape = Scrape(self._page_origin(endpoint, source), source.path.encode(), interval)
        models = config.models_source
        interval = models.interval or 2 * settings.health_interval
        listing = Scrape(self._page_origin(endpoint, models), models.path.encode(), interval)
        self._monitors[endpoint] = Monitor(endpoint, origin, scrape, listing, self.fleet, settings)
        for subscriber in self._subscribers:
            subscriber.add(endpoint, origin)

    def _remove(self, endpoint: Endpoint) -> None:
        self.fleet.remove(endpoint)
        self._monitors.pop(endpoint).stop()
        del self.origins[endpoint]
        for subscriber in self._subscribers:
            subscriber.remove(endpoint)
        if self.tokenizing:
            self.tokenizing.forget(endpoint)

    def _page_origin(self, endpoint: Endpoint, page: Page) -> Origin:
        url = urlsplit(endpoint.url)
        scheme = page.scheme or url.scheme
        if scheme == url.scheme == "http" and not page.port:
            return self.origins[endpoint]
        address = f"{url.netloc.rpartition(':')[0]}:{page.port or url.port}"
        return self._origin(f"{scheme}://{address}{url.path}", page)

    def _origin(self, url: str, page: Page | None = None) -> Origin:
        tls = self._tls(page or Page()) if url.startswith("https:") else None
        return Origin(url, tls, self.settings.connect_timeout, self.outbox)

    def _tls(self, page: Page) -> ssl.SSLContext:
        if page not in self._contexts:
            tls = ssl.create_default_context(
                cafile=page.ca_cert_path or self.settings.backend_ca_file
            )
            if page.insecure_skip_verify:
                tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
            if page.client_cert_path:
                tls.load_cert_chain(page.client_cert_path, page.client_key_path or None)
            self._contexts[page] = tls
        return self._contexts[page]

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
            if self.tokenizing and self.tokenizing.origin:
                self.tokenizing.origin.close_idle(now - IDLE_SECONDS)


def _endpoints(text: str, name: str) -> list[Endpoint]:
    found, problems = endpoints_file.from_text(text, name)
    if problems:
        log.warning("skipping bad endpoints: %s", ConfigError(problems))
    return found


def _objectives(text: str, name: str) -> Objectives:
    found, document = objectives_file.from_text(text, name)
    for warning in document.warnings:
        log.warning("%s", warning)
    return found
