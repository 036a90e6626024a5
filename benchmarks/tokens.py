"""The tokens that a router on one core carries, and how long it delays them.

The servers and the clients share this process and another core. Each token's text is the time at
which it was made. The servers obey `stream_interval`, which no client sets.
"""

import argparse
import asyncio
import os
import re
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import chain, repeat
from random import Random
from statistics import median, quantiles
from typing import NamedTuple

import uvloop

from benchmarks import instant, rig
from tests import processes
from tests.harness import STREAM_HEAD, chunk
from warmroute.mock.replies import Completion

SERVERS = 16
# Bytes of a prompt, and the share of requests with that size.
PROMPTS = {2_000: 0.6, 32_000: 0.35, 400_000: 0.05}
ANSWER_TOKENS, TOKENS_PER_SECOND = (200, 600), (20, 100)
RAMP_SECONDS, SETTLE_SECONDS, MEASURE_SECONDS = 1.5, 0.5, 2.5
# The first wave shows each server's speed, and the next whether it obeys `stream_interval`.
WARM_UP_WAVES, WARM_UP_STREAMS, WARM_UP_TOKENS = 3, 16 * SERVERS, 24
# Reading the time in every stream would take the clients' core from making load.
TIMED_ONE_IN = 4
DIRECT, BATCHED = "no router", "warmroute, every 50 ms"
# In this router's turns, the servers ignore `stream_interval`.
GATHERED = "warmroute, every 50 ms, older servers"
ROUTERS = {
    "warmroute": rig.deployed,
    BATCHED: lambda urls: rig.deployed(urls, "--relay-interval", "50ms"),
    GATHERED: lambda urls: rig.deployed(urls, "--relay-interval", "50ms"),
    "vllm-router": partial(rig.peer, "vllm-router", threads=1),
    "vllm-router 0.1.14": partial(rig.peer, "vllm-router", threads=1, is_older=True),
    "smg": partial(rig.peer, "smg", threads=1),
    "nginx": partial(rig.peer, "nginx"),
}

SLOT = "@"
EVENT = Completion(instant.REPLY.id, "base", instant.REPLY.created, False, [SLOT]).token(0)
EVENT = EVENT.replace(SLOT.encode(), b"%b")
TOKEN_MARK, STAMP = b"~", re.compile(rb"~(\d{15})")
MAX_TOKENS = re.compile(rb'"max_tokens": ?(\d+)')


