"""The policy that needs no config."""

from collections import Counter
from dataclasses import replace
from random import Random
from statistics import mean
from types import SimpleNamespace

import pytest

from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.core import Metrics, Usage
from warmroute.core.admission.admission import Admission
from warmroute.plugins.default_policy.tracker import Tracker
from warmroute.report.stats import spread
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.testing import Router, endpoint, request
from warmroute.workload.catalog import BUILT_IN, adapter_names
from warmroute.workload.item import Item
from warmroute.workload.split import zipf


@pytest.fixture
def router():
    idle = {"waiting": 0, "running": 0, "kv_usage": 0, "max_adapters": 2}
    fleet = [endpoint(f"s{n}", models=["base"], adapters="abcdefgh", **idle) for n in range(8)]
    return Router(preset_text("default"), fleet)


def test_a_burst_between_two_scrapes_is_spread(router):
    counts = Counter(router.send(f"{n} " * 300).endpoint for n in range(64))
    assert len(counts) == 8 and max(counts.values()) <= 9


def test_a_hot_prefix_spreads_before_its_server_queues(router):
    system = "s" * 16_000
    warm = router.send(system).finish().endpoint
    assert router.send(system + "light load").finish().endpoint == warm
    counts = Counter(router.send(system + f"{n} " * 200).endpoint for n in range(200))
    assert len(counts) == 8 and max(counts.values()) < 60


def test_chats_with_one_opening_each_return_to_their_own_server(router):
    places = [set() for _ in range(20)]
    for turn in range(1, 11):
        calls = [router.send("Hello. " * 10 + f"chat {n:02} " * 250 * turn) for n in range(20)]
        for call, seen in zip(calls, places, strict=True):
            seen.add(call.finish().endpoint)
    assert all(len(seen) == 1 for seen in places)
    assert len(set.union(*places)) == 8


def test_adapters_stay_together_between_requests(router):
    places = {adapter: set() for adapter in "abcdefgh"}
    for turn in range(5):
        calls = {a: router.send(request(f"{turn} " * 100, a)) for a in places}
        for adapter, call in calls.items():
            places[adapter].add(call.finish().endpoint)
    assert all(len(seen) == 1 for seen in places.values())


def simulate(items, rate, servers=None, clients=None, config="default"):
    loaded = load_text(preset_text(config))
    simulation = Simulation(
        loaded, servers or [SimulatedServer()] * 4, clients or Clients(2, 0.05), 0
    )
    simulation.records = simulation.run(items, rate)
    simulation.tracker = next((p for p in loaded.scheduler.plugins if isinstance(p, Tracker)), None)
    return simulation


def on_target(simulation):
    return mean(record.meets(2, 0.05) for record in simulation.records)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("speed", [10, 1, 0.01])
def test_speeds_are_learned_from_a_cold_start_on_any_hardware(speed, stream):
    spec = EngineSpec(speed=speed, noise=0.05)
    servers = [SimulatedServer(spec), SimulatedServer(replace(spec, speed=speed / 2))]
    items = BUILT_IN["chat"].items(1200, 0)
    tracker = simulate(items, 6 * speed, servers, Clients(stream=stream)).tracker
    speeds = tracker.groups["base"].timing.speeds
    for server, true in zip(tracker.servers.values(), (speed, speed / 2), strict=True):
        prefill = speeds.prefill_seconds(1000, 2000)
        step = speeds.step + 20_000 * speeds.context_token
        learned = (prefill * server.pace.prefill * true, step * server.pace.decode * true)
        assert learned == pytest.approx((spec.prefill_seconds(1000, 2000), 0.0076), rel=0.3)


@pytest.mark.parametrize(
    ("tpot", "mean_wait"), [(0.01, 0.025), (0.08, 0)], ids=["fast tokens", "slow tokens"]
)
def test_the_wait_for_the_next_read_is_not_taken_for_a_slow_server(tpot, mean_wait):
    router = Router(preset_text("default"), [endpoint("a")])
    for _ in range(20):
        call = router.send(request("Hi", stream=True)).first_token()
        call.legs[0].read_interval = 0.05
        router.advance(10 * tpot + mean_wait)
        call.finish(Usage(1, 11))
    tracker = next(p for p in router.dispatcher.scheduler.plugins if isinstance(p, Tracker))
    assert tracker.groups[""].traffic.tpots.mean == pytest.approx(tpot)


