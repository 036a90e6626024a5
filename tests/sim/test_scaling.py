from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.scaling_fleet import ScalingSimulation, Signal, Thresholds
from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.core.autoscaling.request_costs import trusted_costs
from warmroute.plugins.default_policy.tracker import Tracker
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.workload.catalog import BUILT_IN

# About 1.3 requests a second of `uniform` fill it.
SLOW = replace(EngineSpec(), speed=0.1)


def run(rule, servers, rate, seconds, workload="uniform"):
    fleet = {"servers": servers, "limits": (1, 20), "startup_seconds": 20, "seconds": seconds}
    config, clients = load_text(preset_text("default")), Clients(20, 0.5)
    simulation = ScalingSimulation(config, SLOW, clients, 1, rule, **fleet)
    return simulation, simulation.run(BUILT_IN[workload].items(int(rate * seconds), 1), rate)


def test_a_new_server_is_paid_for_at_once_and_serves_later_with_a_cold_cache():
    simulation, records = run(lambda _: 2, 1, 1, 60, "chat")
    first = next(each for each in records if each.endpoint == "server-1")
    assert first.first_token_at > 15 + 20
    assert first.cached_tokens == 0 < records[5].cached_tokens
    assert simulation.server_seconds == 60 + 45


def test_a_removed_server_is_paid_for_until_it_has_answered():
    simulation, records = run(lambda _: 1, 2, 1, 90)
    last = max(each.finished_at for each in records if each.endpoint == "server-1")
    assert all(each.finished_at for each in records)
    assert last > 15
    assert simulation.server_seconds == pytest.approx(90 + last, abs=1)


@pytest.mark.parametrize("servers", [1, 10])
def test_the_signal_brings_a_fleet_to_its_load_from_either_side(servers):
    simulation, records = run(Signal(), servers, 3, 240)
    assert simulation.size in (3, 4)
    assert sum(each.meets(20, 0.5) for each in records[-200:]) >= 180


def test_speeds_that_the_policy_distrusts_are_not_offered():
    plugins = run(Signal(), 3, 3, 60)[0].dispatcher.scheduler.plugins
    assert list(trusted_costs(plugins)) == ["base"]
    next(each for each in plugins if isinstance(each, Tracker)).groups["base"].check.error = 1.0
    assert not trusted_costs(plugins)


def test_thresholds_shrink_a_fleet_only_after_their_window():
    rule, sizes = Thresholds(window_seconds=60), []
    admission = SimpleNamespace(waiting=4)
    fleet = SimpleNamespace(size=4, engines=[], dispatcher=SimpleNamespace(admission=admission))
    for fleet.now in (0, 30, 60):
        sizes.append(rule(fleet))
        admission.waiting = 1
    assert sizes == [4, 4, 1]


def test_thresholds_can_go_one_server_at_a_time():
    simulation, _ = run(Thresholds(running=0.1, add_every_seconds=30), 1, 1, 60)
    assert [size for _, size in simulation.sizes] == [2, 2, 3, 3]
    simulation, _ = run(Thresholds(window_seconds=0, remove_every_seconds=30), 6, 0.2, 60)
    assert [size for _, size in simulation.sizes] == [5, 5, 4, 4]
