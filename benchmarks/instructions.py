"""The router's instructions per request and per streamed chunk, counted by Valgrind.

A count hardly changes with the machine's load. It leaves out the kernel, and what the CPU's caches
save, so a change that is aimed at those needs `benchmarks.overhead` too.
"""

import argparse
import asyncio
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import uvloop

from benchmarks import instant, release, rig, without
from tests import processes
from tests.harness import chunk

# Bytes of a prompt, and the requests that are counted.
SIZES = {"1 KB": (1_000, 256), "32 KB": (32_000, 128)}
COLUMNS = [*SIZES, "chunk"]
SERVERS, CLIENTS, CHUNKS_PER_STREAM = 8, 32, 50
# Valgrind slows the router some fifty times, which would multiply the share of its timers' work.
FLAGS = ("--refresh-metrics-interval", "1h", "--metrics-staleness-threshold", "2h")
FLAGS += ("--health-interval", "1h", "--health-timeout", "10m")
START_SECONDS = 300
# The remaining timers are counted alone for this long, and subtracted. The slowest runs every 2 s.
IDLE_SECONDS = 8


class Counter:
    def __init__(self, router, folder):
        self.router, self.folder, self.per_unit = router, folder, []
        self.dumps, self.taken_at, self.idle_per_second = 0, 0.0, 0.0

    async def tell(self, *command):
        command = ["callgrind_control", *command, str(self.router.pid)]
        await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)

    async def take(self):
        """The instructions and the seconds since the last call."""
        await self.tell("--dump")
        self.dumps += 1
        dump, since = Path(self.folder, f"out.{self.dumps}"), self.taken_at
        self.taken_at = dump.stat().st_mtime
        total = int(re.search(r"^totals: (\d+)", dump.read_text(), re.MULTILINE)[1])
        return total, self.taken_at - since

    async def start(self):
        await self.tell("--instr=on")
        await self.take()
        await asyncio.sleep(IDLE_SECONDS)
        total, seconds = await self.take()
        self.idle_per_second = total / seconds

    @asynccontextmanager
    async def counting(self, units):
        await self.take()
        yield
        total, seconds = await self.take()
        self.per_unit.append((total - self.idle_per_second * seconds) / units)


async def count_requests(counter, clients, size, count):
    prompts = rig.Prompts(size)
    # These fill the caches, and let the interpreter specialise the code.
    await rig.send_on(clients, (prompts.request() for _ in range(2 * CLIENTS)))
    async with counter.counting(count):
        await rig.send_on(clients, (prompts.request() for _ in range(count)))


async def count_chunks(counter, clients):
    """A stream gets its next token when the last has arrived, so no two share a read."""
    prompts, token = rig.Prompts(1000), chunk(instant.REPLY.token(0))
    expected = sum(client.events for client in clients)

    async def step():
        nonlocal expected
        expected += CLIENTS
        for server in instant.streams:
            server.transport.write(token)
        async with asyncio.timeout(60):
            while sum(client.events for client in clients) < expected:
                await asyncio.sleep(0.005)

    for client in clients:
        client.go_on(iter([prompts.request(stream=True)]))
    for _ in range(10):
        await step()
    async with counter.counting(CLIENTS * CHUNKS_PER_STREAM):
        for _ in range(CHUNKS_PER_STREAM):
            await step()


async def measure(urls, launcher, env, columns):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        valgrind = ["valgrind", "--tool=callgrind", "--instr-atstart=no"]
        valgrind += [f"--callgrind-out-file={folder}/out", *launcher]
        env = env | {"PYTHONHASHSEED": "0"}
        starting = rig.deployed(urls, *FLAGS, env=env, launcher=valgrind, timeout=START_SECONDS)
        router = await asyncio.to_thread(stack.enter_context, starting)
        counter = Counter(router, folder)
        clients = [await rig.connect(router.url, iter(())) for _ in range(CLIENTS)]
        await counter.start()
        for column in columns:
            if column in SIZES:
                await count_requests(counter, clients, *SIZES[column])
            else:
                await count_chunks(counter, clients)
        for client in clients:
            client.done.cancel()
            client.transport.abort()
    instant.streams.clear()
    return [*counter.per_unit, counter.idle_per_second]


async def compare(routers, columns):
    ports = [processes.free_port() for _ in range(SERVERS)]
    for port in ports:
        await asyncio.get_running_loop().create_server(instant.Server, "127.0.0.1", port)
    urls, first = [f"http://127.0.0.1:{port}" for port in ports], None
    print(f"| Instructions | {' | '.join(columns)} | Idle, a second |")
    print("|---" * (len(columns) + 2) + "|")
    for name, (launcher, env) in routers.items():
        counts = await measure(urls, launcher, env, columns)
        first = first or counts
        cells = [f"{n:,.0f} ({n / base:.3f})" for n, base in zip(counts, first, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="also count warmroute as it was then")
    parser.add_argument("--without", nargs="+", choices=without.TRICKS, default=[])
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    args = parser.parse_args()
    if not shutil.which("valgrind"):
        parser.error("it needs valgrind")
    with release.environments(args.against) as environments:
        routers = {name: (processes.WARMROUTE, env) for name, env in environments.items()}
        routers |= {f"without {trick}": (without.launcher(trick), {}) for trick in args.without}
        # The streams are never ended, so they come last.
        uvloop.run(compare(routers, sorted(args.columns, key=COLUMNS.index)))


if __name__ == "__main__":
    main()
