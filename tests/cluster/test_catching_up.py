"""A new replica takes traffic only once it knows what the others do."""

import asyncio

import pytest

from tests import processes
from tests.cluster.test_lost_store import mock_store
from tests.harness import until
from warmroute.cluster import peers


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