def test_tokens_are_counted_from_usage_when_a_chunk_holds_several():
    router = Router(preset_text("default"), [endpoint("a")])
    for _ in range(100):
        call = router.send(request("Hi", stream=True)).first_token()
        call.legs[0].progress = SimpleNamespace(events=50)
        router.advance(1)
        call.finish(Usage(1, 150))
    tracker = next(p for p in router.dispatcher.scheduler.plugins if isinstance(p, Tracker))
    assert tracker.groups[""].traffic.event_size.tokens == pytest.approx(3, rel=0.02)
    assert call.record["profiles"]["default"]["reasons"]["a"]["step_ms"] == pytest.approx(
        1000 / 149, rel=0.3
    )


@pytest.mark.parametrize("adapter", ["", "hot"])
def test_a_hot_prefix_or_adapter_spreads_with_load_and_contracts_after(adapter):
    rng, items, at = Random(0), [], 0.0
    for number, busy in enumerate([False] * 40 + [True] * 1500 + [False] * 80):
        at += rng.expovariate(35) if busy else 3.0
        items.append(Item(at, [(0, 6144), (number + 1, 100)], 150, adapter))
    records = simulate(items, 1).records
    used = [
        len({r.endpoint for r in part})
        for part in (records[:40], records[1000:1500], records[-40:])
    ]
    assert used[0] == 1 and used[1] >= 3 and used[2] == 1
    assert mean(record.meets(2, 0.05) for record in records) > 0.97


@pytest.fixture
def holds(monkeypatch):
    asked, hold = [], Admission.hold
    monkeypatch.setattr(Admission, "hold", lambda *args: asked.append(args[-1]) or hold(*args))
    return asked


def test_holding_is_bounded_and_beats_llm_d_on_adapters(holds):
    items = replace(BUILT_IN["lora"], adapters=zipf(adapter_names(32), 1)).items(2000, 0)
    ours, theirs = (simulate(items, 40, config=name) for name in ("default", "llm-d-lora"))
    assert holds and spread([record.ttft for record in ours.records])["p99"] < 3 * 2
    assert on_target(ours) > 0.9 > on_target(theirs) + 0.1
    rare = [r for r in ours.records if r.adapter in adapter_names(32)[16:]]
    assert mean(record.meets(2, 0.05) for record in rare) > 0.75


def test_in_a_burst_long_prompts_that_are_late_anyway_let_short_ones_pass():
    quiet = [Item(n / 2, [(n, 1000 + n % 7 * 1000)], 1) for n in range(100)]
    burst = [Item(60 + n / 35, [(100 + n, 500 if n % 8 else 16_000)], 1) for n in range(320)]
    never = preset_text("default").replace("picker\n", "picker\n  parameters: {longestHold: 0}\n")

    def on_time(config):
        simulation = Simulation(load_text(config), [SimulatedServer()] * 2, Clients(2, 0), 1)
        waits = [record.ttft for record in simulation.run(quiet + burst, 1)[len(quiet) :]]
        return mean(wait <= 2 for wait in waits), max(waits)

    (share, longest), (share_in_order, _) = on_time(preset_text("default")), on_time(never)
    assert share > share_in_order + 0.15 and longest < 3 * 2


def test_nothing_is_held_without_targets(holds):
    simulate(BUILT_IN["lora"].items(1000, 0), 60, clients=Clients())
    assert not holds


def test_holding_stops_when_targets_are_out_of_reach(holds):
    simulate(BUILT_IN["lora"].items(2000, 0), 40, clients=Clients(2, 0.001))
    assert holds and max(holds) < 25


