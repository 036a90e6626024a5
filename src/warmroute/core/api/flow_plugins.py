"""What flow-control plugins are written against."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from warmroute.core.api.plugin import Plugin
from warmroute.core.api.records import Endpoint
from warmroute.core.api.request import Refusal, Request


class QueuedRequest(NamedTuple):
    """A waiting request. They compare by rank, and then by arrival."""

    rank: float
    number: int
    request: Request
    queued_at: float
    # Called once, with the time, and with a refusal if it may not go on.
    resume: Callable[[float, Refusal | None], None]
    # It was let go before, and then held. It has its old rank and number.
    returning: bool = False
    # For background work: whether a server that it may go to has room for it at the given time.
    fits: Callable[[float], bool] | None = None


@dataclass(slots=True, eq=False, repr=False)
class Flow:
    """One tenant's waiting requests of one priority. It exists only while there are any."""

    priority: int
    tenant: str
    # The servers that they wait for, as in `Request.group`.
    group: str = ""
    # Sorted: the first goes next.
    entries: list[QueuedRequest] = field(default_factory=list)
    size: int = 0


class Detector(Plugin):
    kind = "detector"

    def saturation(self, endpoints: Sequence[Endpoint], now: float) -> float:
        """1 means full. `endpoints` is not empty."""
        raise NotImplementedError


class Ordering(Plugin):
    kind = "ordering"

    def rank(self, request: Request, expires_at: float) -> float:
        """The lowest goes first."""
        raise NotImplementedError


class Fairness(Plugin):
    kind = "fairness"
    # When the band is full, its longest flow loses a request, rather than whoever came last.
    shares_room: ClassVar[bool] = False

    def joined(self, flow: Flow) -> None:
        """The tenant had nothing waiting, and now has."""

    def choose(self, flows: Mapping[str, Flow]) -> Flow:
        """Among one band's flows, by tenant, the one whose first request goes now."""
        raise NotImplementedError


class UsageLimit(Plugin):
    kind = "limit"

    def ceiling(
        self, group: str, priority: int, saturation: float, configured: Iterable[int]
    ) -> float:
        """The saturation from which requests of this priority wait for this group of servers.

        `configured` are the priorities that the config gives a band of their own.
        """
        raise NotImplementedError
