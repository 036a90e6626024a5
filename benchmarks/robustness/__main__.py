"""The default policy against the best of its peers, under many conditions.

Usage: python -m benchmarks.robustness DATA_FOLDER STEP... [--only CONDITION...]

Steps:
  choose-peers, choose-batches  choose on the development seed, and rewrite tuned/robustness.yaml
  peers, ours                   measure, adding to the results file what it does not have yet
  report                        print the tables from the results file
  try                           one run of each side at --rate, or at the peer's stored capacity
"""

import argparse
import gc
import json
import logging
import sys
import time
from pathlib import Path

import yaml

from benchmarks.robustness import choose, measure, tables
from benchmarks.robustness.conditions import CONDITIONS, experiment
from warmroute.config.loader import preset_text

CHOICES = choose.TUNED / "robustness.yaml"
# No policy is developed or tuned on these.
HELD_OUT_SEEDS = [202, 203, 204]


class Benchmark:
    def __init__(self, options):
        self.options, self.data = options, options.data
        self.conditions = [CONDITIONS[name] for name in options.only]
        self.choices = yaml.safe_load(CHOICES.read_text())
        self.results = {}
        if options.results.exists():
            rows = map(json.loads, options.results.read_text().splitlines())
            self.results = {tuple(row["key"]): row["result"] for row in rows}

    def choose_peers(self):
        for condition in self.conditions:
            if not condition.like:
                is_variant = condition.name != condition.workload
                plain = self.choices[condition.workload]["peer"] if is_variant else None
                self._store(condition, {"peer": choose.choose_peer(self.data, condition, plain)})

    def choose_batches(self):
        for condition in self.conditions:
            for side, tell_targets in measure.SIDES.items() if not condition.like else ():
                peer = self.choices[condition.name]["peer"]
                choice = choose.choose_batch(self.data, condition, tell_targets, peer)
                self._store(condition, {side: choice})

    def peers(self):
        for condition, seed, choices in self._cases():
            self._measure(condition, seed, "peer", measure.peer, choices["peer"])
            if condition.frozen:
                self._measure(condition, seed, "cache-aware", measure.cache_aware, choices["peer"])

    def ours(self):
        self.peers()
        for condition, seed, choices in self._cases():
            theirs = self.results[condition.name, seed, "peer"]
            for side in self.options.sides if theirs["rate"] else ():
                self._measure(condition, seed, side, measure.ours, choices, side, theirs)
            simple = self.results.get((condition.name, seed, "cache-aware"))
            if simple and simple["rate"] and "no-targets" in self.options.sides:
                self._measure(
                    condition, seed, "wrong", measure.wrong_model, choices["peer"], simple
                )

    def report(self):
        choices = {condition.name: self._choices(condition) for condition in self.conditions}
        print(tables.report(self.results, choices, self.options.seeds))

    def try_(self):
        for condition, seed, choices in self._cases():
            peer = choices["peer"]
            for side, tell_targets in {"peer": True, **measure.SIDES}.items():
                size = choices[side]["batch_tokens"]
                run = experiment(self.data, condition, seed, size, tell_targets)
                config = (
                    yaml.safe_dump(peer["config"]) if side == "peer" else preset_text("default")
                )
                _, found = measure.figures(run, config, self.options.rate or peer["capacity"])
                shown = ", ".join(f"{name} {value:.3g}" for name, value in found.items() if value)
                print(f"{condition.name}, seed {seed}, {side}, batch {size}: {shown}", flush=True)

    def _cases(self):
        """Seed by seed, so that a run that is cut short has still covered every condition."""
        for seed in self.options.seeds:
            for condition in self.conditions:
                yield condition, seed, self._choices(condition)

    def _choices(self, condition):
        source = CONDITIONS[condition.like or condition.name]
        choices = self.choices[source.name]
        guess = choices["peer"]["capacity"] * condition.servers / source.servers
        # Until it has made its own choice, the default policy runs at the peer's batch size.
        choices = dict.fromkeys(measure.SIDES, choices["peer"]) | choices
        return choices | {"peer": choices["peer"] | {"capacity": guess}}

    def _store(self, condition, choices):
        self.choices.setdefault(condition.name, {}).update(choices)
        CHOICES.write_text(yaml.safe_dump(self.choices, sort_keys=False, default_flow_style=None))
        _progress(condition.name, *choices)

    def _measure(self, condition, seed, part, function, *arguments):
        if (key := (condition.name, seed, part)) not in self.results:
            self.results[key] = result = function(self.data, condition, seed, *arguments)
            self.options.results.parent.mkdir(parents=True, exist_ok=True)
            with self.options.results.open("a") as file:
                print(json.dumps({"key": key, "result": result}), file=file)
            _progress(*key)


def _progress(*words):
    print(f"{time.process_time():.0f} s of CPU:", *words, file=sys.stderr, flush=True)


STEPS = {
    "choose-peers": Benchmark.choose_peers,
    "choose-batches": Benchmark.choose_batches,
    "peers": Benchmark.peers,
    "ours": Benchmark.ours,
    "report": Benchmark.report,
    "try": Benchmark.try_,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="holds traces/ and more-traces/")
    parser.add_argument("steps", nargs="+", choices=STEPS, metavar="step")
    parser.add_argument("--only", nargs="+", choices=CONDITIONS, default=CONDITIONS, metavar="NAME")
    parser.add_argument("--seeds", nargs="+", type=int, help="default: 202 203 204; 1 for try")
    parser.add_argument("--sides", nargs="+", choices=measure.SIDES, default=measure.SIDES)
    parser.add_argument("--rate", type=float, help="for try")
    parser.add_argument("--results", type=Path, default=Path("build/robustness.jsonl"))
    options = parser.parse_args()
    if options.rate and options.steps != ["try"]:
        parser.error("--rate goes only with try")
    options.seeds = options.seeds or ([choose.SEED] if "try" in options.steps else HELD_OUT_SEEDS)
    logging.getLogger("warmroute").setLevel(logging.ERROR)
    gc.set_threshold(50_000, 20, 100)
    benchmark = Benchmark(options)
    for step in options.steps:
        STEPS[step](benchmark)


if __name__ == "__main__":
    main()
