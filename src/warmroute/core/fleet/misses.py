"""Who passes a server by after it has failed a request: those whose requests it fails.

A miss counts for its own party. Two in a row from different parties also count for what those have
in common, which may be everyone. Any answer wipes the slate.
"""

from warmroute.core.api.health_state import HealthState, Party, Streak
from warmroute.core.fleet.parties import common, including

# A turn is one request for each of its peers. Eight leave it under 5% of a fleet of four.
MAX_TURNS_SKIPPED = 8
# A server that has been left alone since its last failure may well have recovered.
FAILING_SECONDS = 2.0
# For each server. Clients can make up adapters' names.
MAX_STREAKS = 256


def note(health_state: HealthState, party: Party, peers: int, now: float, after: int) -> None:
    """The first `after` misses of a streak make nobody pass the server by."""
    streaks, before = health_state.streaks, health_state.last_missed
    health_state.last_missed = party
    for group in {party, common(party, before) if streaks else party}:
        streak = streaks[group] = streaks.pop(group, Streak(began_at=now))
        streak.misses, streak.missed_at = streak.misses + 1, now
        if (misses := streak.misses - after) > 0:
            turns = min(2 ** min(misses - 1, MAX_TURNS_SKIPPED), MAX_TURNS_SKIPPED)
            streak.turns_to_skip = turns * peers
    while len(streaks) > MAX_STREAKS:
        del streaks[next(iter(streaks))]


def skips_turn(health_state: HealthState, party: Party) -> bool:
    """Whether this request passes the server by. That uses up a turn."""
    due = [streak for streak in _streaks(health_state, party) if streak.turns_to_skip]
    for streak in due:
        streak.turns_to_skip -= 1
    return bool(due)


def is_passed_by(health_state: HealthState) -> bool:
    return any(streak.turns_to_skip for streak in health_state.streaks.values())


def is_failing(health_state: HealthState, party: Party, now: float) -> bool:
    return any(now - each.missed_at < FAILING_SECONDS for each in _streaks(health_state, party))


def had_missed(health_state: HealthState, team: str, before: float) -> bool:
    """Whether a streak had begun by then, other than one of another team alone."""
    streaks = health_state.streaks.items()
    return any(whose in (None, team) and each.began_at < before for (whose, _), each in streaks)


def _streaks(health_state: HealthState, party: Party) -> list[Streak]:
    streaks = health_state.streaks
    return [streaks[group] for group in including(party) if group in streaks] if streaks else []
