"""Keeps what is known about one server fresh: its health, its models and its metrics."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from warmroute.config.settings import Settings
from warmroute.core import Endpoint, Metrics
from warmroute.net.client import Failure, FetchError, Origin, fetch
from warmroute.wire import engine_metrics, models

log = logging.getLogger(__name__)

FAILED_CHECKS_TO_EJECT = 3
# An idle server's page does not change, and each scrape costs the engine too.
IDLE_SCRAPE_SECONDS = 0.5
MISSING_PAGE_SECONDS = 5.0


@dataclass(frozen=True)
class Scrape:
    origin: Origin
    path: bytes
    interval: float


class Findings(Protocol):
    """The fleet, or what passes findings on to each worker's."""

    def passed_check(self, endpoint: Endpoint, now: float) -> None: ...

    def eject(self, endpoint: Endpoint, trouble: str, cache_lost: bool = False) -> None: ...

    def set_models(self, endpoint: Endpoint, models: Mapping[str, Mapping[str, Any]]) -> None: ...

    def observe(self, endpoint: Endpoint, metrics: Metrics, now: float, due_at: float) -> None: ...


class Monitor:
    def __init__(
        self,
        endpoint: Endpoint,
        origin: Origin,
        scrape: Scrape | None,
        listing: Scrape,
        fleet: Findings,
        settings: Settings,
    ) -> None:
        self.endpoint = endpoint
        self._listing = listing
        self._origin = origin
        self._fleet = fleet
        self._settings = settings
        self._lines = settings.backend_lines
        self._failed_checks = self._checks = 0
        self._said: dict[str, str] = {}
        self._tasks = [asyncio.create_task(self._repeat(self._check))]
        if scrape:
            self._tasks.append(asyncio.create_task(self._repeat(lambda: self._scrape(scrape))))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _repeat(self, step: Callable[[], Awaitable[float]]) -> None:
        while True:
            try:
                pause = await step()
            except Exception:
                log.exception("checking %s failed", self.endpoint.name)
                pause = 1.0
            await asyncio.sleep(pause)

    async def _check(self) -> float:
        endpoint, settings = self.endpoint, self._settings
        try:
            status, _ = await fetch(self._origin, b"/health", self._lines, settings.health_timeout)
        except FetchError as error:
            self._failed(error.failure.value, gone=error.failure is Failure.REFUSED)
        else:
            # Any other answer, even 404, shows a live server: not all have this route.
            if status >= 500:
                self._failed(f"answered its health check with {status}")
            else:
                self._failed_checks = 0
                self._checks += 1
                every = max(1, round(self._listing.interval / settings.health_interval))
                if not endpoint.healthy or self._checks % every == 0:
                    await self._list_models()
                self._fleet.passed_check(endpoint, monotonic())
        return settings.health_interval

    def _failed(self, trouble: str, gone: bool = False) -> None:
        self._failed_checks += 1
        if gone or self._failed_checks >= FAILED_CHECKS_TO_EJECT or not self.endpoint.healthy:
            self._fleet.eject(self.endpoint, trouble, cache_lost=gone)

    async def _list_models(self) -> None:
        body = await self._read(self._listing.origin, self._listing.path)
        if body is not None and (listed := models.read(body)) is not None:
            self._fleet.set_models(self.endpoint, listed)

    async def _scrape(self, scrape: Scrape) -> float:
        endpoint = self.endpoint
        page = await self._read(scrape.origin, scrape.path)
        if page is None:
            never_worked = endpoint.healthy and not endpoint.metrics.engine
            return MISSING_PAGE_SECONDS if never_worked else IDLE_SCRAPE_SECONDS
        metrics = engine_metrics.read(page, endpoint.metrics.engine)
        if not metrics.engine:
            self._say("metrics", "its metrics are not those of a known engine")
            return IDLE_SCRAPE_SECONDS if endpoint.metrics.engine else MISSING_PAGE_SECONDS
        missing = [n for n in ("waiting", "running", "kv_usage") if getattr(metrics, n) is None]
        self._say("metrics", f"its metrics lack {' and '.join(missing)}" if missing else "")
        idle = min(IDLE_SCRAPE_SECONDS, self._settings.metrics_staleness_threshold / 2)
        if endpoint.in_flight or metrics.running or metrics.waiting:
            idle = 0.0
        self._fleet.observe(endpoint, metrics, now := monotonic(), now + max(idle, scrape.interval))
        # In short naps, so that work which arrives meanwhile is scraped on time.
        for _ in range(int(idle / scrape.interval) - 1):
            await asyncio.sleep(scrape.interval)
            if endpoint.in_flight:
                break
        return scrape.interval

    async def _read(self, origin: Origin, path: bytes) -> bytes | None:
        try:
            status, body = await fetch(origin, path, self._lines, self._settings.health_timeout)
        except FetchError as error:
            if self.endpoint.healthy:
                self._say(path.decode(), f"reading {path.decode()} failed: it {error}")
            return None
        hint = "; set WARMROUTE_BACKEND_KEY or --backend-key-file" if status in (401, 403) else ""
        self._say(path.decode(), "" if status == 200 else f"{path.decode()} gave {status}{hint}")
        return body if status == 200 else None

    def _say(self, topic: str, trouble: str) -> None:
        """Log a trouble when it begins, not at every scrape."""
        if trouble and self._said.get(topic) != trouble:
            log.warning("%s: %s", self.endpoint.name, trouble)
        self._said[topic] = trouble
