"""The commands that load and unload adapters, and what the controller knows of one server."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from warmroute.core.adapters.bases import Base, listed_bases, match, repository
from warmroute.core.adapters.catalog import Entry, Version
from warmroute.core.api.health_state import State
from warmroute.core.api.hold import Hold
from warmroute.core.api.records import Endpoint


class Action(StrEnum):
    LOAD = "load"
    UNLOAD = "unload"


class Result(StrEnum):
    # Also for a load of a name that is there already, and an unload of one that is not.
    DONE = "done"
    # The engine tried, and these files do not load.
    BAD_ADAPTER = "bad_adapter"
    # The server does not load adapters at run time, or does not let us.
    UNSUPPORTED = "unsupported"
    # No answer came.
    UNREACHABLE = "unreachable"


@dataclass(slots=True, eq=False)
class Command:
    action: Action
    endpoint: Endpoint
    version: Version = field(repr=False)
    # When it was sent. Until then, when it was decided on.
    at: float
    waiters: list[Hold] = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        """What clients call the adapter."""
        return self.version.entry.name

    @property
    def engine_name(self) -> str:
        return self.version.engine_name

    @property
    def path(self) -> str:
        return self.version.entry.path


@dataclass(slots=True, eq=False)
class Server:
    """It runs one command at a time, because a load stalls the engine's other requests."""

    endpoint: Endpoint
    resets: int
    # The model list that was read last, and from it the served name for each name and root of
    # a base model.
    models: Mapping[str, Mapping[str, Any]] | None = None
    bases: dict[str, str] = field(default_factory=dict)
    listed: list[Base] = field(default_factory=list)
    # The answers of `contradicts`, by the name in the config. Every request asks.
    _contradicts: dict[str, bool] = field(default_factory=dict)
    versions: dict[Version, None] = field(default_factory=dict)
    # When a command or a reply last told us whether a version is there.
    learned_at: dict[Version, float] = field(default_factory=dict)
    running: Command | None = None
    # Loads that are queued or running, oldest first. They go before any unload.
    loads: dict[Version, Command] = field(default_factory=dict)
    unloads: deque[Command] = field(default_factory=deque)
    # It gets no command until then, and `trouble` says why.
    resting_until: float = -math.inf
    trouble: str = ""

    @property
    def answers(self) -> bool:
        """A draining or ejected server still takes commands."""
        return self.endpoint.health.state not in (State.DOWN, State.UNCHECKED, State.REMOVED)

    @property
    def ranks(self) -> Sequence[Endpoint]:
        return self.endpoint.server.endpoints

    @property
    def in_flight(self) -> int:
        return self.endpoint.server.in_flight

    def read_bases(self) -> None:
        self.listed = listed_bases(self.endpoint)
        self.bases = {key: base.served for base in self.listed for key in (base.root, base.name)}
        self._contradicts.clear()

    def serves(self, base_model: str) -> bool:
        return not self.bases or base_model in self.bases

    def contradicts(self, entry: Entry) -> bool:
        """Whether its config names a repository that this server is not known to run.

        The served name does not settle that: two servers may give one name to different models.
        """
        name = entry.trained_on
        if entry.base_model or not name:
            return False
        if name not in self._contradicts:
            runs_it = any(match(name, base) for base in self.listed)
            self._contradicts[name] = bool(repository(name)) and not runs_it
        return self._contradicts[name]

    def gained(self, version: Version, now: float) -> None:
        self.versions[version] = None
        version.found_on(self.endpoint, now)

    def lost(self, version: Version) -> None:
        self.versions.pop(version, None)
        version.copies.pop(self.endpoint, None)
