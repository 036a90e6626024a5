"""Capacity with 1,000 adapters: loaded on demand, against registered everywhere beforehand.

Usage: python -m benchmarks.adapters [tune]

`tune` writes the peers' tuned configs to benchmarks/tuned/, which the benchmark reads.

The adapters' popularity is shuffled twice in a run. Loads stall the servers for about 40% of their
time under any policy, which is why the default's lead is small.
"""

import sys

from benchmarks.policies import compare, run, table, tuned

REQUESTS = 4500
FLEET = ["--adapters", 1000, "--host-adapters", 32, "--shift-every", 1500]
FLEET += ["--max-requests", REQUESTS]
# The controller's rules were chosen on seed 1, and peers are tuned on it.
FIRST_SEED, SEEDS = 201, 3
UNSTEADY = "not steady"
PEERS = ["llm-d-lora", "cache-aware"]


def tune():
    for preset in PEERS:
        flags = ["--trials", 24, "--seeds", 1, "-o", tuned("many", preset), "--force"]
        report = run("tune", "lora", preset, *FLEET, *flags, requests=REQUESTS)
        if not report["improved"]:
            tuned("many", preset).unlink()
        print(preset, report["before"], report["after"], flush=True)


def measure():
    flags = [*FLEET, "--seed", FIRST_SEED, "--seeds", SEEDS]
    peers = [tuned("many", p) if tuned("many", p).exists() else p for p in PEERS]
    found = compare("lora", [*peers, "default"], *flags, requests=REQUESTS)
    registered = found.pop("default")
    empty = compare("lora", ["default"], *flags, "--start-empty", requests=REQUESTS)["default"]
    rows = found | {"default": registered, "default, starting empty": empty}
    for name, policy in rows.items():
        for note in filter(None, policy["capacity_notes"]):
            print(f"{name}: {note}", flush=True)
    columns = {}
    for place in range(SEEDS):
        rates = {name: policy["capacity"][place] for name, policy in rows.items()}
        ours, peer_rates = empty["capacity"][place], [rates[name] for name in found]
        cells = {name: f"{rate:.1f}" if rate else UNSTEADY for name, rate in rates.items()}
        cells["starting empty ÷ default"] = ratio(ours, [rates["default"]])
        cells["starting empty ÷ the best other policy"] = ratio(ours, peer_rates)
        columns[f"seed {FIRST_SEED + place}"] = cells
    table("Capacity, requests a second", columns)


def ratio(ours, others):
    return f"{ours / max(others):.3f}" if ours and all(others) else ""


if __name__ == "__main__":
    tune() if sys.argv[1:] == ["tune"] else measure()
