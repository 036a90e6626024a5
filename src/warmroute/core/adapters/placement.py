"""Where copies should be: which servers the policy is offered, and what to load ahead or unload.

Routers do not confer. They see the same requests and lists, and rank servers by the same hash,
so they come to the same commands, and a command that comes twice does no harm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from xxhash import xxh3_64_intdigest

from warmroute.core.adapters.catalog import Version
from warmroute.core.adapters.servers import Server
from warmroute.core.api.records import Endpoint
from warmroute.core.fleet.pools import role_of

# A copy that is not needed goes after this long without a request, and the last one later.
# Both are guesses: a registered name costs an engine little, and a load stalls it.
SPARE_IDLE_SECONDS, LAST_IDLE_SECONDS = 120.0, 600.0
# An adapter gets another copy ahead of need when it would make up more than this share of each
# of its servers' requests, but never for fewer requests a copy than any engine batches with ease.
SHARE_OF_A_SERVER, MIN_REQUESTS_A_COPY = 0.5, 8.0
# A server without a copy is offered once those with one have this many times its requests, and
# some more. A smaller difference passes sooner than a load pays off.
BUSIER_RATIO, BUSIER_MARGIN = 1.5, 8

# As `Picker.has_dropped`.
HasDropped = Callable[[Endpoint, str], bool]


def by_role(servers: Iterable[Server]) -> Iterable[list[Server]]:
    """A split request needs its adapter on a server of each role."""
    groups: dict[str, list[Server]] = {}
    for server in servers:
        groups.setdefault(role_of(server.endpoint), []).append(server)
    return groups.values()


def offer(
    version: Version, servers: Sequence[Server], may_spread: bool, has_dropped: HasDropped
) -> Sequence[Server]:
    """Those of one role among which the policy should pick."""
    holders = [s for s in servers if version in s.versions]
    if not holders:
        if loading := [s for s in servers if version in s.loads]:
            return loading
        untried = [s for s in servers if s.endpoint not in version.failed_on] or servers
        shortest = min(len(s.loads) for s in untried)
        return [s for s in untried if len(s.loads) == shortest]
    if not may_spread or len(holders) == len(servers):
        return holders
    if loading := [s for s in servers if version in s.loads]:
        return holders + loading
    others = [s for s in servers if version not in s.versions and not s.loads]
    if all(has_dropped(rank, version.engine_name) for s in holders for rank in s.ranks):
        return holders + others  # It is read from disk wherever it goes.
    least = min(s.in_flight / len(s.ranks) for s in holders)
    is_blocked = all(lacks_slot(s, version) for s in holders)
    return holders + [
        s
        for s in others
        if least > BUSIER_RATIO * s.in_flight / len(s.ranks) + BUSIER_MARGIN
        or (is_blocked and _has_slots_to_spare(s))
    ]


def lacks_slot(server: Server, version: Version) -> bool:
    """Whether as many other adapters are at work there as fit in a batch, on every rank."""
    return all(_rank_lacks_slot(rank, version) for rank in server.ranks)


def _rank_lacks_slot(endpoint: Endpoint, version: Version) -> bool:
    slots = endpoint.metrics.max_adapters
    if not 0 < slots <= endpoint.in_flight:
        return False
    at_work = _at_work(endpoint)
    return len(at_work) >= slots and version.engine_name not in at_work[:slots]


def requests_a_copy(servers: Sequence[Server]) -> float:
    mean = sum(s.in_flight for s in servers) / max(len(servers), 1)
    return max(SHARE_OF_A_SERVER * mean, MIN_REQUESTS_A_COPY)


def copies_wanted(version: Version, per_copy: float) -> int:
    """For each role. A trickle of requests wants none: it loads its own when it comes."""
    by_demand = math.ceil(version.demand / per_copy) if version.demand >= 1 else 0
    return max(version.entry.min_copies, by_demand)


def next_home(
    version: Version, servers: Sequence[Server], wanted: int, now: float
) -> Server | None:
    """The server of one role that should load it ahead of need, if any."""
    lacking = [s for s in servers if version not in s.versions and version not in s.loads]
    if len(servers) - len(lacking) >= wanted:
        return None
    able = [s for s in lacking if now >= s.resting_until and version.may_load_on(s.endpoint, now)]
    able = [s for s in able if not s.contradicts(version.entry)]
    return min(
        able, key=lambda s: (s.endpoint in version.failed_on, _rank(version, s)), default=None
    )


def spare_copies(
    version: Version, servers: Sequence[Server], wanted: int, now: float
) -> list[Server]:
    """The servers of one role that should unload it."""
    holders = [s for s in servers if version in s.versions]
    idle = [s for s in holders if now - version.copies[s.endpoint] >= SPARE_IDLE_SECONDS]
    if not idle:
        return []
    if now - max(version.copies.values()) < LAST_IDLE_SECONDS:
        wanted = max(wanted, 1)
    in_use = len(holders) - len(idle)
    return sorted(idle, key=lambda s: _rank(version, s))[max(wanted - in_use, 0) :]


def _has_slots_to_spare(server: Server) -> bool:
    """When all servers are short of slots, a second copy only adds a read from disk to the wait."""
    return any(len(_at_work(rank)) <= rank.metrics.max_adapters / 2 for rank in server.ranks)


def _at_work(endpoint: Endpoint) -> list[str]:
    adapters = (leg.cycle.request.adapter for leg in endpoint.legs)
    return [name for name in dict.fromkeys(adapters) if name]


def _rank(version: Version, server: Server) -> int:
    key = f"{version.entry.name}\0{server.endpoint.server.id}"
    return xxh3_64_intdigest(key.encode("utf-8", "surrogatepass"))
