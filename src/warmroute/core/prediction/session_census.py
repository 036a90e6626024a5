"""How many sessions the servers' caches hold, for the metrics and the dashboard."""

from collections.abc import Iterable
from math import inf

from warmroute.core.api.plugin import Plugin
from warmroute.core.prediction.load import ServerLoad
from warmroute.core.prediction.speeds import model_groups


def warm_sessions(plugins: Iterable[Plugin], now: float) -> dict[str, int]:
    """By base model, of all routers. Empty if the config does not follow sessions."""
    groups = model_groups(plugins).items()
    return {model: sum(_warm_on(each, now) for each in group.servers) for model, group in groups}


def _warm_on(server: ServerLoad, now: float) -> int:
    """A session that is over stays cached, so an idle one counts only if it is likely to return."""
    cache, pauses = server.sessions, server.group.sessions.pauses
    count = cache.running_turns
    for context in cache.idle:
        if (session := context.session) and session.is_warm and not session.paused:
            chance = pauses.return_chance(now - (context.idle_since or 0.0), inf)
            count += chance >= 0.5 or not pauses.lengths
    # A server that was sent more than it holds keeps the rest in its queue.
    return round(count * min(server.session_capacity / max(cache.tokens, 1), 1))