def token():
    return b"%b%015d" % (TOKEN_MARK, time.monotonic_ns() // 1000)


class Engines:
    """Writes the tokens of all streams, each at a rate of its own, to the millisecond."""

    def __init__(self):
        self.rng, self.due, self.step = Random(0), defaultdict(list), 0
        self.obey_interval = True

    def add(self, server):
        server.gap_ms = round(1000 / self.rng.uniform(*TOKENS_PER_SECOND))
        self.due[self.step + server.gap_ms].append(server)

    async def run(self):
        began = time.monotonic()
        while True:
            await asyncio.sleep(0.001)
            last, self.step = self.step, int((time.monotonic() - began) * 1000)
            for step in range(last + 1, self.step + 1):
                for server in self.due.pop(step, ()):
                    # Counted from now, so that engines which fall behind do not write in bursts.
                    if server.write_token():
                        self.due[self.step + server.gap_ms].append(server)


class Server(instant.Server):
    def __init__(self, engines):
        self.engines = engines

    def begin_stream(self):
        self.length, self.sent = int(MAX_TOKENS.search(self.first + self.last)[1]), 1
        self.per_event = self.asked_interval() if self.engines.obey_interval else 1
        self.unsent = []
        self.transport.write(STREAM_HEAD + chunk(EVENT % token()))
        self.engines.add(self)

    def write_token(self):
        """True if more are to follow."""
        if self.transport.is_closing():
            return False
        if self.sent >= self.length:
            self.transport.write(self.ending(self.length))
            return False
        self.sent += 1
        self.unsent.append(token())
        if len(self.unsent) == self.per_event or self.sent == self.length:
            self.transport.write(chunk(EVENT % b"".join(self.unsent)))
            self.unsent.clear()
        return True


class Client(rig.Client):
    """Its `events` are tokens, however many an event has."""

    def on_body(self, data):
        self.events += data.count(TOKEN_MARK)


class TimedClient(Client):
    def __init__(self, requests, delays_us):
        super().__init__(requests)
        self.delays_us = delays_us

    def on_body(self, data):
        now = time.monotonic_ns() // 1000
        for stamp in STAMP.findall(data):
            self.events += 1
            self.delays_us.append(now - int(stamp))


class Turn(NamedTuple):
    tokens_per_second: float
    router_cores: float
    load_cores: float
    median_ms: float
    p99_ms: float

    @property
    def tokens_per_core(self):
        return self.tokens_per_second / self.router_cores


def requests(rng, prompts):
    """One client's. Its first answer is cut short at random, as if it had begun earlier."""
    for share in chain([rng.random()], repeat(1)):
        (size,) = rng.choices(list(PROMPTS), PROMPTS.values())
        yield prompts[size].request(True, max(2, round(share * rng.randint(*ANSWER_TOKENS))))


async def warm_up(url, prompts):
    """Whole answers, from which a router can learn its servers. A turn is shorter than most."""
    for _ in range(WARM_UP_WAVES):
        requests = (prompts.request(True, WARM_UP_TOKENS) for _ in range(WARM_UP_STREAMS))
        clients = [await rig.connect(url, iter(())) for _ in range(WARM_UP_STREAMS)]
        await rig.send_on(clients, requests)
        for client in clients:
            client.transport.close()


async def turn(urls, clock, streams, prompts, seed):
    loop, rng, delays_us, clients = asyncio.get_running_loop(), Random(seed), [], []
    began = time.monotonic()
    for number in range(streams):
        mine = requests(Random(rng.random()), prompts)
        timed = number % TIMED_ONE_IN == 0
        make = partial(TimedClient, mine, delays_us) if timed else partial(Client, mine)
        port = int(urls[number % len(urls)].rpartition(":")[2])
        clients.append(loop.create_task(loop.create_connection(make, "127.0.0.1", port)))
        if (ahead := began + RAMP_SECONDS * number / streams - time.monotonic()) > 0:
            await asyncio.sleep(ahead)
    clients = [client for _, client in await asyncio.gather(*clients)]
    await asyncio.sleep(SETTLE_SECONDS)

    def read():
        return time.monotonic(), sum(c.events for c in clients), clock(), time.process_time()

    delays_us.clear()
    before = read()
    await asyncio.sleep(MEASURE_SECONDS)
    seconds, *used = (after - start for after, start in zip(read(), before, strict=True))
    percentiles = quantiles(delays_us, n=100)
    for client in clients:
        if client.done.done():
            client.done.result()  # Raises what went wrong.
        client.done.cancel()
        client.transport.abort()
    await asyncio.sleep(0.3)  # The router hangs up on the servers.
    return Turn(*(each / seconds for each in used), percentiles[49] / 1e3, percentiles[98] / 1e3)


def report(streams, turns):
    print(f"\n| {streams:,} streams | Tokens a second | Router's core | Load's core ", end="")
    print("| CPU a token, µs | Tokens a CPU second | Median delay added, ms | P99 added, ms |")
    print("|---" * 8 + "|")
    middle = {name: Turn(*map(median, zip(*each, strict=True))) for name, each in turns.items()}
    direct = middle.pop(DIRECT)
    for name, mid in middle.items():
        per_core = median(each.tokens_per_core for each in turns[name])
        print(
            f"| {name} | {mid.tokens_per_second:,.0f} | {mid.router_cores:.0%} "
            f"| {mid.load_cores:.0%} | {1e6 / per_core:.1f} | {per_core:,.0f} "
            f"| {mid.median_ms - direct.median_ms:.1f} | {mid.p99_ms - direct.p99_ms:.1f} |"
        )
    print(f"\nWith no router: {direct.tokens_per_second:,.0f} tokens a second, ", end="")
    print(f"delayed {direct.median_ms:.1f} ms at the median and {direct.p99_ms:.1f} ms at P99.")
    carried = {name: [each.tokens_per_core for each in turns[name]] for name in middle}
    ours = [name for name in carried if name.startswith("warmroute")]
    for name in ours:
        for peer in (other for other in carried if other not in ours):
            ratio = rig.paired_ratio(carried[name], carried[peer])
            print(f"Tokens a CPU second, {name} ÷ {peer}: {ratio}", flush=True)


async def measure(args):
    loop, engines = asyncio.get_running_loop(), Engines()
    ports = [processes.free_port() for _ in range(SERVERS)]
    for port in ports:
        await loop.create_server(partial(Server, engines), "127.0.0.1", port, backlog=8192)
    urls, writing = [f"http://127.0.0.1:{port}" for port in ports], loop.create_task(engines.run())
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        targets = {DIRECT: (urls, lambda: 0.0)}
        for name in args.only:
            router = await asyncio.to_thread(stack.enter_context, ROUTERS[name](urls))
            rig.pin(router.pid, cores[0])
            targets[name] = ([router.url], rig.cpu_clock(router))
        rig.pin(os.getpid(), cores[-1])
        prompts = {size: rig.Prompts(size) for size in PROMPTS}
        for name in args.only:
            engines.obey_interval = name != GATHERED
            await warm_up(targets[name][0][0], rig.Prompts(min(PROMPTS), shared_part=0))
        for streams in args.streams:
            turns = {name: [] for name in targets}
            for seed in range(args.rounds):
                for name in reversed(targets) if seed % 2 else targets:
                    engines.obey_interval = name != GATHERED
                    turns[name].append(await turn(*targets[name], streams, prompts, seed))
            report(streams, turns)
    writing.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", type=int, nargs="+", default=[250, 1000])
    parser.add_argument("--only", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    args = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("it needs two cores: one for the router, and one for the load")
    uvloop.run(measure(args))


if __name__ == "__main__":
    main()
