"""Checks the limit that `warmroute plan` names, without the planner's own experiment.

Each resource is relaxed as a user would, by a flag or in an engine file. `compare`'s set-up then
finds the capacity with the named one relaxed, on another seed. The limit holds if that capacity
covers the planned load, and the fleet fails there as it is and with any other resource relaxed.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.plan import FRESH_SEED, timed_plan
from warmroute.cli.commands import compare
from warmroute.cli.options import scenario
from warmroute.report.capacity import ATTAINMENT
from warmroute.sim.spec import EngineSpec

USUAL = asdict(EngineSpec())
# The check's runs start longer than the plans' do, and grow up to the second if they are unsteady.
REQUESTS, MOST_REQUESTS = 1500, 6000
# Each multiplies these flags and these fields of the engine file. None drops a flag.
RELAXATIONS = {
    "prefill": (1 / 2, "prefill_token_seconds", "prefill_position_seconds"),
    "decode": (1 / 2, "step_seconds", "decode_seconds", "decode_context_seconds"),
    "KV memory": (4, "cache_tokens"),
    "sequence slots": (4, "max_sequences"),
    "adapter slots": (4, "--adapter-slots"),
    "host memory for adapters": (4, "--host-adapters"),
    "KV transfers": (4, "--rack-gbps"),
    "latency before the engine": (1 / 2, "--latency-ms"),
    "the clients' timeout": (None, "--client-timeout"),
}


class Case(NamedTuple):
    # Flags that `plan` and `compare` share, and fields of the engine file.
    settings: dict
    load: float
    load_flag: str = "--rate"
    split: bool = False


UNIFORM = {"--workload": "uniform", "--requests": 600}
SHORT = {"--workload": "lora", "--adapters": 0, "--requests": 600}
ADAPTERS = {"--workload": "lora", "--adapter-slots": 4, "--requests": 600}
CASES = {
    "Long prompts": Case(UNIFORM, 30),
    "A tight TTFT target": Case(UNIFORM | {"--ttft-target-ms": 130}, 8),
    "A tight TPOT target": Case(SHORT | {"--tpot-target-ms": 8}, 40),
    "Costly sequences": Case(SHORT | {"decode_seconds": 2e-3}, 8),
    "A small cache": Case(UNIFORM | {"cache_tokens": 12_000}, 8),
    "Few sequences": Case(UNIFORM | {"max_sequences": 3}, 8),
    "Adapters and a tight TTFT target": Case(ADAPTERS | {"--ttft-target-ms": 60}, 2),
    "Adapters of equal use": Case(ADAPTERS | {"--adapters": 16, "--zipf": 0}, 10),
    "Adapters on a slow disk": Case(
        ADAPTERS | {"--adapters": 48, "--host-adapters": 16, "--adapter-read-ms": 3000}, 1
    ),
    "Impatient clients": Case(UNIFORM | {"--client-timeout": "500ms"}, 2),
    "A distant fleet": Case(UNIFORM | {"--latency-ms": 400, "--ttft-target-ms": 530}, 8),
    "A split over a slow network": Case(
        UNIFORM | {"--rack-gbps": 4, "--ttft-target-ms": 1000}, 30, split=True
    ),
    "Agents": Case({"--duration": "30m"}, 24, "--sessions"),
}


def relaxations(settings):
    for name, (factor, *keys) in RELAXATIONS.items():
        known = USUAL | settings
        if all(key in known for key in keys):
            relaxed = settings | {key: factor and known[key] * factor for key in keys}
            yield name, {key: value for key, value in relaxed.items() if value is not None}


def words(settings, folder):
    engine = {key: value for key, value in settings.items() if key in USUAL}
    (path := Path(folder, "engine.json")).write_text(json.dumps({"version": 2, "engine": engine}))
    flags = {key: value for key, value in settings.items() if key not in USUAL}
    flags |= {"--engine": path, "--batch-tokens": USUAL["batch_tokens"]}
    return [str(word) for pair in flags.items() for word in pair]


def check(case, limit, folder):
    """The capacity with the named limit relaxed, and the share on target of the others there."""

    def experiment(settings):
        fleet = {"--servers": limit["servers"], "--seed": FRESH_SEED, "--requests": REQUESTS}
        if case.split:
            fleet["--prefill"] = limit["prefill_servers"]
        if case.load_flag == "--sessions":
            fleet["--sessions"] = case.load
        given = compare.command.make_context("", words(settings | fleet, folder)).params
        return replace(scenario.experiment(given), most_requests=MOST_REQUESTS)

    others, policy = dict(relaxations(case.settings)), scenario.policy_text("default")
    named = others.pop(limit["resources"][0]["name"])
    capacity = experiment(named).capacity(policy, guess=limit["rate"])[0].rate or 0
    shares = {}
    for name, settings in (others | {"nothing": case.settings}).items():
        point = experiment(settings).attempt(policy, max(capacity, case.load))
        shares[name] = point.attainment if point else 0.0
    return capacity, shares


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    wrong = 0
    print("| Case | Load | Plan | CPU s | Limit | Then needs | Capacity | Best other | Holds |")
    print("|---|--:|--:|--:|---|--:|--:|---|---|")
    for name in parser.parse_args().cases:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            flags = [*words(case.settings, folder), case.load_flag, str(case.load)]
            flags += ["--disaggregate" if case.split else "--no-disaggregate"]
            report, (cpu, _) = timed_plan([*flags, "--against", "none", "--host-cache-tokens", "0"])
            limit, cells, holds = report["limit"], ["none", "", "", ""], False
            if limit and limit["resources"]:
                capacity, shares = check(case, limit, folder)
                other = max(shares, key=shares.get)
                holds = capacity >= case.load and shares[other] < ATTAINMENT
                best = f"{other}, {shares[other]:.0%}" if shares[other] else "all overloaded"
                cells = [limit["resources"][0]["name"], limit["servers"], f"{capacity:.3g}", best]
        wrong += not holds
        cells = [name, case.load, report["servers"] or "none", f"{cpu:.0f}", *cells]
        print("|", " | ".join(map(str, [*cells, "yes" if holds else "no"])), "|", flush=True)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
