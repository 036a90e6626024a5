import math
from dataclasses import replace

import pytest

from tests.harness import HEAD
from warmroute.config import load_text
from warmroute.config.loader import preset_names, preset_text
from warmroute.core import Scorer
from warmroute.sim.experiment import Experiment
from warmroute.sim.network import labels
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.workload.catalog import BUILT_IN
from warmroute.workload.item import Item


class Spy(Scorer, type="test-spy-scorer"):
    reads_metrics = True

    def setup(self, wiring):
        self.seen = []

    def score(self, cycle, endpoints):
        (server,) = endpoints
        made = [leg.progress.events for leg in server.legs]
        self.seen.append((server.metrics.running, made, cycle.request.max_output_tokens))
        return [0]


@pytest.mark.parametrize(("stream", "made"), [(True, [2]), (False, [0])])
def test_a_policy_sees_stale_scrapes_and_no_answer_length(stream, made):
    config = load_text(HEAD + "plugins: [{type: test-spy-scorer}]")
    items = [Item(at, [(n, 8)], 100) for n, at in enumerate([0.01, 0.025, 0.051])]
    Simulation(config, [SimulatedServer()], Clients(stream=stream), 0).run(items, 1)
    (spy,) = (plugin for plugin in config.scheduler.plugins if isinstance(plugin, Spy))
    assert spy.seen[1] == (0, made, None)
    assert spy.seen[2][0] == 2


@pytest.mark.parametrize("preset", [name for name in preset_names() if "pd-" not in name])
def test_every_preset_answers_everything_and_releases_it(preset):
    servers = [
        SimulatedServer(EngineSpec(cache_tokens=8000, noise=0.1, speed=s)) for s in (1, 1, 0.5)
    ]
    simulation = Simulation(load_text(preset_text(preset)), servers, Clients(2, 0.05), 0)
    workload = replace(BUILT_IN["lora"], adapters=dict.fromkeys("abcdefghij", 0.1))
    records = simulation.run(workload.items(300, 0), 30)
    # The old decision tree refuses an adapter for which no server has a slot.
    assert sum(r.finished_at is None for r in records) <= (30 if preset == "llm-d-tree" else 0)
    assert not any(endpoint.in_flight for endpoint in simulation.engines)
    assert sum(engine.preemptions for engine in simulation.engines.values()) > 0


def test_servers_die_and_join():
    servers = [SimulatedServer(dies_at=10), SimulatedServer(), SimulatedServer(joins_at=15)]
    simulation = Simulation(load_text(preset_text("round-robin")), servers, Clients(), 0)
    records = simulation.run(BUILT_IN["uniform"].items(300, 0), 12)
    assert next(iter(simulation.engines)).health.faults, "no stream was cut"
    assert all(r.finished_at for r in records)
    assert max(r.finished_at for r in records if r.endpoint == "server-0") <= 10
    assert min(r.arrived_at for r in records if r.endpoint == "server-2") >= 15
    assert max(r.arrived_at for r in records if r.endpoint == "server-0") <= 10


def test_capacity_is_where_attainment_crosses_90_percent():
    experiment = Experiment(
        BUILT_IN["uniform"], [SimulatedServer()] * 2, 1200, 0, most_requests=5000
    )
    config = preset_text("least-in-flight")
    found, _ = experiment.capacity(config, guess=5)
    capacity, experiment = found.rate, replace(experiment, requests=int(found.length))
    assert capacity == pytest.approx(experiment.ceiling(), rel=0.12)
    assert experiment.run(config, capacity * 0.95).attainment > 0.9
    assert experiment.run(config, capacity * 1.05).attainment < 0.9


def test_targets_out_of_reach_give_no_capacity():
    workload = replace(BUILT_IN["uniform"], tpot_target=0.001)
    experiment = Experiment(workload, [SimulatedServer()], 50, 0)
    assert experiment.capacity(preset_text("default"), 1)[0].rate == experiment.ceiling() == 0


@pytest.mark.parametrize("preset", ["default", "pd-decode-first", "pd-prefill-first"])
def test_split_requests_survive_the_death_of_a_prefill_server(preset):
    servers = [
        SimulatedServer(labels=labels(n, 2, 0, 2), dies_at=math.inf if n else 10) for n in range(4)
    ]
    simulation = Simulation(load_text(preset_text(preset)), servers, Clients(2, 0.02), 0)
    records = simulation.run(BUILT_IN["uniform"].items(400, 0), 20)
    assert all(r.finished_at and r.endpoint in ("server-2", "server-3") for r in records)
    assert sum(r.split for r in records) > 50
    assert not any(endpoint.in_flight for endpoint in simulation.engines)


def test_a_transfer_between_racks_takes_longer():
    def ttft(racks):
        servers = [SimulatedServer(labels=labels(n, 1, 0, racks)) for n in range(2)]
        simulation = Simulation(load_text(preset_text("pd-decode-first")), servers, Clients(), 0)
        return simulation.run([Item(0, [(0, 8000)], 2)], 1)[0].ttft

    assert ttft(2) - ttft(1) == pytest.approx(8000 * 131_072 * 8 * (1 / 50e9 - 1 / 400e9))
