"""Checks `warmroute plan`: its fleet passes long runs on fresh seeds, and a cheaper one fails.

It asks for a fleet at 80% of the rate that arithmetic allows 5 or 60 servers. The published small
fleets are from `--sizes 5 --alone --seeds 1`, and the large one from `--sizes 60 --longer 1`.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from dataclasses import replace
from itertools import product

from warmroute.cli.commands import compare
from warmroute.cli.options import scenario
from warmroute.report.capacity import ATTAINMENT
from warmroute.sim import profiles
from warmroute.sim.planner.bounds import Bounds
from warmroute.sim.planner.choice import ADAPTER_BYTES
from warmroute.sim.planner.sizing import next_cheaper
from warmroute.workload.catalog import BUILT_IN

WORKLOADS = ("chat", "prefix", "lora")
ENGINES = ("llama8b-h100", "qwen32b-h100x2", "llama70b-h100x4")
# Of the ceiling of the nominal fleet. It sets each rate without regard to the answer.
LOAD = 0.8
FRESH_SEED = 101


def timed_plan(flags):
    """The report, and the CPU seconds and the seconds on the clock that it took."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    command = [sys.executable, "-m", "warmroute", "plan", *flags, "--json"]
    # The exit status is 1 if no fleet was found, and there is a report all the same.
    output = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return json.loads(output), (sum(after[:2]) - sum(before[:2]), time.monotonic() - began)


def planned(workload, engine, rate, flags):
    words = ["--workload", workload, "--engine", engine, "--rate", str(rate), "--no-find-limit"]
    report, seconds = timed_plan([*words, *flags])
    return report["plan"], seconds


def long_runs(workload, plan, servers, options):
    """The whole fleet, through `compare`'s own set-up. None is a run ended early by overload."""
    run, spec = plan["run"], profiles.load(plan["engine"])
    prefill = round(run["prefill_servers"] * servers / run["servers"])
    taken = (plan["adapter_slots"] - spec.adapter_slots) * ADAPTER_BYTES // spec.kv_token_bytes
    own = filter(None, (run, plan["next_cheaper"]))
    longest = max(each["requests"] * each["servers"] / each["simulated_servers"] for each in own)
    requests = int(options.longer * longest)
    words = f"""--workload {workload} --engine {plan["engine"]} --servers {servers}
        --prefill {min(prefill, servers - 1)} --batch-tokens {plan["batch_tokens"]}
        --adapter-slots {plan["adapter_slots"]} --cache-tokens {spec.cache_tokens - taken}
        --requests {requests}""".split()
    base = scenario.experiment(compare.command.make_context("", words).params)
    text = scenario.policy_text("default")
    seeds = range(FRESH_SEED, FRESH_SEED + options.seeds)
    points = [replace(base, seed=seed).attempt(text, plan["rate"]) for seed in seeds]
    return [point and point.attainment for point in points]


def cell(shares):
    return ", ".join("overloaded" if share is None else f"{share:.1%}" for share in shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS)
    parser.add_argument("--engines", nargs="+", default=ENGINES)
    parser.add_argument("--sizes", nargs="+", type=int, default=[5, 60], help="nominal servers")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--longer", type=float, default=2, help="times the plan's longest run")
    parser.add_argument("--alone", action="store_true", help="size no other policies")
    options, wrong = parser.parse_args(), 0
    print("| Workload | Engine | Rate /s | Plan | CPU s | Wall s | On target | Fewer | Holds |")
    print("|---|---|--:|---|--:|--:|--:|--:|---|")
    for size, workload, engine in product(options.sizes, options.workloads, options.engines):
        ceiling = Bounds(BUILT_IN[workload], profiles.load(engine), 0).ceiling(size)
        rate = float(f"{LOAD * ceiling:.2g}")
        plan, seconds = planned(workload, engine, rate, ["--against", "none"] * options.alone)
        servers, simulated = plan["servers"], plan["run"]["simulated_servers"]
        enough = long_runs(workload, plan, servers, options)
        fewer = long_runs(workload, plan, next_cheaper(servers), options)
        passes = [(share or 0) >= ATTAINMENT for share in (*enough, *fewer)]
        verdict = "too small" if not all(passes[: len(enough)]) else "yes"
        if verdict == "yes" and any(passes[len(enough) :]):
            verdict = "too large"
        wrong += verdict != "yes"
        name = f"{servers}{f', scaled from {simulated}' * (simulated < servers)}"
        cells = [f"`{workload}`", f"`{engine}`", f"{rate:g}", name, *(f"{s:.0f}" for s in seconds)]
        print("|", " | ".join([*cells, cell(enough), cell(fewer), verdict]), "|", flush=True)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
