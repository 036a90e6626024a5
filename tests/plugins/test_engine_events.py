"""The precise index, fed events shaped as the engines' and their connectors' source makes them."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.msgpack import encode

from tests.plugins.test_precise import Rig
from warmroute.testing import request
from warmroute.wire.kv_events import Decoder

SIZE, BLOCKS = 4, 12
TOKENS = list(range(100, 100 + SIZE * BLOCKS))


def stored(start, end, medium="GPU", *, kept=None, group=0, kind="full_attention", **more):
    """As vLLM's `cache_full_blocks`: a masked block has tokens but no hash. Block n's hash is n."""
    return {
        "type": "BlockStored",
        "block_hashes": [n for n in range(start + 1, end + 1) if kept is None or n in kept],
        "parent_block_hash": start or None,
        "token_ids": TOKENS[start * SIZE : end * SIZE],
        "block_size": SIZE,
        "medium": medium,
        "group_idx": group,
        "kv_cache_spec_kind": kind,
    } | more


def removed(*hashes, medium="GPU", group=0):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium, "group_idx": group}


def placeholder(block, medium="CPU", group=0):
    """What vLLM's OffloadingConnector sends by default."""
    return stored(0, 0, medium, group=group, kind=None, block_hashes=[block], block_size=0)


def window(start, end, kept=None, tokens=2 * SIZE + 1, group=1):
    more = {"kind": "sliding_window", "kv_cache_spec_sliding_window": tokens}
    return stored(start, end, kept=kept, group=group, **more)


