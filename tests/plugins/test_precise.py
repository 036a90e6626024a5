from random import Random

import pytest

from tests.harness import config
from warmroute.config import load_text
from warmroute.core import Outcome, Refusal, Usage
from warmroute.core.api.faults import Fault
from warmroute.core.api.kv_events import Cleared, Removed, Stored
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.testing import Router, endpoint, request
from warmroute.workload.item import Item

PRECISE = "precise-prefix-cache-producer"
SCORER = ("prefix-cache-scorer", {"prefixMatchInfoProducerName": PRECISE})
TEXT = Random(1).randbytes(512).hex()  # 256 tokens


def plugin(scheduler, kind):
    return next(each for each in scheduler.plugins if each.type == kind)


class Rig:
    def __init__(self, *plugins, whole="ab", **parameters):
        self.servers = {n: endpoint(n, models=["base"], adapters=["x", "y"]) for n in "ab"}
        text = config((PRECISE, parameters), *(plugins or [SCORER]))
        self.router = Router(text, self.servers.values())
        self.index = plugin(self.router.dispatcher.scheduler, PRECISE)
        for name in whole:
            self.index.caches.begin(self.servers[name], whole=True)

    def apply(self, name, *events):
        self.index.caches.apply(self.servers[name], events)

    def store(self, name, tokens=256, size=64, **more):
        # An engine's hashes depend on the adapter.
        first = 1000 * ["", "x", "y"].index(more.get("adapter", ""))
        hashes = range(first, first + tokens // size)
        self.apply(name, Stored(hashes, None, TEXT[: tokens * 4].encode(), size, **more))

    def send(self, model="base", known=True, **fields):
        tokens = [TEXT.encode()] if known else ()
        return self.router.send(request(TEXT, model, token_ids=tokens, **fields))

    def scores(self, *args, **fields):
        call = self.send(*args, **fields)
        call.flight.leg.endpoint.failures_in_a_row = 0
        self.router.dispatcher.ledger.finished(call.legs[0], self.router.now, Outcome.UNSENT)
        return list(call.record["profiles"]["default"]["scorers"][0]["scores"].values())


def test_adapters_and_salts_match_only_their_own_blocks():
    rig = Rig()
    rig.store("a", adapter="x")
    rig.store("b", cache_salt="s")
    assert rig.scores("x") == [1, 0]
    assert rig.scores(cache_salt="s") == [0, 1]
    assert rig.scores() == rig.scores("y") == rig.scores("x", cache_salt="s") == [0, 0]


def test_a_cpu_hit_is_worth_less_and_block_sizes_may_differ():
    rig = Rig()
    rig.store("a", size=16, tier="cpu")
    rig.store("b", tokens=192)
    assert rig.scores() == [12 / 16, 12 / 16]
    match = rig.index.of(rig.send().legs[0].cycle)
    assert match.held_blocks == {rig.servers["a"]: 16, rig.servers["b"]: 12}


def test_a_decision_record_shows_matched_tokens_for_each_tier():
    rig = Rig()
    rig.store("a", tier="cpu")
    rig.store("a", tokens=64)
    rig.store("b", tokens=128)
    by_tier = rig.send().record["cached_tokens_by_tier"]
    assert by_tier == {"gpu": {"a": 64, "b": 128}, "cpu": {"a": 192}}


def test_tokens_that_no_event_has_placed_are_recorded_as_estimated():
    rig = Rig(whole="b")
    rig.router.dispatcher.fleet.drain(rig.servers["b"])
    rig.send().finish()
    assert rig.send().record["cached_tokens_by_tier"] == {"estimated": {"a": 256}}


def test_a_clear_forgets_that_server_alone():
    rig = Rig()
    rig.store("a")
    rig.store("b")
    rig.apply("a", Cleared())
    rig.apply("b", Removed([2]))
    assert rig.scores() == [0, 0.5]


@pytest.mark.parametrize(
    ("whole", "known", "missing"), [("", True, "events"), ("ab", False, "tokens")]
)
def test_the_estimate_stands_in_and_says_so(whole, known, missing, caplog):
    rig = Rig(whole=whole)
    first = rig.send(known=known).finish().endpoint
    assert rig.scores(known=known) == [first == "a", first == "b"]
    assert rig.index.fallbacks == {missing: 2}
    assert caplog.text.count(f"for want of {missing}") == 1


def test_a_server_with_missed_events_is_trusted_again_once_its_cache_has_turned_over():
    rig = Rig()
    server = rig.servers["a"]
    server.metrics.cache_tokens = 512
    rig.index.caches.begin(server, whole=False)
    rig.store("a")
    rig.apply("a", Removed([99]))
    rig.store("a", adapter="x")
    assert not rig.index.caches.servers[server].whole
    rig.store("a", adapter="y")
    assert rig.index.caches.servers[server].whole


def test_a_full_index_forgets_the_server_that_overfilled_it():
    rig = Rig(indexerConfig={"kvBlockIndexConfig": {"inMemoryConfig": {"size": 6}}})
    rig.store("a")
    rig.store("b")
    assert rig.scores() == [1, 0]


@pytest.mark.parametrize("speculative", [True, False])
def test_speculative_entries_last_for_their_ttl(speculative):
    rig = Rig(speculativeIndexing=speculative, speculativeTTL="3s")
    rig.send()
    rig.router.advance(2.9)
    assert sum(rig.scores()) == speculative
    rig.router.advance(0.2)
    assert sum(rig.scores()) == 0


def test_a_speculative_entry_goes_with_a_request_that_never_ran():
    rig = Rig(speculativeIndexing=True)
    rig.router.dispatcher.retries = 0
    rig.send().flight.fault(Fault.UNREACHABLE, Refusal(502, "", ""), 0)
    rig.router.fleet.health.wary_of.clear()  # So that both servers are scored.
    assert rig.scores() == [0, 0]


def test_the_default_policy_reads_the_precise_index():
    for name in "ab":
        rig = Rig("risk-picker")
        rig.store(name)
        assert {rig.send().finish().endpoint for _ in range(5)} == {name}


@pytest.mark.parametrize(("tier", "split"), [(None, True), ("cpu", False)])
def test_the_decider_reads_it_without_tier_weights(tier, split):
    rig = Rig(("prefix-based-pd-decider", {"nonCachedTokens": 16}))
    if tier:
        rig.store("a", size=16, tier=tier)
    decider = plugin(rig.router.dispatcher.scheduler, "prefix-based-pd-decider")
    assert decider.splits(rig.send().legs[0].cycle, [rig.servers["a"]]) == split


def revisits(count, prompts):
    rng = Random(1)
    return [Item(n, [(rng.randrange(prompts), 2050)], 4) for n in range(count)]


def test_simulated_predictions_are_exact_across_evictions():
    loaded = load_text(config(PRECISE, SCORER))
    servers = [SimulatedServer(EngineSpec(cache_tokens=20_000))] * 2
    Simulation(loaded, servers, Clients(), 1).run(revisits(300, 40), 1)
    for accuracy in plugin(loaded.scheduler, PRECISE).accuracy.values():
        assert accuracy.exact == accuracy.requests > 100
        assert 0 < accuracy.delivered < 2048 * accuracy.requests * 0.7
    assert len(plugin(loaded.scheduler, PRECISE).accuracy) == 2


@pytest.mark.parametrize("configured", [160, 16_000])
def test_the_estimate_s_capacity_is_corrected_by_reported_hits(configured):
    """The server does not report its cache, which holds 30 of 90 prompts, or 480 blocks."""
    kind = "approx-prefix-cache-producer"
    router = Router(config((kind, {"lruCapacityPerServer": configured})), [server := endpoint("a")])
    index, cache, rng = plugin(router.dispatcher.scheduler, kind), [], Random(1)
    for turn in range(3000):
        prompt = rng.randrange(90)
        hit = prompt in cache
        cache = [*(p for p in cache if p != prompt), prompt][-30:]
        router.send(f"{prompt:4}" * 1024).finish(Usage(1024, 1, 1024 * hit))
        if turn == 2000:
            index.accuracy.clear()
    assert index.capacity(server) == pytest.approx(480, rel=0.25)
    assert index.accuracy[server].error < 0.1 * 1000 * 1024


def test_misses_on_recent_entries_leave_the_capacity_alone():
    kind = "approx-prefix-cache-producer"
    router = Router(config((kind, {"lruCapacityPerServer": 480})), [server := endpoint("a")])
    for turn in range(400):
        hit = turn < 60 and turn % 2
        router.send(f"{turn // 2:4}" * 1024).finish(Usage(1024, 1, 1024 * hit))
    assert plugin(router.dispatcher.scheduler, kind).capacity(server) == 480
