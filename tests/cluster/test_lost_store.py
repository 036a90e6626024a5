"""Replicas that lose the store keep to their shares of teams' limits."""

import asyncio

import pytest

from tests.core.admission.test_team_limits import RATE, limits, wait_for
from tests.harness import until
from warmroute.cluster import peers, redis
from warmroute.core.api.team import Team
from warmroute.core.sync import replicas
from warmroute.core.sync.replicas import Replicas


def one_of_three():
    found = Replicas()
    for now in range(10):
        found.heard(b"two", now)
        found.heard(b"three", now)
        assert found.share(True, now) == 1
    return found


def test_a_replica_keeps_to_its_share_until_it_hears_the_others_again():
    found = one_of_three()
    assert [found.share(False, now) for now in (11, 13, 9000)] == [1, 1 / 3, 1 / 3]
    # A store that comes and goes does not make it forget them.
    assert [found.share(True, 9001), found.share(False, 9002)] == [1 / 3, 1 / 3]
    found.heard(b"two", 9003)
    assert [found.share(True, now) for now in (9003, 9007)] == [2 / 3, 1]


def test_a_replica_that_stopped_while_the_store_worked_is_left_no_share():
    found = one_of_three()
    found.heard(b"two", 13)
    assert [found.share(True, 13), found.share(False, 20)] == [1, 1 / 2]


def test_a_share_of_the_rate_outlasts_a_new_teams_file():
    found = limits()
    found.keep_to(1 / 3, 0)
    found.use([Team("a", tokens_per_minute=RATE)], 0)
    admitted = sum(100 for tick in range(1200) if not wait_for(found, tick / 20))
    assert admitted == pytest.approx(RATE / 3, rel=0.1)


@pytest.mark.parametrize(("most", "here"), [(9, 3), (8, 2), (1, 1), (0, 12)])
def test_a_share_of_the_open_requests_locks_nobody_out(most, here):
    found = limits(max_open_requests=most)
    found.keep_to(1 / 3, 0)
    assert sum(not wait_for(found, 0, prompt=1) for _ in range(12)) == here


async def mock_store(lab):
    """Its URL, and its clients' connections."""
    writers, subscribers = [], []

    def array(*words):
        return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words)

    async def store(reader, writer):
        writers.append(writer)
        while line := await reader.readline():
            words = []
            for _ in range(int(line[1:])):
                words.append(
                    (await reader.readexactly(int((await reader.readline())[1:]) + 2))[:-2]
                )
            if words[0] == b"SUBSCRIBE":
                subscribers.append(writer)
                writer.write(array(b"subscribe", words[1], b"1"))
                continue
            for each in subscribers if words[0] == b"PUBLISH" else ():
                each.write(array(b"message", *words[1:]))
            writer.write(b"+OK\r\n")

    server = await asyncio.start_server(store, "127.0.0.1", 0)
    lab.stack.callback(server.close)
    return f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}?protocol=2", writers


async def test_two_routers_halve_a_limit_when_their_store_goes(lab, monkeypatch):
    monkeypatch.setattr(peers, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(replicas, "SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(redis, "RETRY_SECONDS", 60)
    url, writers = await mock_store(lab)
    engine = await lab.scripted()
    routers = [await lab.router(engine, store=url, store_keys=("none",)) for _ in range(2)]
    await until(lambda: all(router.runtime._peers.sharing.peers for router in routers))
    for writer in writers:
        writer.transport.abort()
    for router in routers:
        found = router.runtime.dispatcher.team_limits
        found.use([Team("a", max_open_requests=4)], 0)
        await until(lambda found=found: found._share < 1)
        assert sum(not wait_for(found, 0) for _ in range(4)) == 2
