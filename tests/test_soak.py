"""A seeded run against `serve` in which servers, clients and the config keep failing.

`make soak` runs 200,000 requests of it.
"""

import asyncio
import json
import os
import signal
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from random import Random

import psutil
import uvloop

from tests import processes
from tests.harness import FIXTURES, STREAM_HEAD, Scripted, chunk, config, post, read_message, reply
from warmroute.config.loader import preset_text

SERVERS, CLIENTS = 4, 32
FLAGS = "--health-interval 50ms --health-timeout 300ms --response-timeout 1s --client-timeout 1s"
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
        if draw < 0.005:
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        done = uvloop.run(soak(int(sys.argv[1]), scratch))
    print(
        f"{dict(done.ends)}\n{dict(done.faults)}\nMB and descriptors after each tenth: {done.sizes}"
    )
    early, late = (max(size for size, _ in part) for part in (done.sizes[2:6], done.sizes[6:]))
    assert late <= 1.1 * early, "memory grew"
