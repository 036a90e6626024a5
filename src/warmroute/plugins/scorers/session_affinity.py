from collections.abc import Sequence

from warmroute.core import Cycle, Endpoint, Scorer
from warmroute.plugins import sessions


class SessionAffinity(Scorer, sessions.SessionAffinity, type="session-affinity-scorer"):
    """1 for the server that the session is pinned to, 0 for the others."""

    def score(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> list[float]:
        pinned = self.pinned(cycle, endpoints)
        return [float(e is pinned) for e in endpoints]
