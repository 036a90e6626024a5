"""The precise index: blocks a second through the real subscriber, and bytes a block."""

import argparse
import asyncio
import gc
import re
import subprocess
import sys
import time
from random import Random

import msgspec
import psutil
import uvloop
import zmq

from benchmarks import release
from tests import processes
from warmroute.app.runtime import Runtime
from warmroute.config import load_text
from warmroute.config.endpoints import from_urls
from warmroute.config.settings import Settings
from warmroute.core.api import hashing
from warmroute.core.api.kv_events import Stored
from warmroute.plugins.prefix.block_index import BlockIndex

SERVERS, BLOCKS, BLOCK_TOKENS, RUN = 8, 1_000_000, 16, 32
CONFIG = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: precise-prefix-cache-producer
  parameters: {{kvEventsConfig: {{zmqEndpoint: "{address}"}}}}
"""


def hashes(number):
    rng = Random(number)
    return [rng.getrandbits(64) for _ in range(RUN)]


def publish(address, *topics):
    """Fills the index, then replaces all of it twice. As vLLM does, it removes block by block."""
    socket = zmq.Context().socket(zmq.XPUB)
    socket.xpub_nodrop = True
    socket.connect(address)
    socket.recv()
    tokens, held = Random(1).choices(range(100_000), k=RUN * BLOCK_TOKENS), BLOCKS // RUN
    held -= held % SERVERS
    for number in range(3 * held):
        tokens[0] = number
        old = hashes(number - held) if number >= held else ()
        events = [{"type": "BlockRemoved", "block_hashes": [h], "medium": "GPU"} for h in old]
        stored = {"block_hashes": hashes(number), "token_ids": tokens, "block_size": BLOCK_TOKENS}
        events.append({"type": "BlockStored", "extra_keys": [None] * RUN, **stored})
        sequence, server = divmod(number, SERVERS)
        payload = msgspec.msgpack.encode([time.time(), events, 0])
        socket.send_multipart([topics[server].encode(), sequence.to_bytes(8), payload])
    time.sleep(600)


async def measure(urls):
    address = f"tcp://127.0.0.1:{processes.free_port()}"
    config = load_text(CONFIG.format(address=address))
    (caches,) = (plugin.caches for plugin in config.scheduler.plugins if hasattr(plugin, "caches"))
    runtime = Runtime(config, from_urls(urls), Settings())
    runtime.start()
    await asyncio.sleep(1)
    gc.collect()
    before, held = psutil.Process().memory_info().rss, BLOCKS // RUN // SERVERS * SERVERS
    topics = [f"kv@{url.removeprefix('http://')}@base" for url in urls]
    arguments = ["--publish", address, *topics]
    with processes.running([sys.executable, "-m", "benchmarks.kv_events", *arguments]):
        for title, stored, batches in (("filling", held, held), ("churning", 3 * held, 2 * held)):
            began = time.process_time()
            async with asyncio.timeout(300):
                while caches.counts["stored"] < stored:
                    await asyncio.sleep(0.01)
            rate = batches * RUN / (time.process_time() - began)
            size = (psutil.Process().memory_info().rss - before) / caches.index.blocks
            print(
                f"{title}: {rate:,.0f} blocks stored a CPU second,"
                f" {size:.0f} bytes a block at {caches.index.blocks:,}"
            )
    assert not caches.counts["gap"], caches.counts
    runtime.stop()


def match():
    index, tokens = BlockIndex({}), Random(1).randbytes(400_000)
    for server in range(100):
        index.store(server, Stored(range(6000), None, tokens[: 6000 * 64], BLOCK_TOKENS))
    began = time.process_time()
    for _ in range(100):
        runs, _ = index.match(hashing.chain(tokens, hashing.root("", ""), 64, 1 << 20))
    assert len(runs) == 100
    each = (time.process_time() - began) / 100
    print(f"matching 100,000 tokens that 100 servers hold: {each * 1000:.1f} ms")


def churning_rate(name, folder=processes.ROOT, env=None):
    command = [sys.executable, "-m", "benchmarks.kv_events"]
    output = subprocess.check_output(command, cwd=folder, env=env, text=True)
    print(f"{name}:\n{output}", flush=True)
    return int(re.search(r"churning: ([\d,]+)", output)[1].replace(",", ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--against", metavar="COMMIT", help="also run this benchmark as it was then"
    )
    parser.add_argument("--publish", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.publish:
        publish(*args.publish)
    elif args.against:
        with release.tree(args.against) as (folder, env):
            before = churning_rate(args.against, folder, env)
        print(f"churning, over {args.against}: {churning_rate('warmroute') / before:.2f}")
    else:
        with processes.fleet(SERVERS) as fleet:
            uvloop.run(measure(fleet.urls))
        match()


if __name__ == "__main__":
    main()
