"""The simulated results in docs/benchmarks.md.

Usage: python -m benchmarks.policies TRACES_FOLDER PART...

`tune` writes the peers' tuned configs to benchmarks/tuned/, which the other parts read.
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
# The policy's prices were chosen on seeds 1 to 4, and peers are tuned on seed 1.
SEEDS = ["--seed", 101, "--seeds", 3]
ONE_SEED = ["--seed", 101, "--seeds", 1]
PEERS = [
    "round-robin",
    "least-in-flight",
    "llm-d",
    "llm-d-recommended",
    "cache-aware",
    "dynamo",
    "lmetric",
]
TO_TUNE = {
    "conversation": ["llm-d", "llm-d-recommended", "cache-aware"],
    "synthetic": ["llm-d", "llm-d-recommended", "cache-aware"],
    "lora": ["llm-d-lora", "cache-aware"],
    "prefix": ["llm-d", "cache-aware"],
    "uniform": ["llm-d"],
}
NEAR_CAPACITY = {"conversation": 10, "synthetic": 12.5, "lora": 108, "prefix": 102, "uniform": 90}
SPLIT = {"conversation": ["--prefill", 4, "--racks", 2], "prefix": ["--prefill", 2, "--racks", 2]}
ORDERS = ["pd-decode-first", "pd-prefill-first"]
traces = Path()


def run(command, workload, *flags, requests=8000):
    is_trace = workload in ("conversation", "synthetic")
    source = traces / f"{workload}_trace.jsonl" if is_trace else workload
    arguments = [command, *flags, "--workload", source, "--requests", requests, "--json"]
    return json.loads(subprocess.check_output([*WARMROUTE, *map(str, arguments)]))


def compare(workload, policies, *flags, **options):
    report = run("compare", workload, *policies, *flags, **options)
    named = {Path(p["name"]).stem.removeprefix(f"{workload}-"): p for p in report["policies"]}
    return named, report


def table(title, columns):
    """`columns` maps each heading to its cells by row name."""
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for row in dict.fromkeys(row for cells in columns.values() for row in cells):
        print(
            f"| {row} | {' | '.join(cells.get(row, '') for cells in columns.values())} |",
            flush=True,
        )


def capacity(policy):
    values = policy["capacity"]
    return f"{mean(values):.3g}" + (
        f" ±{(max(values) - min(values)) / 2:.2g}" if values[1:] else ""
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
            print(workload, preset, report["before"], report["after"], flush=True)


def tune_orders():
    for workload, layout in SPLIT.items():
        for preset in ORDERS:
            flags = ["--trials", 24, "--seeds", 1, "-o", tuned(workload, preset), "--force"]
            report = run("tune", workload, preset, *layout, *flags, requests=4000)
            print(workload, preset, report["before"], report["after"], flush=True)


def capacities():
    """Only ours must also keep P99 TTFT within three targets."""
    columns = {}
    for workload, presets in TO_TUNE.items():
        requests = 12_000 if workload in ("conversation", "uniform") else 8000
        extra = ["llm-d-lora", "llm-d-tree"] if workload == "lora" else []
        policies = [*PEERS, *extra, *(tuned(workload, preset) for preset in presets)]
        peers, report = compare(workload, policies, *SEEDS, requests=requests)
        ours = compare(workload, ["default"], *SEEDS, "--tail", 3, requests=requests)[0]["default"]
        ratio = mean(ours["capacity"]) / max(mean(peer["capacity"]) for peer in peers.values())
        columns[workload] = {name: capacity(peer) for name, peer in peers.items()} | {
            "**default**": capacity(ours),
            "over the best peer": f"{ratio:.3f}",
            "ceiling": f"{report['ceiling']:.3g}",
        }
        print(workload, columns[workload], file=sys.stderr, flush=True)
    table("Capacity, requests a second", columns)


def conditions():
    columns = {}
    cases = {
        "no targets": ["--hide-targets"],
        "half at half speed": ["--speeds", 1, "--speeds", 0.5],
    }
    for workload, rate in NEAR_CAPACITY.items():
        cells = columns[workload] = {}
        peer = "llm-d-lora" if workload == "lora" else "llm-d"
        for name, flags in cases.items():
            found, _ = compare(workload, ["default", peer], *ONE_SEED, *flags, requests=6000)
            ours, theirs = (found[policy]["capacity"][0] for policy in ("default", peer))
            cells[f"capacity, {name}"] = f"{ours:.3g} / {theirs:.3g}"
        found, _ = compare(workload, ["default", "least-in-flight"], *ONE_SEED, "--rate", 2 * rate)
        done = (f"{policy['runs'][0]['throughput']:.3g}" for policy in found.values())
        cells["completed a second at twice capacity"] = " / ".join(done)
    table("Default / peer", columns)


def ablation():
    columns = {}
    with tempfile.TemporaryDirectory() as folder:
        variants = ["default"]
        for price in (
            "harm",
            "late",
            "tail",
            "miss",
            "spread",
            "step",
            "delay",
            "slot",
            "blocked",
            "stall",
            "longestHold",
        ):
            config = yaml.safe_load(preset_text("default"))
            config["plugins"][0]["parameters"] = {price: 0}
            variants.append(variant(folder, f"{price} 0", yaml.safe_dump(config)))
        for workload, rate in list(NEAR_CAPACITY.items())[:4]:
            found, _ = compare(workload, variants, *SEEDS, "--rate", rate, requests=6000)
            columns[f"{workload}, {rate}/s"] = {name: on_target(p) for name, p in found.items()}
        for workload, rate in (("lora", 95), ("prefix", 95), ("conversation", 9.5)):
            flags = [*SEEDS, "--rate", rate, "--hide-targets"]
            found, _ = compare(workload, variants, *flags, requests=6000)
            columns[f"{workload}, {rate}/s, no targets"] = {
                n: on_target(p) for n, p in found.items()
            }
    table("On target, P99 TTFT", columns)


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
            found, _ = compare("lora", policies, *ONE_SEED, "--rate", *flags, requests=6000)
            columns[name] = {policy: on_target(p) for policy, p in found.items()}
    table("On target, P99 TTFT", columns)


def orders():
    columns = {}
    for workload, layout in SPLIT.items():
        policies = [*(tuned(workload, preset) for preset in ORDERS), "default"]
        found, _ = compare(workload, policies, *layout, *SEEDS, requests=6000)
        *others, joint = (mean(policy["capacity"]) for policy in found.values())
        columns[workload] = {name: capacity(policy) for name, policy in found.items()}
        columns[workload]["joint over the better order"] = f"{joint / max(others):.2f}"
    table("Capacity, requests a second", columns)


if __name__ == "__main__":
    traces = Path(sys.argv[1])
    parts = (tune, tune_orders, capacities, conditions, ablation, adapters, orders)
    for name in sys.argv[2:]:
        {part.__name__: part for part in parts}[name]()
