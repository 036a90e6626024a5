"""The default policy against rivals' rules, on real agents' sessions in a closed loop.

Usage: python -m benchmarks.agents SESSIONS STEP... [--only PATTERN...]

Steps:
  choose-presets, choose-knees, choose-settings
                on the development sessions; each rewrites its part of tuned/agents.yaml
  rivals, ours  measure, adding to the results file what it does not have yet
  report        print the table and the verdicts from the results file
  pulls         in the conditions with a CPU tier, what free pulls from peers would gain
"""

import argparse
import gc
import logging
from fnmatch import fnmatch
from pathlib import Path

import yaml

from benchmarks.agents import choose, policies, tiers, verdicts
from benchmarks.agents.conditions import CONDITIONS
from benchmarks.agents.measure import FIRST_HELD_OUT_SEED, Run
from benchmarks.agents.policies import OURS, OURS_WITHOUT_IDS
from benchmarks.agents.results import Results

CHOICES = policies.TUNED / "agents.yaml"
# The policy has been revised after a look at the first, so that one proves less.
SEED = FIRST_HELD_OUT_SEED + 1


class Benchmark:
    def __init__(self, results, conditions, seed):
        self.results, self.seed = results, seed
        self.conditions = [each for each in conditions if each not in tiers.CONDITIONS]
        self.tier_conditions = [each for each in conditions if each in tiers.CONDITIONS]
        self.setups = dict.fromkeys(condition.setup for condition in self.conditions)
        self.choices = yaml.safe_load(CHOICES.read_text())

    def choose_presets(self):
        self.choices["presets"] = choose.presets(self.results)
        self._store()

    def choose_knees(self):
        for setup in self.setups:
            knee = choose.knee(self.results, setup, self.choices["presets"])
            self.choices.setdefault(setup.name, {}).update(knee)
            self._store()

    def choose_settings(self):
        for setup in (setup for setup in self.setups if not setup.tuned_like):
            knee, seconds = (self._chosen(setup.name, what) for what in ("knee", "run_seconds"))
            self.choices[setup.name]["settings"] = choose.settings(
                self.results, setup, knee, seconds
            )
            self._store()

    def rivals(self):
        for condition in self.conditions:
            for policy in self._rivals(condition.setup):
                self.results.get(self._run(condition), policy)
        for condition in self.tier_conditions:
            for policy in self._rivals(condition.setup()):
                self.results.get(condition.run(self.choices, self.seed), policy)

    def ours(self):
        for condition in self.conditions:
            for policy in (OURS, OURS_WITHOUT_IDS):
                self.results.get(self._run(condition), policy)
        for condition in self.tier_conditions:
            for told in tiers.VARIANTS:
                self.results.get(condition.run(self.choices, self.seed, told), OURS)

    def report(self):
        rows, missing = [], []
        for condition in self.conditions:
            run, find = self._run(condition), self.results.find
            ours = [find(run, policy) for policy in (OURS, OURS_WITHOUT_IDS)]
            rivals = {policy.name: find(run, policy) for policy in self._rivals(condition.setup)}
            if all(ours) and all(rivals.values()):
                rows.append(verdicts.Row(condition, run.sessions, *ours, rivals))
            else:
                missing.append(condition.name)
        parts = [verdicts.table(rows), verdicts.verdicts(rows)] if self.conditions else []
        if found := {condition: self._tier_row(condition) for condition in self.tier_conditions}:
            rows = [row for row in found.values() if row]
            parts += [tiers.table(rows), verdicts.verdicts(rows, tiers.PROMISES)]
            missing += [condition.name for condition, row in found.items() if not row]
        print(*parts, sep="\n\n")
        if missing:
            print(f"\nNot measured, and so not judged: {', '.join(missing)}")

    def pulls(self):
        """With pooled tiers, ours gains where it moves a session, and the other moves at will."""
        pooled, lines = (OURS, policies.preset("least-in-flight")), []
        for condition in self.tier_conditions:
            run = condition.run(self.choices, self.seed)
            found = [self.results.get(run, OURS)]
            found += [self.results.get(tiers.with_free_pulls(run), policy) for policy in pooled]
            lines.append([f"`{condition.name}`", *map(verdicts.cell, found)])
        heads = ["Condition", "Ours", *(f"Free pulls, {policy.name}" for policy in pooled)]
        print(verdicts.markdown(heads, lines))

    def _tier_row(self, condition):
        def rate(policy, told=tiers.EVERYTHING):
            figures = self.results.find(condition.run(self.choices, self.seed, told), policy)
            return figures and figures["turns_per_second"]

        ours = [rate(OURS, told) for told in tiers.VARIANTS]
        rivals = {policy.name: rate(policy) for policy in self._rivals(condition.setup())}
        if None in (*ours, *rivals.values()):
            return None
        return tiers.Row(condition, condition.run(self.choices, self.seed).sessions, ours, rivals)

    def _run(self, condition):
        setup = condition.setup
        sessions = round(condition.load * self._chosen(setup.name, "knee"))
        seconds = self._chosen(setup.name, "run_seconds")
        return Run(setup, sessions, seconds, self.seed, condition.chats_per_second)

    def _rivals(self, setup):
        settings = self._chosen(setup.tuned_like or setup.name, "settings")
        rivals = [policies.rival(name, settings[name], setup.spec()) for name in policies.SETTINGS]
        return [*map(policies.preset, self.choices["presets"]), *rivals]

    def _chosen(self, setup_name, what):
        if what not in self.choices.get(setup_name, {}):
            steps = "choose-knees and choose-settings"
            raise SystemExit(f"{CHOICES} has no {what} for {setup_name}. Run {steps} for it.")
        return self.choices[setup_name][what]

    def _store(self):
        CHOICES.write_text(yaml.safe_dump(self.choices, sort_keys=False))


STEPS = {
    "choose-presets": Benchmark.choose_presets,
    "choose-knees": Benchmark.choose_knees,
    "choose-settings": Benchmark.choose_settings,
    "rivals": Benchmark.rivals,
    "ours": Benchmark.ours,
    "report": Benchmark.report,
    "pulls": Benchmark.pulls,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sessions", type=Path, help="an archive or folder of session files")
    parser.add_argument("steps", nargs="+", choices=STEPS, metavar="step")
    parser.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help="such as llama8b-10s-x2, *-x4, tier*",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=SEED,
        help=f"default: {SEED}; one below {FIRST_HELD_OUT_SEED} runs the development sessions",
    )
    parser.add_argument("--results", type=Path, default=Path("build/agents.jsonl"))
    options = parser.parse_args()
    if not options.sessions.exists():
        parser.error(f"{options.sessions} does not exist; docs/benchmarks.md says where to get it")
    conditions, known = {}, CONDITIONS + tiers.CONDITIONS
    for pattern in options.only:
        if not (found := [each for each in known if fnmatch(each.name, pattern)]):
            parser.error(f'"{pattern}" matches none of {", ".join(c.name for c in known)}')
        conditions |= dict.fromkeys(found)
    logging.getLogger("warmroute").setLevel(logging.ERROR)
    gc.set_threshold(50_000, 20, 100)
    benchmark = Benchmark(Results(options.results, options.sessions), conditions, options.seed)
    for step in options.steps:
        STEPS[step](benchmark)


if __name__ == "__main__":
    main()
