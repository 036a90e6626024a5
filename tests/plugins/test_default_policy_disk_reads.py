"""The default policy with more adapters than a server's host memory holds."""

from dataclasses import replace
from random import Random

import pytest

from tests.plugins.test_default_policy import on_target, simulate
from warmroute.config.loader import preset_text
from warmroute.core.prediction.adapter_reads import (
    RECENCY_BANDS_ADAPTERS,
    UNKNOWN,
    DiskReads,
    RecentAdapters,
)
from warmroute.plugins.default_policy.tracker import Tracker
from warmroute.sim.simulation import SimulatedServer
from warmroute.sim.spec import EngineSpec
from warmroute.testing import Router, endpoint, request
from warmroute.workload.catalog import BUILT_IN, adapter_names
from warmroute.workload.split import zipf


def run(host_adapters):
    items = replace(BUILT_IN["lora"], adapters=zipf(adapter_names(200), 1)).items(700, 0)
    server = SimulatedServer(EngineSpec(host_adapters=host_adapters))
    simulation = simulate(items, 12, [server] * 4)
    (group,) = simulation.tracker.groups.values()
    return simulation, group.reads


def reads_of(simulation):
    return sum(engine.adapters.reads for engine in simulation.engines.values())


def test_it_learns_host_memory_and_waits_for_the_server_that_has_the_adapter(monkeypatch):
    simulation, reads = run(host_adapters=16)
    assert reads.seconds == pytest.approx(EngineSpec.adapter_read_seconds, rel=0.15)
    assert RECENCY_BANDS_ADAPTERS[reads.first_band - 1] == 16
    monkeypatch.setattr(DiskReads, "observe", lambda *_: None)
    unaware, _ = run(host_adapters=16)
    assert reads_of(simulation) < 0.9 * reads_of(unaware)
    assert on_target(simulation) > on_target(unaware)


def test_no_read_is_priced_where_every_adapter_is_in_host_memory():
    _, reads = run(host_adapters=0)
    assert reads.seconds == 0


def two_servers_with_slow_reads(running):
    """Only `home` has the adapter x in host memory. `running` are the adapters at work there."""
    home, other = (endpoint(name, adapters="xy", max_adapters=1) for name in ("home", "other"))
    router = Router(preset_text("default"), [home])
    router.send(request("Hi", "x")).finish()
    for adapter in running:
        router.send(request("Hi", adapter))
    router.fleet.add(other)
    tracker = next(p for p in router.dispatcher.scheduler.plugins if isinstance(p, Tracker))
    tracker.server(home).group.reads.seconds = 1.0
    return router


@pytest.mark.parametrize(("running", "chosen"), [("y", "home"), ("yyy", "other")])
def test_no_request_waits_for_a_slot_that_may_never_be_free_to_save_a_read(running, chosen):
    assert two_servers_with_slow_reads(running).send(request("Hi", "x")).endpoint == chosen


def test_the_price_of_a_read_does_not_keep_a_popular_adapter_on_one_server():
    def price_elsewhere(running):
        record = two_servers_with_slow_reads(running).send(request("Hi", "x")).record
        return record["profiles"]["default"]["reasons"]["other"]["price_misses"]

    assert price_elsewhere("x" * 8) < price_elsewhere("x" * 7) - 5


def test_odd_timings_are_not_reads_and_reads_that_end_are_forgotten():
    reads = DiskReads()

    def observe(band, timings):
        for seconds in timings:
            reads.observe(band, seconds)

    observe(0, [0.1] * 10)
    observe(UNKNOWN, [0.1, 9.0, 0.11] * 4)
    assert reads.seconds == 0
    observe(UNKNOWN, [0.5] * 15)
    assert (reads.seconds, reads.first_band) == (pytest.approx(0.4), UNKNOWN)
    observe(UNKNOWN, [0.1] * 15)
    assert reads.seconds == 0


@pytest.mark.parametrize("seed", range(3))
def test_an_adapters_band_follows_its_rank_by_recency(seed):
    rng, recent, latest_first = Random(seed), RecentAdapters(), []
    for _ in range(1500):
        name = str(rng.randrange(rng.choice((10, 600))))
        recent.used(name)
        latest_first = [name, *(other for other in latest_first if other != name)]
    assert len(latest_first) > RECENCY_BANDS_ADAPTERS[-1]
    for rank, name in enumerate(latest_first):
        band = sum(rank >= end for end in RECENCY_BANDS_ADAPTERS)
        assert (recent.band(name), name in recent) == (band, band != UNKNOWN)
