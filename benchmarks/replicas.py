"""Two workers and two replicas against one process: hit rate and attainment over real HTTP."""

import sys
from contextlib import ExitStack

from benchmarks import live, rig
from tests import processes
from tests.real.cluster import valkey
from warmroute.cli.scenario import load_workload
from warmroute.sim.experiment import summarize
from warmroute.workload.catalog import adapter_names

RATE, REQUESTS = 80, 3200
TARGETS = ["--ttft-target-ms", 2000, "--tpot-target-ms", 50]


def start(stack, layout, urls):
    def router(*flags):
        return stack.enter_context(processes.router(urls, *TARGETS, *flags)).url

    if "replicas" not in layout:
        return router("--workers", 2 if "workers" in layout else 1)
    store = [] if "no store" in layout else ["--store", stack.enter_context(valkey()).url]
    return stack.enter_context(rig.peer("nginx", [router(*store), router(*store)])).url


def main(*names):
    print("| Hit rate, on target | one process | two workers | two replicas | the same, no store |")
    print("|---|---|---|---|---|")
    for name in names or ("prefix", "lora"):
        workload, cells = load_workload(name), []
        adapters = ["--adapters", *adapter_names(64)] if workload.adapters else []
        for layout in ("one", "two workers", "two replicas", "two replicas, no store"):
            with ExitStack() as stack:
                fleet = stack.enter_context(processes.fleet(8, "--block-tokens", 512, *adapters))
                url = start(stack, layout, fleet.urls)
                point = summarize(live.replay(url, name, workload, RATE, REQUESTS), workload, RATE)
            cells.append(f"{point.hit_rate:.1%}, {point.attainment:.1%}")
        print(f"| {name}, {RATE}/s | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
