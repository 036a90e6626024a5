import logging
from dataclasses import replace
from itertools import islice
from random import Random

import pytest

from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.observe.metrics.servers import ServerMetrics
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.world import Clients
from warmroute.workload.generated import shared_prefix


@pytest.mark.parametrize("servers", [2, 4])
def test_a_server_that_turns_ten_times_slower_is_logged_once_and_no_other_is(servers, caplog):
    fleet, config = [SimulatedServer()] * servers, load_text(preset_text("default"))
    simulation = Simulation(config, fleet, Clients(2, 0.05), 1)
    metrics = ServerMetrics(simulation.dispatcher.fleet)
    simulation.dispatcher.ledger.listen(metrics)
    slow, engine = next(iter(simulation.engines.items()))

    def look():
        metrics.tick(simulation.now)
        metrics.log_changes()

    def slow_down():
        assert not caplog.messages
        engine.spec = replace(engine.spec, speed=0.1)

    for second in range(100):
        simulation.later(second, look)
    simulation.later(20, slow_down)
    with caplog.at_level(logging.INFO, "warmroute.observe.metrics.servers"):
        simulation.run(list(islice(shared_prefix(Random(1)), 200 * servers)), 2 * servers)
    assert [message[:17] for message in caplog.messages] == ["server-0 is slow:"]
    assert metrics.speeds[slow] < 0.25
