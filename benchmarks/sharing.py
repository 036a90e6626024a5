"""What it costs to apply a peer's request of 1 KB, over what it costs to proxy one.

The recording rows replay a busy peer's messages inside one process. The last row is a real replica
with no traffic of its own, which listens through Valkey to one that proxies as fast as it can.
"""

import argparse
import gc
import json
import secrets
import subprocess
import sys
import time
from collections import deque
from functools import partial
from operator import sub
from statistics import median

import uvloop

from benchmarks import release, rig
from tests import processes
from tests.real.cluster import valkey
from warmroute.config.loader import preset_text
from warmroute.core import Usage
from warmroute.core.sync.state_sync import StateSync
from warmroute.testing import Router, endpoint, request

SERVERS, PROMPT_BYTES, TTFT_TARGET, TPOT_TARGET = 8, 1000, 2.0, 0.05
# As a busy peer sends them.
BATCH_SECONDS, REQUESTS_A_BATCH = 0.02, 20
# The first fill the prefix index, so that each later one evicts, and train the timing model.
WARM_UP_BATCHES, TIMED_BATCHES, CACHE_TOKENS = 850, 150, 32_000
# Batches from a request to its first token and to its end, and the tokens of its answer.
KINDS = {"ends within a batch": (0, 0, 1), "stream": (2, 10, 20)}
PROXIED_REQUESTS = 4000


def replica(name):
    size = {"models": ["base"], "cache_tokens": CACHE_TOKENS, "block_tokens": 16}
    router = Router(preset_text("default"), [endpoint(str(n), **size) for n in range(SERVERS)])
    return router, StateSync(name, router.dispatcher, lambda: None)


def messages(first_token_batches, end_batches, tokens):
    """What a peer with that traffic says, and when."""
    (router, sharing), prompts = replica("peer"), rig.Prompts(PROMPT_BYTES)
    calls, streams = deque(), end_batches > 0
    targets = {"ttft_target": TTFT_TARGET, "tpot_target": TPOT_TARGET}
    for _ in range(WARM_UP_BATCHES + TIMED_BATCHES):
        for _ in range(REQUESTS_A_BATCH):
            asked = request(prompts.text(), stream=streams, arrived_at=router.now, **targets)
            calls.appendleft(router.send(asked))
            router.advance(BATCH_SECONDS / REQUESTS_A_BATCH)
            if streams and len(calls) > first_token_batches * REQUESTS_A_BATCH:
                calls[first_token_batches * REQUESTS_A_BATCH].first_token()
            if len(calls) > end_batches * REQUESTS_A_BATCH:
                calls.pop().finish(Usage(PROMPT_BYTES // 4, tokens, 176))
        yield sharing.take(), router.now


def applying_microseconds(kind):
    said, (router, sharing) = list(messages(*KINDS[kind])), replica("us")
    gc.disable()  # A serving router all but does so too.
    for message, now in said[:WARM_UP_BATCHES]:
        sharing.receive(message, now)
    began = time.process_time()
    for message, now in said[WARM_UP_BATCHES:]:
        sharing.receive(message, now)
    seconds = time.process_time() - began
    still_open = sum(each.in_flight for each in router.fleet.endpoints.values())
    assert (sharing.unreadable, still_open) == (0, KINDS[kind][1] * REQUESTS_A_BATCH)
    return seconds / (TIMED_BATCHES * REQUESTS_A_BATCH) * 1e6


async def serving_microseconds(router, *others):
    """The CPU of each for one request to the first."""
    prompts, everyone = rig.Prompts(PROMPT_BYTES), (router, *others)
    meters = [*map(rig.Meter, everyone, await rig.idle_cores(everyone, seconds=1))]
    await rig.send(router.url, prompts, PROXIED_REQUESTS // 2)
    before = [meter.seconds() for meter in meters]
    await rig.send(router.url, prompts, PROXIED_REQUESTS)
    spent = map(sub, (meter.seconds() for meter in meters), before)
    return [seconds / PROXIED_REQUESTS * 1e6 for seconds in spent]


def measure(urls, env):
    """Microseconds to proxy, to apply each kind, and to listen to a replica."""
    targets = ["--ttft-target-ms", TTFT_TARGET * 1000, "--tpot-target-ms", TPOT_TARGET * 1000]
    with processes.router(urls, *targets, env=env) as router:
        (proxying,) = uvloop.run(serving_microseconds(router))
    command = [sys.executable, "-m", "benchmarks.sharing", "--apply-only"]
    applying = json.loads(subprocess.check_output(command, env=env))
    with valkey() as store:
        keyed = env | {"WARMROUTE_STORE": store.url, "WARMROUTE_STORE_KEYS": secrets.token_hex()}
        start = partial(processes.router, urls, *targets, env=keyed)
        with start() as busy, start() as listener:
            listener.wait_until(lambda: listener.metric("warmroute_peers"))
            _, listening = uvloop.run(serving_microseconds(busy, listener))
    return [proxying, *applying, listening]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--against", metavar="COMMIT", help="also measure warmroute as it was then")
    parser.add_argument("--apply-only", action="store_true", help="print only the µs to apply")
    args = parser.parse_args()
    if args.apply_only:
        print(json.dumps([applying_microseconds(kind) for kind in KINDS]))
        return
    with rig.instant_servers(SERVERS) as urls, release.environments(args.against) as versions:
        runs = [[measure(urls, env) for env in versions.values()] for _ in range(args.runs)]
    kinds = " | ".join(f"applying: {kind}" for kind in KINDS)
    print(f"| CPU, µs (over proxying) | proxying | {kinds} | a replica that only listens |")
    print("|---|---|---|---|---|")
    for name, costs in zip(versions, zip(*runs, strict=True), strict=True):
        proxying, *applying = map(median, zip(*costs, strict=True))
        cells = (f"{each:.1f} ({each / proxying:.2f})" for each in applying)
        print(f"| {name} | {proxying:.0f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
