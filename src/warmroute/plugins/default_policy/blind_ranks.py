"""Keeps a session on one server when its route lets the server choose the rank.

Nothing is known of such a turn's cache. But the fewer ranks a session visits, the more of it each
has seen before.
"""

from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from warmroute.core import Cycle
from warmroute.core.api.records import Server
from warmroute.core.prediction.load import ServerLoad

# A session goes to its next choice while its server's ranks have more requests than this times the
# mean, and some more. The factor is the usual one for consistent hashing with bounded loads.
LOAD_FACTOR, LOAD_SLACK = 1.25, 2


def hosts(cycle: Cycle, ranks: Sequence[ServerLoad]) -> Sequence[ServerLoad]:
    """By a hash of the session's name, so that all routers agree without conferring."""
    request, endpoints = cycle.request, [each.endpoint for each in ranks]
    is_named = request.session and not request.session_is_provisional
    if not (is_named and endpoints and cycle.blind_ranks.issuperset(endpoints)):
        return ranks
    servers = dict.fromkeys(endpoint.server for endpoint in endpoints)

    def load(server: Server) -> float:
        return server.in_flight / len(server.endpoints)

    most = LOAD_FACTOR * sum(map(load, servers)) / len(servers) + LOAD_SLACK
    seed = xxh3_64_intdigest(request.session.encode())
    home = min(servers, key=lambda s: (load(s) > most, xxh3_64_intdigest(s.id.encode(), seed)))
    return [each for each in ranks if each.endpoint.server is home]
