"""How many sessions the servers' caches hold, for the metrics and the dashboard."""

from collections.abc import Iterable
from math import inf

from warmroute.core.api.plugin import Plugin
from warmroute.core.prediction.load import ModelGroup
from warmroute.core.prediction.speeds import model_groups


def warm_sessions(plugins: Iterable[Plugin], now: float) -> dict[str, int]:
    """By base model, of all routers. Empty if the config does not follow sessions."""
    return {model: _warm(group, now) for model, group in model_groups(plugins).items()}


def _warm(group: ModelGroup, now: float) -> int:
    """A session that is over stays cached, so an idle one counts only if it is likely to return."""
    pauses, count = group.sessions.pauses, 0
    for server in group.servers:
        count += server.sessions.running_turns
        for context in server.sessions.idle:
            if (session := context.session) and session.is_warm and not session.paused:
                chance = pauses.return_chance(now - (context.idle_since or 0.0), inf)
                count += chance >= 0.5 or not pauses.lengths
    return count
