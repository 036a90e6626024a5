"""Health from outcomes, in virtual time. The test plays the servers."""

from collections import Counter
from random import Random

import pytest

from warmroute.config.loader import preset_text
from warmroute.core import Metrics, Refusal
from warmroute.core.api.faults import Fault
from warmroute.core.api.health_state import State
from warmroute.core.fleet.health import TICK_SECONDS
from warmroute.testing import Router, endpoint, request

BROKE = Refusal(502, "backend_failed", "")
POLICIES = ["default", "least-in-flight", "cache-aware", "llm-d"]


def fleet_of(names="abcd", policy="default", retries=2, **fields):
    servers = [endpoint(name, models=["base"], **fields) for name in names]
    router = Router(preset_text(policy), servers)
    router.dispatcher.retries = retries
    return router, servers


def pass_time(router, seconds):
    for _ in range(round(seconds / TICK_SECONDS)):
        router.advance(TICK_SECONDS)
        router.fleet.tick(router.now)


def play(router, status_of, prompt=""):
    """One request to its end. Gives the servers that it met, and the client's status."""
    call = router.send(prompt)
    while not call.refusal:
        router.advance(0.01)
        status = status_of(call.endpoint)
        if call.flight.respond(status, router.now) is not None:
            call.flight.finish(status, router.now)
            return [leg.endpoint.name for leg in call.legs], status
    return [leg.endpoint.name for leg in call.legs], call.refusal.status


def ejections(router):
    return sum(n for (state, _), n in router.fleet.health.changes.items() if state is State.EJECTED)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("status", "share"), [(429, 1), (404, 1), (400, 1), (503, 1), (500, 1), (500, 0.5)]
)
def test_a_bad_server_loses_no_request_and_soon_gets_few(policy, status, share):
    (router, servers), rng = fleet_of(policy=policy), Random(1)
    play(router, lambda _: 200)
    servers[0].health.answers, met = 0, []
    for number in range(400):
        names, got = play(
            router, lambda n: status if n == "a" and rng.random() < share else 200, f"{number}"
        )
        router.fleet.passed_check(servers[0], router.now)
        met += names
        assert got == 200
    assert met.count("a") < 30 and all(server.healthy for server in servers[1:])


@pytest.mark.parametrize("share", [1, 0.5])
def test_without_retries_a_bad_server_is_found_by_its_peers_rates(share):
    (router, servers), rng = fleet_of(retries=0), Random(1)
    lost = sum(
        play(router, lambda name: 500 if name == "a" and rng.random() < share else 200)[1] != 200
        for _ in range(400)
    )
    assert lost < 15 and servers[0].health.state is State.EJECTED
    assert "peers failed 0 of" in servers[0].trouble


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize("status", [400, 500])
@pytest.mark.parametrize("poisoned_share", [1, 0.3])
def test_requests_that_fail_everywhere_eject_nobody(retries, status, poisoned_share):
    (router, _), rng = fleet_of("abcdefgh", retries=retries), Random(2)
    for number in range(500):
        poisoned = number > 100 and rng.random() < poisoned_share
        play(router, lambda _, given=status if poisoned else 200: given)
    assert not ejections(router)


def test_a_full_server_stays_in_service():
    router, servers = fleet_of("ab")
    servers[0].metrics.running = 8
    assert {play(router, lambda name: 503 if name == "a" else 200)[1] for _ in range(100)} == {200}
    assert not ejections(router) and servers[0].health.faults[Fault.BUSY] > 5


def test_the_router_s_own_trouble_counts_against_nobody():
    router, servers = fleet_of()
    for _ in range(50):
        call = router.send()
        if call.endpoint == "a":
            call.flight.fault(Fault.LOCAL, BROKE, router.now)
        call.finish()
    assert servers[0].health.faults[Fault.LOCAL] > 5 and not ejections(router)


def test_overload_is_not_multiplied_by_retries():
    router, _ = fleet_of(running=8)
    legs = sum(len(play(router, lambda _: 503)[0]) for _ in range(1000))
    assert legs < 1250


def test_all_requests_of_a_dead_server_move_at_once():
    router, _ = fleet_of("ab", policy="round-robin")
    calls = [router.send() for _ in range(600)]
    for call in calls:
        if call.endpoint == "a":
            call.flight.fault(Fault.BROKEN, BROKE, router.now)
    assert {call.endpoint for call in calls} == {"b"}


