"""What is measured for one condition on one seed."""

from dataclasses import asdict
from statistics import fmean

import yaml

from benchmarks.robustness.conditions import experiment
from warmroute.config.loader import preset_text
from warmroute.report.steadiness import scored
from warmroute.sim.experiment import PRECISION

LONG_PROMPT_TOKENS = 32_000
# With this much to spare at the peer's capacity, our search takes a longer first step.
WIDE_MARGIN = 0.02
WRONG_BY = (3, 1 / 3)
SIDES = {"targets": True, "no-targets": False}


def figures(run, config, rate):
    """One run at a fixed rate: its `Point`, and what the report shows of it."""
    point, records = run.record(config, rate)
    workload, counted = run.workload, records[scored(len(records))]
    by_popularity = sorted(workload.adapters, key=workload.adapters.get, reverse=True)
    rare = set(by_popularity[len(by_popularity) // 2 :])

    def on_target(group):
        met = [record.meets(workload.ttft_target, workload.tpot_target) for record in group]
        return fmean(met) if met else None

    return point, {
        "rate": rate,
        "on_target": run.on_target(point),
        "mean_ttft": fmean(record.ttft for record in counted if record.ttft is not None),
        "p99_ttft": point.ttft["p99"],
        "ttft_target": workload.ttft_target,
        "long_prompts": on_target(r for r in counted if r.prompt_tokens > LONG_PROMPT_TOKENS),
        "rare_adapters": on_target(r for r in counted if r.adapter in rare),
        "ejections": len(point.ejections),
    }


def peer(data, condition, seed, choice, requests=None, guess=None):
    """The peer's capacity, and a run there."""
    run = experiment(data, condition, seed, choice["batch_tokens"], requests=requests)
    config = yaml.safe_dump(choice["config"])
    found, points = run.capacity(config, guess or choice["capacity"], PRECISION)
    result = asdict(found) | {"ejections": sum(len(point.ejections) for point in points)}
    if found.rate:
        run = experiment(data, condition, seed, choice["batch_tokens"], requests=int(found.length))
        result["at_peer"] = figures(run, config, found.rate)[1]
    return result


def ours(data, condition, seed, choices, side, theirs):
    """A run at the peer's capacity, and our own capacity on the same requests."""
    choice, config, rate = choices[side], preset_text("default"), theirs["rate"]
    run = experiment(data, condition, seed, choice["batch_tokens"], SIDES[side], theirs["length"])
    point, at_peer = figures(run, config, rate)
    step = PRECISION ** (2 if run.trial(point).margin > WIDE_MARGIN else 1)
    found, points = run.capacity(config, rate, step, at_guess=point)
    if found.rate and found.length > run.requests and run.workload.trace:
        # Longer runs cover more of the trace, so the peer must run them too.
        rate = peer(data, condition, seed, choices["peer"], int(found.length), rate)["rate"]
    ejections = sum(len(point.ejections) for point in points)
    return asdict(found) | {"peer_rate": rate, "ejections": ejections, "at_peer": at_peer}


def cache_aware(data, condition, seed, choice):
    """The preset as it comes, at the best peer's batch size."""
    plain = yaml.safe_load(preset_text("cache-aware"))
    return peer(data, condition, seed, choice | {"config": plain})


def wrong_model(data, condition, seed, choice, simple):
    """The share on target at the capacity of `cache-aware`, for each factor in WRONG_BY."""
    run = experiment(data, condition, seed, choice["batch_tokens"], requests=simple["length"])
    return [run.run(frozen_config(factor), simple["rate"]).attainment for factor in WRONG_BY]


def frozen_config(factor):
    config = yaml.safe_load(preset_text("default"))
    producer = {"type": "speed-producer", "parameters": {"frozenTimingFactor": factor}}
    return yaml.safe_dump(config | {"plugins": [*config["plugins"], producer]})
