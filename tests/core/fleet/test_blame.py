"""Whose fault a failure is, when teams and adapters share servers. The test plays the servers."""

from collections import Counter
from random import Random

import pytest

from tests.core.fleet import test_health
from tests.core.fleet.test_health import BROKE, ejections
from warmroute.config.loader import preset_text
from warmroute.core.api.faults import Fault
from warmroute.core.fleet.retry_budget import BUDGET_BURST
from warmroute.core.sync.state_sync import StateSync
from warmroute.testing import Router, endpoint, request


def fleet_of(names="ab", retries=2, holders="a"):
    servers = [endpoint(n, models=["base"], adapters=["sql"] * (n in holders)) for n in names]
    router = Router(preset_text("least-in-flight"), servers)
    router.dispatcher.retries = retries
    return router


def play(router, status_of=lambda _: 200, **fields):
    return test_health.play(router, status_of, request(**fields))


def on_a(status):
    return lambda name: status if name == "a" else 200


@pytest.mark.parametrize(("bad", "good", "begun"), [("bad", "good", False), ("", "", True)])
def test_requests_that_fail_everywhere_spend_nobody_else_s_retries(bad, good, begun):
    router = fleet_of("abc")
    calls = [router.send(request(team=good, stream=True)) for _ in range(90)]
    for _ in range(100):
        play(router, lambda _: 500, team=bad)
    cut = [call.first_token() if begun else call for call in calls if call.endpoint == "a"]
    assert len(cut) > BUDGET_BURST
    assert all(call.flight.resume(Fault.BROKEN, router.now) for call in cut)


@pytest.mark.parametrize("bad", [{"team": "bad"}, {"model": "sql"}], ids=["team", "adapter"])
def test_in_an_overload_a_newcomer_still_gets_its_part_of_the_retries(bad):
    router, good = fleet_of(holders="ab"), {"team": "good" * ("team" in bad)}
    calls = [router.send(request(**good)) for _ in range(BUDGET_BURST)]
    for _ in range(50):
        play(router, lambda _: 503, **bad)
    retried = [call.flight.retry(Fault.BUSY, router.now) for call in calls]
    assert BUDGET_BURST / 2 <= sum(retried) < BUDGET_BURST


# Its requests, the servers with its adapter, and its status on a server given a draw from 0 to 1.
MISBEHAVIOURS = {
    "its adapter is on one server": ({"model": "sql"}, "a", lambda name, draw: 500),
    "its adapter fails on one server": ({"model": "sql"}, "ab", lambda n, _: on_a(500)(n)),
    "half of its requests fail": ({"model": "sql"}, "a", lambda _, draw: 200 + 300 * (draw < 0.5)),
    "it fails at random": ({"model": "sql"}, "ab", lambda _, draw: 200 + 300 * (draw < 0.7)),
    "its requests are malformed": ({"model": "sql"}, "a", lambda name, draw: 400),
}


@pytest.mark.parametrize(
    ("bad", "good", "retries"), [("bad", "good", 2), ("bad", "good", 0), ("", "", 2)]
)
@pytest.mark.parametrize(("fields", "holders", "status"), MISBEHAVIOURS.values(), ids=MISBEHAVIOURS)
def test_failures_that_follow_a_client_move_nobody_else(
    fields, holders, status, bad, good, retries
):
    router, rng, met = fleet_of(retries=retries, holders=holders), Random(1), Counter()
    for _ in range(4):
        play(router, team=good)
    for _ in range(40):
        for _ in range(3):
            play(router, lambda name: status(name, rng.random()), team=bad, **fields)
        pair = [router.send(request(team=good)) for _ in range(2)]
        met.update(call.finish().endpoint for call in pair)
    assert not ejections(router) and met == {"a": 40, "b": 40}


SENDERS = {
    "no teams": [{}],
    "one team": [{"team": "one"}],
    "one adapter": [{"model": "sql"}],
    "two teams": [{"team": "one"}, {"team": "two"}],
    "a busy and a quiet team": [{"team": "busy"}] * 15 + [{"team": "quiet"}],
    "many teams": [{"team": f"team-{number}"} for number in range(30)],
}


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize("senders", SENDERS.values(), ids=SENDERS)
def test_a_server_that_fails_everyone_is_ejected_at_its_fifth_failure(senders, retries):
    router, rng = fleet_of("abcd", retries, holders="abcd"), Random(3)
    for _ in range(30):
        play(router, **rng.choice(senders))
    server = router.fleet.healthy[0]
    for _ in range(300):
        play(router, on_a(500), **rng.choice(senders))
        if not server.healthy:
            break
    assert not server.healthy and server.health.faults[Fault.SERVER_ERROR] == 5


def test_a_team_that_fails_everywhere_does_not_hide_a_server_that_fails_everyone():
    router = fleet_of("abcd", retries=0)
    lost = 0
    for _ in range(160):  # The good team soon passes it by, so a fifth failure is long in coming.
        for _ in range(4):
            play(router, lambda _: 500, team="bad")
        lost += play(router, on_a(500), team="good")[1] != 200
    assert [server.name for server in router.fleet.healthy] == ["b", "c", "d"] and lost <= 5


def test_a_team_s_bad_requests_do_not_keep_a_recovered_server_out():
    router = fleet_of()
    play(router, team="good")
    server = router.fleet.healthy[0]
    while server.healthy:
        play(router, on_a(500), team="good")
    router.advance(1)
    router.fleet.passed_check(server, router.now)
    for _ in range(10):
        play(router, lambda _: 500, team="bad", model="sql")
    assert server.healthy and ejections(router) == 1


def test_a_refused_connection_turns_every_team_away():
    router = fleet_of()
    call, other = sorted((router.send(request(team="one")) for _ in "ab"), key=lambda c: c.endpoint)
    call.flight.fault(Fault.REFUSED, BROKE, router.now)
    assert other.endpoint == router.send(request(team="two")).endpoint == "b"


def test_other_workers_learn_whose_requests_failed():
    routers = fleet_of(), fleet_of()
    teller, listener = (
        StateSync(str(n), r.dispatcher, lambda: None) for n, r in enumerate(routers)
    )
    for _ in range(20):
        for _ in range(3):
            play(routers[0], lambda _: 500, team="bad", model="sql")
        for _ in range(4):
            play(routers[0], team="good")
        listener.receive(teller.take(), routers[0].now)
    heard = {party for _, _, party in routers[1].fleet.healthy[0].health.outcomes}
    assert heard == {("bad", "sql"), ("good", "")} and not ejections(routers[1])