class Server(Rig):
    def __init__(self, **parameters):
        super().__init__(**parameters)
        self.decoder = Decoder()
        self.known = self.index.caches.servers[self.servers["a"]]

    def publish(self, *events):
        batch = self.decoder.decode(encode([1.0, events, 0]))
        assert not batch.failures
        self.apply("a", *batch.events)

    def match(self, blocks=BLOCKS, salt=""):
        ids = struct.pack(f"<{blocks * SIZE + 1}I", *TOKENS[: blocks * SIZE], 1)
        ask = request("x", "base", token_ids=[ids], cache_salt=salt)
        return self.index.of(self.router.send(ask).legs[0].cycle)

    def tiers(self, *args, **more):
        """Matched blocks by tier."""
        tiers = self.match(*args, **more).tiers
        return {tier: each[self.servers["a"]] // SIZE for tier, each in tiers.items()}


MEDIA = {
    "CPU": ("cpu", 8),
    "cpu": ("cpu", 8),
    "CPU_PINNED": ("cpu", 8),
    "STORAGE": ("storage", 4),
    "DISK": ("disk", 4),
    "EXTERNAL": ("external", 4),
    "Tape": ("tape", 4),
}


@pytest.mark.parametrize("medium", MEDIA)
def test_each_medium_is_a_tier_and_unknown_ones_weigh_less_than_cpu_memory(medium):
    server, (tier, worth) = Server(), MEDIA[medium]
    server.publish(stored(0, 10), stored(0, 10, medium), removed(*range(1, 11)))
    assert server.tiers() == {tier: 10}
    assert server.match().blocks == {server.servers["a"]: worth}


def test_a_block_counts_in_its_fastest_tier_whatever_came_first():
    server = Server(indexerConfig={"kvCacheBackendConfigs": [{"name": "CPU", "weight": 1}]})
    server.publish(stored(0, 9, "DISK"), stored(0, 5, "CPU"), stored(0, 2))
    assert server.tiers() == {"gpu": 2, "cpu": 3, "disk": 4}


OFFLOADS = {
    "placeholders": [placeholder(n) for n in (1, 2, 3)],
    "self-describing, without the salt": [stored(0, 3, "CPU")],
    "Mooncake": [stored(n, n + 1, "cpu", kind=None, token_ids=[]) for n in range(3)],
}


@pytest.mark.parametrize("events", OFFLOADS.values(), ids=OFFLOADS)
def test_offloaded_blocks_keep_the_tokens_and_salt_that_they_had_on_the_gpu(events):
    server = Server()
    server.publish(stored(0, 3, extra_keys=[["team"], None, None]), *events, removed(3, 2, 1))
    assert (server.tiers(salt="team"), server.tiers()) == ({"cpu": 3}, {})


def test_lmcache_s_chunks_match_as_the_gpu_s_blocks():
    def chunk(name, parent, start, end):
        """It has hashes of its own, and names no group."""
        fields = {"block_hashes": [name], "parent_block_hash": parent, "group_idx": None}
        return stored(start, end, "cpu", kind=None, block_size=(end - start) * SIZE, **fields)

    server = Server()
    server.publish(
        stored(0, 11), chunk(-71, None, 0, 4), chunk(72, -71, 4, 8), chunk(73, 72, 8, 10)
    )
    assert server.tiers() == {"gpu": 11}
    server.publish(removed(*range(3, 12)))
    assert server.tiers() == {"gpu": 2, "cpu": 8}
    server.publish(removed(73, 72, medium="cpu"))
    assert server.tiers() == {"gpu": 2, "cpu": 2}


def test_blocks_that_are_reported_again_go_with_one_removal():
    server = Server()
    server.publish(stored(0, 4))
    server.publish(stored(0, 4), stored(4, 6))
    server.publish(stored(0, 6), stored(0, 2))
    assert server.tiers() == {"gpu": 6}
    server.publish(removed(*range(1, 7)))
    assert (server.tiers(), server.index.caches.index.blocks) == ({}, 0)


@pytest.mark.parametrize(("start", "end"), [(0, 1), (3, 4), (0, 5)])
def test_a_block_that_was_computed_twice_outlives_one_removal(start, end):
    server = Server()
    server.publish(stored(0, 4), stored(start, end), removed(*range(start + 1, end + 1)))
    assert server.tiers() == {"gpu": 4}


def test_the_estimate_fills_in_once_a_supposed_report_proves_to_have_been_a_copy():
    server = Server()
    server.publish(stored(0, 4), stored(0, 4), removed(4, 3, 2, 1))
    assert server.known.whole
    server.publish(stored(4, 5))
    assert not server.known.whole


def test_a_hybrid_model_s_match_ends_at_a_checkpoint():
    server = Server()
    server.publish(window(0, 10, {3, 4, 9, 10}, group=0), stored(0, 10, group=1))
    assert [server.tiers(n) for n in (12, 9, 3)] == [{"gpu": 10}, {"gpu": 4}, {}]
    server.publish(removed(9, group=0))
    assert server.tiers() == {"gpu": 4}


def test_a_hybrid_model_s_repeated_report_adds_no_checkpoint():
    server = Server()
    server.publish(stored(0, 10), window(0, 10, {9, 10}))
    server.publish(stored(0, 10), window(0, 10))
    assert server.tiers(8) == {}
    server.publish(removed(10, group=1))
    assert server.tiers() == {}


def test_an_offloaded_state_serves_a_hit_and_the_tiers_end_with_it():
    server = Server()
    server.publish(stored(0, 10), stored(0, 10, kept={6}, group=1, kind="mamba"))
    server.publish(stored(0, 10, "CPU"), placeholder(6, group=1))
    server.publish(removed(6, group=1), removed(*range(3, 11)))
    assert server.tiers() == {"gpu": 2, "cpu": 4}


def test_a_model_without_full_attention_is_left_to_the_estimate():
    server = Server()
    server.publish(window(0, 10, group=0))
    assert not server.known.whole


SOME_BLOCKS = st.sets(st.integers(1, BLOCKS))
MOST_BLOCKS = st.sets(st.integers(1, BLOCKS), max_size=4).map(set(range(1, BLOCKS + 1)).difference)
# A window in tokens, 0 for a Mamba state, or None for more full attention.
GROUPS = st.tuples(st.none() | st.integers(0, 4 * SIZE), SOME_BLOCKS | MOST_BLOCKS)


@given(st.lists(GROUPS, max_size=3), st.integers(1, BLOCKS), st.integers(0, 2))
def test_a_match_is_the_longest_that_every_group_can_serve(groups, asked, reports):
    def event(number, tokens):
        if tokens:
            return window(0, BLOCKS, tokens=tokens, group=number)
        return stored(0, BLOCKS, group=number, kind="mamba" if tokens == 0 else "full_attention")

    def serves(tokens, held, end):
        first_token = 0 if tokens is None else max(0, end * SIZE - max(1, tokens - 1))
        return held.issuperset(range(first_token // SIZE + 1, end + 1))

    server = Server()
    for _ in range(1 + reports):
        server.publish(stored(0, BLOCKS), *(event(n, g[0]) for n, g in enumerate(groups, 1)))
    for number, (_, held) in enumerate(groups, 1):
        server.publish(removed(*set(range(1, BLOCKS + 1)) - held, group=number))
    want = max(n for n in range(asked + 1) if all(serves(*group, n) for group in groups))
    assert server.tiers(asked) == ({"gpu": want} if want else {})
