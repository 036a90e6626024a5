"""Shared prefixes on empty caches: at first every request has a long and harmful prefill."""

from functools import cache
from statistics import fmean

from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.world import Clients
from warmroute.workload.catalog import BUILT_IN

PREFIX = BUILT_IN["prefix"]
TARGETS = PREFIX.ttft_target, PREFIX.tpot_target


@cache
def missed_share(policy, **clients):
    config = load_text(preset_text(policy))
    simulation = Simulation(config, [SimulatedServer()] * 8, Clients(*TARGETS, **clients), 1)
    return fmean(not each.meets(*TARGETS) for each in simulation.run(PREFIX.items(1000, 1), 80))


def test_the_default_misses_under_half_as_many_as_cache_aware():
    assert missed_share("default") < missed_share("cache-aware") / 2


def test_clients_that_state_their_answers_lengths_miss_no_more():
    assert missed_share("default", state_lengths=True) <= missed_share("default")
