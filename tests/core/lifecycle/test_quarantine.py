"""Prompts under which servers fail, in virtual time. The test plays the servers."""

import pytest

from tests.core.fleet.test_health import BROKE, fleet_of, pass_time, play
from warmroute.core.api.faults import Fault
from warmroute.core.lifecycle.quarantine import DYING_SECONDS, QUARANTINE_SECONDS
from warmroute.testing import request

FAULTS = [Fault.BROKEN, Fault.SERVER_ERROR, Fault.ERROR_EVENT]


def send_poison(router, fault=Fault.SERVER_ERROR):
    """Gives the call, and the servers that it reached."""
    call = router.send("poison")
    while not call.refusal:
        router.advance(0.01)
        call.flight.fault(fault, BROKE, router.now)
    return call, {leg.endpoint for leg in call.legs}


def let_die(router, servers):
    for server in servers:
        router.fleet.eject(server, Fault.REFUSED.value, cache_lost=True)


@pytest.mark.parametrize("retries", [0, 2, 5])
@pytest.mark.parametrize("seconds_to_exit", [0, 5])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_prompt_is_stopped_after_two_crashes_however_soon_it_is_sent_again(
    fault, seconds_to_exit, retries
):
    (router, _), crashed = fleet_of("abcdef", "round-robin", retries), set()
    for _ in range(4):
        crashed |= send_poison(router, fault)[1]
        let_die(router, () if seconds_to_exit else crashed)
    pass_time(router, seconds_to_exit)
    let_die(router, crashed)
    assert len(crashed) == 2 and router.send("poison").refusal.status == 422
    assert not router.send("another prompt").refusal
    assert not router.send(request("poison", team="another")).refusal
    router.advance(QUARANTINE_SECONDS)
    assert not router.send("poison").refusal


def test_a_crash_counts_even_if_the_server_s_other_requests_fail_first():
    router, _ = fleet_of(policy="round-robin")
    others = [router.send(f"{number}") for number in range(4)]
    call = router.send("poison")
    while not call.refusal:
        router.advance(0.01)
        for other in others:
            if not other.refusal and other.endpoint == call.endpoint:
                other.flight.fault(Fault.BROKEN, BROKE, router.now)
        call.flight.fault(Fault.BROKEN, BROKE, router.now)
    assert len(call.legs) == 2


@pytest.mark.parametrize("retries", [0, 2], ids=["blamed", "only missed"])
@pytest.mark.parametrize(("failing", "reached"), [("careless", 2), ("", 4)])
def test_one_team_s_failures_do_not_let_a_prompt_crash_more_servers(retries, failing, reached):
    """Without teams, the same failures are the servers' own, so the prompt keeps its retries."""
    router, servers = fleet_of("abcdef", "round-robin", retries)
    for number in range(12):
        play(router, lambda _: 500, request(f"bad {number}", team=failing))
    assert all(server.health.misses_in_a_row for server in servers)
    router.dispatcher.retries = 3
    router.advance(1)
    poison = request("poison", team="other" if failing else "")
    assert len(play(router, lambda _: 500, poison)[0]) == reached


def test_a_lone_server_is_crashed_only_twice():
    router, servers = fleet_of("a")
    for _ in range(2):
        assert send_poison(router)[1]
        let_die(router, servers)
        pass_time(router, 10)
        router.fleet.passed_check(servers[0], router.now)
    assert router.send("poison").refusal.code == "crashes_servers"


def test_a_prompt_that_only_draws_errors_is_not_blamed_for_a_later_restart():
    router, _ = fleet_of()
    _, failed = send_poison(router)
    pass_time(router, DYING_SECONDS + 1)
    let_die(router, failed)
    assert play(router, lambda _: 200, "poison")[1] == 200


def test_a_prompt_that_was_answered_between_two_crashes_caused_neither():
    router, _ = fleet_of(retries=0)
    for _ in range(2):
        let_die(router, send_poison(router)[1])
        assert play(router, lambda _: 200, "poison")[1] == 200
