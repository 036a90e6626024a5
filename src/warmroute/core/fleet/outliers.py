"""Whether a server fails more requests than its peers do, by more than chance.

Only outcomes from the same stretch of time are compared. Requests that fail everywhere then count
against the peers as much as against the server, and so single nobody out. Nor do those of a
team or adapter that is at fault itself (`parties.py`).
"""

from collections.abc import Sequence
from math import comb

from warmroute.core.api.health_state import Party
from warmroute.core.api.records import Endpoint
from warmroute.core.fleet import parties

# Envoy's outlier detection also ejects after five.
FAILURES_TO_EJECT = 5
# The test is repeated at every failure, so one run of it must be fooled very rarely.
MAX_CHANCE = 1e-4
# Below these, retries hide the failures at less cost than losing the server would have.
MIN_FAILED_SHARE, MIN_TIMES_PEERS = 0.1, 2.0
# Bounds the cost of a test in a large fleet.
MAX_PEERS_COMPARED = 16


def is_excused(endpoint: Endpoint, peers: Sequence[Endpoint], party: Party, certain: bool) -> bool:
    """Whether its latest failures follow this party, to which the last of them belongs."""
    health_state = endpoint.health
    failed_at = [at for at, failed, _ in health_state.outcomes if failed][-FAILURES_TO_EJECT:]
    # One failure is enough to eject a server that has just returned, so all since then speaks.
    is_back = health_state.trials_left or health_state.answers < health_state.probation_until
    since = health_state.since if is_back else failed_at[0]
    found = parties.culprits(endpoint, peers[:MAX_PEERS_COMPARED], since, certain)
    return any(parties.includes(culprit, party) for culprit in found)


def had_failed(endpoint: Endpoint, peers: Sequence[Endpoint], before: float) -> bool:
    """Whether it had failed a request by then, other than those that follow one team."""
    failures = [
        (at, team) for at, failed, (team, _) in endpoint.health.outcomes if failed and at < before
    ]
    if not failures:
        return False
    found = parties.culprits(endpoint, peers[:MAX_PEERS_COMPARED], failures[0][0], certain=False)
    at_fault = {team for team, _ in found if team}
    return any(team not in at_fault for _, team in failures)


def stands_out(endpoint: Endpoint, peers: Sequence[Endpoint], certain: bool) -> str:
    """The evidence in words, or "" if there is not enough."""
    own, peers = endpoint.health.outcomes, peers[:MAX_PEERS_COMPARED]
    failed_at = [at for at, failed, _ in own if failed]
    if len(failed_at) < FAILURES_TO_EJECT:
        return ""
    for since in (failed_at[-FAILURES_TO_EJECT], failed_at[0]):
        if culprits := parties.culprits(endpoint, peers, since, certain):
            return _compare(endpoint, peers, culprits)
    # A party that fails everywhere would also hide that one server fails the others too.
    views = [[], *([suspect] for suspect in parties.suspects(own))]
    return next(filter(None, (_compare(endpoint, peers, left_out) for left_out in views)), "")


def _compare(endpoint: Endpoint, peers: Sequence[Endpoint], left_out: Sequence[Party]) -> str:
    def counted(server: Endpoint) -> list[tuple[float, bool]]:
        outcomes = server.health.outcomes
        return [
            (at, failed)
            for at, failed, party in outcomes
            if not (left_out and any(parties.includes(group, party) for group in left_out))
        ]

    own = counted(endpoint)
    failed_at = [at for at, failed in own if failed]
    if len(failed_at) < FAILURES_TO_EJECT:
        return ""
    others = [outcome for peer in peers for outcome in counted(peer)]
    # The latest failures show a sudden fault, and all of them a mild one.
    for start in (failed_at[-FAILURES_TO_EJECT], failed_at[0]):
        ours = [failed for at, failed in own if at >= start]
        theirs = [failed for at, failed in others if at >= start]
        if theirs and _is_worse(sum(ours), len(ours), sum(theirs), len(theirs)):
            return (
                f"it failed {sum(ours)} of {len(ours)} requests"
                f" while its peers failed {sum(theirs)} of {len(theirs)}"
            )
    return ""


def _is_worse(failed: int, total: int, peers_failed: int, peers_total: int) -> bool:
    if failed / total < max(MIN_FAILED_SHARE, MIN_TIMES_PEERS * peers_failed / peers_total):
        return False
    # Fisher's exact test: the chance of so many, were the failures dealt out at random.
    all_failed = failed + peers_failed
    ways = sum(
        comb(total, count) * comb(peers_total, all_failed - count)
        for count in range(failed, min(total, all_failed) + 1)
    )
    return ways / comb(total + peers_total, all_failed) < MAX_CHANCE
