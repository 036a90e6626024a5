"""What the rivals share: finding a turn's session, and holding it while the session is paused."""

from dataclasses import dataclass, field
from operator import attrgetter

from warmroute.core import Endpoint, Hold, Outcome, Picker

# The default of our own --max-pause. Left alone, ThunderAgent holds a turn for 1,800 s, and
# vllm-router for 600 s.
MAX_WAIT_SECONDS = 240.0
# The simulator's text is exactly this dense, so the rivals know each prompt's true length.
BYTES_PER_TOKEN = 4


@dataclass(eq=False)
class Session:
    # Where it runs, or ran last.
    server: Endpoint | None = None
    admitted: bool = False
    tokens: int = 0
    # Held or running.
    open_turns: int = 0
    holds: list[Hold] = field(default_factory=list)
    pause_after_turn: bool = False

    def wake(self):
        for hold in self.holds:
            hold.wake()
        self.holds.clear()


class SessionPicker(Picker):
    """Sends a turn to its session's server, once the subclass has admitted the session."""

    session_class = Session

    def setup(self, wiring):
        self.sessions = {}
        # By session. The benchmark fills it in, in place of the call with which a client should
        # end its session, and which real clients never make.
        self.turns_left = {}

    def arrived(self, session, tokens, servers, now):
        """A turn has come. This gives the session a server, and may admit it."""
        raise NotImplementedError

    def force(self, session, now):
        """Admits a session whose turn has waited as long as any may."""
        raise NotImplementedError

    def finished(self, session, leg):
        """A turn has ended."""

    def released(self, session, now):
        """The session will send nothing more."""

    def pick(self, cycle, endpoints, totals):
        request, now = cycle.request, cycle.now
        if not request.session:
            return [min(endpoints, key=attrgetter("in_flight"))]
        if cycle.first:
            if request.session not in self.sessions:
                self.sessions[request.session] = self.session_class()
            self.sessions[request.session].open_turns += 1
            tokens = request.size // BYTES_PER_TOKEN
            self.arrived(self.sessions[request.session], tokens, endpoints, now)
        session, deadline = self.sessions[request.session], request.arrived_at + MAX_WAIT_SECONDS
        if not session.admitted and now >= deadline:
            self.force(session, now)
        if not session.admitted:
            cycle.hold = Hold(deadline, "paused")
            session.holds.append(cycle.hold)
        return [session.server]

    def on_finish(self, leg):
        if not (name := leg.cycle.request.session):
            return
        self.sessions[name].open_turns -= 1
        self.finished(self.sessions[name], leg)
        if leg.outcome is Outcome.DONE and name in self.turns_left:
            self.turns_left[name] -= 1
            if not self.turns_left[name]:
                self.released(self.sessions.pop(name), leg.finished_at)


class PeriodicPicker(SessionPicker):
    """Also decides every `params.interval_seconds`, at one of the scrapes that come each second."""

    def setup(self, wiring):
        super().setup(wiring)
        self._scraped_at = {}
        self._next_tick_at = self.params.interval_seconds

    def tick(self, now):
        raise NotImplementedError

    def on_metrics(self, endpoint):
        self._scraped_at[endpoint] = now = endpoint.scraped_at
        if now >= self._next_tick_at and min(self._scraped_at.values()) >= self._next_tick_at:
            interval = self.params.interval_seconds
            self._next_tick_at = (now // interval + 1) * interval
            self.tick(now)
