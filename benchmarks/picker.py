"""The picker's CPU behind Envoy beside a bare echo picker, the cost of sharing, and sizing."""

import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import uvloop

from benchmarks import rig
from benchmarks.overhead import row
from benchmarks.scale import decision_microseconds
from tests import processes
from tests.real.cluster import valkey

RUNS = 3
# Bytes of a prompt, and how many requests are sent.
SIZES = {"1 KB": (1_000, 10_000), "32 KB": (32_000, 3_000), "400 KB": (400_000, 500)}
STREAMS, EVENTS = 64, 300


@contextmanager
def behind_envoy(picker, **options):
    with picker as program, processes.envoy(program.port, **options) as envoy:
        program.url = envoy.url
        yield program


@contextmanager
def echo(urls):
    port, server = processes.free_port(), urls[0].removeprefix("http://")
    with processes.running(
        [sys.executable, "-m", "benchmarks.echo_picker", port, server]
    ) as program:
        program.port = port
        yield program.wait_until(lambda: processes.listens(port))


def in_turns(contenders, measuring):
    runs = {name: [] for name in contenders}
    for _ in range(RUNS):
        for name, start in contenders.items():
            with start() as program:
                runs[name].append(uvloop.run(measuring(program)))
    return {name: [*map(median, zip(*costs, strict=True))] for name, costs in runs.items()}


async def measure(program):
    """Microseconds for each size, then for a chunk."""
    costs = await measure_requests([program], share=0.25)
    before = rig.cpu_seconds(program)
    events = await rig.send(program.url, rig.Prompts(1000), STREAMS, STREAMS, stream=True)
    assert events == STREAMS * EVENTS, f"only {events} events arrived"
    return [*costs, (rig.cpu_seconds(program) - before) / events * 1e6]


def against_echo():
    with rig.instant_servers(8, 50, EVENTS) as urls:
        epp = partial(processes.router, urls, command="epp")
        contenders = {
            "echo picker": lambda: behind_envoy(echo(urls)),
            "warmroute epp": lambda: behind_envoy(epp()),
            "without reply bodies": lambda: behind_envoy(epp(), reply_bodies=False),
        }
        costs = in_turns(contenders, measure)
    print(f"| CPU, µs | {' | '.join(SIZES)} | chunk |\n|---|---|---|---|---|")
    for name, values in costs.items():
        row(name, values)
    pairs = zip(costs["warmroute epp"], costs["echo picker"], strict=True)
    row("warmroute over echo", [ours / bare for ours, bare in pairs], 2)


@contextmanager
def pair(urls, *flags, workers=False, command="serve"):
    """Two processes that each take half of the clients."""
    with ExitStack() as stack:
        flags = [*flags, "--workers", 2] if workers else flags
        env = processes.STORE_KEY if "--store" in flags else None
        start = partial(processes.router, urls, *flags, command=command, env=env)
        starts = [start()] if workers else [start(), start()]
        yield [
            stack.enter_context(each if command == "serve" else behind_envoy(each))
            for each in starts
        ]


async def measure_requests(programs, share=1.0):
    costs = []
    for size, count in SIZES.values():
        prompts, count = rig.Prompts(size), int(count * share)
        urls = [program.url for program in programs]
        await rig.send(urls, prompts, count // 5)
        before = sum(map(rig.cpu_seconds, programs))
        await rig.send(urls, prompts, count)
        costs.append((sum(map(rig.cpu_seconds, programs)) - before) / count * 1e6)
    return costs


def sharing():
    print(f"\n| CPU of both, µs a request | {' | '.join(SIZES)} |\n|---|---|---|---|")
    with rig.instant_servers(8) as urls, valkey() as store:
        for command, share in (("epp", 0.25), ("serve", 1.0)):
            two = partial(pair, urls, command=command)
            contenders = {"two apart": two, "two replicas": partial(two, "--store", store.url)}
            if command == "serve":  # One Envoy thread has one connection, so it feeds one worker.
                contenders["two workers"] = partial(two, workers=True)
            costs = in_turns(contenders, partial(measure_requests, share=share))
            row(f"{command}, two apart", apart := costs.pop("two apart"))
            for name, values in costs.items():
                ratios = [shared / alone for shared, alone in zip(values, apart, strict=True)]
                row(f"{command}, {name}, over that", ratios, 2)


def sizing():
    """100k tokens in and 1k out at 50 tokens a second, on 100 servers, at 8 requests a second.

    Watching the servers costs the same at any rate, so only the rest is multiplied.
    """
    count, apart = 160, 0.125

    async def costs(program):
        (idle,) = await rig.idle_cores([program])
        meter, prompts = rig.Meter(program, idle), rig.Prompts(400_000, shared_part=0.95)
        before = meter.seconds()
        events = await rig.send(program.url, prompts, count, count, stream=True, apart=apart)
        assert events == count * 1000
        return idle, (meter.seconds() - before) / count

    print("\n| 100k in, 1k out | Idle, cores | CPU a request | Cores at 100/s | MB |")
    print("|---|---|---|---|---|")
    with rig.instant_servers(100, 50, 1000) as urls:
        epp = partial(processes.router, urls, command="epp")
        for name, start in {
            "serve": lambda: processes.router(urls),
            "epp": lambda: behind_envoy(epp()),
            "epp, without reply bodies": lambda: behind_envoy(epp(), reply_bodies=False),
        }.items():
            with start() as program:
                idle, each = uvloop.run(costs(program))
                size = rig.megabytes(program)
            figures = f"{idle:.2f} | {each * 1000:.0f} ms | {idle + each * 100:.1f} | {size:.0f}"
            print(f"| {name} | {figures} |", flush=True)


def thousand():
    for size in (1_000, 400_000):
        cost = decision_microseconds(1000, size, in_flight=1000, count=400)
        print(f"a decision among 1,000 servers, {size // 1000} KB prompt: {cost:.0f} µs")


if __name__ == "__main__":
    for part in (against_echo, sharing, sizing, thousand):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
