"""Replicas that share through real Valkey, and what dying costs."""

from contextlib import ExitStack

import psutil
import pytest
from redis import Redis

from benchmarks import release
from tests import processes
from tests.cli.test_workers import cached
from tests.real.cluster import valkey
from tests.real.traffic import failures, next_servers, steady

KEY, PREVIOUS_RELEASE = "0123456789abcdef" * 4, "07f10de"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        stack.fleet = stack.enter_context(processes.fleet(4))
        stack.store = stack.enter_context(valkey())
        yield stack


def replica(stack, peers, *flags, keys=KEY, env=None, database=""):
    flags = ["--store", stack.store.url + database, "--name-endpoint", *flags]
    env = (env or {}) | {"WARMROUTE_STORE_KEYS": keys}
    program = stack.enter_context(processes.router(stack.fleet.urls, *flags, env=env))
    return program.wait_until(lambda: program.metric("warmroute_peers") == peers)


def in_flight(router):
    return sum(endpoint["in_flight"] for endpoint in router.endpoints())


def indexed(router):
    return router.metric("llm_d_epp_prefix_indexer_size")


def test_a_new_replica_warms_up_and_then_each_sees_the_other_s_placements(stack):
    one = replica(stack, 0)
    assert not any(cached(one.url, n) for n in range(20))
    two = replica(stack, 4, "--workers", 2)  # Each of its workers has two peers.
    two.wait_until(lambda: indexed(two) == indexed(one))
    assert all(cached(two.url, n) for n in range(20))
    assert not any(cached(two.url, n) for n in range(20, 40))
    assert all(cached(one.url, n) for n in range(20, 40))


def test_sharing_never_pauses_in_an_upgrade_and_ends_encrypted(stack):
    with release.environments(PREVIOUS_RELEASE) as versions:
        older = replica(stack, 0, keys="", env=versions[PREVIOUS_RELEASE])
        assert not cached(older.url, 0)
        for step, keys in enumerate((f"none\n{KEY}", f"{KEY}\nnone", KEY), 1):
            older.wait_until(lambda older=older: not older.metric("warmroute_peers"))
            newer = replica(stack, 1, keys=keys)
            for first, (one, other) in enumerate([(older, newer), (newer, older)]):
                prompts = range(20 * step + 10 * first, 20 * step + 10 * first + 10)
                assert not any(cached(one.url, n) for n in prompts)
                other.wait_until(lambda one=one, other=other: indexed(other) == indexed(one))
                assert all(cached(other.url, n) for n in prompts)
            assert cached(newer.url, 0)
            assert "cannot be read" not in older.output + newer.output
            older.kill()
            older = newer
    with Redis(host="127.0.0.1", port=stack.store.port).pubsub() as channel:
        channel.subscribe("warmroute")
        assert channel.get_message(timeout=5)["type"] == "subscribe"
        cached(newer.url, 1)
        said = b"".join(channel.get_message(timeout=5)["data"] for _ in range(4))
    assert b"default/" not in said


def test_a_replica_with_another_key_is_not_heard_and_the_log_says_why(stack):
    one, _ = replica(stack, 0), replica(stack, 0, keys=KEY[::-1])
    one.wait_until(lambda: "encrypted with a key that this replica lacks" in one.output)
    assert not one.metric("warmroute_peers")
    assert KEY not in one.output


def test_a_killed_replica_s_load_expires_and_the_other_loses_nothing(stack):
    one, two = replica(stack, 0), replica(stack, 1)
    with steady(one.url) as results:
        with steady(two.url, tokens=2000):
            one.wait_until(lambda: in_flight(one) > 6)
            two.kill()
        one.wait_until(lambda: not one.metric("warmroute_peers"))
        next_servers(one, results)
    one.wait_until(lambda: not in_flight(one))
    assert not failures(results)


def test_losing_valkey_fails_nothing_and_sharing_resumes_with_it(stack):
    one, two = replica(stack, 0), replica(stack, 1)
    with steady(one.url) as first, steady(two.url) as second:
        stack.store.kill()
        one.wait_until(lambda: "no store at" in one.output and not one.metric("warmroute_peers"))
        assert not any(cached(one.url, n) for n in range(20))
        stack.enter_context(valkey(stack.store.port))
        for each in (one, two):
            each.wait_until(lambda each=each: each.metric("warmroute_peers"))
        next_servers(two, second)
    assert not failures(first + second)
    assert all(cached(two.url, n) for n in range(20))


def test_no_request_waits_on_a_frozen_valkey(stack):
    one = replica(stack, 0)
    one.wait_until(lambda: one.metric("warmroute_store_connected"))
    psutil.Process(stack.store.pid).suspend()
    with steady(one.url) as results:
        one.wait_until(lambda: not one.metric("warmroute_store_connected"))
        next_servers(one, results)
    assert not failures(results)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_worker_fails_only_the_streams_that_it_held(stack, victim):
    router = replica(stack, 2, "--workers", 2)
    worker = sorted(psutil.Process(router.pid).children(), key=lambda child: child.pid)[victim]
    with steady(router.url, clients=12, tokens=40) as results:
        next_servers(router, results, 24)
        worker.suspend()
        clients = [c for c in worker.net_connections() if c.laddr.port == router.port and c.raddr]
        worker.kill()
        next_servers(router, results)
    assert 0 < failures(results).total() <= len(clients)
    router.wait_until(lambda: not in_flight(router))


def test_fleets_in_different_databases_do_not_hear_each_other(stack):
    apart = replica(stack, 0, database="/1")
    # `apart` has spoken since before these two found each other.
    one, _ = replica(stack, 0, database="/2"), replica(stack, 1, database="/2")
    one.wait_until(lambda: one.metric("warmroute_peers") == 1)
    assert apart.metric("warmroute_peers") == 0
