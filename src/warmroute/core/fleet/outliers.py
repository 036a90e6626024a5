"""Whether a server fails more requests than its peers do, by more than chance.

Only outcomes from the same stretch of time are compared. Requests that fail everywhere then count
against the peers as much as against the server, and so single nobody out.
"""

from collections.abc import Sequence
from math import comb

from warmroute.core.api.records import Endpoint

# Envoy's outlier detection also ejects after five.
FAILURES_TO_EJECT = 5
# The test is repeated at every failure, so one run of it must be fooled very rarely.
MAX_CHANCE = 1e-4
# Below these, retries hide the failures at less cost than losing the server would have.
MIN_FAILED_SHARE, MIN_TIMES_PEERS = 0.1, 2.0
# Bounds the cost of a test in a large fleet.
MAX_PEERS_COMPARED = 16


def stands_out(endpoint: Endpoint, peers: Sequence[Endpoint]) -> str:
    """The evidence in words, or "" if there is not enough."""
    own = endpoint.health.outcomes
    failed_at = [at for at, failed in own if failed]
    if len(failed_at) < FAILURES_TO_EJECT:
        return ""
    # The latest failures show a sudden fault, and all of them a mild one.
    for start in (failed_at[-FAILURES_TO_EJECT], failed_at[0]):
        ours = [failed for at, failed in own if at >= start]
        theirs = [
            failed
            for peer in peers[:MAX_PEERS_COMPARED]
            for at, failed in peer.health.outcomes
            if at >= start
        ]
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
