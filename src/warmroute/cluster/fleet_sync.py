"""Keeps every worker's fleet the same as the leader's, which alone watches the servers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVarTuple

from warmroute.cluster.messages import (
    CatalogFound,
    DrainOrders,
    EndpointsFound,
    Finding,
    FoundQuiet,
    ModelsChanged,
    News,
    ObjectivesFound,
    ServerKey,
    key_of,
)
from warmroute.cluster.workers import WorkerLinks
from warmroute.config.adapters import Catalog
from warmroute.core import Endpoint, Metrics
from warmroute.core.api.records import servers_of
from warmroute.core.fleet.drains import Drains
from warmroute.core.fleet.fleet import Fleet
from warmroute.core.fleet.readiness import Readiness
from warmroute.core.lifecycle.dispatcher import Dispatcher

Arguments = TypeVarTuple("Arguments")


def hand_on_drains(links: WorkerLinks, drains: Drains) -> None:
    """Every worker tells each one that starts, since that may be the leader."""

    def hear(news: News) -> None:
        if isinstance(news, DrainOrders):
            drains.merge(news.orders)

    links.on_news.append(hear)
    links.on_join.append(lambda number: links.tell(DrainOrders(drains.orders), number))


class CatalogSync:
    """The leader alone reads the adapter catalog. Every worker loads what its requests need."""

    def __init__(
        self,
        links: WorkerLinks,
        fleet: Fleet,
        use: Callable[[Catalog], None],
        relist: Callable[[Endpoint], None],
    ) -> None:
        self._links, self._fleet, self._use, self._relist = links, fleet, use, relist
        self._told: CatalogFound | None = None
        links.on_news.append(self._hear)
        # First, since a new worker takes requests as soon as it knows a healthy server.
        links.on_join.insert(0, self._brief)

    def use(self, catalog: Catalog) -> None:
        """For the leader."""
        self._use(catalog)
        self._told = CatalogFound(catalog)
        self._links.tell(self._told)

    def relist(self, endpoint: Endpoint) -> None:
        """For the others."""
        self._links.tell(ModelsChanged(key_of(endpoint)), to=0)

    def _brief(self, number: int) -> None:
        if self._told:
            self._links.tell(self._told, number)

    def _hear(self, news: News) -> None:
        if isinstance(news, CatalogFound):
            self._use(news.catalog)
        elif isinstance(news, ModelsChanged) and (endpoint := _find(news.server, self._fleet)):
            self._relist(endpoint)


class Leader:
    """Stands in for the fleet: what it is told takes effect here and in every other worker."""

    def __init__(
        self,
        links: WorkerLinks,
        dispatcher: Dispatcher,
        readiness: Readiness,
        hurry: Callable[[Endpoint], None],
    ) -> None:
        """`hurry` is called with each server that another worker finds quiet."""
        self._hurry = hurry
        self._links, self._dispatcher, self._readiness = links, dispatcher, readiness
        self._fleet = dispatcher.fleet
        links.on_join.append(self._brief)
        links.on_news.append(self._hear)

    def tell_endpoints(self, to: int | None = None) -> None:
        servers = servers_of(self._fleet.endpoints.values()).values()
        self._links.tell(EndpointsFound([e for each in servers for e in each.anew().endpoints]), to)

    def tell_objectives(self, to: int | None = None) -> None:
        self._links.tell(ObjectivesFound(self._dispatcher.objectives), to)

    def passed_check(self, endpoint: Endpoint, now: float) -> None:
        self._everywhere(endpoint, _finding(Fleet.passed_check, endpoint, now))

    def eject(self, endpoint: Endpoint, trouble: str, cache_lost: bool = False) -> None:
        self._everywhere(endpoint, _finding(Fleet.eject, endpoint, trouble, cache_lost))

    def set_models(self, endpoint: Endpoint, models: Mapping[str, Mapping[str, Any]]) -> None:
        self._everywhere(endpoint, _finding(Fleet.set_models, endpoint, models))

    def set_needs_key(self, endpoint: Endpoint, needs_key: bool) -> None:
        self._everywhere(endpoint, _finding(Fleet.set_needs_key, endpoint, needs_key))

    def observe(self, endpoint: Endpoint, metrics: Metrics, now: float, due_at: float) -> None:
        self._everywhere(endpoint, _finding(Fleet.observe, endpoint, metrics, now, due_at))

    def _everywhere(self, endpoint: Endpoint, finding: Finding) -> None:
        finding.method(self._fleet, endpoint, *finding.arguments)
        self._links.tell(finding)

    def _hear(self, news: News) -> None:
        if isinstance(news, FoundQuiet) and (endpoint := _find(news.server, self._fleet)):
            self._hurry(endpoint)

    def _brief(self, number: int) -> None:
        """Bring a worker that has just started up to date."""
        self.tell_objectives(number)
        if self._readiness.synced:
            self.tell_endpoints(number)
        for e in self._fleet.endpoints.values():
            if e.models is not None:
                self._links.tell(_finding(Fleet.set_models, e, e.models), number)
            if e.needs_key is not None:
                self._links.tell(_finding(Fleet.set_needs_key, e, e.needs_key), number)
            if e.scraped_at is not None:
                self._links.tell(
                    _finding(Fleet.observe, e, e.metrics, e.scraped_at, e.scrape_due_at), number
                )
            if e.health.down_because:
                self._links.tell(_finding(Fleet.eject, e, e.health.down_because, False), number)
            elif e.health.checked and not e.health.ejected_because:
                self._links.tell(_finding(Fleet.passed_check, e, e.ready_at), number)


class Follower:
    def __init__(
        self,
        links: WorkerLinks,
        dispatcher: Dispatcher,
        set_endpoints: Callable[[Sequence[Endpoint]], None],
    ) -> None:
        self._links, self._dispatcher, self._set_endpoints = links, dispatcher, set_endpoints
        links.on_news.append(self._hear)

    def hurry(self, endpoint: Endpoint) -> None:
        self._links.tell(FoundQuiet(key_of(endpoint)), to=0)

    def _hear(self, news: News) -> None:
        fleet = self._dispatcher.fleet
        if isinstance(news, EndpointsFound):
            self._set_endpoints(news.endpoints)
        elif isinstance(news, ObjectivesFound):
            self._dispatcher.objectives = news.objectives
        elif isinstance(news, Finding) and (endpoint := _find(news.server, fleet)):
            news.method(fleet, endpoint, *news.arguments)


def _find(server: ServerKey, fleet: Fleet) -> Endpoint | None:
    possible = (fleet.endpoints.get(server[0]), *fleet.leaving)
    return next((each for each in possible if each and key_of(each) == server), None)


def _finding(
    method: Callable[[Fleet, Endpoint, *Arguments], None],
    endpoint: Endpoint,
    *arguments: *Arguments,
) -> Finding:
    return Finding(key_of(endpoint), method, arguments)
