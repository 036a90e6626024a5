"""Where a session's turn may go, and whether it must first wait for room.

A turn that finds its cache goes straight to it. Any other takes its place in a line, and goes when
some server has room for it. If its time runs out first, it goes where it does the least harm. The
sessions that it evicts there find their cache gone, and so are paused in their turn.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from warmroute.core import Cycle, Hold, Request
from warmroute.core.admission.session_line import Line, Patience, PausedTurn
from warmroute.core.admission.session_room import Room, room_on
from warmroute.core.api.hold import PAUSED
from warmroute.core.prediction.estimate import Estimator
from warmroute.core.prediction.load import ServerLoad
from warmroute.core.prediction.sessions.cache import WARM_LOSS_SHARE
from warmroute.plugins.default_policy.sessions import Turn

# A session under this share of the usual size, such as a chat or a young sub-agent, never waits.
SMALL_SESSION_SHARE = 0.25
# Turns whose time is running out are spaced so that their prefills take at most this share of the
# servers' time. A line too long for that lets the rest through, since pausing them cannot pay.
FORCED_PREFILL_SHARE = 0.9
# A client also waits in the engine's queue. What that takes beyond this share of the longest pause
# comes off the pause, up to half of it. Queues that long form when a CPU tier keeps a GPU full.
USUAL_QUEUE_SHARE = 0.18
# The first in line looks for room this many times in a cycle, at random, so that two routers seldom
# take the same room. The rest are woken when they get to the front.
LOOKS_A_CYCLE, SHORTEST_LOOK_SECONDS = 24, 0.02
# In a larger fleet, each look is at a random sample of this many servers.
MOST_SERVERS_LOOKED_AT = 16
# Servers within this many turns' work of the best are as good, and the picker chooses among them.
AS_GOOD_TURNS = 0.25


class Pausing:
    def __init__(self) -> None:
        # By pool, and by team. Only servers and the teams file add names.
        self.lines: defaultdict[str, Line] = defaultdict(Line)
        self._patience: defaultdict[str, Patience] = defaultdict(Patience)

    def hosts(
        self, cycle: Cycle, turn: Turn, estimator: Estimator, servers: Sequence[ServerLoad]
    ) -> Sequence[ServerLoad]:
        """Those of `servers` on which its session may live. It sets `cycle.hold` to pause it."""
        session, traffic = turn.session, estimator.group.sessions
        cache = session.context.cache if session.context else None
        home = next((each for each in servers if each.sessions is cache), None)
        is_small = turn.prompt_tokens < SMALL_SESSION_SHARE * traffic.prompts.mean
        if home and cycle.first and _may_be_offloaded(turn, home):
            hosts: Sequence[ServerLoad] = [home]
        elif not traffic.worth_keeping or (_is_warm_fork(turn) and not turn.paused):
            hosts = servers
        elif home and not turn.paused and _is_warm(turn, home) and (session.admitted or is_small):
            hosts = [home]
        else:
            looked_at = _worth_a_look(cycle, estimator, servers, home)
            rooms = [room_on(each, session, turn.prompt_tokens, cycle.now) for each in looked_at]
            if turn.paused or (cycle.first and not is_small):
                rooms = self._take_turns(cycle, turn, rooms, home)
            hosts = _best(rooms)
        if not cycle.hold:
            session.admitted = not is_small
            if self._leave_line(cycle.request, turn):
                self._patience[cycle.request.team].stayed()
        return hosts

    def _take_turns(
        self, cycle: Cycle, turn: Turn, rooms: list[Room], home: ServerLoad | None
    ) -> list[Room]:
        """The rooms among which to choose. If it is paused, they are for the record alone."""
        request, now, group = cycle.request, cycle.now, rooms[0].server.group
        line, traffic = self.lines[request.group], group.sessions
        longest = min(request.max_pause_seconds, self._patience[request.team].seconds(now))
        queued = max(room.server.queued_seconds(now) for room in rooms)
        longest -= min(max(queued - USUAL_QUEUE_SHARE * longest, 0.0), longest / 2)
        paused = turn.paused or PausedTurn((-request.priority, request.arrived_at), 0.0, ())
        paused.deadline, paused.candidates = request.arrived_at + longest, cycle.candidates
        its_turn_on = line.open_to(paused)
        # What is left of its cache goes to waste if it waits, so it may take that room out of turn.
        keeps = home if home and turn.session.context and turn.session.context.tokens else None
        fitting = [room for room in rooms if room.loss_seconds <= 0]
        if found := [r for r in fitting if r.server is keeps or r.server.endpoint in its_turn_on]:
            return found
        prefill = traffic.cold_seconds(group.timing.speeds)
        spacing = prefill / len(group.servers) / FORCED_PREFILL_SHARE
        if now >= paused.deadline or (its_turn_on and line.is_overdue(spacing, now)):
            # Memory that answers are using may not come free before its client gives up.
            can_start = [r for r in rooms if turn.prompt_tokens <= r.server.kv.free_tokens]
            return fitting or can_start or rooms
        look = max(traffic.cycle_seconds / LOOKS_A_CYCLE, SHORTEST_LOOK_SECONDS)
        # The others look now and then too, in case the first is refused and so wakes nobody.
        seconds = (look if its_turn_on else longest / 8) * (0.5 + cycle.rng.random())
        cycle.hold = hold = Hold(min(now + seconds, paused.deadline), PAUSED)
        hold.on_hang_up = partial(self._hung_up, request, turn)
        turn.paused, paused.hold, turn.session.hold = paused, hold, hold
        line.join(paused)
        return rooms

    def _hung_up(self, request: Request, turn: Turn, now: float) -> None:
        if self._leave_line(request, turn):
            self._patience[request.team].hung_up(now - request.arrived_at, now)

    def _leave_line(self, request: Request, turn: Turn) -> bool:
        """Whether it was in the line."""
        if (paused := turn.paused) is None:
            return False
        turn.paused = turn.session.hold = None
        self.lines[request.group].leave(paused)
        return True


def _worth_a_look(
    cycle: Cycle, estimator: Estimator, servers: Sequence[ServerLoad], home: ServerLoad | None
) -> Sequence[ServerLoad]:
    if estimator.adapter:
        servers = [s for s in servers if not estimator.adapter_state(s.endpoint)[1]] or servers
    if len(servers) <= MOST_SERVERS_LOOKED_AT:
        return servers
    sample = cycle.rng.sample(servers, MOST_SERVERS_LOOKED_AT)
    return [*sample, home] if home and home not in sample else sample


def _best(rooms: Sequence[Room]) -> list[ServerLoad]:
    group = rooms[0].server.group
    work = group.sessions.work_seconds(group.timing.speeds, group.sessions.prompts.mean)
    limit = min(room.cost_seconds for room in rooms) + AS_GOOD_TURNS * work
    return [room.server for room in rooms if room.cost_seconds <= limit]


def _is_warm(turn: Turn, home: ServerLoad) -> bool:
    session, cache = turn.session, home.sessions
    cache.evict(home.session_capacity)
    return session.tokens - cache.kept(session) <= WARM_LOSS_SHARE * session.own_tokens


def _may_be_offloaded(turn: Turn, home: ServerLoad) -> bool:
    """It seems to have lost its cache, but a tier that the server does not list may have it."""
    context = turn.session.context
    if context is None or home.endpoint.metrics.host_cache_tokens or _is_warm(turn, home):
        return False
    depth = (home.sessions.tokens_ahead(context) + turn.session.own_tokens) / home.gpu_tokens
    return home.group.sessions.tiers.may_keep(depth)


def _is_warm_fork(turn: Turn) -> bool:
    """A new session that finds most of its prompt in its parent's cache."""
    session = turn.session
    own = turn.prompt_tokens - session.shared_tokens
    new = turn.prompt_tokens - session.inherited_tokens
    return not turn.found_by and new < WARM_LOSS_SHARE * own
