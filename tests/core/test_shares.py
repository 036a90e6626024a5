"""The one rule by which teams share what is bounded."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.core.api.shares import SharedRing, SharedTable, Shares


@settings(max_examples=30)
@given(st.text("aaabc", max_size=60))
def test_a_store_stays_full_and_keeps_each_team_s_newest_up_to_an_equal_part(teams):
    table, ring = SharedTable(9), SharedRing(9)
    for number, team in enumerate(teams):
        table.put(team, number, team)
        ring.append(team, number)
    for kept in (list(table.entries), [n for run in ring.newest_first() for n in run]):
        assert len(kept) == min(len(teams), 9)
        for team in set(teams):
            assert set([n for n, each in enumerate(teams) if each == team][-3:]) <= set(kept)
    assert table.shares.held == Counter(table.entries.values())


def test_a_table_counts_sizes_and_renews_a_key_that_is_put_again():
    table = SharedTable(10)
    for key, size in [("old", 4), ("new", 4), ("old", 5)]:
        table.put("flood", key, size, size)
    table.put("late", "late", 3, 3)
    assert table.entries == {"old": 5, "late": 3} and table.shares.free == 2


def test_room_that_cannot_be_taken_back_is_lent_to_each_newcomer_up_to_its_part():
    shares = Shares(12)
    for team in "abc":
        while shares.has_room(team, 1):
            shares.add(team, 1)
    assert shares.held == {"a": 12, "b": 6, "c": 4}
