"""Faults seen in other routers, which the policy that needs no config must not have."""

from collections import Counter

import pytest

from warmroute.config.loader import preset_text
from warmroute.testing import Router, endpoint, request


@pytest.fixture
def router():
    idle = {"waiting": 0, "running": 0, "kv_usage": 0, "max_adapters": 2}
    fleet = [endpoint(f"s{n}", models=["base"], adapters="abcdefgh", **idle) for n in range(8)]
    return Router(preset_text("default"), fleet)


def test_s1_a_burst_between_two_scrapes_is_spread(router):
    counts = Counter(router.send(f"{n} " * 300).endpoint for n in range(64))
    assert len(counts) == 8 and max(counts.values()) <= 9


def test_s2_a_hot_prefix_spreads_before_its_server_queues(router):
    system = "s" * 16_000
    warm = router.send(system).finish().endpoint
    assert router.send(system + "light load").finish().endpoint == warm
    counts = Counter(router.send(system + f"{n} " * 200).endpoint for n in range(200))
    assert len(counts) == 8 and max(counts.values()) < 60


def test_s3_chats_with_one_opening_each_return_to_their_own_server(router):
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
