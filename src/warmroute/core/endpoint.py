"""One model server, and what is known about it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warmroute.core.ledger import Leg

NOT_CHECKED = "not checked yet"


@dataclass(slots=True)
class Metrics:
    """One scrape. None means not reported, which is not the same as 0."""

    waiting: float | None = None
    running: float | None = None
    kv_usage: float | None = None
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()
    # Adapters that fit in one batch; 0 when the server reports none.
    max_adapters: int = 0
    block_tokens: int = 0
    cache_tokens: int = 0
    engine: str = ""
    # A new start time, or a counter that fell, gives a restart away.
    started_at: float | None = None
    work_done: float | None = None

    def without_load(self) -> Metrics:
        """What stays true when a scrape has grown old: sizes do, load does not."""
        return Metrics(
            max_adapters=self.max_adapters,
            block_tokens=self.block_tokens,
            cache_tokens=self.cache_tokens,
            engine=self.engine,
            started_at=self.started_at,
            work_done=self.work_done,
        )


@dataclass(slots=True, eq=False)
class Endpoint:
    """Compared by identity: a server that leaves and rejoins under one name is a new endpoint."""

    name: str
    url: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    namespace: str = "default"
    healthy: bool = False
    ready_at: float = 0.0
    # Why it is out of service.
    trouble: str = NOT_CHECKED
    metrics: Metrics = field(default_factory=Metrics)
    scraped_at: float | None = None
    # When the next scrape should have come. Idle servers are scraped less often.
    scrape_due_at: float = math.inf
    # Entries of its /v1/models by name; None until that has been read.
    models: Mapping[str, Mapping[str, Any]] | None = None
    # The ledger's open legs, oldest first, and how many they are.
    legs: dict[Leg, None] = field(default_factory=dict, repr=False)
    in_flight: int = 0
    # For plugins, keyed by plugin. Emptied when the server leaves or restarts.
    state: dict[object, Any] = field(default_factory=dict, repr=False)
    resets: int = 0
    failures_in_a_row: int = 0
    ejections_in_a_row: int = 0
    banned_until: float = 0.0

    def anew(self) -> Endpoint:
        """The same server, with nothing known about it."""
        return Endpoint(self.name, self.url, self.labels, self.namespace)

    @property
    def id(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def host(self) -> str:
        """Ready to take a port, so an IPv6 address keeps its brackets."""
        return self.address.rpartition(":")[0]

    @property
    def address(self) -> str:
        """host:port"""
        return self.url.partition("://")[2].partition("/")[0]
