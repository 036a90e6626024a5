"""Where there is room for a turn whose session is not cached.

Its prompt evicts whoever has been idle for longest. That costs the time to compute their tokens
again, as far as they are likely to come back soon. It gains the use of GPU time that would be
wasted. There is room where the gain is the larger. Both are seconds that the router has learned,
so the rule is the same for fast and slow engines, and for short and long pauses.
"""

from math import inf
from typing import NamedTuple

from warmroute.core.prediction.load import ServerLoad
from warmroute.core.prediction.sessions.cache import Context, Session

# The share of a cache that is left for the growth of the sessions in it. Searched, like the rest.
GROWTH_SHARE = 0.04
# What an idle GPU's time is worth, against time spent computing tokens again.
SPARE_TIME_WORTH = 1.4
# A busy server counts as this idle, or it would never evict a session that may yet come back.
LEAST_SPARE_SHARE = 0.1
# A new neighbour slows a server's sessions for many turns. It counts as this many turns' work.
CROWDING_TURNS = 1.0


class Room(NamedTuple):
    server: ServerLoad
    # Seconds of GPU time that evictions would cost, less what the turn would gain. At 0 or below,
    # there is room. It is infinite if even evicting every idle session would not make enough.
    loss_seconds: float
    # What it would cost to go there, in seconds, to compare one server with another.
    cost_seconds: float


def room_on(server: ServerLoad, session: Session, prompt: int, now: float) -> Room:
    group, cache, capacity = server.group, server.sessions, server.session_capacity
    speeds, traffic = group.timing.speeds, group.sessions
    cache.evict(capacity)
    kept = min(cache.kept(session), prompt)
    needed = prompt + traffic.answers.mean - kept
    excess = cache.tokens + needed - capacity
    harm = freed = 0.0
    for context, tokens in cache.victims(excess + GROWTH_SHARE * capacity, session):
        left = context.shared_tokens + context.tokens - tokens
        harm += _return_chance(server, context, now) * speeds.prefill_seconds(left, tokens)
        freed += tokens
    work = traffic.work_seconds(speeds, prompt)
    gain = SPARE_TIME_WORTH * work * (_spare_share(server) + LEAST_SPARE_SHARE)
    lacking = max(excess - freed - cache.short_tokens, 0.0)
    busy = cache.running_tokens + sum(
        context.tokens * _return_chance(server, context, now)
        for context in cache.idle
        if context.session is not session
    )
    own = speeds.prefill_seconds(kept, prompt - kept) * server.pace.rounded_prefill
    crowding = CROWDING_TURNS * traffic.work_seconds(speeds, busy + prompt) * server.pace.decode
    wait = server.wait(now, now) + speeds.prefill_seconds(prompt, lacking)
    return Room(server, inf if lacking else harm - gain, harm + own + crowding + wait)


def _return_chance(server: ServerLoad, context: Context, now: float) -> float:
    """Within one cycle. A session that is paused has come back, but will not use its cache."""
    session, traffic = context.session, server.group.sessions
    if session is None or session.paused or context.idle_since is None:
        return 0.0
    return traffic.pauses.return_chance(now - context.idle_since, traffic.cycle_seconds)


def _spare_share(server: ServerLoad) -> float:
    """Of the server's time. A step's fixed part is spare, since more sequences would share it."""
    if server.pending:
        return 0.0
    speeds = server.group.timing.speeds
    return speeds.step / (speeds.step + speeds.context_token * server.context)
