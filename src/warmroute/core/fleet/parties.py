"""Tells failures that follow a team or an adapter from those that follow a server."""

from collections import Counter
from collections.abc import Iterable, Sequence

from warmroute.core.api.health_state import ANYONE, OUTCOMES_KEPT, Ending, Party
from warmroute.core.api.records import Endpoint
from warmroute.core.api.request import MAX_NAME_CHARS, Request

# A suspect has at least this many failures for each one of everybody else's, which lets one stray
# failure pass among the five that eject a server.
MIN_TIMES_AS_MANY = 4
# Past one stray failure, it must also fail this many times as often as they do.
MIN_TIMES_AS_OFTEN = 2


def party_of(request: Request) -> Party:
    return request.team, request.adapter[:MAX_NAME_CHARS]


def common(one: Party, other: Party) -> Party:
    """The narrowest party that includes both."""
    return one[0] if one[0] == other[0] else None, one[1] if one[1] == other[1] else None


def including(party: Party) -> tuple[Party, ...]:
    """The party itself, its whole team, all users of its adapter, and everyone."""
    team, adapter = party
    return party, (team, None), (None, adapter), ANYONE


def includes(group: Party, party: Party) -> bool:
    return group[0] in (None, party[0]) and group[1] in (None, party[1])


def note_failure(endpoint: Endpoint, party: Party, now: float) -> None:
    """One party's failures fill at most half of the record, so that the others' still show."""
    outcomes = endpoint.health.outcomes
    own = [each for each in outcomes if each[1] and each[2] == party]
    if 2 * len(own) >= OUTCOMES_KEPT:
        outcomes.remove(own[0])
    outcomes.append((now, True, party))


def suspects(outcomes: Iterable[Ending]) -> list[Party]:
    """The team and the adapter with the most failures. The base model is no adapter."""
    failing = [party for _, failed, party in outcomes if failed]
    teams = Counter(team for team, _ in failing if team).most_common(1)
    adapters = Counter(adapter for _, adapter in failing if adapter).most_common(1)
    return [*((team, None) for team, _ in teams), *((None, name) for name, _ in adapters)]


def culprits(
    endpoint: Endpoint, peers: Sequence[Endpoint], since: float, certain: bool
) -> list[Party]:
    """The team or adapter that accounts for the server's failures since then, if one does.

    `certain` means that another server has answered the latest request that it failed.
    """
    recent = [each for each in endpoint.health.outcomes if each[0] >= since]
    return [
        suspect
        for suspect in suspects(recent)
        if _fails_alone(suspect, recent)
        and (
            _serves_others(endpoint, suspect, since)
            or _does_no_better_elsewhere(endpoint, peers, suspect, certain)
        )
    ]


def _fails_alone(suspect: Party, outcomes: Sequence[Ending]) -> bool:
    own = [failed for _, failed, party in outcomes if includes(suspect, party)]
    others = [failed for _, failed, party in outcomes if not includes(suspect, party)]
    if sum(own) < MIN_TIMES_AS_MANY * sum(others):
        return False
    return sum(others) <= 1 or sum(own) / len(own) >= MIN_TIMES_AS_OFTEN * sum(others) / len(others)


def _serves_others(endpoint: Endpoint, suspect: Party, since: float) -> bool:
    """Answers can take minutes to end, so one that has begun counts too."""
    served = [party for at, failed, party in endpoint.health.outcomes if at >= since and not failed]
    served += [
        party_of(leg.cycle.request)
        for leg in endpoint.legs
        if leg.first_token_at is not None and leg.first_token_at >= since and not leg.fault
    ]
    return not all(includes(suspect, party) for party in served)


def _does_no_better_elsewhere(
    endpoint: Endpoint, peers: Sequence[Endpoint], suspect: Party, certain: bool
) -> bool:
    """Whether most servers that have had its requests fail them too, or no other has had any.

    If nobody else sends, there is nobody to protect, and the server is judged on what it gets.
    """
    servers = (endpoint, *peers)
    senders = {party for each in servers for _, _, party in each.health.outcomes}
    senders.update(party_of(leg.cycle.request) for leg in endpoint.legs)
    if all(includes(suspect, party) for party in senders - {ANYONE}):
        return False
    by_peer = (
        [failed for _, failed, party in peer.health.outcomes if includes(suspect, party)]
        for peer in peers
    )
    fails_on = [any(failures[-MIN_TIMES_AS_MANY:]) for failures in by_peer if failures]
    return 2 * sum(fails_on) > len(fails_on) if fails_on else not certain
