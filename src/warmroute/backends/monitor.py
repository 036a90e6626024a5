"""Keeps what is known about one server fresh: its health, its models and its metrics.

It is checked and scraped once, however many ranks it has. Each rank is told of the result.
"""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any, Protocol

from warmroute.backends import server_info
from warmroute.backends.pages import Scrape
from warmroute.config.settings import Settings
from warmroute.core import Endpoint, Metrics
from warmroute.core.api.health_state import State
from warmroute.core.api.records import Server
from warmroute.core.fleet.health import TICK_SECONDS
from warmroute.core.fleet.ranks import ranks_of
from warmroute.net.client import Failure, FetchError, Origin, fetch
from warmroute.wire import engine_metrics, models
from warmroute.wire.engines import dialect_at, dialect_of, other_page_at
from warmroute.wire.engines.dialect import Dialect

log = logging.getLogger(__name__)

FAILED_CHECKS_TO_EJECT = 3
# An idle server's page does not change, and each scrape costs the engine too.
IDLE_SCRAPE_SECONDS = 0.5
# While requests are overdue, scrapes tell a busy server from a hung one.
QUIET_SCRAPE_SECONDS = 0.2
# A run of adapter loads must not have a long list of models read after each.
RELIST_SECONDS = 0.1
MISSING_PAGE_SECONDS = 5.0
# Routes come and go only with a restart, so this is for one that went unnoticed.
MISSING_ROUTE_SECONDS = 300.0
_KEY_REFUSED = (401, 403)


class ReadErrors:
    """Counts for the metrics, under the names of llm-d's plugins for the same jobs."""

    METRICS = ("metrics-data-source", "core-metrics-extractor")
    MODELS = ("models-data-source", "models-data-extractor")

    def __init__(self) -> None:
        # Pages that did not come, and pages that came but could not be understood.
        self.polls = Counter({self.METRICS: 0, self.MODELS: 0})
        self.extracts = self.polls.copy()


class Findings(Protocol):
    """The fleet, or what passes findings on to each worker's."""

    def passed_check(self, endpoint: Endpoint, now: float) -> None: ...

    def eject(self, endpoint: Endpoint, trouble: str, cache_lost: bool = False) -> None: ...

    def set_models(self, endpoint: Endpoint, models: Mapping[str, Mapping[str, Any]]) -> None: ...

    def set_needs_key(self, endpoint: Endpoint, needs_key: bool) -> None: ...

    def observe(self, endpoint: Endpoint, metrics: Metrics, now: float, due_at: float) -> None: ...


