"""Two workers and two replicas against one process: hit rate and attainment over real HTTP."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import rig
from tests import processes
from tests.real.cluster import valkey
from warmroute.cli.options.scenario import load_workload
from warmroute.report.stats import Record
from warmroute.sim.experiment import summarize
from warmroute.workload.catalog import adapter_names

RATE, REQUESTS, SEED = 80, 3200, 101
TARGETS = ["--ttft-target-ms", 2000, "--tpot-target-ms", 50]


def start(stack, layout, urls):
    env = processes.STORE_KEY if "replicas" in layout and "no store" not in layout else None

    def router(*flags):
        return stack.enter_context(processes.router(urls, *TARGETS, *flags, env=env)).url

    if "replicas" not in layout:
        return router("--workers", 2 if "workers" in layout else 1)
    store = [] if "no store" in layout else ["--store", stack.enter_context(valkey()).url]
    return stack.enter_context(rig.peer("nginx", [router(*store), router(*store)])).url


def replay(url, source, workload, rate, requests):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--workload", source, "--rate", rate, "--requests", requests, "--seed", SEED]
        if workload.adapters:
            flags += [
                "--split",
                ",".join(f"{name}={share}" for name, share in workload.adapters.items()),
            ]
        command = [*processes.WARMROUTE, "bench", url, *flags, "--model", "base", "--workers", 1]
        command += ["--per-request", "--out", folder]
        subprocess.run([*map(str, command)], check=True, capture_output=True)
        rows = json.loads(Path(folder, "per_request_lifecycle_metrics.json").read_text())
    records = [
        Record(
            info["scheduled_time"],
            info["input_tokens"],
            info["output_tokens"],
            first_token_at=info["first_token_time"],
            cached_tokens=info["cached_tokens"] or 0,
            finished_at=None if row["error"] else info["last_token_time"],
        )
        for row in rows
        for info in [row["info"]]
    ]
    return sorted(records, key=lambda r: r.arrived_at)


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
                point = summarize(replay(url, name, workload, RATE, REQUESTS), workload, RATE)
            cells.append(f"{point.hit_rate:.1%}, {point.attainment:.1%}")
        print(f"| {name}, {RATE}/s | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
