"""Gives a listed server an endpoint for each data-parallel rank that it has shown."""

from collections.abc import Sequence

from warmroute.core.api.records import Endpoint, Server, servers_of
from warmroute.core.fleet.pools import stages


def with_ranks(server: Server, ranks: Sequence[int]) -> Server:
    """It keeps its name, by which operators and stored responses know it."""
    whole = server.endpoints[0]
    endpoints = [
        Endpoint(f"{server.name}-dp{rank}", whole.url, whole.labels, whole.namespace, rank=rank)
        for rank in ranks
    ]
    return Server(endpoints, server.name)


def ranks_of(server: Server) -> tuple[int | None, ...]:
    """Empty for a server that is one endpoint."""
    endpoints = server.endpoints
    return tuple(endpoint.rank for endpoint in endpoints) if len(endpoints) > 1 else ()


class KnownRanks:
    def __init__(self, has_sidecars: bool) -> None:
        self._has_sidecars = has_sidecars
        # By a server's id and URL.
        self._shown: dict[tuple[str, str], tuple[int, ...]] = {}

    def note(self, server: Server, ranks: tuple[int, ...]) -> bool:
        """Whether that is news."""
        key = server.id, server.url
        before, self._shown[key] = self._shown.get(key), ranks
        return ranks != before and (before is not None or ranks != ranks_of(server))

    def apply(self, listed: Sequence[Endpoint]) -> dict[str, Server]:
        """By id. Servers that are no longer listed are forgotten."""
        servers = servers_of(listed)
        keys = {(server.id, server.url) for server in servers.values()}
        self._shown = {key: ranks for key, ranks in self._shown.items() if key in keys}
        # A sidecar would send the prefill to any rank, or to the number of the decode's.
        if self._has_sidecars and any("decode" not in stages(each) for each in listed):
            return servers
        for server in list(servers.values()):
            ranks = self._shown.get((server.id, server.url))
            is_one_rank = len(server.endpoints) == 1 and server.endpoints[0].rank is not None
            if ranks and not is_one_rank:
                servers[server.id] = with_ranks(server, ranks)
        return servers
