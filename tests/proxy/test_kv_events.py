import asyncio
import json
from functools import partial
from itertools import count

import pytest
import zmq
import zmq.asyncio
from msgspec.msgpack import encode

from tests.harness import config, reply, until
from tests.processes import free_port
from warmroute.config.endpoints import from_text
from warmroute.wire.kv_events import END_OF_REPLAY

PRECISE = "precise-prefix-cache-producer"


def precise(**events):
    return config("risk-picker", (PRECISE, {"kvEventsConfig": events}))


def caches(router):
    return next(p for p in router.runtime.config.scheduler.plugins if p.type == PRECISE).caches


class Engine:
    """Publishes what the test says. Batch n stores block n, as a child of block n - 1."""

    def __init__(self, lab):
        self._lab, self.history, self.time = lab, {}, 0.0
        context = zmq.asyncio.Context()
        lab.stack.callback(context.destroy, 0)
        self.socket, self._replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        self.ports = [s.bind_to_random_port("tcp://127.0.0.1") for s in (self.socket, self._replay)]

    async def connect(self, replay=None):
        """`replay` is the frames before each sequence number in a replay, or None for none."""
        ports = {"socketPort": self.ports[0]}
        if replay is not None:
            ports["replaySocketPort"] = self.ports[1]
            self._lab.stack.callback(asyncio.create_task(self._answer(replay)).cancel)
        text = precise(podDiscoveryConfig=ports)
        self.router = await self._lab.router(await self._lab.scripted(), config=text)
        self.caches = caches(self.router)
        await asyncio.wait_for(self.socket.recv(), 10)  # The subscription.

    def make(self, *numbers):
        for n in numbers:
            self.time += 1
            stored = ["BlockStored", [n], n - 1 if n else None, [n], 1]
            self.history[n] = encode([self.time, [stored]])

    async def publish(self, *numbers):
        for n in numbers:
            if n not in self.history:
                self.make(n)
            await self.socket.send_multipart([b"", n.to_bytes(8), self.history[n]])

    async def expect(self, blocks, whole):
        def state():
            known = self.caches.servers.get(self.router.endpoints[0])
            return self.caches.index.blocks, known and known.whole

        await until(lambda: state() == (blocks, whole))

    async def _answer(self, head):
        while True:
            peer, _, first = await self._replay.recv_multipart()
            wanted = [[n.to_bytes(8), self.history[n]] for n in sorted(self.history)]
            for frames in (*(w for w in wanted if w[0] >= first), [END_OF_REPLAY, b""]):
                await self._replay.send_multipart([peer, b"", *head, *frames])


@pytest.mark.parametrize("head", [[b"topic"], []], ids=["with topic", "older"])
async def test_a_gap_is_replayed(lab, head):
    engine = Engine(lab)
    engine.make(*range(7))
    await engine.connect(replay=head)
    await engine.expect(7, True)
    await engine.publish(7, 8)
    await engine.expect(9, True)
    engine.make(9, 10, 11, 12)
    await engine.publish(11, 12, 13)
    await engine.expect(14, True)
    assert (engine.caches.counts["gap"], engine.caches.counts["restart"]) == (1, 0)


async def test_without_replay_a_gap_ends_the_trust(lab, caplog):
    await (engine := Engine(lab)).connect()
    await engine.publish(0, 1)
    await engine.expect(2, True)
    await engine.publish(4)
    await engine.expect(0, False)
    assert "KV events were missed" in caplog.text
    assert await engine.router.metric("warmroute_kv_events_total", kind="gap") == 1


@pytest.mark.parametrize("replay", [None, []])
async def test_a_sequence_that_starts_again_forgets_the_server(lab, replay):
    await (engine := Engine(lab)).connect(replay)
    await engine.publish(0, 1, 2)
    await engine.expect(3, True)
    engine.history.clear()
    await engine.publish(0)
    await engine.expect(1, True)


async def test_a_restart_after_only_a_replay_is_noticed_by_its_time(lab):
    (engine := Engine(lab)).make(0, 1, 2)
    await engine.connect([])
    await engine.expect(3, True)
    engine.history.clear()
    await engine.publish(0)
    await engine.expect(1, True)


async def test_malformed_messages_never_stop_the_subscriber(lab):
    await (engine := Engine(lab)).connect()
    for frames in (
        [b""],
        [b"", b"short", b""],
        [b"", bytes(8), b"\xc1"],
        [b"", b"\xff" * 8, b"\x90"],
    ):
        await engine.socket.send_multipart(frames)
    await engine.publish(0, 1)
    await engine.expect(2, True)
    assert await engine.router.metric("warmroute_kv_events_total", kind="malformed") == 4


async def test_a_server_cannot_send_the_router_to_another_host(lab):
    engine, server = Engine(lab), await lab.scripted()
    said = {"0": {"endpoint": f"tcp://127.0.0.2:{engine.ports[0]}"}}
    server.pages["/kv_event_sources"] = reply(body=json.dumps(said).encode())
    await lab.router(server, config=precise())
    assert await asyncio.wait_for(engine.socket.recv(), 10) == b"\x01"


@pytest.mark.parametrize(("entry", "offset"), [("name: a, rank: 1", 1), ("name: a-rank-1", 0)])
async def test_the_port_is_offset_by_the_rank_and_never_by_the_name(lab, entry, offset):
    engine, server = Engine(lab), await lab.scripted()
    ports = {"socketPort": engine.ports[0] - offset}
    router = await lab.router(config=precise(podDiscoveryConfig=ports))
    text = f"endpoints: [{{{entry}, address: 127.0.0.1, port: {server.port}}}]"
    router.runtime.set_endpoints(from_text(text, "f")[0])
    assert await asyncio.wait_for(engine.socket.recv(), 10) == b"\x01"


async def ask(router, number, model="base", **more):
    body = {"model": model, "prompt": f"{number:4}" * 500, "max_tokens": 1, **more}
    answer = await router.post(body)
    return answer.json["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("listens", [False, True], ids=["dialling", "listening"])
async def test_predictions_match_the_fleet_across_evictions_a_reset_and_a_restart(lab, listens):
    address = f"tcp://127.0.0.1:{free_port()}" if listens else ""
    options = {"adapters": ["x"], "kv_events": address, "cache_tokens": 3000}
    (server,) = await lab.vllm(**options)
    router = await lab.router(server, config=precise(zmqEndpoint=address))
    known = caches(router)

    exact = partial(router.metric, "warmroute_prefix_exact_requests_total", plugin_name=PRECISE)

    async def reset_and_check():
        await until(lambda: known.servers)
        # An event that comes before the subscription does is only noticed at the next.
        for number in count(100):
            await ask(router, number)
            if known.index.blocks:
                break
        await router.session.post(server.url + "/reset_prefix_cache")
        await until(lambda: not known.index.blocks)
        before, hits = await exact(), 0
        for number in [0, 0, 1, 0, 2, 3, 4, 5, 6, 1, 6]:
            for more in ({}, {"model": "x"}, {"cache_salt": "s"})[: 3 if number < 1 else 1]:
                sent = known.counts["stored"]
                hits += (hit := await ask(router, number, **more) == 496)
                await until(lambda: hit or known.counts["stored"] > sent)  # noqa: B023
        assert hits == 7
        assert await exact() - before == 17

    await reset_and_check()
    await server.stop()
    await until(lambda: not known.servers)
    (server,) = await lab.vllm(port=server.port, **options)
    await reset_and_check()
    assert await router.metric("warmroute_prefix_precise") == 1
