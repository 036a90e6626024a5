"""The adapters that the user has listed, and the versions that each of them goes through."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from warmroute.core.api.records import Endpoint
from warmroute.core.fleet.models import versioned_name

# A folder that is still being mended is tried soon, and one that stays broken costs little.
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 1.0, 60.0
# An old version stays this long after its last use, for peers that read the catalog later.
LINGER_SECONDS = 6.0
# A version that our catalog never had may be a newer one, which a peer is about to move to.
ADOPTED_LINGER_SECONDS = 60.0
# Retired adapters are remembered so that the user can look them up. Only a bound on memory.
MAX_RETIRED = 4096


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    # As the servers see it.
    path: str
    # A served name, or the `root` that servers list for it. None leaves it to `trained_on`.
    base_model: str | None = None
    # Any text that changes when the weights do, and that every router works out alike.
    fingerprint: str = ""
    min_copies: int = 0
    # The base model in the adapter's own config, which may not be what any server calls it.
    trained_on: str = ""

    @property
    def engine_name(self) -> str:
        """The path is part of it, because an engine keeps reading a name from its first path."""
        return versioned_name(self.name, f"{self.fingerprint}\0{self.path}")


class Backoff(NamedTuple):
    seconds: float
    until: float


@dataclass(slots=True, eq=False)
class Version:
    """One set of weights, under an engine-side name of its own."""

    entry: Entry
    engine_name: str
    # The servers that have it, each with the time at which it was last used there.
    copies: dict[Endpoint, float] = field(default_factory=dict)
    # The servers on which a load of ours is queued or under way.
    loading: dict[Endpoint, None] = field(default_factory=dict)
    # It has loaded somewhere.
    proven: bool = False
    # A later version has taken its path, so a load would give the wrong weights.
    overwritten: bool = False
    # It is known only from a server's list.
    adopted: bool = False
    # This router's requests that are bound to it, whether they wait or run.
    open_requests: int = 0
    # Every router's requests on servers: at the last tick, and smoothed.
    in_flight: int = 0
    demand: float = 0.0
    # When it was last used, or stopped being the version for new requests.
    needed_at: float = -math.inf
    # The servers that failed to load it. The cause may be a server's own mount or settings, so
    # none of them holds back another.
    failed_on: dict[Endpoint, Backoff] = field(default_factory=dict)
    error: str = ""

    @property
    def is_loadable(self) -> bool:
        """Whether its path is known to hold its weights."""
        return not (self.overwritten or self.adopted)

    def failed(self, endpoint: Endpoint, error: str, now: float) -> None:
        last = self.failed_on.get(endpoint)
        seconds = min(2 * last.seconds, MAX_BACKOFF_SECONDS) if last else FIRST_BACKOFF_SECONDS
        self.failed_on[endpoint], self.error = Backoff(seconds, now + seconds), error

    def found_on(self, endpoint: Endpoint, now: float) -> None:
        self.copies.setdefault(endpoint, now)
        self.failed_on.pop(endpoint, None)
        self.proven = True
        if not self.failed_on:
            self.error = ""

    def is_done_with(self, now: float) -> bool:
        """For a version that new requests no longer get."""
        linger = ADOPTED_LINGER_SECONDS if self.adopted else LINGER_SECONDS
        return not self.open_requests and now - self.needed_at >= linger

    def may_load_on(self, endpoint: Endpoint, now: float) -> bool:
        backoff = self.failed_on.get(endpoint)
        return self.is_loadable and (backoff is None or now >= backoff.until)


@dataclass(slots=True, eq=False)
class Adapter:
    name: str
    # What the catalog names now, and what new requests get. Both are None once it is retired.
    latest: Version | None = None
    serving: Version | None = None
    # By engine name, those two and the earlier ones that are still remembered.
    versions: dict[str, Version] = field(default_factory=dict)
    requests: int = 0

    def is_current(self, version: Version) -> bool:
        return version is self.latest or version is self.serving

    @property
    def is_updating(self) -> bool:
        """The latest version has yet to load, so some router may still serve any earlier one."""
        return self.latest is not None and not self.latest.proven

    def promote(self, now: float) -> None:
        """Moves new requests to the latest version if it has loaded, or if nothing else can."""
        old, new = self.serving, self.latest
        if new and not new.copies:
            if old and old is not new and (old.copies or (old.proven and old.is_loadable)):
                return
            if self.is_updating:  # A peer, or this router before a restart, has served these.
                new = next((v for v in reversed(self.versions.values()) if v.copies), new)
        if old and old is not new:
            old.needed_at = now
        self.serving = new


class Catalog:
    def __init__(self) -> None:
        self.adapters: dict[str, Adapter] = {}
        # By engine name.
        self.versions: dict[str, Version] = {}

    def replace(self, entries: Iterable[Entry], now: float) -> None:
        wanted = {entry.name: entry for entry in entries}
        for name in wanted:
            if name not in self.adapters:
                self.adapters[name] = Adapter(name)
        for adapter in self.adapters.values():
            entry, before = wanted.get(adapter.name), adapter.latest
            if entry == (before.entry if before else None):
                continue
            if before:
                before.needed_at = now
            adapter.latest = self._make_latest(adapter, entry) if entry else None
            adapter.promote(now)

    def adopt(self, entry: Entry, engine_name: str, now: float) -> Version:
        """For a version that only a server's list tells of: an earlier run's, or a peer's."""
        version = Version(entry, engine_name, adopted=True, needed_at=now)
        self.adapters[entry.name].versions[engine_name] = self.versions[engine_name] = version
        return version

    def forget(self, adapter: Adapter, version: Version) -> None:
        del adapter.versions[version.engine_name], self.versions[version.engine_name]
        if not adapter.versions:
            del self.adapters[adapter.name]

    def _make_latest(self, adapter: Adapter, entry: Entry) -> Version:
        name = entry.engine_name
        version = adapter.versions.get(name) or Version(entry, name)
        for other in adapter.versions.values():
            other.overwritten |= other.entry.path == entry.path
        version.entry, version.overwritten, version.adopted = entry, False, False
        adapter.versions[name] = self.versions[name] = version
        return version
