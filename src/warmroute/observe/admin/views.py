"""What the debug routes and the dashboard show."""

import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from time import monotonic, time
from typing import Any

from warmroute.core import Endpoint
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.observe.admin.adapters import AdapterReport, merged
from warmroute.observe.admin.draining import Draining
from warmroute.observe.guard import guarded
from warmroute.observe.metrics.telemetry import Telemetry
from warmroute.observe.requests.request_log import Facts, RequestLog, Search
from warmroute.observe.status.reporter import Reporter
from warmroute.observe.status.status import Status
from warmroute.observe.status.window import Report


@dataclass(frozen=True)
class AskMetrics:
    """For the metrics in which workers differ."""


@dataclass(frozen=True)
class AskReport:
    """For what a worker has seen since it was last asked."""


@dataclass(frozen=True)
class AskDecision:
    request_id: str
    arrival: str


@dataclass(frozen=True)
class AskHeard:
    """For when a server last showed a worker a sign of work."""

    endpoint_id: str


@dataclass(frozen=True)
class AskAdapters:
    # Empty for all.
    name: str


Question = AskAdapters | AskMetrics | AskReport | AskDecision | AskHeard | Search


class Views:
    def __init__(
        self,
        dispatcher: Dispatcher,
        telemetry: Telemetry,
        request_log: RequestLog,
        status: Status,
        draining: Draining,
    ) -> None:
        self.status, self.draining = status, draining
        # Set if there is a catalog of adapters.
        self.adapters: AdapterReport | None = None
        # With several workers: gives the others' `answer`s, by their numbers.
        self.ask_others: Callable[[Question], Awaitable[dict[int, Any]]] | None = None
        self._dispatcher, self._telemetry = dispatcher, telemetry
        self._request_log, self._window = request_log, status.window
        self._reporter = Reporter(request_log, dispatcher)

    async def metrics(self) -> AsyncIterator[bytes]:
        return await self._telemetry.page(await self._ask_all(AskMetrics()))

    async def decision(self, request_id: str, arrival: str = "") -> Facts | None:
        found = await self._ask_all(AskDecision(request_id, arrival))
        return max(filter(None, found.values()), key=lambda facts: facts["time"], default=None)

    async def requests(self, search: Search) -> list[Facts]:
        rows = (row for each in (await self._ask_all(search)).values() for row in each)
        return sorted(rows, key=lambda row: -row["time"])[: search.limit]

    async def take_reports(self) -> None:
        """The first worker calls it once in each step of the window."""
        self.status.add(list((await self._ask_all(AskReport())).values()))

    def everything(self) -> Facts:
        return self.status.everything(self.adapters.rows("") if self.adapters else ())

    async def adapter_rows(self, name: str) -> list[Facts]:
        return merged((await self._ask_all(AskAdapters(name))).values())

    async def heard_at(self, endpoint: Endpoint) -> float:
        times: dict[int, float] = await self._ask_all(AskHeard(endpoint.id))
        return max(times.values())

    def endpoints(self) -> list[Facts]:
        return [self._endpoint(each) for each in self._dispatcher.fleet.known]

    def answer(self, question: Question) -> object:
        match question:
            case AskMetrics():
                own = self._telemetry.own()
                own.families.extend(self.adapters.metrics() if self.adapters else ())
                return own
            case AskAdapters(name):
                return self.adapters.rows(name) if self.adapters else []
            case AskReport():
                return self._report()
            case Search():
                return self._request_log.search(question)
            case AskDecision(request_id, arrival):
                return self._request_log.find(request_id, arrival)
            case AskHeard(endpoint_id):
                known = self._dispatcher.fleet.known
                times = (each.health.heard_at for each in known if each.id == endpoint_id)
                return max(times, default=-math.inf)

    async def _ask_all(self, question: Question) -> dict[int, Any]:
        """Only the first worker serves views, so this one is number 0."""
        others = await self.ask_others(question) if self.ask_others else {}
        return {0: self.answer(question), **others}

    def _report(self) -> Report:
        report, is_connected = (
            self._reporter.take(monotonic()),
            self._telemetry.sources.store_connected,
        )
        report.adapter_troubles = self.adapters.troubles() if self.adapters else {}
        report.store_connected = is_connected() if is_connected else None
        return report

    def _endpoint(self, endpoint: Endpoint) -> dict[str, Any]:
        metrics, scraped_at = endpoint.metrics, endpoint.scraped_at
        health = endpoint.health
        seconds = monotonic() - health.since if health.since > 0 else None
        # Requests in flight for each adapter that is thought to be loaded.
        adapters: dict[str, int | None] = dict.fromkeys(metrics.running_adapters)
        described = self._described(endpoint)
        for facts in described.values():
            if isinstance(facts.get("adapters"), dict):
                adapters = facts["adapters"]
        return {
            "name": endpoint.name,
            "namespace": endpoint.namespace,
            "url": endpoint.url,
            "labels": dict(endpoint.labels),
            "healthy": endpoint.healthy,
            "state": health.state.value,
            "trouble": endpoint.trouble or None,
            "since": None if seconds is None else time() - seconds,
            "state_seconds": seconds,
            "faults": {fault.label: count for fault, count in health.faults.items()},
            "engine": metrics.engine or None,
            "models": None if endpoint.models is None else list(endpoint.models),
            "in_flight": endpoint.in_flight,
            "waiting": metrics.waiting,
            "running": metrics.running,
            "kv_usage": metrics.kv_usage,
            "hit_rate": self._window.hit_rate(endpoint),
            "adapters": adapters,
            "running_adapters": sorted(metrics.running_adapters),
            "max_adapters": metrics.max_adapters or None,
            "cache_tokens": metrics.cache_tokens or None,
            "metrics_age_seconds": None if scraped_at is None else monotonic() - scraped_at,
            "plugins": described,
        }

    def _described(self, endpoint: Endpoint) -> dict[str, Facts]:
        """By plugin name. The trip through JSON finds what the page could not hold."""
        described = {}
        for plugin in self._dispatcher.scheduler.plugins:
            with guarded(plugin, "describe"):
                if facts := dict(plugin.describe(endpoint)):
                    text = json.dumps(facts, allow_nan=False, ensure_ascii=False)
                    described[plugin.name] = json.loads(text.encode())
        return described
