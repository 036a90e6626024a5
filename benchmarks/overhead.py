"""Router CPU per request and per streamed chunk, beside the Rust routers and nginx."""

import argparse
import json
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from statistics import median

import uvloop

from benchmarks import rig
from tests import processes
from warmroute.config.loader import preset_text

SIZES = {"1 KB": (1_000, 10_000), "32 KB": (32_000, 3_000), "400 KB": (400_000, 500)}
STREAMS, EVENTS = 128, 300
ROUTERS = {
    "warmroute": processes.router,
    "vllm-router": partial(rig.peer, "vllm-router"),
    "vllm-router, 1 thread": partial(rig.peer, "vllm-router", threads=1),
    "smg": partial(rig.peer, "smg"),
    "smg, 1 thread": partial(rig.peer, "smg", threads=1),
    "nginx": partial(rig.peer, "nginx"),
}


async def measure(router, share=1.0, streams=STREAMS):
    """Microseconds for each size, then for a chunk."""
    costs = []
    for size, count in SIZES.values():
        prompts, count = rig.Prompts(size), int(count * share)
        await rig.send(router.url, prompts, count // 5)
        before = rig.cpu_seconds(router)
        await rig.send(router.url, prompts, count)
        costs.append((rig.cpu_seconds(router) - before) / count * 1e6)
    before = rig.cpu_seconds(router)
    events = await rig.send(router.url, rig.Prompts(1000), streams, streams, stream=True)
    assert events == streams * EVENTS, f"only {events} events arrived"
    return [*costs, (rig.cpu_seconds(router) - before) / events * 1e6]


def row(name, values, digits=0):
    print(f"| {name} | " + " | ".join(f"{value:,.{digits}f}" for value in values) + " |")


def split_costs(urls, runs):
    """Every request split over a prefill and a decode server, against none."""
    roles = ["prefill", "decode"] * (len(urls) // 2)
    entries = [
        {"address": "127.0.0.1", "port": url.rpartition(":")[2], "labels": {"llm-d.ai/role": role}}
        for url, role in zip(urls, roles, strict=True)
    ]
    costs = {"plain": [], "split": []}
    with tempfile.NamedTemporaryFile("w") as listing:
        print(json.dumps({"endpoints": entries}), file=listing, flush=True)
        for _ in range(runs):
            with processes.router(urls) as router:
                costs["plain"].append(uvloop.run(measure(router))[1:3])
            config = preset_text("pd-decode-first")
            with processes.router(
                [], "--endpoints-file", listing.name, "--config-text", config
            ) as router:
                costs["split"].append(uvloop.run(measure(router))[1:3])
    plain, split = ([*map(median, zip(*each, strict=True))] for each in costs.values())
    print("| CPU, µs | 32 KB | 400 KB |\n|---|---|---|")
    row("plain, default policy", plain)
    row("split, pd-decode-first", split)
    row("ratio", [s / p for s, p in zip(split, plain, strict=True)], 2)


@contextmanager
def release(commit, urls):
    """The router as it was at that commit."""
    with tempfile.TemporaryDirectory() as folder:
        source = subprocess.check_output(["git", "archive", commit, "src"], cwd=processes.ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
        with processes.router(urls, env={"PYTHONPATH": f"{folder}/src"}) as router:
            yield router


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    parser.add_argument("--split", action="store_true", help="measure split requests instead")
    parser.add_argument("--against", metavar="COMMIT", help="also measure warmroute as it was then")
    args = parser.parse_args()
    routers = {name: ROUTERS[name] for name in args.only}
    if args.against:
        routers = {args.against: partial(release, args.against)} | routers
    runs = {name: [] for name in routers}
    with rig.instant_servers(8, 100, EVENTS) as urls:
        if args.split:
            split_costs(urls, args.runs)
            return
        # Routers take turns, so that a noisy minute does not fall on one of them.
        for _ in range(args.runs):
            for name in runs:
                with routers[name](urls) as router:
                    runs[name].append(uvloop.run(measure(router)))
    medians = {name: [*map(median, zip(*costs, strict=True))] for name, costs in runs.items()}
    print(f"| CPU, µs | {' | '.join(SIZES)} | chunk |\n|---|---|---|---|---|")
    for name, costs in medians.items():
        row(name, costs)
    rust = [costs for name, costs in medians.items() if name.startswith(("vllm", "smg"))]
    if rust and "warmroute" in medians:
        columns = zip(medians["warmroute"], *rust, strict=True)
        row("warmroute over the cheapest Rust row", [c[0] / min(c[1:]) for c in columns], 2)
    if args.against and "warmroute" in medians:
        ratios = [
            [ours / theirs for ours, theirs in zip(*pair, strict=True)]
            for pair in zip(runs["warmroute"], runs[args.against], strict=True)
        ]
        row(f"warmroute over {args.against}", [*map(median, zip(*ratios, strict=True))], 2)


if __name__ == "__main__":
    main()
