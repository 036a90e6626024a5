"""The default policy on servers that are not like the ones it assumes, and its check of itself."""

import heapq
from collections import Counter
from dataclasses import replace
from itertools import count
from random import Random
from statistics import mean
from types import SimpleNamespace

import pytest
import yaml

from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.core import Metrics, Usage
from warmroute.core.api.faults import Fault
from warmroute.core.lifecycle.lifecycle import refusal_for
from warmroute.core.scheduling.scheduler import Scheduler
from warmroute.plugins.default_policy.cost import Costs
from warmroute.plugins.default_policy.speeds import learned_speeds
from warmroute.report.stats import spread
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.testing import Router, endpoint, request
from warmroute.workload.catalog import BUILT_IN
from warmroute.workload.item import Item

DEFAULT = preset_text("default")
TARGETS = Clients(2, 0.05)
STREAM = {"stream": True, "ttft_target": 1.0, "tpot_target": 0.025}


def frozen(factor):
    config = yaml.safe_load(DEFAULT)
    wrong = {"type": "speed-producer", "parameters": {"frozenTimingFactor": factor}}
    return yaml.safe_dump(config | {"plugins": [*config["plugins"], wrong]})


def plugin(owner, name):
    return next(p for p in owner.dispatcher.scheduler.plugins if p.name == name)


def group(owner, model="base"):
    return plugin(owner, "speed-producer").groups[model]


