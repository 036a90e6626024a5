"""Pairs of load tests with a known order or a known flaw, and the verdict on each."""

import re
from random import Random

import pytest

from tests.report.made_up import load_test, pair
from warmroute.report.bench_verdict import UNLIKE

SEEDS = range(4)


def winner(tempting, other):
    """The run that the headline puts first, which must not depend on the order of the two."""
    named = set()
    for runs in (pair(tempting, other, "TO"), pair(other, tempting, "OT")):
        found = re.search(r'"(\w)" is (better|ahead)', runs.conclusion()[0])
        named.add(found and {"T": "tempting", "O": "other"}[found[1]])
    (name,) = named
    return name


def failing(rng, requests, share):
    """In one outage, or scattered."""
    count = max(1, round(share * requests))
    first = rng.randrange(requests - count + 1)
    places = rng.choice([range(first, first + count), rng.sample(range(requests), count)])
    return lambda rate, n: n in places


def stall(rng, requests):
    first = rng.randrange(requests // 2)
    return {"stages": {10: lambda n: first <= n < first + requests // 4}, "ttft": 0.4}


# What the faster run has, what the other has, and who may win. None is no winner.
PAIRS = {
    "only faster": lambda rng, n: ({}, {}, {"tempting"}),
    "the other fails": lambda rng, n: ({}, {"fails": failing(rng, n, rng.random())}, {"tempting"}),
    "it fails a few": lambda rng, n: (
        {"fails": failing(rng, n, rng.uniform(0, 0.05))},
        {},
        {"other", None},
    ),
    "it fails many": lambda rng, n: (
        {"fails": failing(rng, n, rng.uniform(0.2, 1)), "ttft": None},
        {"fails": failing(rng, n, 0.01), "ttft": None},
        {"other"},
    ),
    "it sheds load to stay on target": lambda rng, n: (
        {"fails": failing(rng, n, rng.uniform(0.01, 0.3)), "ttft": 0.1},
        {"stages": {10: 0}, "ttft": 0.1},
        {None},
    ),
    "it failed at a lighter load": lambda rng, n: (
        {"stages": {5: 1, 10: 1}, "fails": lambda rate, place: rate == 5 and place < n / 5},
        {"stages": {5: 1, 10: 1}},
        {None},
    ),
    "it has the capacity, but fails": lambda rng, n: (
        {"stages": {10: 1, 20: 1}, "capacity": 25, "fails": failing(rng, n, 0.05), "ttft": 0.4},
        {"stages": {10: 1, 20: 0}, "capacity": 14, "ttft": 0.4},
        {None},
    ),
    "it stalls once": lambda rng, n: (stall(rng, n), {"ttft": 0.4}, {"other"}),
    "it is shorter": lambda rng, n: ({"requests": int(n * rng.uniform(0.1, 0.85))}, {}, {None}),
    "it was stopped": lambda rng, n: ({"stopped_by": "interrupted"}, {}, {None}),
    "it found the cache warm": lambda rng, n: (
        {"cached": rng.uniform(0.1, 1), "load": {"base_seed": 1}},
        {},
        {None},
    ),
    "it may have, and the server does not say": lambda rng, n: (
        {"cached": None, "seed": 7},
        {"cached": None, "seed": 7},
        {None},
    ),
    "its earlier stage warmed the cache": lambda rng, n: (
        {"stages": {5: 1, 10: 1}, "cached": 0.9},
        {"cached": 0.5},
        {None},
    ),
    "it earned its hits": lambda rng, n: ({"cached": rng.uniform(0.1, 1)}, {}, {"tempting"}),
    "new prompts, and the server does not say": lambda rng, n: (
        {"cached": None},
        {"cached": None},
        {"tempting"},
    ),
}


@pytest.mark.parametrize("make", PAIRS.values(), ids=PAIRS)
def test_the_verdict_is_never_the_wrong_way_round(make):
    for seed in SEEDS:
        rng = Random(seed)
        requests = rng.randrange(60, 120)
        fast, slow, allowed = make(rng, requests)
        both = {"stages": {10: 1}, "requests": requests, "ttft": rng.choice([None, 0.4])}
        tempting = load_test(**both | {"pace": rng.uniform(0.3, 0.8), "seed": 2 * seed} | fast)
        other = load_test(**both | {"seed": 2 * seed + 1} | slow)
        assert winner(tempting, other) in allowed, seed


def test_a_run_that_sent_less_than_it_was_asked_to_is_not_ranked():
    lighter = load_test({10: 1}, pace=0.5)
    lighter["stages"][0]["load_summary"]["achieved_rate"] = 6
    assert pair(load_test({10: 1}), lighter).conclusion() == [
        UNLIKE,
        'At 10/s, the rates that were really sent differ: 10/s in "before" and 6/s in "after".',
    ]


def test_runs_that_cannot_be_ranked_still_tell_of_their_failures():
    outage = load_test({10: 1}, requests=50, fails=lambda _, n: n < 10)
    told = pair(load_test({10: 1}), outage).conclusion()[-1]
    assert told == '"after" failed more: 10 of its 50 requests failed, against 0 of 200.'
