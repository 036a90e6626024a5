"""The servers that a closed loop of agents needs."""

import pytest

from tests.core.autoscaling.test_demand import COST, KEY, STARTUP, Site
from warmroute.core.autoscaling.closed_loop import Agents, servers_for
from warmroute.core.autoscaling.demand import Learned
from warmroute.core.autoscaling.sizing import Aim, RequestCost

# As learned from simulated coding agents on llama8b-h100, whose pauses were cut to 10 s.
TURN = RequestCost(0.23, 3.7, 1.33, 0.0064, 0.02, 85_000, 370)
AGENTS = Agents(0, 0, TURN, None, 6.8, 6.8, 72_000, 14_000)
CACHE_TOKENS, AIM = 434_176, Aim(5, 0.05, 0.7)


def test_memory_limits_a_server_to_four_or_five_coding_agents():
    assert 100 / 5 < servers_for(100, AGENTS, AIM, CACHE_TOKENS) < 100 / 4
    assert servers_for(100, AGENTS, AIM, 2 * CACHE_TOKENS) < 100 / 7


def test_with_memory_to_spare_the_target_limits_it():
    loose, tight = (servers_for(100, AGENTS, Aim(5, tpot, 0.7), 0) for tpot in (0.05, 0.02))
    assert tight > 1.5 * loose


def test_agents_never_need_more_than_a_server_each():
    huge = AGENTS._replace(own_tokens=400_000, pause_seconds=0, kept_seconds=0)
    assert servers_for(4.2, huge, Aim(0.001, 0.001, 0.7), CACHE_TOKENS) == 4


def site_of_agents(name="one"):
    site = Site(4, name=name)
    for server in site.fleet.endpoints.values():
        server.metrics.cache_tokens = CACHE_TOKENS
    return site


def run(sites, turns_per_second, running, paused=0, chats_per_second=0, is_trusted=True):
    """Each site has `paused` turns of its own, and they all see the same turns sent."""
    other_cost = COST if chats_per_second else None
    for second in range(1, 6 * STARTUP):
        agents = AGENTS._replace(
            turns_sent=turns_per_second * second, running=running, other_cost=other_cost
        )
        for site in sites:
            arrivals = site.demand._by_name["base"].own
            arrivals.arrived += (turns_per_second + chats_per_second) / len(sites)
            arrivals.ttft_target, arrivals.tpot_target = AIM.ttft, AIM.tpot
            waits = {"base": paused}
            learned = {"base": Learned(COST._replace(step_seconds=0.0064), {}, agents, is_trusted)}
            site.demand.tick(second, paused, learned, waits, waits)
            for peer in sites:
                if peer is not site:
                    peer.demand.hear(site.sharing.name, site.demand.report)
    return sites[0].demand.desired()[KEY]


@pytest.mark.parametrize(
    ("turns_per_second", "running", "paused"),
    [(3, 12, 0), (1, 9, 16), (1, 25, 0)],
    ids=["all warm", "half paused", "collapsed"],
)
def test_32_agents_need_the_same_however_they_fare_now(turns_per_second, running, paused):
    assert run([site_of_agents()], turns_per_second, running, paused) == 7


def test_the_turns_that_other_workers_have_paused_count():
    assert run([site_of_agents("one"), site_of_agents("two")], 1, 9, paused=8) == 7


def test_without_trusted_speeds_it_still_keeps_the_memory_that_they_need():
    assert run([site_of_agents()], 3, 12, is_trusted=False) == 6


def test_short_requests_beside_them_need_servers_of_their_own():
    assert run([site_of_agents()], 3, 12, chats_per_second=33) == 7 + 4
