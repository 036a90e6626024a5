from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint, Filter
from warmroute.plugins import sessions


class SessionAffinity(Filter, sessions.SessionAffinity, type="session-affinity-filter"):
    """Keep the server that the session is pinned to; all, if that is not a candidate."""

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        pinned = self.pinned(cycle, endpoints)
        return [pinned] if pinned else endpoints
