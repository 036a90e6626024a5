"""Simulated servers with several data-parallel ranks."""

from dataclasses import replace

import pytest

from warmroute.cli.options import agent_inputs, scenario
from warmroute.config.loader import preset_text
from warmroute.sim.agent_experiment import AgentExperiment
from warmroute.sim.experiment import Experiment
from warmroute.sim.faults import InjectedFault, Kind
from warmroute.sim.simulation import SimulatedServer
from warmroute.workload.catalog import Workload

DEFAULT = preset_text("default")


def test_two_servers_of_four_ranks_serve_agents_as_well_as_eight_servers():
    agents = agent_inputs.fitted("agents", agent_inputs.load(agent_inputs.BUILT_IN), 100_000, 5.0)
    apart, ranked = (
        AgentExperiment(Workload("w"), servers, 50, 1, agents=agents, seconds=120).run(DEFAULT, 48)
        for servers in ([SimulatedServer()] * 8, [SimulatedServer(ranks=4)] * 2)
    )
    print(f"{ranked.throughput / apart.throughput:.3f} times, over {apart.turns} turns")
    assert apart.turns > 200
    assert ranked.throughput == pytest.approx(apart.throughput, rel=0.03)


def test_the_ranks_of_a_server_die_together_and_share_its_adapters():
    workload = replace(scenario.load_workload("chat"), adapters={"sql": 1.0})
    servers = [SimulatedServer(ranks=2, starts_empty=True)] * 2
    death = InjectedFault(Kind.DEATH, server=0, starts_at=0.5)
    _, records = Experiment(workload, servers, 120, 1, faults=[death]).record(DEFAULT, 30)
    assert all(record.finished_at for record in records)
    assert {record.endpoint for record in records[-50:]} == {"server-1-dp0", "server-1-dp1"}
