from collections import Counter
from typing import Literal

from benchmarks.agents.rivals.base import SessionPicker
from warmroute.core import Parameters


class SessionPin(SessionPicker, type="session-pin"):
    """A session stays on the server that was least loaded when it began. Nothing waits."""

    class Params(Parameters):
        load: Literal["sessions", "tokens", "requests"] = "sessions"

    def arrived(self, session, tokens, servers, now):
        session.tokens = tokens
        if not session.admitted:
            session.server, session.admitted = min(servers, key=self._loads(servers).get), True

    def _loads(self, servers):
        if self.params.load == "requests":
            return {server: server.in_flight for server in servers}
        loads = Counter(dict.fromkeys(servers, 0))
        for session in self.sessions.values():
            loads[session.server] += session.tokens if self.params.load == "tokens" else 1
        return loads
