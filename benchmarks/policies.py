"""Tunes other routers' policies, and compares ways to route adapters and split requests.

Usage: python -m benchmarks.policies TRACES_FOLDER PART...

`tune` and `tune_orders` write to benchmarks/tuned/, where `benchmarks.robustness` starts from.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

import yaml

from tests.processes import WARMROUTE
from warmroute.config.loader import preset_text

TUNED = Path(__file__).parent / "tuned"
# Configs are tuned on seed 1.
ONE_SEED = ["--seed", 101, "--seeds", 1]
TO_TUNE = {
    "conversation": ["llm-d", "llm-d-recommended", "cache-aware"],
    "synthetic": ["llm-d", "llm-d-recommended", "cache-aware"],
    "lora": ["llm-d-lora", "cache-aware"],
    "prefix": ["llm-d", "cache-aware"],
}
SPLIT = {"conversation": ["--prefill", 4, "--racks", 2], "prefix": ["--prefill", 2, "--racks", 2]}
# Near the capacity of the tuned orders.
SPLIT_RATES = {"conversation": 9, "prefix": 74}
ORDERS = ["pd-decode-first", "pd-prefill-first"]
traces = Path()


def run(command, workload, *flags, requests=8000):
    is_trace = workload in ("conversation", "synthetic")
    source = traces / f"{workload}_trace.jsonl" if is_trace else workload
    arguments = [command, *flags, "--workload", source, "--requests", requests, "--json"]
    return json.loads(subprocess.check_output([*WARMROUTE, *map(str, arguments)]))


def compare(workload, policies, *flags, **options):
    report = run("compare", workload, *policies, *flags, **options)
    return {Path(p["name"]).stem.removeprefix(f"{workload}-"): p for p in report["policies"]}


def table(title, columns):
    """`columns` maps each heading to its cells by row name."""
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for row in dict.fromkeys(row for cells in columns.values() for row in cells):
        print(
            f"| {row} | {' | '.join(cells.get(row, '') for cells in columns.values())} |",
            flush=True,
        )


def on_target(policy):
    runs = policy["runs"]
    share, tail = mean(r["attainment"] for r in runs), mean(r["ttft"]["p99"] for r in runs)
    return f"{share:.0%}, {tail:.2g} s"


def variant(folder, name, text):
    (path := Path(folder, f"{name}.yaml")).write_text(text)
    return path


def tuned(workload, preset):
    return TUNED / f"{workload}-{preset}-tuned.yaml"


def tune():
    for workload, presets in TO_TUNE.items():
        for preset in presets:
            flags = ["--trials", 24, "--seeds", 1, "-o", tuned(workload, preset), "--force"]
            report = run("tune", workload, preset, *flags, requests=6000)
            if not report["improved"]:
                tuned(workload, preset).unlink()
            print(workload, preset, report["before"], report["after"], flush=True)


def tune_orders():
    for workload, layout in SPLIT.items():
        for preset in ORDERS:
            flags = ["--trials", 24, "--seeds", 1, "-o", tuned(workload, preset), "--force"]
            report = run("tune", workload, preset, *layout, *flags, requests=4000)
            print(workload, preset, report["before"], report["after"], flush=True)


def adapters():
    scorer = preset_text("llm-d-lora")
    head = scorer.partition("plugins:")[0]
    sampled = scorer.replace("plugins:\n", "plugins:\n- type: weighted-random-picker\n", 1)
    types = ("lora-affinity-filter", "queue-scorer", "kv-cache-utilization-scorer")
    loads = {
        "light: 20/s": [20],
        "60/s": [60],
        "100/s": [100],
        "one hot adapter, 150/s": [150, "--zipf", 2.5],
    }
    with tempfile.TemporaryDirectory() as folder:
        policies = [
            variant(folder, "LoRA scorer", scorer),
            variant(folder, "LoRA scorer, tuned", tuned("lora", "llm-d-lora").read_text()),
            variant(folder, "LoRA scorer, weighted-random", sampled),
            variant(
                folder,
                "LoRA filter",
                head + yaml.safe_dump({"plugins": [{"type": t} for t in types]}),
            ),
            variant(folder, "decision tree", preset_text("llm-d-tree")),
            "default",
        ]
        columns = {}
        for name, flags in loads.items():
            found = compare("lora", policies, *ONE_SEED, "--rate", *flags, requests=6000)
            columns[name] = {policy: on_target(p) for policy, p in found.items()}
    table("On target, P99 TTFT", columns)


def orders():
    columns = {}
    for workload, layout in SPLIT.items():
        policies = [*(tuned(workload, preset) for preset in ORDERS), "default"]
        rate = SPLIT_RATES[workload]
        found = compare(workload, policies, *layout, *ONE_SEED, "--rate", rate, requests=6000)
        whole = compare(workload, ["default"], *ONE_SEED, "--rate", rate, requests=6000)
        found["default, without roles"] = whole["default"]
        columns[f"{workload}, {rate}/s"] = {name: on_target(p) for name, p in found.items()}
    table("On target, P99 TTFT", columns)


if __name__ == "__main__":
    traces = Path(sys.argv[1])
    parts = (tune, tune_orders, adapters, orders)
    for name in sys.argv[2:]:
        {part.__name__: part for part in parts}[name]()
