import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.msgpack import encode

from tests.harness import config
from warmroute.core.api.kv_events import Cleared, GroupRemoved, GroupStored, Removed, Stored
from warmroute.plugins.prefix.known_caches import KnownCaches
from warmroute.testing import Router, endpoint, request
from warmroute.wire.kv_events import Decoder

BIG = 2**64 - 5
AS_MAP = {"type": "BlockStored", "block_hashes": [BIG], "token_ids": [1, 2], "block_size": 2}
FORMS = {
    "a map": AS_MAP,
    "a map with new fields": AS_MAP | {"medium": "GPU", "parent_block_hash": None, "new": [1]},
    "a short array": ["BlockStored", [BIG], None, [1, 2], 2],
    "a long array": [
        "BlockStored",
        [BIG],
        None,
        [1, 2],
        2,
        None,
        "GPU",
        None,
        [None],
        0,
        None,
        0,
        1,
    ],
    "SGLang's signed hash": ["BlockStored", [-5], None, [1, 2], 2, None],
    "a digest": ["BlockStored", [b"x" * 24 + BIG.to_bytes(8)], None, [1, 2], 2],
}


def decode(*events):
    return Decoder().decode(encode([1.5, events]))


@pytest.mark.parametrize("raw", FORMS.values(), ids=FORMS)
def test_every_form_is_read(raw):
    assert decode(raw) == (1.5, [Stored([BIG], None, struct.pack("<2I", 1, 2), 2, extras={})], 0)


def test_failures_are_counted_and_spare_the_rest_of_the_batch():
    bad = [AS_MAP | {"token_ids": [1]}, AS_MAP | {"token_ids": [1, -1]}, ["BlockRemoved"], 7, []]
    _, events, failures = decode(
        *bad, ["Future"], ["BlockRemoved", [1], "CPU"], ["AllBlocksCleared"]
    )
    assert (events[0], type(events[1]), failures) == (Removed([1], "cpu"), Cleared, 5)


@pytest.mark.parametrize("keys", [["a", "s"], [["lora", "a", "/path"], ["cache_salt", "s"]]])
def test_the_adapter_and_salt_are_told_from_other_extras(keys):
    (event,) = decode(AS_MAP | {"lora_name": "a", "extra_keys": [keys]}).events
    assert (event.adapter, event.cache_salt, event.extras) == ("a", "s", {})


def test_only_like_removals_in_a_row_are_merged():
    steps = [(1, "GPU"), (2, "GPU"), (3, "CPU"), (4, "CPU")]
    raw = [{"type": "BlockRemoved", "block_hashes": [n], "medium": tier} for n, tier in steps]
    events = decode(*raw[:3], ["AllBlocksCleared"], raw[3]).events
    assert events[:2] + events[3:] == [Removed([1, 2]), Removed([3], "cpu"), Removed([4], "cpu")]


@pytest.mark.parametrize(
    ("kind", "others"),
    [
        ("sliding_window", [GroupStored(1, [BIG], "gpu", 2, 8, True), GroupRemoved(1, [1], "gpu")]),
        ("cross_attention", []),
    ],
)
def test_another_group_s_blocks_are_kept_apart(kind, others):
    removals = [["BlockRemoved", [group], None, group] for group in (1, 0)]
    group = {"group_idx": 1, "kv_cache_spec_kind": kind, "kv_cache_spec_sliding_window": 8}
    assert decode(AS_MAP | group, *removals).events == [*others, Removed([0])]


VALUES = st.recursive(
    st.sampled_from([None, 0, 1, 2, -1, BIG, 1.5, "", "a", "lora", "mamba", b"", b"x", True]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner, max_size=1)
    ),
    max_leaves=6,
)
NAMES = [*AS_MAP, "parent_block_hash", "lora_id", "medium", "lora_name", "extra_keys", "group_idx"]
NAMES += ["kv_cache_spec_kind", "kv_cache_spec_sliding_window"]
DAMAGED = st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2).map(AS_MAP.__or__)


@given(
    st.binary() | VALUES.map(encode) | st.lists(DAMAGED | VALUES).map(lambda e: encode([0.0, e]))
)
def test_no_payload_raises_or_corrupts_the_index(payload):
    caches, server = KnownCaches({}, 1000), endpoint("a")
    caches.begin(server, whole=True)
    caches.apply(server, Decoder().decode(payload).events)
    caches.forget(server)
    assert caches.index.blocks == 0


def test_real_vllm_s_events_predict_its_cached_tokens(shared):
    steps = json.loads((shared / "captures/vllm/kv-events.json").read_text())["steps"][:5]
    model = steps[0]["request"]["body"]["model"]
    server = endpoint("a", models=[model], adapters=["lora-a"])
    router = Router(config("precise-prefix-cache-producer"), [server])
    (index,) = (p for p in router.dispatcher.scheduler.plugins if hasattr(p, "caches"))
    index.caches.begin(server, whole=True)
    decoded = [
        [Decoder().decode(bytes.fromhex(m["frames_hex"][2])) for m in s["messages"]] for s in steps
    ]
    tokens = decoded[0][0].events[0].tokens

    def predicted(step):
        body = step["request"]["body"]
        ask = request("x", body["model"], token_ids=[tokens], cache_salt=body.get("cache_salt", ""))
        match = index.of(router.send(ask).legs[0].cycle)
        return match.blocks.get(server, 0) * match.block_tokens

    for step, batches in zip(steps, decoded, strict=True):
        assert predicted(step) == step["usage"]["prompt_tokens_details"]["cached_tokens"]
        for batch in batches:
            index.caches.apply(server, batch.events)
        assert predicted(step) == 64