def test_an_old_failure_does_not_ration_the_retries_that_a_server_gets():
    router, _ = fleet_of("ab", policy="round-robin")
    calls = [router.send() for _ in range(100)]
    calls[1].flight.respond(500, router.now)
    router.advance(10)
    for call in calls[::2]:
        assert call.flight.respond(500, router.now) is None and call.endpoint == "b"


def test_at_most_half_are_ejected():
    router, servers = fleet_of("abcdefgh")
    for server in servers * 5:
        router.fleet.health.blame(server, Fault.SERVER_ERROR, True, router.now)
    assert len(router.fleet.healthy) == 4


LAST = {
    "of its model": {"models": ["other"]},
    "of its role": {"models": ["base"], "labels": {"llm-d.ai/role": "prefill"}},
}


@pytest.mark.parametrize("others", LAST.values(), ids=LAST)
def test_the_last_server_stays(others):
    last = endpoint("last", models=["base"], adapters=["x"])
    router = Router([], [last, *(endpoint(name, **others) for name in "abc")])
    for _ in range(20):
        router.fleet.set_labels(last, {"reindex": str(_)})
        router.fleet.health.blame(last, Fault.SERVER_ERROR, True, router.now)
    assert last.healthy


def test_an_ejected_server_is_recalled_when_its_peers_go():
    router, (bad, good) = fleet_of("ab")
    while bad.healthy:
        router.fleet.health.blame(bad, Fault.SERVER_ERROR, True, router.now)
    router.fleet.eject(good, "refused the connection", cache_lost=True)
    assert router.send().endpoint == "a"


def test_a_server_returns_through_trials_one_at_a_time():
    router, (bad, _) = fleet_of("ab", policy="least-in-flight")
    while bad.healthy:
        router.fleet.health.blame(bad, Fault.SERVER_ERROR, True, router.now)
    router.advance(1)
    router.fleet.passed_check(bad, router.now)
    for _ in range(3):
        assert bad.health.state is State.ON_TRIAL
        calls = [router.send() for _ in range(10)]
        assert bad.in_flight == 1
        for call in calls:
            call.finish()
    assert bad.health.state is State.IN_SERVICE


def test_a_retry_keeps_to_the_gateway_s_subset():
    router, _ = fleet_of()
    call = router.send(request(subset=frozenset({"a", "b"})))
    while not call.refusal:
        call.flight.fault(Fault.UNREACHABLE, BROKE, router.now)
    assert sorted(leg.endpoint.name for leg in call.legs) == ["a", "b"]


def warmed_up(**fields):
    router, servers = fleet_of(policy="round-robin", **fields)
    for _ in range(8):
        call = router.send(request(stream=True))
        router.advance(0.05)
        call.first_token().finish()
    return router, servers


def test_clients_that_give_up_on_one_server_get_it_ejected():
    router, servers = warmed_up(retries=0)
    met = Counter()
    for _ in range(100):
        call = router.send(request(stream=True))
        met[call.endpoint] += 1
        if call.endpoint == "a":
            pass_time(router, 2)
            call.flight.cancel(router.now)
        else:
            call.first_token().finish()
    assert met["a"] == 5 == servers[0].health.faults[Fault.ABANDONED] and not servers[0].healthy


def test_a_sleeping_engine_gets_nothing_until_it_wakes():
    router, (sleeper, _) = fleet_of("ab", policy="round-robin")
    router.fleet.observe(sleeper, Metrics(asleep=True), router.now)
    router.fleet.passed_check(sleeper, router.now)
    assert {router.send().endpoint for _ in range(4)} == {"b"}
    router.fleet.observe(sleeper, Metrics(), router.now)
    assert {router.send().endpoint for _ in range(4)} == {"a", "b"}


def test_a_new_server_that_looks_idle_is_not_flooded():
    router, _ = fleet_of("abc", policy="llm-d", waiting=5, kv_usage=0.5)
    for number in range(60):
        call = router.send(f"{number}")
        if number % 2:
            call.finish()
    new = endpoint("new", models=["base"], waiting=0, kv_usage=0).anew()
    router.fleet.add(new)
    router.fleet.observe(new, Metrics(waiting=0, kv_usage=0), router.now)
    router.fleet.passed_check(new, router.now)
    for number in range(90):  # Until the next scrape, it goes on looking idle.
        router.send(f"burst {number}")
    assert 30 <= new.in_flight <= 38
