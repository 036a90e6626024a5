"""A new replica takes traffic only once it knows what the others do."""

import asyncio

import pytest

from tests import processes
from tests.cluster.test_lost_store import mock_store
from tests.core.sync.test_sharing import exchange
from tests.harness import until
from tests.plugins.test_pausing import SYSTEM, replica, session_of
from warmroute.cluster import peers
from warmroute.plugins.default_policy.sessions import Sessions


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(peers, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(peers, "LISTEN_SECONDS", 0.05)


async def probe(router):
    reply = await router.get("/readyz", admin=True)
    return reply.status, reply.body


async def test_it_is_not_ready_while_a_peer_is_still_telling_its_caches(lab, quick):
    url, _ = await mock_store(lab)
    router = await lab.router(await lab.scripted(), store=url, store_keys=("none",), wait=False)
    sharing = router.runtime._peers.sharing
    sharing.warmed_at = float("inf")
    await until(lambda: router.runtime.readiness.settled and router.runtime._store.connected)
    await asyncio.sleep(2 * peers.LISTEN_SECONDS)
    assert await probe(router) == (503, b"learning from other replicas\n")
    sharing.warmed_at = 0
    await until(lambda: router.runtime.readiness.wants_traffic)
    assert await probe(router) == (200, b"ok\n")


async def test_a_store_that_is_down_stops_no_rollout(lab, monkeypatch):
    monkeypatch.setattr(peers, "LONGEST_CATCH_UP_SECONDS", 0.05)
    url = f"redis://127.0.0.1:{processes.free_port()}"
    router = await lab.router(await lab.scripted(), store=url, store_keys=("none",))
    await until(lambda: router.runtime.readiness.wants_traffic)


def test_it_learns_the_idle_sessions_and_the_memory_that_they_hold():
    def cached(router):
        (sessions,) = (p for p in router.dispatcher.scheduler.plugins if isinstance(p, Sessions))
        caches = (sessions.tracker.server(e).sessions for e in router.fleet.endpoints.values())
        return [(each.tokens, [context.session.name for context in each.idle]) for each in caches]

    old, new = replica("1"), replica("2")
    prompts = {str(n): SYSTEM + f"Task {n}. " * 900 for n in range(4)}
    for name, prompt in prompts.items():
        session_of(old, prompt, name, team="search")
        old.sharing.take()
    for _ in range(3):  # The old one then asks too, and is told its own sessions.
        new.sharing.take()
    exchange(old, new)
    assert new.sharing.warmed_at == new.now and not new.sharing.unreadable
    assert cached(new) == cached(old) and sum(len(names) for _, names in cached(new)) == 4
    assert session_of(new, prompts["2"] + "Go on.", "next", team="search") == "2"
    assert session_of(new, prompts["3"] + "Go on.", "other", team="batch") == "other"
