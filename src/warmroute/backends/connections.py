"""The connections to each model server, and who watches it."""

import logging
import math
import ssl
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from urllib.parse import urlsplit

from warmroute.backends.monitor import Findings, Monitor, ReadErrors
from warmroute.backends.pages import Scrape
from warmroute.config import Config
from warmroute.config.settings import Settings
from warmroute.core import Endpoint
from warmroute.core.api.records import Server, servers_of
from warmroute.core.fleet.fleet import Fleet
from warmroute.core.fleet.ranks import KnownRanks
from warmroute.net.client import Failure, Origin
from warmroute.net.outbox import Outbox
from warmroute.plugins.sources.page import Page
from warmroute.wire.connectors import CONNECTORS

log = logging.getLogger(__name__)


async def _heard_here(endpoint: Endpoint) -> float:
    return endpoint.health.heard_at


def _layout(server: Server) -> list[tuple[str, int | None]]:
    return [(endpoint.url, endpoint.rank) for endpoint in server.endpoints]


def _carry_over(old: Endpoint, new: Server, findings: Findings) -> None:
    """A server whose ranks have changed stays in service. Its next scrape gives their loads."""
    for endpoint in new.endpoints:
        if old.models is not None:
            findings.set_models(endpoint, old.models)
        if old.needs_key is not None:
            findings.set_needs_key(endpoint, old.needs_key)
        if old.health.checked and not (old.health.down_because or old.health.asleep):
            findings.passed_check(endpoint, monotonic())


