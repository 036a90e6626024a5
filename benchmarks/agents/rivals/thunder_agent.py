"""The rule of ThunderAgent-org/ThunderAgent, after its scheduler/router.py and backend/state.py.

It differs in one point, in its own favour. Its source means to stop marking running sessions for
a pause once enough are marked, but in fact marks them all. This stops.
"""

from dataclasses import dataclass

from benchmarks.agents.rivals.base import PeriodicPicker, Session
from warmroute.core import Parameters

# Room for each session's answer.
BUFFER_TOKENS = 100


@dataclass(eq=False)
class Program(Session):
    turns: int = 0
    idle_since: float = 0.0

    @property
    def needed_tokens(self):
        return self.tokens + BUFFER_TOKENS


class ThunderAgent(PeriodicPicker, type="thunder-agent"):
    """Keeps each server's sessions within its KV cache, by pausing the smallest."""

    class Params(Parameters):
        interval_seconds: float = 5.0
        # How much an idle session's tokens count.
        acting_token_weight: float = 1.0
        # For resuming only, an idle session's tokens halve every second.
        acting_token_decay: bool = False

    session_class = Program

    def setup(self, wiring):
        super().setup(wiring)
        self._admitted = {}
        self._paused = {}

    def arrived(self, session, tokens, servers, now):
        session.tokens = tokens
        session.turns += 1
        if session.turns > 1:
            return
        self._admitted = self._admitted or {server: {} for server in servers}
        session.server = max(servers, key=self._free_tokens)
        if self._paused or self._free_tokens(session.server) < session.needed_tokens:
            self._paused[session] = None
        else:
            self._resume(session, session.server)

    def force(self, session, now):
        if session.turns == 1:
            session.server = min(self._admitted, key=lambda server: len(self._admitted[server]))
        self._resume(session, session.server)

    def finished(self, session, leg):
        session.tokens += leg.output_tokens
        session.idle_since = leg.finished_at
        if session.pause_after_turn and not session.open_turns:
            self._pause(session)

    def released(self, session, now):
        self._paused.pop(session, None)
        self._admitted[session.server].pop(session, None)

    def tick(self, now):
        if self._paused:
            self._resume_those_that_fit(now)
        for server in self._admitted:
            self._pause_until_all_fit(server)

    def _resume_those_that_fit(self, now):
        decayed_at = now if self.params.acting_token_decay else None
        free = {server: self._free_tokens(server, decayed_at) for server in self._admitted}
        left = sum(tokens for tokens in free.values() if tokens > BUFFER_TOKENS)
        chosen = []
        for session in sorted(self._paused, key=_resume_order):
            if session.needed_tokens <= left:
                chosen.append(session)
                left -= session.needed_tokens
        for session in sorted(chosen, key=lambda session: -session.tokens):
            server = max(free, key=free.get)
            if session.needed_tokens <= free[server]:
                free[server] -= session.needed_tokens
                self._resume(session, server)

    def _pause_until_all_fit(self, server):
        sessions = self._admitted[server]
        for session in sorted(sessions, key=lambda s: (s.open_turns > 0, s.tokens)):
            leaving = sum(s.tokens for s in sessions if s.pause_after_turn)
            if self._free_tokens(server) + (leaving if session.open_turns else 0) >= 0:
                return
            if session.open_turns:
                session.pause_after_turn = True
            else:
                self._pause(session)

    def _free_tokens(self, server, decayed_at=None):
        free = server.metrics.cache_tokens
        for session in self._admitted[server]:
            if session.open_turns:
                weight = 1.0
            elif decayed_at is None:
                weight = self.params.acting_token_weight
            else:
                weight = 0.5 ** (decayed_at - session.idle_since)
            free -= weight * session.tokens + BUFFER_TOKENS
        return free

    def _pause(self, session):
        del self._admitted[session.server][session]
        self._paused[session] = None
        session.admitted = session.pause_after_turn = False

    def _resume(self, session, server):
        self._paused.pop(session, None)
        self._admitted[server][session] = None
        session.server, session.admitted = server, True
        session.wake()


def _resume_order(session):
    """Waiting turns, then new sessions, then idle ones. In each group, the smallest first."""
    group = 1 if session.turns == 1 else 0 if session.open_turns else 2
    return group, session.tokens
