"""Follows --adapters-dir and --adapters-file, and makes one catalog of the two."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from warmroute.backends.adapter_folder import SETTLING, AdapterFolder, Scan, base_model_at
from warmroute.backends.adapter_snapshots import Snapshots
from warmroute.backends.watched_file import WatchedFile, WatchedFiles
from warmroute.config.adapters import MAX_ADAPTERS, Catalog, Listed, from_text
from warmroute.config.settings import Settings
from warmroute.core.adapters import Entry

log = logging.getLogger(__name__)

# A folder that is unfit in the same way for this many health intervals is no longer being written.
STUCK_INTERVALS = 3


class _AdaptersFile(NamedTuple):
    entries: Sequence[Listed]
    # By path, the base model in the config there.
    trained_on: dict[str, str]

    @property
    def paths(self) -> dict[str, str]:
        return {each.name: each.path for each in self.entries if each.path}


class CatalogWatch:
    def __init__(self, settings: Settings, use: Callable[[Catalog], None]) -> None:
        self._settings, self._use = settings, use
        self._listed = _AdaptersFile((), {})
        self._scan = Scan()
        # The file as it was last read. It is in force once its paths have been looked at.
        self._next_listed = self._listed
        self._relisted = asyncio.Event()
        # When each folder's trouble last changed, and the folders for which that was recently.
        self._troubled_at: dict[str, float] = {}
        self._changing: frozenset[str] = frozenset()
        # Engine-side names, oldest first.
        self._spoiled: list[str] = []
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, files: WatchedFiles) -> None:
        """Gives the first catalog before it returns. Raises ConfigError for a bad file."""
        settings = self._settings
        interval = settings.health_interval / 2
        if path := settings.adapters_file:
            file = WatchedFile(files, path, self._parse)
            self._listed = self._next_listed = file.read()
            self._tasks.append(asyncio.create_task(file.watch(interval, "adapters", self._relist)))
        root = settings.adapters_dir
        has_snapshot = Snapshots(root).has if root else lambda fingerprint: False
        folder = AdapterFolder(root, settings.health_interval, has_snapshot)
        self._take(folder.scan(monotonic(), self._listed.paths))
        self._tasks.append(asyncio.create_task(self._watch(folder, interval)))
        self._publish()

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _watch(self, folder: AdapterFolder, interval: float) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._relisted.wait(), interval)
            self._relisted.clear()
            try:
                listed = self._next_listed
                scan = await asyncio.to_thread(folder.scan, monotonic(), listed.paths)
                if self._take(scan) or listed is not self._listed:
                    self._listed = listed
                    self._publish()
            except Exception:
                log.exception("reading the adapters folder failed")

    def _parse(self, text: str, name: str) -> _AdaptersFile:
        listed = from_text(text, name, has_folder=self._settings.adapters_dir is not None)
        paths = {each.path for each in listed if each.path and not each.base_model}
        return _AdaptersFile(listed, {path: base_model_at(path) for path in paths})

    def _relist(self, listed: _AdaptersFile) -> None:
        self._next_listed = listed
        self._relisted.set()

    def _take(self, scan: Scan) -> bool:
        """Whether it is news."""
        before, now = self._scan, monotonic()
        self._troubled_at = {
            name: self._troubled_at[name] if trouble == before.troubles.get(name) else now
            for name, trouble in scan.troubles.items()
        }
        recent = now - STUCK_INTERVALS * self._settings.health_interval
        changing = frozenset(
            name
            for name, at in self._troubled_at.items()
            if at > recent or scan.troubles[name] == SETTLING
        )
        for name in sorted((self._changing - changing) & scan.troubles.keys()):
            log.warning("the adapter folder %r is not loaded: %s", name, scan.troubles[name])
        for name, found in scan.spoiled:
            self._spoiled.append(Entry(name, found.path, None, found.fingerprint).engine_name)
        del self._spoiled[:-MAX_ADAPTERS]
        if scan.error and scan.error != before.error:
            log.error("%s", scan.error)
        is_news = scan != before or changing != self._changing
        self._scan, self._changing = scan, changing
        return is_news

    def _publish(self) -> None:
        """An entry of the file with a path takes the place of a folder of the same name."""
        scan, entries = self._scan, []
        listed = {each.name: each for each in self._listed.entries}
        troubles = dict(scan.troubles)
        for name, each in listed.items():
            if each.path and name not in scan.paths:  # Only the servers can see it.
                base, trained_on = each.base_model, self._listed.trained_on.get(each.path, "")
                entries.append(
                    Entry(name, each.path, base or None, "", each.min_copies, trained_on)
                )
            elif name not in scan.adapters:
                troubles.setdefault(name, "it has no path, and no folder of its name is served")
        for name, found in scan.adapters.items():
            extra = listed.get(name)
            base, copies = (extra.base_model, extra.min_copies) if extra else ("", 0)
            entries.append(
                Entry(name, found.path, base or None, found.fingerprint, copies, found.base_model)
            )
        # Files that were only out of reach for a while come back as the same version.
        spoiled = frozenset(self._spoiled)
        spoiled -= {entry.engine_name for entry in entries} if spoiled else set()
        spoiled |= {e.engine_name for e in entries if e.fingerprint and e.name in scan.outdated}
        self._use(Catalog(entries, troubles, self._changing.intersection(troubles), spoiled))