class Monitor:
    def __init__(
        self,
        server: Server,
        origin: Origin,
        scrape: Scrape | None,
        listing: Scrape,
        fleet: Findings,
        settings: Settings,
        heard_at: Callable[[Endpoint], Awaitable[float]],
        errors: ReadErrors,
        on_ranks: Callable[[Server, tuple[int, ...]], None],
    ) -> None:
        """`heard_at` gives the time of the server's last sign of work, in any worker.

        `on_ranks` is told of a change in its ranks, and may then replace the server.
        """
        self._on_ranks = on_ranks
        # As last told, and when a page that had only some of them may be checked again.
        self._ranks, self._count_ranks_at = ranks_of(server), -math.inf
        self._server = server
        # All ranks have the same engine and models, and restart together.
        self._first = server.endpoints[0]
        self._metrics_page, self._listing = scrape, listing
        self._errors = errors
        # For an engine whose metrics are not at /metrics.
        self._other_page: Scrape | None = None
        # The server's count of resets when /metrics last gave JSON records.
        self._gave_records = -1
        self._origin = origin
        self._fleet = fleet
        self._settings = settings
        self._heard_at = heard_at
        self._lines = settings.backend_lines
        self._failed_checks = self._checks = 0
        self._paused = False
        # Its count of resets when it last answered a request without a key.
        self._tried_keyless = -1
        # When a scrape last showed the engine idle, or further on with its work.
        self._lively_at = -math.inf
        # For each optional route that the server lacks: its count of resets, and when to retry.
        self._missing: dict[bytes, tuple[int, float]] = {}
        self._said: dict[str, str] = {}
        self._woken = asyncio.Event()
        self._scraping = asyncio.Lock()
        self._listing_now, self._list_changed = asyncio.Lock(), asyncio.Event()
        self._hurry_until = -math.inf
        # True during a wait that is longer than a quiet server's should be.
        self._may_wake = False
        steps = (self._check, self._list_when_changed)
        self._tasks = [asyncio.create_task(self._repeat(step)) for step in steps]
        if scrape:
            self._tasks.append(asyncio.create_task(self._repeat(lambda: self._watch_load(scrape))))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def hurry(self) -> None:
        """Call it at every tick while the server is quiet, to have it scraped often."""
        self._hurry_until = monotonic() + 2 * TICK_SECONDS
        if self._may_wake and self._first.metrics.engine:
            self._woken.set()

    def relist(self) -> None:
        """Its models have changed, so read their list now."""
        self._list_changed.set()

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
            except Exception:
                log.exception("checking %s failed", self._server.name)
                await asyncio.sleep(1.0)

    # Health

    @property
    def _dialect(self) -> Dialect:
        return dialect_at(self._first)

    async def _check(self) -> None:
        began_at = monotonic()
        try:
            status = await self._ask_health()
        except FetchError as error:
            if error.failure is Failure.SILENT:
                await self._timed_out(began_at)
            elif error.failure is Failure.LOCAL:
                self._say("health", f"it {error}")
            else:
                self._failed(error.failure.value, gone=error.failure is Failure.REFUSED)
        else:
            self._say("health", "")
            # Any other answer, even 404, shows a live server: not all have this route.
            if status >= 500:
                self._failed(f"answered its health check with {status}")
            else:
                await self._passed()
        await asyncio.sleep(self._settings.health_interval)

    async def _ask_health(self) -> int:
        dialect = self._dialect
        if dialect.ready_path and (reply := await self._optional(dialect.ready_path)):
            return reply[0]
        timeout = max(self._settings.health_timeout, dialect.health_seconds)
        return (await fetch(self._origin, b"/health", self._lines, timeout))[0]

    async def _timed_out(self, began_at: float) -> None:
        if self._lively_at >= began_at or await self._last_heard_at() >= began_at:
            self._say("health", "its health check timed out, but it shows other signs of life")
            await self._passed()
            return
        # One long wait says as much as several short ones.
        waits = int((monotonic() - began_at) / self._settings.health_timeout)
        self._failed_checks += max(0, waits - 1) if self._dialect.health_seconds else 0
        self._failed(Failure.SILENT.value)
        if self._first.models is None:  # It may be an engine whose checks need longer.
            await self._list_models()

    async def _last_heard_at(self) -> float:
        return max([await self._heard_at(endpoint) for endpoint in self._server.endpoints])

    async def _passed(self) -> None:
        self._failed_checks = 0
        self._checks += 1
        every = max(1, round(self._listing.interval / self._settings.health_interval))
        if not self._server.healthy or self._checks % every == 0:
            await self._list_models()
        if self._metrics_page and (paused := await self._ask_paused()) != self._paused:
            self._paused = paused
            await self._scrape(self._metrics_page)
        for endpoint in self._server.endpoints:
            self._fleet.passed_check(endpoint, monotonic())

    def _failed(self, trouble: str, gone: bool = False) -> None:
        self._failed_checks += 1
        unproven = self._first.health.state in (State.UNCHECKED, State.DOWN)
        if gone or unproven or self._failed_checks >= FAILED_CHECKS_TO_EJECT:
            for endpoint in self._server.endpoints:
                self._fleet.eject(endpoint, trouble, cache_lost=gone)

    async def _ask_paused(self) -> bool:
        """The last answer stands while the server gives none."""
        for path, key in self._dialect.pause_routes:
            try:
                reply = await self._optional(path)
            except FetchError:
                return self._paused
            if reply:
                paused = engine_metrics.read_flag(reply[1], key)
                return self._paused if paused is None else paused
        return False

    async def _optional(self, path: bytes) -> tuple[int, bytes] | None:
        """Status and body, or None if the server lacks the route. Raises FetchError."""
        resets, retry_at = self._missing.get(path, (0, 0.0))
        if resets == self._first.resets and monotonic() < retry_at:
            return None
        status, body = await fetch(self._origin, path, self._lines, self._settings.health_timeout)
        if 300 <= status < 500:
            self._missing[path] = self._first.resets, monotonic() + MISSING_ROUTE_SECONDS
            return None
        return status, body

    async def _list_when_changed(self) -> None:
        await self._list_changed.wait()
        self._list_changed.clear()
        await self._list_models()
        await asyncio.sleep(RELIST_SECONDS)

    async def _try_without_key(self) -> None:
        """Once for each start of the server. The backend key may be only for adapter loads."""
        if self._tried_keyless != self._first.resets or not self._server.healthy:
            with suppress(FetchError):
                status, _ = await replace(self._listing).read(b"", self._settings.health_timeout)
                self._note_keyless(status)

    def _note_keyless(self, status: int) -> None:
        if status < 500:
            self._tried_keyless = self._first.resets
            if (needs_key := status in _KEY_REFUSED) != self._first.needs_key:
                for endpoint in self._server.endpoints:
                    self._fleet.set_needs_key(endpoint, needs_key)

    async def _list_models(self) -> None:
        if self._settings.backend_key and not self._settings.requires_keys:
            await self._try_without_key()
        async with self._listing_now:  # Or an older list could arrive after a newer one.
            body = await self._read(self._listing)
        if body is None:
            self._errors.polls[ReadErrors.MODELS] += 1
        elif (listed := models.read(body)) is None:
            self._errors.extracts[ReadErrors.MODELS] += 1
        else:
            for endpoint in self._server.endpoints:
                self._fleet.set_models(endpoint, listed)

    # Load

    async def _watch_load(self, scrape: Scrape) -> None:
        self._may_wake = False
        pause = await self._scrape(scrape)
        self._may_wake = pause > QUIET_SCRAPE_SECONDS
        self._woken.clear()
        idle = not self._server.in_flight and self._first.scraped_at is not None
        # An idle server in short naps, so that work which arrives meanwhile is scraped on time.
        naps = max(1, int(pause / scrape.interval)) if idle else 1
        for _ in range(naps):
            timer = asyncio.get_running_loop().call_later(pause / naps, self._woken.set)
            await self._woken.wait()
            timer.cancel()
            self._woken.clear()
            if self._server.in_flight:
                break

    async def _scrape(self, scrape: Scrape) -> float:
        """Gives the seconds until the next scrape is due."""
        # One at a time: pages taken out of order would show a counter that fell, as in a restart.
        async with self._scraping:
            text = await self._read_metrics(scrape)
            server, engine = self._server, self._first.metrics.engine
            page = None if text is None else engine_metrics.Page(text, engine)
            if page and page.engine:
                await self._follow_ranks(page)
        if page is None:
            self._errors.polls[ReadErrors.METRICS] += 1
            never_worked = server.healthy and not engine
            return MISSING_PAGE_SECONDS if never_worked else IDLE_SCRAPE_SECONDS
        found = _figures(page, server)
        first = found[self._first]
        if not first.engine:
            self._errors.extracts[ReadErrors.METRICS] += 1
            self._say("metrics", "its metrics are not those of a known engine")
            return IDLE_SCRAPE_SECONDS if engine else MISSING_PAGE_SECONDS
        missing = [n for n in ("waiting", "running", "kv_usage") if getattr(first, n) is None]
        self._say("metrics", f"its metrics lack {' and '.join(missing)}" if missing else "")
        now, pause = monotonic(), scrape.interval
        busy = any(metrics.running or metrics.waiting for metrics in found.values())
        if not busy or any(_moved(e.metrics, metrics) for e, metrics in found.items()):
            self._lively_at = now
        if now < self._hurry_until:
            pause = min(pause, QUIET_SCRAPE_SECONDS)
        elif not (busy or server.in_flight):
            staleness = self._settings.metrics_staleness_threshold
            pause = max(pause, min(IDLE_SCRAPE_SECONDS, staleness / 2))
        for endpoint, metrics in found.items():
            metrics.asleep = metrics.asleep or self._paused
            self._fleet.observe(endpoint, metrics, now, now + pause)
        return pause

    async def _follow_ranks(self, page: engine_metrics.Page) -> None:
        ranks = page.ranks
        if ranks and ranks != self._ranks and dialect_of(page.engine).may_hide_ranks:
            ranks = ranks if await self._are_all(ranks) else ()
        if ranks != self._ranks:
            self._ranks = ranks
            self._on_ranks(self._server, ranks)

    async def _are_all(self, ranks: tuple[int, ...]) -> bool:
        """Routing to some ranks only would leave the others idle."""
        if monotonic() < self._count_ranks_at:
            return False
        count = await server_info.rank_count(self._origin, self._settings)
        if count == len(ranks) and ranks == tuple(range(count)):
            self._say("ranks", "")
            return True
        self._count_ranks_at = monotonic() + MISSING_PAGE_SECONDS
        shown = f"its metrics show {len(ranks)} ranks of {count or 'an unknown number'}"
        self._say("ranks", f"{shown}, so it is routed to as a whole")
        return False

    async def _read_metrics(self, scrape: Scrape) -> bytes | None:
        """From the engine's own path, if it has one and the config names none."""
        endpoint = self._first
        if scrape.path != b"/metrics":
            return await self._read(scrape)
        if endpoint.models is None and not endpoint.metrics.engine:
            await self._list_models()  # It may name an engine whose /metrics is not to be read.
        if not (other := other_page_at(endpoint, self._gave_records == endpoint.resets)):
            page = await self._read(scrape)
            if not (page and engine_metrics.is_records(page)):
                return page
            self._gave_records = endpoint.resets
            if not (other := other_page_at(endpoint, gave_records=True)):
                return page
        if not self._other_page or self._other_page.path != other.path:
            self._other_page = replace(scrape, path=other.path, moved_to=b"")
        return await self._read(self._other_page, other.how_to_enable)

    async def _read(self, page: Scrape, how_to_enable: str = "") -> bytes | None:
        path = page.path.decode()
        try:
            status, body = await page.read(self._lines, self._settings.health_timeout)
        except FetchError as error:
            if self._server.healthy:
                self._say(path, f"reading {path} failed: it {error}")
            return None
        if page is self._listing and not self._settings.backend_key:
            self._note_keyless(status)
        hint = "; set WARMROUTE_BACKEND_KEY or --backend-key-file" if status in _KEY_REFUSED else ""
        if status == 404 and how_to_enable:
            hint = f"; {how_to_enable}"
        elif 300 <= status < 400:
            hint = ", a redirect that leaves the server or never ends"
        self._say(path, "" if status == 200 else f"{path} gave {status}{hint}")
        return body if status == 200 else None

    def _say(self, topic: str, trouble: str) -> None:
        """Log a trouble when it begins, not at every scrape."""
        if trouble and self._said.get(topic) != trouble:
            log.warning("%s: %s", self._server.name, trouble)
        self._said[topic] = trouble


def _figures(page: engine_metrics.Page, server: Server) -> dict[Endpoint, Metrics]:
    if len(server.endpoints) == 1:
        return {server.endpoints[0]: page.whole()}
    return {endpoint: page.of_rank(endpoint.rank or 0) for endpoint in server.endpoints}


def _moved(old: Metrics, new: Metrics) -> bool:
    if new.shows_work_since(old):
        return True
    # For engines that do not count tokens as they make them.
    return old.work_done is not None and new.work_done is not None and new.work_done > old.work_done
