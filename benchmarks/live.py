"""The default policy against real vllm-router over HTTP, on simulated servers, from a cold start.

Usage: python -m benchmarks.live TRACES_FOLDER [WORKLOAD...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks import rig
from tests import processes
from warmroute.cli.scenario import load_workload
from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.report.stats import Record
from warmroute.sim.experiment import scored
from warmroute.sim.simulation import Clients, SimulatedServer, Simulation
from warmroute.workload.catalog import adapter_names

SEED = 101
# Rate and requests.
LOADS = {
    "conversation": (10, 800),
    "synthetic": (10, 800),
    "lora": (80, 2800),
    "prefix": (80, 2800),
}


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


def missed(records, workload):
    """Of all requests, and of those that `compare` scores, which leaves out the first fifth."""
    shares = (
        mean(not r.meets(workload.ttft_target, workload.tpot_target) for r in part)
        for part in (records, records[scored(len(records))])
    )
    return "{:.1%} ({:.1%})".format(*shares)


def main(traces, *names):
    print(
        "| Missed targets | warmroute | vllm-router | warmroute, virtual time |\n|---|---|---|---|"
    )
    for name in names or LOADS:
        source = name if name in ("lora", "prefix") else f"{traces}/{name}_trace.jsonl"
        workload, (rate, requests) = load_workload(source), LOADS[name]
        targets = ["--ttft-target-ms", workload.ttft_target * 1000, "--tpot-target-ms", 50]
        adapters = ["--adapters", *adapter_names(64)] if workload.adapters else []
        found = []
        for ours in (True, False):
            with (
                processes.fleet(8, "--block-tokens", 512, *adapters) as fleet,
                processes.router(fleet.urls, *targets)
                if ours
                else rig.peer("vllm-router", fleet.urls) as router,
            ):
                found.append(missed(replay(router.url, source, workload, rate, requests), workload))
        clients = Clients(workload.ttft_target, workload.tpot_target)
        virtual = Simulation(
            load_text(preset_text("default")), [SimulatedServer()] * 8, clients, SEED
        )
        found.append(missed(virtual.run(workload.items(requests, SEED), rate), workload))
        print(f"| {name}, {rate}/s | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
