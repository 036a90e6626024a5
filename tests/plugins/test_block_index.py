import struct
from collections import Counter
from itertools import takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmroute.core.api import hashing
from warmroute.core.api.kv_events import Removed, Stored
from warmroute.plugins.prefix.block_index import BlockIndex

WEIGHTS = {"gpu": 1.0, "cpu": 0.8}
WORTH = WEIGHTS | {"disk": 0.4}


def pack(tokens):
    return struct.pack(f"<{len(tokens)}I", *tokens)


def keys(*tokens):
    return hashing.chain(pack(tokens), hashing.root("", ""), 4, len(tokens))


def test_copies_are_counted_in_each_tier():
    index = BlockIndex(WEIGHTS)
    for _ in range(2):
        index.store("a", Stored([1, 2], None, pack([7, 8]), 1))
    index.remove("a", Removed([1, 2]))
    assert index.match(keys(7, 8, 9)) == ({"a": 2}, {"gpu": {"a": 2}})
    index.store("a", Stored([2], None, b"", 0, "cpu"))
    index.remove("a", Removed([2]))
    assert index.match(keys(7, 8, 9)) == ({"a": 2}, {"gpu": {"a": 1}, "cpu": {"a": 1}})
    index.remove("a", Removed([1]))
    assert index.match(keys(7, 8, 9)) == ({}, {"gpu": {}, "cpu": {}})


def test_a_block_after_an_unknown_parent_or_an_image_matches_no_text():
    index = BlockIndex(WEIGHTS)
    assert not index.store("a", Stored([2], 1, pack([7]), 1))
    index.store("b", Stored([1, 2, 3], None, pack([7, 8, 9]), 1, extras={1: b"image"}))
    assert index.match(keys(7, 8, 9))[0] == {"b": 1}


PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=4).map(tuple)
ACTIONS = st.sampled_from(["store", "store", "store", "remove", "remove", "drop"])


@given(st.lists(st.tuples(ACTIONS, st.sampled_from("abc"), st.sampled_from([*WORTH]), PROMPTS)))
def test_it_agrees_with_a_plain_count_of_copies(steps):
    index, copies = BlockIndex(WEIGHTS), Counter()
    for action, holder, tier, prompt in steps:
        prefixes = [prompt[: n + 1] for n in range(len(prompt))]
        hashes = [int("".join(map(str, (1, *prefix))), 2) for prefix in prefixes]
        if action == "store":
            assert index.store(holder, Stored(hashes, None, pack(prompt), 1, tier))
            copies.update((holder, tier, prefix) for prefix in prefixes)
        elif action == "remove":
            index.remove(holder, Removed(hashes[-1:], tier))
            copies -= Counter([(holder, tier, prompt)])
        else:
            index.drop(holder)
            copies = Counter({key: n for key, n in copies.items() if key[0] != holder})
        best = {
            h: [
                max((WORTH[t] for g, t, p in copies if (g, p) == (h, prefix)), default=0)
                for prefix in [(*prompt, 0)[: n + 1] for n in range(len(prompt) + 1)]
            ]
            for h in "abc"
        }
        want = {h: list(takewhile(bool, worth)) for h, worth in best.items() if worth[0]}
        runs, tiers = index.match(keys(*prompt, 0))
        weighted = {h: sum(WORTH[t] * tiers[t].get(h, 0) for t in tiers) for h in runs}
        assert runs == {h: len(run) for h, run in want.items()}
        assert weighted == pytest.approx({h: sum(run) for h, run in want.items()})
        assert index.blocks == copies.total()