def test_a_long_prefill_avoids_young_streams_and_says_why():
    router = Router(preset_text("default"), [endpoint("a"), endpoint("b")])
    targets = {"stream": True, "ttft_target": 60, "tpot_target": 0.05}
    young, old = (
        router.send(request(text, **targets)).first_token() for text in ("short", "longer " * 99)
    )
    old.legs[0].progress = SimpleNamespace(events=5000)
    call = router.send(request("x" * 200_000, **targets))
    reasons = call.record["profiles"]["default"]["reasons"]
    assert call.endpoint == old.endpoint != young.endpoint
    assert (
        reasons[young.endpoint]["harm_misses"] > 0.3 and reasons[old.endpoint]["harm_misses"] == 0
    )
    assert reasons[old.endpoint]["ttft_ms"] > reasons[old.endpoint]["prefill_ms"] > 1000


def test_it_composes_with_filters_and_scorers():
    fleet = [
        endpoint(n, labels={"gpu": g}, kv_usage=u)
        for n, g, u in (("a", "x", 0), ("b", "y", 1), ("c", "y", 0))
    ]
    only_y = {"type": "by-label", "parameters": {"label": "gpu", "validValues": ["y"]}}
    router = Router(
        [only_y, {"type": "kv-cache-utilization-scorer"}, {"type": "risk-picker"}], fleet
    )
    assert {router.send(str(n)).finish().endpoint for n in range(20)} == {"c"}


def test_load_from_other_routers_is_seen_in_scrapes(router):
    router.send("x" * 8000).finish()
    for each in router.fleet.healthy:
        router.fleet.observe(each, Metrics(waiting=0, running=0 if each.name == "s5" else 40), 0)
    assert {router.send(f"{n} " * 99).finish().endpoint for n in range(9)} == {"s5"}


def test_a_server_that_was_slow_for_a_while_is_tried_again():
    router = Router(preset_text("default"), [endpoint(name) for name in "abc"])

    def serve(slow):
        calls = [router.send(f"{router.now} {n} " * 99) for n in range(3)]
        for seconds, is_slow in ((1, False), (9, True)):
            router.advance(seconds)
            for call in calls:
                if (call.endpoint == slow) == is_slow:
                    call.finish(Usage(1, 100))
        return {call.endpoint for call in calls}

    def price_ratio():
        reasons = router.send().finish().record["profiles"]["default"]["reasons"]
        return reasons["c"]["price_misses"] / reasons["a"]["price_misses"]

    assert "c" not in [serve(slow="c") for _ in range(15)][-1]
    before = price_ratio() - 1
    for _ in range(300):
        serve(slow=None)
    assert before > 0.1 and price_ratio() - 1 < before / 4


def test_a_few_short_prompts_spread_over_servers_that_differ_only_by_noise():
    items = [Item(n / 20, [(n, 4)], 50) for n in range(1000)]
    servers = [SimulatedServer(EngineSpec(speed=speed)) for speed in (1.06, 1, 1, 0.97)]
    records = Simulation(load_text(preset_text("default")), servers, Clients(), 1).run(items, 1)
    shares = Counter(record.endpoint for record in records[500:])
    assert len(shares) == 4 and max(shares.values()) < 200


def test_an_idle_adapter_stays_beside_a_busy_one_even_if_another_server_is_free():
    names = ["x", "y"]
    fleet = [endpoint(name, adapters=names, max_adapters=2) for name in "ab"]
    router = Router(preset_text("default"), fleet[:1])
    for name in names:
        router.send(request("Hi", name)).finish()
    router.fleet.add(fleet[1])
    assert [router.send(request("Other", name)).endpoint for name in names] == ["a", "a"]


@pytest.mark.parametrize("seconds", [0.01, 1, 100])
def test_a_cache_miss_has_the_same_price_on_any_hardware_from_the_first_timings(seconds):
    router = Router(preset_text("default"), [endpoint(name) for name in "ab"])
    for number in range(8):
        call = router.send(f"chat {number}. " * 128)
        router.advance(seconds)
        home = call.finish(Usage(256, 162)).endpoint
    reasons = router.send("chat 7. " * 128).record["profiles"]["default"]["reasons"]
    (other,) = set(reasons) - {home}
    assert 4 < reasons[other]["price_misses"] - reasons[home]["price_misses"] < 5
