"""Two seeded runs against `serve`.

In the first, servers, clients and the config keep failing, and everything must be given back. In
the second, servers suffer every kind of injected fault, and every client must get its own answer.
`make soak` runs 200,000 requests of the first and 100,000 of the second.
"""

import asyncio
import json
import os
import signal
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import count
from pathlib import Path
from random import Random

import aiohttp
import psutil
import uvloop

from tests import answers, processes
from tests.harness import FIXTURES, STREAM_HEAD, Scripted, chunk, config, post, read_message, reply
from tests.sim.schedules import random_faults
from warmroute.config.loader import preset_text
from warmroute.mock.server import MockServer
from warmroute.sim.faults import Kind
from warmroute.sim.spec import EngineSpec

SERVERS, CLIENTS = 4, 32
FLAGS = "--health-interval 50ms --health-timeout 300ms --response-timeout 1s --client-timeout 1s"
# Faults move faster than a hung request ends, so one request may meet more than two of them.
OUTAGE_FLAGS = "--health-interval 100ms --response-timeout 2s --retries 5"
GATE = {"saturationDetector": {"pluginRef": "concurrency-detector"}, "defaultRequestTTL": "300ms"}
CONFIGS = [
    preset_text("default"),
    preset_text("llm-d"),
    config(
        ("concurrency-detector", {"maxConcurrency": 4}),
        featureGates=["flowControl"],
        flowControl=GATE,
    ),
    "plugins: [broken",
]
PAGE = (FIXTURES / "vllm-metrics.txt").read_bytes()
EVENTS = 3


def event(mark):
    return b'data: {"choices":[{"text":"%d"}]}\n\n' % mark


class Server(Scripted):
    def __init__(self, rng):
        super().__init__(self._answer)
        self.rng, self.delay, self.up = rng, 0.0, True
        self.pages["/metrics"] = reply(body=PAGE)

    async def _answer(self, request, reader, writer):
        self.requests.clear(), self.checks.clear()
        asked, draw = request.json, self.rng.random()
        await asyncio.sleep(self.delay)
        if writer.is_closing():
            return
        if "/tokenize" in request.start:  # So a cut stream cannot be continued here.
            writer.write(reply(404))
        elif draw < 0.005:
            writer.write(self.rng.choice([reply(500, b'{"error":{}}'), b"garbage\r\n\r\n"]))
        elif not asked["stream"]:
            writer.write(
                reply(body=b'{"mark":%d,"pad":"%b"}' % (asked["mark"], b"x" * asked["pad"]))
            )
        elif draw < 0.015:
            writer.write(STREAM_HEAD + chunk(event(asked["mark"])))
            writer.close()
        else:
            writer.write(STREAM_HEAD + chunk(event(asked["mark"])))
            await asyncio.sleep(0)
            if writer.is_closing():
                return
            writer.write(
                chunk(event(asked["mark"]) * (EVENTS - 1) + b"data: [DONE]\n\n") + chunk(b"")
            )


