"""The connections to each model server, and who watches it."""

import math
import ssl
from collections.abc import Awaitable, Callable, Sequence
from urllib.parse import urlsplit

from warmroute.backends.monitor import Findings, Monitor, ReadErrors
from warmroute.backends.pages import Scrape
from warmroute.config import Config
from warmroute.config.settings import Settings
from warmroute.core import Endpoint
from warmroute.core.fleet.fleet import Fleet
from warmroute.net.client import Failure, Origin
from warmroute.net.outbox import Outbox
from warmroute.plugins.sources.page import Page


async def _heard_here(endpoint: Endpoint) -> float:
    return endpoint.health.heard_at


class Pools:
    def __init__(self, config: Config, settings: Settings, fleet: Fleet, outbox: Outbox) -> None:
        self.origins: dict[Endpoint, Origin] = {}
        # Gets what checks and scrapes find. None if another worker does the watching.
        self.read_errors = ReadErrors()
        self.findings: Findings | None = fleet
        # With several workers, it is replaced by one that asks them all.
        self.heard_at: Callable[[Endpoint], Awaitable[float]] = _heard_here
        self.on_add: list[Callable[[Endpoint, Origin], None]] = []
        self.on_remove: list[Callable[[Endpoint], None]] = []
        self._config, self._settings, self._fleet = config, settings, fleet
        self.outbox = outbox
        self._monitors: dict[Endpoint, Monitor] = {}
        # Every pool that leads to each server, by URL or by the page that it is for.
        self._pools: dict[Endpoint, dict[str, Origin]] = {}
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
            if origin.tls is not (tls := self._request_tls(endpoint)):
                origin.tls = tls
                origin.close_idle(math.inf)
        if before != after and self.findings:
            for endpoint, monitor in self._monitors.items():
                monitor.stop()
                self._monitors[endpoint] = self._monitor(endpoint, self.findings)

    def set(self, endpoints: Sequence[Endpoint]) -> None:
        """Servers whose name and address are unchanged keep their state."""
        wanted = {endpoint.id: endpoint for endpoint in endpoints}
        for current in list(self._fleet.endpoints.values()):
            if (new := wanted.get(current.id)) and new.url == current.url:
                self._fleet.set_labels(current, wanted.pop(current.id).labels)
            else:
                self._fleet.remove(current)
                self._disconnect(current)
        for new in wanted.values():
            # A source may offer the same object again after it has left.
            self._add(new.anew() if new.resets else new)

    def stop(self) -> None:
        for endpoint in list(self.origins):
            self._disconnect(endpoint)
        for endpoint in list(self._pools):
            self._close(endpoint)

    def hurry(self, endpoint: Endpoint) -> None:
        if monitor := self._monitors.get(endpoint):
            monitor.hurry()

    def relist(self, endpoint: Endpoint) -> None:
        if monitor := self._monitors.get(endpoint):
            monitor.relist()

    def close_idle(self, before: float) -> None:
        for endpoint in [e for e in self._pools if e not in self.origins and not e.in_flight]:
            self._close(endpoint)
        for pools in self._pools.values():
            for origin in pools.values():
                origin.close_idle(before)

    def report(self, endpoint: Endpoint, failure: Failure) -> None:
        """A request's connection failed. If nothing listens there, no health check is needed."""
        if failure is Failure.REFUSED:
            self._fleet.eject(endpoint, failure.value, cache_lost=True)

    def origin(self, url: str, page: Page | None = None) -> Origin:
        tls = self._tls(page or Page()) if url.startswith("https:") else None
        return Origin(url, tls, self._settings.connect_timeout, self.outbox)

    def origin_on_port(self, endpoint: Endpoint, port: int) -> Origin:
        """Another port of the endpoint's host."""
        url, pools = urlsplit(endpoint.url), self._pools[endpoint]
        other = url._replace(netloc=f"{endpoint.host}:{port}").geturl()
        if other not in pools:
            pools[other] = self.origin(other)
        return pools[other]

    def _add(self, endpoint: Endpoint) -> None:
        origin = self.origins[endpoint] = self.origin(endpoint.url)
        origin.tls = self._request_tls(endpoint)
        self._pools[endpoint] = {endpoint.url: origin}
        self._fleet.add(endpoint)
        if self.findings:
            self._monitors[endpoint] = self._monitor(endpoint, self.findings)
        for listener in self.on_add:
            listener(endpoint, origin)

    def _monitor(self, endpoint: Endpoint, findings: Findings) -> Monitor:
        config, settings, scrape = self._config, self._settings, None
        if source := config.metrics_source:
            interval = settings.refresh_metrics_interval or min(
                config.scrape_seconds, settings.metrics_staleness_threshold / 2
            )
            scrape = self._page(endpoint, source, source.path, interval)
        models = config.models_source
        interval = models.interval or 2 * settings.health_interval
        listing = self._page(endpoint, models, models.path, interval)
        origin = self._pools[endpoint][endpoint.url]
        return Monitor(
            endpoint, origin, scrape, listing, findings, settings, self.heard_at, self.read_errors
        )

    def _disconnect(self, endpoint: Endpoint) -> None:
        """It is watched until its last request ends, or a hang would go unnoticed."""
        del self.origins[endpoint]
        if not endpoint.in_flight:
            self._close(endpoint)
        for listener in self.on_remove:
            listener(endpoint)

    def _close(self, endpoint: Endpoint) -> None:
        if monitor := self._monitors.pop(endpoint, None):
            monitor.stop()
        for origin in self._pools.pop(endpoint).values():
            origin.close()

    def _page(self, endpoint: Endpoint, page: Page, path: str, interval: float) -> Scrape:
        url, origin = urlsplit(endpoint.url), self._pools[endpoint][endpoint.url]
        scheme = page.scheme or url.scheme
        base_url = f"{scheme}://{endpoint.host}:{page.port or url.port}{url.path}"
        if "https" in (scheme, url.scheme) or page.port:
            origin = self.origin(base_url, page)
            if replaced := self._pools[endpoint].get(key := type(page).__qualname__):
                replaced.close()
            self._pools[endpoint][key] = origin
        return Scrape(origin, base_url, path.encode(), interval)

    def _request_tls(self, endpoint: Endpoint) -> ssl.SSLContext | None:
        """A pod's address has no scheme, but a port with TLS for metrics has it for all."""
        url, source = urlsplit(endpoint.url), self._config.metrics_source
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