class Connections:
    def __init__(self, config: Config, settings: Settings, fleet: Fleet, outbox: Outbox) -> None:
        # The ranks of a server share one.
        self.origins: dict[Endpoint, Origin] = {}
        self.read_errors = ReadErrors()
        # Gets what checks and scrapes find. None if another worker does the watching.
        self.findings: Findings | None = fleet
        # With several workers, it is replaced by one that asks them all.
        self.heard_at: Callable[[Endpoint], Awaitable[float]] = _heard_here
        self.on_add: list[Callable[[Endpoint, Origin], None]] = []
        self.on_remove: list[Callable[[Endpoint], None]] = []
        # Called when the fleet has its new endpoints, before anything is found out about them.
        self.on_set: list[Callable[[], None]] = []
        self._listed: Sequence[Endpoint] = ()
        self._ranks = KnownRanks(CONNECTORS[settings.connector].handoff.delegated)
        self._config, self._settings, self._fleet = config, settings, fleet
        self.outbox = outbox
        self._monitors: dict[Server, Monitor] = {}
        # Every origin that leads to each server, by URL or by the page that it is for.
        self._all_origins: dict[Server, dict[str, Origin]] = {}
        self._contexts: dict[Page, ssl.SSLContext] = {}

    def check_certificates(self, config: Config) -> None:
        """Raises OSError."""
        for page in (config.metrics_source, config.models_source):
            if page and (
                self._settings.backend_ca_file or page.ca_cert_path or page.client_cert_path
            ):
                self._tls(page)

    def use(self, config: Config) -> None:
        """Watch the servers anew if that is to be done differently."""
        old, self._config = self._config, config
        before, after = (
            (c.metrics_source, c.models_source, c.scrape_seconds) for c in (old, config)
        )
        for endpoint, origin in self.origins.items():
            if origin.tls is not (tls := self._request_tls(endpoint.url)):
                origin.tls = tls
                origin.close_idle(math.inf)
        if before != after and self.findings:
            for server, monitor in self._monitors.items():
                monitor.stop()
                self._monitors[server] = self._monitor(server, self.findings)

    def set(self, endpoints: Sequence[Endpoint]) -> None:
        """Servers whose name, address and ranks are unchanged keep their state."""
        self._listed = endpoints
        wanted, before = self._ranks.apply(endpoints), servers_of(self.origins)
        for current in before.values():
            if (new := wanted.get(current.id)) and _layout(new) == _layout(current):
                for old, same in zip(current.endpoints, new.endpoints, strict=True):
                    self._fleet.set_labels(old, same.labels)
                del wanted[current.id]
            else:
                for endpoint in current.endpoints:
                    self._fleet.remove(endpoint)
                self._disconnect(current)
        # A source may offer the same object again after it has left.
        added = [new.anew() if new.endpoints[0].resets else new for new in wanted.values()]
        for new in added:
            self._add(new)
        for listener in self.on_set:
            listener()
        for new in added:
            if self.findings and (was := before.get(new.id)) and was.url == new.url:
                log.info("%s now has %d endpoint(s), one a rank", new.name, len(new.endpoints))
                _carry_over(was.endpoints[0], new, self.findings)

    def _found_ranks(self, server: Server, ranks: tuple[int, ...]) -> None:
        is_listed = server.endpoints[0] in self.origins
        if is_listed and self._ranks.note(server, ranks):
            self.set(self._listed)

    def stop(self) -> None:
        for server in servers_of(self.origins).values():
            self._disconnect(server)
        for server in list(self._all_origins):
            self._close(server)

    def hurry(self, endpoint: Endpoint) -> None:
        if monitor := self._monitors.get(endpoint.server):
            monitor.hurry()

    def relist(self, endpoint: Endpoint) -> None:
        if monitor := self._monitors.get(endpoint.server):
            monitor.relist()

    def close_idle(self, before: float) -> None:
        for server in list(self._all_origins):
            if server.endpoints[0] not in self.origins and not server.in_flight:
                self._close(server)
        for origins in self._all_origins.values():
            for origin in origins.values():
                origin.close_idle(before)

    def report(self, endpoint: Endpoint, failure: Failure) -> None:
        """A request's connection failed. If nothing listens there, no health check is needed."""
        if failure is Failure.REFUSED:
            for each in endpoint.server.endpoints:
                self._fleet.eject(each, failure.value, cache_lost=True)

    def origin(self, url: str, page: Page | None = None) -> Origin:
        tls = self._tls(page or Page()) if url.startswith("https:") else None
        return Origin(url, tls, self._settings.connect_timeout, self.outbox)

    def origin_on_port(self, endpoint: Endpoint, port: int) -> Origin:
        """Another port of the endpoint's host."""
        url, origins = urlsplit(endpoint.url), self._all_origins[endpoint.server]
        other = url._replace(netloc=f"{endpoint.host}:{port}").geturl()
        if other not in origins:
            origins[other] = self.origin(other)
        return origins[other]

    def _add(self, server: Server) -> None:
        origin = self.origin(server.url)
        origin.tls = self._request_tls(server.url)
        self._all_origins[server] = {server.url: origin}
        if self.findings:
            self._monitors[server] = self._monitor(server, self.findings)
        for endpoint in server.endpoints:
            self.origins[endpoint] = origin
            self._fleet.add(endpoint)
            for listener in self.on_add:
                listener(endpoint, origin)

    def _monitor(self, server: Server, findings: Findings) -> Monitor:
        config, settings, scrape = self._config, self._settings, None
        if source := config.metrics_source:
            interval = settings.refresh_metrics_interval or min(
                config.scrape_seconds, settings.metrics_staleness_threshold / 2
            )
            scrape = self._page(server, source, source.path, interval)
        models = config.models_source
        interval = models.interval or 2 * settings.health_interval
        listing = self._page(server, models, models.path, interval)
        origin = self._all_origins[server][server.url]
        return Monitor(
            server,
            origin,
            scrape,
            listing,
            findings,
            settings,
            self.heard_at,
            self.read_errors,
            self._found_ranks,
        )

    def _disconnect(self, server: Server) -> None:
        """It is watched until its last request ends, or a hang would go unnoticed."""
        if not server.in_flight:
            self._close(server)
        for endpoint in server.endpoints:
            del self.origins[endpoint]
            for listener in self.on_remove:
                listener(endpoint)

    def _close(self, server: Server) -> None:
        if monitor := self._monitors.pop(server, None):
            monitor.stop()
        for origin in self._all_origins.pop(server).values():
            origin.close()

    def _page(self, server: Server, page: Page, path: str, interval: float) -> Scrape:
        url, origins = urlsplit(server.url), self._all_origins[server]
        scheme, origin = page.scheme or url.scheme, origins[server.url]
        base_url = f"{scheme}://{server.endpoints[0].host}:{page.port or url.port}{url.path}"
        if "https" in (scheme, url.scheme) or page.port:
            origin = self.origin(base_url, page)
            if replaced := origins.get(key := type(page).__qualname__):
                replaced.close()
            origins[key] = origin
        return Scrape(origin, base_url, path.encode(), interval)

    def _request_tls(self, base_url: str) -> ssl.SSLContext | None:
        """A pod's address has no scheme, but a port with TLS for metrics has it for all."""
        url, source = urlsplit(base_url), self._config.metrics_source
        if url.scheme == "https":
            return self._tls(Page())
        if source and source.scheme == "https" and source.port in (None, url.port):
            return self._tls(source)
        return None

    def _tls(self, page: Page) -> ssl.SSLContext:
        if page not in self._contexts:
            trusted = page.ca_cert_path or self._settings.backend_ca_file
            tls = ssl.create_default_context(cafile=trusted)
            if page.insecure_skip_verify:
                tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
            if page.client_cert_path:
                tls.load_cert_chain(page.client_cert_path, page.client_key_path or None)
            self._contexts[page] = tls
        return self._contexts[page]
