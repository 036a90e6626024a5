"""What each term and rule of the default policy earns: single runs with it, and without it.

Usage: python -m benchmarks.ablation DATA_FOLDER [--only RULE...] [--seeds N...]

A rule is switched off by patching a weight or a constant. The product has no switches.
"""

import argparse
import gc
import logging
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from math import inf
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple
from unittest.mock import patch

import yaml
from pydantic.alias_generators import to_camel

from benchmarks.robustness.conditions import CONDITIONS, Condition, experiment
from benchmarks.robustness.measure import figures
from warmroute.config.loader import preset_text
from warmroute.plugins.default_policy import picker

DEVELOPMENT_SEEDS = [1, 2, 3]


class Setting(NamedTuple):
    condition: Condition
    # Requests a second: near the default policy's capacity, where its choices matter most.
    rate: float
    batch_tokens: int = 1024
    tell_targets: bool = True


_PREFIX_A100, _LORA = CONDITIONS["prefix-a100"], replace(CONDITIONS["lora"], requests=2000)
SETTINGS = {
    "conversation": Setting(CONDITIONS["conversation"], 5.8),
    "azure-code": Setting(CONDITIONS["azure-code"], 55),
    "prefix-a100": Setting(_PREFIX_A100, 15.5, 2048),
    "prefix-a100, no targets": Setting(_PREFIX_A100, 15.5, 2048, tell_targets=False),
    "prefix-a100, a server joins": Setting(
        replace(_PREFIX_A100, flags="--join-at 0.2", servers=3), 14, 2048
    ),
    "prefix, split": Setting(replace(CONDITIONS["prefix"], flags="--prefill 1", requests=3000), 30),
    "lora": Setting(_LORA, 48),
    "lora, host memory": Setting(
        replace(_LORA, flags="--adapters 500 --host-adapters 32", requests=1500), 11.5
    ),
}


class Rule(NamedTuple):
    # Those in which it can matter.
    settings: tuple[str, ...]
    # What switches it off: a weight, or a constant, and its new value.
    off: dict[str, object]


def _rule(*settings, **off):
    return Rule(settings, off)


RULES = {
    "holding": _rule("prefix-a100", "lora", longest_hold=0),
    "holding-for-harm": _rule("prefix-a100", HARM_WORTH_A_WAIT_MISSES=inf),
    "giving-way": _rule("azure-code", "conversation", SHORT_BACKLOG_TARGETS=inf),
    "slot": _rule("lora", slot=0),
    "blocked": _rule("lora", blocked=0),
    "urgent-claim": _rule("lora", URGENT_CLAIM=0),
    "disk-reads": _rule("lora, host memory", SHORTEST_READ_SECONDS=inf),
    "harm": _rule("conversation", harm=0),
    "late": _rule("conversation", late=0),
    "tail": _rule("conversation", tail=0),
    "miss": _rule("prefix-a100", "conversation", miss=0),
    "step": _rule("conversation", step=0),
    "delay": _rule("conversation", delay=0),
    "delay-unit": _rule("conversation", DELAY_UNIT_TPOTS=inf),
    "spread": _rule("prefix-a100", spread=0),
    "later-copy": _rule("prefix-a100", LATER_COPY_SHARE=0),
    "stall": _rule("prefix-a100, no targets", stall=0),
    "newcomer": _rule("prefix-a100, a server joins", NEWCOMER_SECONDS=0),
    "transfer": _rule("prefix, split", transfer=0),
}


# The two sides of a comparison share their requests, which take a while to make.
_experiment = cache(experiment)


def run(data, setting, seed, off):
    """The percentage on target, and the mean and P99 TTFT."""
    config = yaml.safe_load(preset_text("default"))
    weights = {name: value for name, value in off.items() if name in picker.Weights.model_fields}
    plugin = next(each for each in config["plugins"] if each["type"] == "risk-picker")
    plugin["parameters"] = {to_camel(name): value for name, value in weights.items()}
    condition, rate, batch_tokens, tell_targets = SETTINGS[setting]
    with ExitStack() as patches:
        for name in off.keys() - weights.keys():
            for module in _modules_with(name):
                patches.enter_context(patch.object(module, name, off[name]))
        each = _experiment(data, condition, seed, batch_tokens, tell_targets)
        found = figures(each, yaml.safe_dump(config), rate)[1]
    return 100 * found["on_target"], found["mean_ttft"], found["p99_ttft"]


def _modules_with(name):
    folders = ("warmroute.core.prediction.", "warmroute.plugins.default_policy.")
    found = [m for key, m in sys.modules.items() if key.startswith(folders) and name in vars(m)]
    if not found:
        raise SystemExit(f"the default policy has no {name} to switch off")
    return found


def row(rule, setting, with_rule, without):
    """Both sides of a seed get the same requests, so the noise is that of their difference."""
    changes = [off[0] - on[0] for on, off in zip(with_rule, without, strict=True)]
    cells = [f"{fmean(changes):+.1f} ±{stdev(changes) / len(changes) ** 0.5:.1f}"]
    for column, digits in enumerate((1, 2, 2)):
        means = (fmean(each[column] for each in side) for side in (with_rule, without))
        cells.append(" / ".join(f"{mean:.{digits}f}" for mean in means))
    return f"| {' | '.join([rule, setting, *cells])} |"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="holds traces/ and more-traces/")
    parser.add_argument("--only", nargs="+", choices=RULES, default=RULES, metavar="RULE")
    parser.add_argument("--seeds", nargs="+", type=int, default=DEVELOPMENT_SEEDS)
    options = parser.parse_args()
    if len(options.seeds) < 2:
        parser.error("--seeds needs two or more, to estimate the noise")
    logging.getLogger("warmroute").setLevel(logging.ERROR)
    gc.set_threshold(50_000, 20, 100)

    @cache
    def runs(setting, rule=None):
        off = RULES[rule].off if rule else {}
        return [run(options.data, setting, seed, off) for seed in options.seeds]

    print("| With / without | Condition | Change | On target, % | Mean TTFT, s | P99 TTFT, s |")
    print("|---|---|---|---|---|---|")
    for rule in options.only:
        for setting in RULES[rule].settings:
            print(row(rule, setting, runs(setting), runs(setting, rule)), flush=True)


if __name__ == "__main__":
    main()
