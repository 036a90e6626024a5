"""Gathers endpoints and objectives from flags, files, DNS and Kubernetes."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from warmroute.backends.watched_file import WatchedFile, WatchedFiles
from warmroute.config import Config, ConfigError, endpoints, objectives
from warmroute.config.settings import Settings
from warmroute.core import Endpoint
from warmroute.core.admission.objectives import Objectives, merge

log = logging.getLogger(__name__)

T = TypeVar("T")


class Discovery:
    def __init__(
        self,
        settings: Settings,
        files: WatchedFiles,
        on_endpoints: Callable[[Sequence[Endpoint]], None],
        on_objectives: Callable[[Objectives], None],
    ) -> None:
        """`on_endpoints` is first called when every source has answered."""
        self._settings, self._files = settings, files
        self._on_endpoints, self._on_objectives = on_endpoints, on_objectives
        self._endpoints: dict[str, Sequence[Endpoint] | None] = {}
        # The file's come first.
        self._objectives = {"file": Objectives(), "pool": Objectives()}
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, config: Config, fixed: Sequence[Endpoint]) -> None:
        """Raises ConfigError for a bad file, and ValueError without access to Kubernetes."""
        settings, listed = self._settings, config.discovery
        self._endpoints = dict.fromkeys(["flags", *settings.endpoints_dns])
        if settings.pool and settings.pool.is_watched:
            from warmroute.backends.kubernetes import PoolWatch  # lightkube is optional.

            self._endpoints["pool"] = None
            found = partial(self._found, "pool"), partial(self._found_objectives, "pool")
            self._tasks.append(asyncio.create_task(PoolWatch(settings.pool, *found).run()))
        if path := settings.objectives_file:
            self._follow(path, "objectives", _objectives, partial(self._found_objectives, "file"))
        if path := settings.endpoints_file or (Path(listed.path) if listed else None):
            watch = bool(settings.endpoints_file or (listed and listed.watch_file))
            self._follow(path, "endpoints", _endpoints, partial(self._found, "file"), watch)
        self._tasks += [asyncio.create_task(self._resolve(n)) for n in settings.endpoints_dns]
        self._found("flags", fixed)

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _found(self, source: str, found: Sequence[Endpoint]) -> None:
        self._endpoints[source] = found
        if None not in self._endpoints.values():
            self._on_endpoints([e for each in self._endpoints.values() for e in each or ()])

    def _found_objectives(self, source: str, found: Objectives) -> None:
        self._objectives[source] = found
        self._on_objectives(merge(self._objectives.values()))

    def _follow(
        self,
        path: Path,
        what: str,
        parse: Callable[[str, str], T],
        apply: Callable[[T], None],
        watch: bool = True,
    ) -> None:
        file = WatchedFile(self._files, path, parse)
        apply(file.read())
        if watch:
            watching = file.watch(self._settings.health_interval / 2, what, apply)
            self._tasks.append(asyncio.create_task(watching))

    async def _resolve(self, address: str) -> None:
        """A failed lookup changes nothing: health checks find out who is really gone."""
        name, _, port = address.rpartition(":")
        failing = False
        while True:
            try:
                lookup = asyncio.get_running_loop().getaddrinfo(name, 0, type=socket.SOCK_STREAM)
                answers = await lookup
            except OSError as error:
                if not failing:
                    log.warning("cannot resolve %s; keeping its known servers: %s", name, error)
                failing = True
                self._found(address, self._endpoints[address] or ())
            else:
                # A server with both kinds of address must not count twice.
                family = min(answer[0] for answer in answers)
                hosts = sorted({str(answer[4][0]) for answer in answers if answer[0] == family})
                failing = False
                self._found(address, [endpoints.at(host, int(port)) for host in hosts])
            await asyncio.sleep(2 * self._settings.health_interval)


def _endpoints(text: str, name: str) -> list[Endpoint]:
    found, problems = endpoints.from_text(text, name)
    if problems:
        log.warning("skipping bad endpoints: %s", ConfigError(problems))
    return found


def _objectives(text: str, name: str) -> Objectives:
    found, document = objectives.from_text(text, name)
    for warning in document.warnings:
        log.warning("%s", warning)
    return found