class Run:
    def __init__(self, router, servers, path, total):
        self.router, self.servers, self.path, self.total = router, servers, path, total
        self.rng, self.marks, self.ends, self.faults = Random(1), count(), Counter(), Counter()
        self.sizes, self._ignored = [], []

    async def client(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.router.port)
        while (mark := next(self.marks)) < self.total:
            if mark % 250 == 0:
                await self._upset()
            if mark % (self.total // 10) == 0:
                self.sizes.append(self._size())
            draw, stream = self.rng.random(), self.rng.random() < 0.5
            body = {"model": "base", "prompt": f"{mark} " * 150, "mark": mark, "stream": stream}
            writer.write(post(body | {"pad": 8_000_000 if draw < 0.0005 else 0}))
            if draw >= 0.01:
                self.ends[judge(await read_message(reader), mark, stream)] += 1
                continue
            self.ends["did not read" if draw < 0.0005 else "vanished"] += 1
            if draw < 0.0005:
                self._ignored.append(writer)
            else:
                await asyncio.sleep(draw)
                writer.transport.abort()
            reader, writer = await asyncio.open_connection("127.0.0.1", self.router.port)
        writer.close()

    async def _upset(self):
        """Heals one server, and gives another a new trouble."""
        rng = self.rng
        healed, hit = rng.sample(self.servers, 2)
        healed.frozen, healed.delay, healed.pages["/metrics"] = False, 0.0, reply(body=PAGE)
        fault = rng.choice(["killed", "hung", "slow", "garbage metrics", "reload"])
        self.faults[fault] += 1
        if fault == "reload":
            self.path.write_text(rng.choice(CONFIGS))
            os.kill(self.router.pid, signal.SIGHUP)
        elif fault == "garbage metrics":
            hit.pages["/metrics"] = reply(
                body=bytes(rng.sample(PAGE, 500)) + PAGE[: rng.randrange(9999)]
            )
        elif fault == "slow":
            hit.delay = 0.02
        elif fault == "hung":
            hit.frozen = True
            asyncio.get_running_loop().call_later(0.5, setattr, hit, "frozen", False)
        elif hit.up:
            hit.up = False
            hit.stop()
            await asyncio.sleep(rng.uniform(0, 0.2))
            await hit.start(hit.port)
            hit.up = True

    def _size(self):
        process = psutil.Process(self.router.pid)
        return round(process.memory_info().rss / 1e6), process.num_fds()

    async def settle(self):
        """Everything is given back while the clients that do not read are still connected."""

        def is_idle():
            names = ("request_running", "inflight_requests", "flow_control_queue_size")
            busy = any(self.router.metric(f"llm_d_epp_{name}") for name in names)
            return not busy and self._size()[1] <= self.sizes[0][1]

        await asyncio.to_thread(self.router.wait_until, is_idle)
        self.sizes.append(self._size())
        for writer in self._ignored:
            writer.transport.abort()


def judge(answer, mark, stream):
    """A reply is whole and the client's own, or else says that it failed."""
    if answer.status != 200:
        assert "error" in answer.json
        return f"error {answer.status}"
    if not stream:
        assert answer.json["mark"] == mark
        return "whole"
    if answer.body == event(mark) * EVENTS + b"data: [DONE]\n\n":
        return "whole"
    last = answer.body.replace(event(mark), b"").strip().removeprefix(b"data:")
    assert "error" in json.loads(last)
    return "error event"


async def soak(total, folder):
    servers = [Server(Random(number)) for number in range(SERVERS)]
    for server in servers:
        await server.start(processes.free_port())
    (path := Path(folder, "config.yaml")).write_text(CONFIGS[0])
    starting = processes.router([s.url for s in servers], "--config-file", path, *FLAGS.split())
    router = await asyncio.to_thread(starting.__enter__)
    try:
        run = Run(router, servers, path, total)
        await asyncio.gather(*(run.client() for _ in range(CLIENTS)))
        await run.settle()
        assert "Traceback" not in router.output, router.output.partition("Traceback")[2][:2000]
        assert router.metric("llm_d_epp_request_total") <= total == run.ends.total()
    finally:
        with suppress(ProcessLookupError):
            starting.__exit__(None, None, None)
        for server in servers:
            server.stop()
    assert run.ends["whole"] > 0.8 * total and len(run.faults) == 5
    return run


async def test_every_request_is_answered_or_refused_and_all_is_given_back(tmp_path):
    run = await soak(6000, tmp_path)
    assert run.ends["error event"] and run.ends["vanished"] and run.ends["did not read"]


class Outages:
    """Two of six servers fail at a time, so every request could be answered."""

    def __init__(self, router, mocks, total, apart):
        self.router, self.mocks, self.total, self.apart = router, mocks, total, apart
        self.rng, self.marks, self.ends, self.faults = Random(1), count(), Counter(), Counter()
        self.halves = [random_faults(Random(half), range(half, 6, 2)) for half in (0, 1)]

    async def client(self, session):
        while (mark := next(self.marks)) < self.total:
            if mark % self.apart == 0:
                self._move_fault(mark // self.apart % 2)
            rng = Random(mark)
            # Past its eighth word an answer depends on the prompt, so it shows whose it is.
            body = answers.question(f"{mark}?", 16, rng.random() < 0.7, rng.random() < 0.5)
            leaves = rng.random() < 0.005
            end = await answers.ask(session, self.router.url, body, 0.003 if leaves else 60)
            self.ends["left" if leaves and end == "gave up" else end] += 1

    def _move_fault(self, half):
        fault = next(self.halves[half])
        for number in range(half, 6, 2):
            self.mocks[number].fault = fault if number == fault.server else None
        self.faults[fault.kind.value] += 1

    def is_idle(self):
        names = ("request_running", "inflight_requests", "flow_control_queue_size")
        return not (
            any(self.router.metric(f"llm_d_epp_{name}") for name in names)
            or any(mock.open_requests for mock in self.mocks)
        )


async def outages(total, apart):
    """A fault moves on after every `apart` requests."""
    mocks = [MockServer(EngineSpec(block_tokens=64, speed=20), seed=n) for n in range(6)]
    async with AsyncExitStack() as stack:
        for mock in mocks:
            await mock.start(processes.free_port())
            stack.push_async_callback(mock.stop)
        starting = processes.router([mock.url for mock in mocks], *OUTAGE_FLAGS.split())
        router = await asyncio.to_thread(stack.enter_context, starting)
        run = Outages(router, mocks, total, apart)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(run.client(session) for _ in range(CLIENTS)))
        await asyncio.to_thread(router.wait_until, run.is_idle)
        assert "Traceback" not in router.output, router.output.partition("Traceback")[2][:2000]
    assert set(run.ends) == {answers.WHOLE, "left"}, run.ends
    assert run.ends.total() == total and set(run.faults) == set(Kind)
    return run


async def test_every_client_gets_its_own_whole_answer_through_every_kind_of_fault():
    await outages(3500, apart=100)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        done = uvloop.run(soak(int(sys.argv[1]), scratch))
    print(
        f"{dict(done.ends)}\n{dict(done.faults)}\nMB and descriptors after each tenth: {done.sizes}"
    )
    early, late = (max(size for size, _ in part) for part in (done.sizes[2:6], done.sizes[6:]))
    assert late <= 1.1 * early, "memory grew"
    done = uvloop.run(outages(int(sys.argv[2]), apart=1000))
    print(f"{dict(done.ends)}\n{dict(done.faults)}")
