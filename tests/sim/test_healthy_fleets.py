"""Fleets that are slow in every way that a sound engine can be. `make soak` runs many more."""

import logging
import sys
from dataclasses import replace
from functools import partial
from random import Random

import pytest

from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.core.adapters import Entry
from warmroute.sim import profiles
from warmroute.sim.call import Call
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.workload.item import Item

REQUESTS = 150
ADAPTERS = [f"adapter-{number}" for number in range(6)]


class Among:
    """The simulation as one kind of client sees it, so that kinds can mix in a run."""

    def __init__(self, simulation, clients):
        self._simulation, self.clients = simulation, clients

    def __getattr__(self, name):
        return getattr(self._simulation, name)


def random_fleet(rng):
    has_catalog = rng.random() < 0.3
    spec = replace(
        profiles.load(rng.choice(profiles.names())),
        late_gauges=rng.random() < 0.8,
        latency_seconds=rng.choice([0, 0.02, 0.2]),
        noise=0.05,
        # A large interval makes quiet streams: a first token, and then nothing for minutes.
        stream_interval=rng.choice([1, 1, 1, 10_000]),
        max_sequences=rng.choice([4, 256, 256]),
        cache_tokens=rng.choice([80_000, 400_000]),
        adapter_load_seconds=rng.choice([0.1, 0.5]),
        adapter_read_seconds=rng.choice([1.8, 20]) if has_catalog else 1.5,
        host_adapters=0 if has_catalog else 4,
    )
    share_with_metrics = rng.choice([0, 0.5, 1, 1])
    return [
        SimulatedServer(
            spec, starts_empty=has_catalog, has_metrics=rng.random() < share_with_metrics
        )
        for _ in range(rng.randint(1, 8))
    ]


def random_traffic(rng):
    """Short cached requests teach the router to expect little wait. Then come bursts of others."""
    at, rate, count = 0.0, rng.choice([0.5, 5, 40]), 0
    while count < REQUESTS:
        at += rng.expovariate(rate)
        odd = rng.choice(["cold", "long", "adapter"]) if count > 15 and rng.random() < 0.1 else ""
        for _ in range(rng.choice([1, 3, 12]) if odd else 1):
            count += 1
            cold_tokens = rng.choice([1000, 4500, 60_000]) if odd == "cold" else 16
            output = rng.choice([2000, 12_000]) if odd == "long" else 16
            adapter = rng.choice(ADAPTERS) if odd == "adapter" else ""
            yield Item(at, ((0, 512), (count, cold_tokens)), output, adapter)


def run_healthy_fleet(seed):
    """Gives what went wrong, in words."""
    rng, calls = Random(seed), []
    config = load_text(preset_text(rng.choice(["default", "round-robin", "llm-d"])))
    simulation = Simulation(config, random_fleet(rng), Clients(), seed)
    share_streamed, share_stating_length = rng.choice([0, 0.5, 1]), rng.choice([0, 0.5, 1])

    def send(item):
        stream, states_length = rng.random() < share_streamed, rng.random() < share_stating_length
        clients = Clients(stream=stream, state_lengths=states_length)
        calls.append(Call(Among(simulation, clients), item))
        calls[-1].flight.start(simulation.now)

    items = list(random_traffic(rng))
    for item in items:
        simulation.later(item.at, partial(send, item))
    simulation.run_until(items[-1].at + 150, ADAPTERS)
    assert len(calls) == len(items) and any(call.record.finished_at for call in calls)
    wrong = [f"{each.server} was ejected: {each.reason}" for each in simulation.ejections]
    if repeated := sum(len(call.flight.attempts) > 1 for call in calls):
        wrong.append(f"{repeated} requests were repeated")
    if failed := sum(call.record.refusal == "backend_timeout" for call in calls):
        wrong.append(f"{failed} requests got 504")
    return wrong


@pytest.mark.parametrize("seed", [0, 1, 12, 36])
def test_a_healthy_fleet_has_no_ejection_and_repeats_no_request(seed):
    assert not run_healthy_fleet(seed)


def test_the_router_s_own_adapter_load_cuts_no_stream():
    spec = EngineSpec(adapter_read_seconds=8, late_gauges=True)
    servers = [SimulatedServer(spec, starts_empty=True)] * 2
    simulation = Simulation(load_text(preset_text("round-robin")), servers, Clients(), 1)
    quick = [Item(number / 10, ((0, 64),), 16) for number in range(8)]
    streams = [Item(1, ((0, 64),), 1000)] * 36
    entry = Entry("kept-loaded", "/adapters/kept-loaded", min_copies=1)
    simulation.later(3, lambda: simulation.catalog.controller.set_catalog([entry], simulation.now))
    records = simulation.run(quick + streams, 1)
    assert sum(engine.adapters.reads for engine in simulation.engines.values()) == 1
    assert all(record.finished_at for record in records) and not simulation.ejections
    assert not any(endpoint.health.faults for endpoint in simulation.engines)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    fleets = int(sys.argv[1])
    found = {seed: wrong for seed in range(fleets) if (wrong := run_healthy_fleet(seed))}
    print(f"{fleets:,} healthy fleets: {len(found)} with an ejection or a repeated request")
    sys.exit("\n".join(f"Seed {seed}: {wrong[-2:]}" for seed, wrong in found.items()) or None)
