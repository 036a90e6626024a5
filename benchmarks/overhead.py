"""Router CPU per request and per streamed chunk, beside the Rust routers and nginx."""

import argparse
from functools import partial
from statistics import median

import uvloop

from benchmarks import rig
from tests import processes

SIZES = {"1 KB": (1_000, 10_000), "32 KB": (32_000, 3_000), "400 KB": (400_000, 500)}
STREAMS, EVENTS = 128, 300
TARGETS = [1.0, 0.7, 0.5, 1.0]
ROUTERS = {
    "warmroute": processes.router,
    "vllm-router": partial(rig.peer, "vllm-router"),
    "vllm-router, 1 thread": partial(rig.peer, "vllm-router", threads=1),
    "smg": partial(rig.peer, "smg"),
    "smg, 1 thread": partial(rig.peer, "smg", threads=1),
    "nginx": partial(rig.peer, "nginx"),
}


async def measure(router):
    """Microseconds for each size, then for a chunk."""
    costs = []
    for size, count in SIZES.values():
        prompts = rig.Prompts(size)
        await rig.send(router.url, prompts, count // 5)
        before = rig.cpu_seconds(router)
        await rig.send(router.url, prompts, count)
        costs.append((rig.cpu_seconds(router) - before) / count * 1e6)
    before = rig.cpu_seconds(router)
    events = await rig.send(router.url, rig.Prompts(1000), STREAMS, STREAMS, stream=True)
    assert events == STREAMS * EVENTS, f"only {events} events arrived"
    return [*costs, (rig.cpu_seconds(router) - before) / events * 1e6]


def row(name, values, digits=0):
    print(f"| {name} | " + " | ".join(f"{value:,.{digits}f}" for value in values) + " |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    args = parser.parse_args()
    runs = {name: [] for name in args.only}
    with rig.instant_servers(8, 100, EVENTS) as urls:
        # Routers take turns, so that a noisy minute does not fall on one of them.
        for _ in range(args.runs):
            for name in runs:
                with ROUTERS[name](urls) as router:
                    runs[name].append(uvloop.run(measure(router)))
    medians = {name: [*map(median, zip(*costs, strict=True))] for name, costs in runs.items()}
    print(f"| CPU, µs | {' | '.join(SIZES)} | chunk |\n|---|---|---|---|---|")
    for name, costs in medians.items():
        row(name, costs)
    rust = [costs for name, costs in medians.items() if name.startswith(("vllm", "smg"))]
    if rust and "warmroute" in medians:
        columns = zip(medians["warmroute"], *rust, strict=True)
        row("warmroute over the cheapest Rust row", [c[0] / min(c[1:]) for c in columns], 2)
        row("target", TARGETS, 2)


if __name__ == "__main__":
    main()
