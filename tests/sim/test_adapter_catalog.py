from collections import Counter
from dataclasses import replace

import pytest

from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.sim import faults
from warmroute.sim.adapter_memory import AdapterMemory
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.workload.catalog import BUILT_IN

SPEC = EngineSpec(adapter_slots=1, host_adapters=2, adapter_load_seconds=1, adapter_read_seconds=10)


def test_an_adapter_costs_nothing_in_a_slot_a_copy_in_host_memory_and_a_read_on_disk():
    memory, stalls = AdapterMemory(SPEC), []
    for name in "aabacb":
        stalls.append(memory.use(name, [name]))
        memory.rest(name)
    assert stalls == [11, 0, 11, 1, 11, 11]


def test_a_load_at_run_time_costs_more_when_every_slot_is_at_work():
    memory = AdapterMemory(SPEC)
    assert memory.register("a", []) == 11
    assert memory.use("a", ["a"]) == 0
    assert memory.register("b", ["a"]) == 12


@pytest.mark.parametrize("policy", ["default", "round-robin"])
def test_empty_servers_answer_every_request_though_one_dies_and_returns(policy):
    servers = [SimulatedServer(EngineSpec(host_adapters=8), starts_empty=True)] * 3
    death = faults.parse("death,server=1,from=20,until=25")
    config = load_text(preset_text(policy))
    simulation = Simulation(config, servers, Clients(2.0, 0.05), 1, faults=[death])
    records = simulation.run(BUILT_IN["lora"].items(300, 1), 4)
    assert all(record.finished_at for record in records)
    assert all(simulation.registered.values())
    assert simulation.catalog.controller.counters.loads["done"] >= len({r.adapter for r in records})


def test_popularity_shifts_and_a_conversation_keeps_its_adapter():
    lora = replace(BUILT_IN["lora"], shift_every=500)
    names = [item.adapter for item in lora.items(1500, 1)]
    assert len({Counter(names[at : at + 500]).most_common(1)[0][0] for at in (0, 500, 1000)}) == 3
    chats = replace(BUILT_IN["chat"], adapters=lora.adapters, shift_every=100).items(600, 1)
    assert len({(i.conversation, i.adapter) for i in chats}) == len({i.conversation for i in chats})
