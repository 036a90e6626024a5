from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from warmroute.core.api import hashing
from warmroute.plugins.prefix.prefix_index import PrefixIndex


def chain(text):
    return hashing.chain(text.encode(), 1, 1, 1000)


class Plain:
    """The same promises, kept the slow way: one LRU entry for each block."""

    def __init__(self):
        self.held = {holder: {} for holder in "xy"}

    def add(self, holder, hashes, capacity):
        held = self.held[holder]
        for block in reversed(hashes):
            held.pop(block, None)
            held[block] = None
        while len(held) > capacity:
            del held[next(iter(held))]

    def match(self, hashes):
        counts = {h: sum(block in held for block in hashes) for h, held in self.held.items()}
        return {holder: count for holder, count in counts.items() if count}


TEXT = st.text("ab", max_size=9)
STEP = st.tuples(st.sampled_from(["add"] * 6 + ["drop"]), st.sampled_from("xy"), TEXT)


@settings(max_examples=400)
@given(st.lists(STEP, max_size=30), st.integers(0, 20))
def test_it_agrees_with_a_plain_lru(steps, capacity):
    index, plain = PrefixIndex(), Plain()
    for action, holder, text in steps:
        if action == "add":
            index.match(hashes := chain(text))
            index.add(holder, hashes, capacity)
            plain.add(holder, chain(text), capacity)
        else:
            index.drop(holder)
            plain.held[holder].clear()
        for _, _, probe in steps:
            assert index.match(chain(probe + "a")) == plain.match(chain(probe + "a"))
        assert index.blocks(holder) == len(plain.held[holder])
    for holder in "xy":
        index.drop(holder)
    assert not index._by_first_hash


@given(st.lists(TEXT, max_size=8), TEXT)
def test_undo_restores_what_was_held(earlier, text):
    index = PrefixIndex()
    for each in earlier:
        index.add("x", chain(each), 1000)
    before = [index.match(chain(each)) for each in (*earlier, text)], index.blocks("x")
    index.undo("x", index.add("x", chain(text), 1000))
    assert ([index.match(chain(each)) for each in (*earlier, text)], index.blocks("x")) == before


def test_undo_spares_blocks_that_a_later_request_used():
    index = PrefixIndex()
    write = index.add("x", chain("abcdef"), 100)
    index.add("x", chain("abcX"), 100)
    index.undo("x", write)
    assert index.match(chain("abcdef")) == {"x": 3}


def test_bookkeeping_is_bounded_for_unique_and_for_repeated_prompts():
    index = PrefixIndex()
    for number in range(3000):
        index.add("x", chain(f"shared {number}"), 50)
        index.add("y", chain("always the same"), 50)
    assert len(index._by_first_hash) <= 65
    assert sum(len(shelf.writes) for shelf in index._shelves.values()) <= 51


@given(st.binary(max_size=700), st.integers(1, 5), st.integers(1, 400))
def test_chain_equals_a_loop_over_blocks(data, size, limit):
    want, seed = [], 7
    for start in range(0, len(data), size):
        seed = xxh3_64_intdigest(data[start : start + size], seed)
        want.append(seed)
    assert hashing.chain(data, 7, size, limit) == want[:limit]