def simulate(items, rate, config=DEFAULT, clients=TARGETS, servers=4, **spec):
    fleet = [SimulatedServer(EngineSpec(**spec))] * servers
    simulation = Simulation(load_text(config), fleet, clients, 1)
    simulation.records = records = simulation.run(items, rate)
    simulation.on_target = mean(r.meets(2, 0.05) for r in records[len(records) // 5 :])
    return simulation


class Mocks:
    """Servers with fixed times, on which no request slows another. Each runs `slots` at once."""

    def __init__(self, router, ttft=0.2, tpot=0.02, slots=10**6):
        self.router, self.ttft, self.tpot, self.slots = router, ttft, tpot, slots
        self.calls, self._due, self._order, self._ends = [], [], count(), {}
        self._waiting = []

    def send(self, what, tokens=20):
        call = self.router.send(what)
        self.calls.append(call)
        self._waiting.append((call, tokens))
        self._start_sent()
        return call

    def advance(self, seconds):
        router, end = self.router, self.router.now + seconds
        while (at := min(self._next_at(), router.dispatcher.admission.timers.next_at)) <= end:
            router.advance(max(at - router.now, 0))
            self._start_sent()
            if self._next_at() <= at:
                heapq.heappop(self._due)[2]()
        router.advance(end - router.now)

    def _next_at(self):
        return self._due[0][0] if self._due else float("inf")

    def _start_sent(self):
        for call, tokens in [each for each in self._waiting if each[0].legs]:
            self._waiting.remove((call, tokens))
            ends = self._ends.setdefault(call.endpoint, [])
            free_at = heapq.heappop(ends) if len(ends) >= self.slots else 0
            first_at = max(self.router.now, free_at) + self.ttft
            heapq.heappush(ends, last_at := first_at + self.tpot * (tokens - 1))
            call.legs[0].progress = Ticking(self.router, first_at, self.tpot)
            heapq.heappush(self._due, (first_at, next(self._order), call.first_token))
            finish = lambda call=call, tokens=tokens: call.finish(Usage(1, tokens))  # noqa: E731
            heapq.heappush(self._due, (last_at, next(self._order), finish))


class Ticking:
    def __init__(self, router, first_at, tpot):
        self.router, self.first_at, self.tpot = router, first_at, tpot

    @property
    def events(self):
        return max(0, 1 + round((self.router.now - self.first_at) / self.tpot))


def mock_fleet(names, config=DEFAULT, **times):
    return Mocks(Router(config, [endpoint(name, models=["base"]) for name in names]), **times)


def traffic(mocks, requests, rate=20, **fields):
    rng = Random(len(mocks.calls))
    for _ in range(requests):
        text = f"{len(mocks.calls):07} " * rng.randint(100, 600)
        mocks.send(request(text, **fields), rng.randint(12, 60))
        mocks.advance(rng.expovariate(rate))


@pytest.fixture(scope="module")
def prefixes():
    items = BUILT_IN["prefix"].items(1600, 1)
    return items, 34, simulate(items, 34, preset_text("cache-aware")).on_target


@pytest.fixture(scope="module")
def plain(prefixes):
    """The same traffic under the default policy, with one token an event and usage."""
    return simulate(*prefixes[:2])


# Measuring


@pytest.mark.parametrize(("interval", "usage"), [(4, False), (48, False), (48, True)])
def test_events_of_several_tokens_mislead_neither_timing_nor_routing(
    prefixes, plain, interval, usage
):
    items, rate, simple = prefixes
    ours = simulate(items, rate, clients=replace(TARGETS, usage=usage), stream_interval=interval)
    speeds = group(ours).timing.speeds
    assert speeds.step + 100_000 * speeds.context_token == pytest.approx(0.0114, rel=0.25)
    learned, true = (group(each).traffic.lengths(6400).mean for each in (ours, plain))
    assert learned == pytest.approx(true, rel=0.2)
    assert ours.on_target >= simple


@pytest.mark.parametrize("batch_tokens", [512, 2048])
def test_the_engines_batch_size_is_learned(batch_tokens):
    ours = simulate(BUILT_IN["uniform"].items(600, 1), 20, batch_tokens=batch_tokens)
    assert learned_speeds(ours.dispatcher.scheduler.plugins)["base"].batch_tokens == pytest.approx(
        batch_tokens, rel=0.4
    )


def test_a_fixed_latency_is_learned_as_such_and_nothing_is_held_for_it():
    mocks = mock_fleet("abcd")
    traffic(mocks, 400, **STREAM)
    mocks.advance(5)
    assert all(call.legs[0].sent_at == call.flight.request.arrived_at for call in mocks.calls)
    speeds = group(mocks.router).timing.speeds
    assert (speeds.latency, speeds.step) == pytest.approx((0.17, 0.02), rel=0.2)
    assert speeds.prefill_seconds(0, 1000) < 0.02


def test_each_model_has_speeds_of_its_own():
    fleet = [endpoint("a", models=["small"]), endpoint("b", models=["large"])]
    router = Router(DEFAULT, fleet)
    for number in range(60):
        for model, step in (("small", 0.005), ("large", 0.05)):
            call = router.send(request(f"{number} ", model))
            router.advance(100 * step)
            call.finish(Usage(1, 100))
    found = learned_speeds(router.dispatcher.scheduler.plugins)
    steps = {model: each.speeds.step for model, each in found.items()}
    assert steps == pytest.approx({"small": 0.005, "large": 0.05}, rel=0.1)
    assert found["large"].paces == {"b": pytest.approx((1, 1), rel=0.1)}


def test_a_gpu_kind_can_be_slower_at_prefill_than_at_decode():
    weak = EngineSpec(prefill_token_seconds=78e-6, prefill_position_seconds=3e-9)
    fleet = [SimulatedServer()] * 2 + [SimulatedServer(weak)]
    simulation = Simulation(load_text(DEFAULT), fleet, Clients(), 1)
    simulation.run(BUILT_IN["uniform"].items(900, 1), 12)
    decode, prefill = learned_speeds(simulation.dispatcher.scheduler.plugins)["base"].paces[
        "server-2"
    ]
    assert decode < 1.4 and prefill > 2


def test_answers_count_towards_a_servers_load_as_they_grow():
    mocks = mock_fleet("ab")
    traffic(mocks, 60, stream=True)
    mocks.advance(5)
    old = mocks.send(request("Think hard", stream=True), 50_000)
    mocks.advance(400)
    young = mocks.send(request("Long " * 2000, stream=True), 50_000)
    mocks.advance(1)
    for each in mocks.router.fleet.healthy:
        mocks.router.fleet.observe(each, Metrics(waiting=0, running=1), mocks.router.now)
    assert mocks.send(request("Hi", stream=True)).endpoint == young.endpoint != old.endpoint


def test_a_prompt_avoids_a_server_whose_kv_memory_is_full():
    mocks = mock_fleet("ab")
    traffic(mocks, 60, stream=True)
    mocks.advance(5)
    small, large = (mocks.send(request(t, stream=True), 5000) for t in ("Hi", "Long " * 2000))
    mocks.advance(1)
    for call, usage in ((small, 0.99), (large, 0.1)):
        metrics = Metrics(waiting=0, running=1, kv_usage=usage, cache_tokens=20_000)
        mocks.router.fleet.observe(call.legs[0].endpoint, metrics, mocks.router.now)
    call = mocks.send(request("x" * 60_000, stream=True, ttft_target=0.5))
    assert call.endpoint == large.endpoint


@pytest.mark.parametrize(("max_tokens", "is_harmed"), [(None, True), (100, False)])
def test_a_stream_that_max_tokens_ends_while_it_is_ahead_cannot_be_harmed(max_tokens, is_harmed):
    router = Router(DEFAULT, [endpoint("a")])
    targets = {"stream": True, "tpot_target": 0.2}
    stream = router.send(request("Hi", max_output_tokens=max_tokens, **targets)).first_token()
    stream.legs[0].progress = SimpleNamespace(events=90)
    router.advance(1.8)
    reasons = router.send(request("x" * 1_200_000, **targets)).record["profiles"]["default"]
    assert (reasons["reasons"]["a"]["harm_misses"] > 0) == is_harmed


@pytest.mark.parametrize("position", [3, 100])
@pytest.mark.parametrize(("seconds", "tokens"), [(1e4, 50), (1e-6, 50), (1, 10**9)])
def test_no_single_odd_reply_moves_an_estimate_far(position, seconds, tokens):
    router = Router(DEFAULT, [endpoint("a", models=["base"])])
    for number in range(position + 2):
        call = router.send(request(f"{number} ", stream=True))
        router.advance(0.03)
        call.first_token().legs[0].progress = SimpleNamespace(events=50)
        router.advance(seconds if number == position else 1)
        call.finish(Usage(1, tokens if number == position else 50))
    reasons = router.send("Hi").record["profiles"]["default"]["reasons"]["a"]
    assert reasons["step_ms"] == pytest.approx(20, rel=0.15)
    assert group(router).traffic.event_size.tokens == 1 and reasons["mode"] == "predictive"
    assert group(router).traffic.answer_tokens < 300


@pytest.mark.parametrize("ending", ["breaks", "client leaves"])
def test_a_server_that_gives_a_first_token_at_once_and_no_more_never_looks_fast(ending):
    mocks = mock_fleet("abc")
    traffic(mocks, 100, stream=True)
    mocks.advance(5)
    router, bad = mocks.router, mocks.router.fleet.endpoints["default/c"]
    pace = plugin(router, "speed-producer").servers[bad].pace
    for number in range(4 if ending == "breaks" else 40):
        call = router.send(request(f"{number} " * 999, stream=True, subset=frozenset(["c:8000"])))
        router.advance(0.001)
        call.first_token()
        router.advance(0.4)
        if ending == "breaks":
            call.flight.fault(Fault.BROKEN, refusal_for(Fault.BROKEN), router.now)
        else:
            call.flight.cancel(router.now)
        assert min(pace.decode, pace.prefill) >= 1


# The self-check


@pytest.mark.parametrize("factor", [3, 1 / 3])
def test_with_a_wrong_timing_model_it_routes_as_well_as_cache_aware(prefixes, factor):
    items, rate, simple = prefixes
    ours = simulate(items, rate, frozen(factor))
    assert group(ours).check.mode == "simple" and ours.on_target > simple - 0.03


def test_it_turns_simple_when_servers_change_says_so_and_comes_back():
    mocks, modes = mock_fleet("ab"), []
    tracker = plugin(mocks.router, "speed-producer")

    def exported():
        values = {metric.name: metric.values for metric in tracker.metrics(())}
        (mode,) = (mode for (_, mode), on in values["warmroute_policy_mode"].items() if on)
        return mode, max(values["warmroute_policy_error"].values())

    rng = Random(1)
    for erratic in (False, True, False):
        for _ in range(400):
            scale = rng.choice([0.1, 10]) if erratic else 1
            mocks.ttft, mocks.tpot = 0.2 * scale, 0.02 * scale
            traffic(mocks, 1, rate=2, **STREAM)
        mode, error = exported()
        call = mocks.send(request("Why?", **STREAM))
        reasons = call.record["profiles"]["default"]["reasons"][call.endpoint]
        assert (reasons["mode"], reasons["prediction_error"]) == (mode, error)
        modes.append((mode, reasons["chosen_by"]))
    assert modes == [("predictive", "cost"), ("simple", "prefix and load"), ("predictive", "cost")]


def test_cache_hits_that_do_not_happen_count_as_error():
    router = Router(DEFAULT, [endpoint("a", models=["base"])])
    for _ in range(100):
        call = router.send("x" * 40_000)
        router.advance(1)
        call.finish(Usage(10_000, 50, 0))
    assert group(router).check.errors["cache"] > 1 and group(router).check.mode == "simple"


# New servers, no targets, and the tail


def test_a_new_server_takes_its_share_at_once():
    mocks, rng, shares = mock_fleet("abc", ttft=0.05, tpot=0.012, slots=5), Random(1), []
    for period in range(5):
        if period == 2:
            mocks.router.fleet.add(endpoint("new", models=["base"], ready_at=mocks.router.now))
        for number in range(120):
            text = f"prefix {rng.randrange(12):02} " * 800 + f"{period} {number}"
            mocks.send(request(text, stream=True))
            mocks.advance(1 / 60)
        shares.append(Counter(call.endpoint for call in mocks.calls[-120:])["new"])
    assert all(24 <= share <= 50 for share in shares[2:]), shares


def test_without_targets_short_answers_are_kept_from_long_prefills():
    rng, at, items = Random(1), 0.0, []
    for number in range(1200):
        at += rng.expovariate(1)
        items.append(Item(at, [(number, rng.choice([300, 300, 7000]))], rng.choice([4, 8, 60])))
    ours, simple = (
        simulate(items, 32, preset_text(name), Clients()) for name in ("default", "cache-aware")
    )
    assert ours.on_target > simple.on_target + 0.01


def test_while_nearly_all_are_on_target_no_request_is_made_late_for_others(prefixes):
    ours = simulate(prefixes[0], 30)
    assert ours.on_target > 0.95
    assert spread([record.ttft for record in ours.records[400:]])["p99"] < 2


def test_targets_never_lower_the_share_on_target(prefixes, plain):
    items, rate, _ = prefixes
    assert plain.on_target >= simulate(items, rate, clients=Clients()).on_target - 0.01


# The cost of a decision


def test_a_held_request_is_decided_only_a_few_times(prefixes, monkeypatch):
    decisions, schedule = Counter(), Scheduler.schedule
    counted = lambda self, cycle: decisions.update([cycle.request]) or schedule(self, cycle)  # noqa: E731
    monkeypatch.setattr(Scheduler, "schedule", counted)
    simulate(prefixes[0], 38)
    held = [times for times in decisions.values() if times > 1]
    assert len(held) > 50 and mean(held) < 4.5 and mean(decisions.values()) < 2


@pytest.mark.parametrize("workload", ["prefix", "lora"])
def test_the_fused_loop_gives_the_sum_of_the_named_terms(workload, monkeypatch):
    prices, checked = Costs.prices, []

    def both_ways(costs, servers, now):
        fused, estimates = (
            prices(costs, servers, now),
            [costs.estimator.on(s, now) for s in servers],
        )
        slots = [costs.slots(each) if costs.estimator.adapter else 0 for each in estimates]
        plain = [sum(costs.terms(*each).values()) for each in zip(estimates, slots, strict=True)]
        checked.append(fused == pytest.approx(plain))
        return fused

    monkeypatch.setattr(Costs, "prices", both_ways)
    fleet = [SimulatedServer(EngineSpec(speed=speed, cache_tokens=40_000)) for speed in (1, 1, 0.5)]
    fleet.append(SimulatedServer(joins_at=5))
    Simulation(load_text(DEFAULT), fleet, TARGETS, 1).run(BUILT_IN[workload].items(400, 1), 30)
    assert len(checked) >= 400 and all(checked)


def test_in_a_large_fleet_servers_that_cannot_win_are_skipped():
    router = Router(DEFAULT, [endpoint(f"s{number}") for number in range(100)])
    home = router.send("Remember this. " * 900).finish().endpoint
    for number in range(30):
        router.send(f"{number} " * 900).finish()
    call = router.send("Remember this. " * 900 + "And?")
    assert list(call.record["profiles"]["default"]["reasons"]) == [home]
