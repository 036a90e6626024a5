"""Reports built from results in memory, with figures that a test chooses."""

from dataclasses import asdict
from functools import cache
from math import nan
from random import Random

from warmroute.cli import provenance
from warmroute.loadgen.schema import BenchConfig
from warmroute.report import bench
from warmroute.report.bench_verdict import Pair
from warmroute.report.capacity import Capacity
from warmroute.report.results import Results, Row, StageInfo
from warmroute.report.stages import Run
from warmroute.report.steadiness import Steadiness
from warmroute.sim.experiment import Point

URL = "http://127.0.0.1:8080"
SECRET = "sk-not-for-the-page"
PERCENTS = (1, 10, 25, 50, 75, 90, 99)


def load_test(
    stages, *, ttft=0.1, capacity=None, adapters=("sql",), requests=200, slow=(), pace=1.0, **keys
):
    """`stages` maps each rate to its share on target, or to a function from a place to "late".

    `fails` is a function of the rate and the place. `cached` is a share, or None for unreported.
    """
    fails, cached = keys.pop("fails", lambda rate, n: False), keys.pop("cached", 0)
    seed, last_requests = keys.pop("seed", 4711), keys.pop("last_requests", requests)
    results, rng, start = Results(), Random(seed), 0.0
    results.capacity = capacity if isinstance(capacity, Capacity | None) else Capacity(capacity, 30)
    results.stopped_by = keys.pop("stopped_by", "")
    for number, (rate, share) in enumerate(stages.items()):
        results.stages.append(StageInfo(rate, 0))
        for n in range(last_requests if number == len(stages) - 1 else requests):
            at, adapter = start + n / rate, adapters[n % len(adapters)]
            late = share(n) if callable(share) else n * round(100 * share) % 100 >= 100 * share
            first = at + (0.05 + 0.02 * rng.random()) * pace + 0.5 * (late or adapter in slow)
            end = first + (0.3 + 0.1 * rng.random()) * pace
            times = {"first_token": first, "last_token": end, "end": end}
            row = Row(number, adapter, at, at, 900, prompt_tokens=256, output_tokens=32, **times)
            row.cached_tokens = nan if cached is None else 256 * cached
            row.cause = "503 - Service Unavailable" * fails(rate, n)
            results.add([row])
        start += requests / rate + 1
    config = {
        "server": {"base_url": URL, "api_key": SECRET},
        "api": {"headers": {"x-key": SECRET}},
        "tokenizer": {"token": SECRET},
        "data": {"type": "random", "input_distribution": 256},
        "load": {"stages": [{"rate": rate, "num_requests": requests} for rate in stages]},
    }
    config["load"] |= keys.pop("load", {})
    setup = provenance.load_test(BenchConfig.model_validate(config | keys), URL, seed)
    return bench.build(results, PERCENTS, {"ttft": ttft} if ttft else {}) | {"setup": setup}


def pair(before, after, names=("before", "after")):
    return Pair(*map(Run, (before, after), names))


@cache
def many_adapters():
    names = [f"customer-{n}" for n in range(200)]
    return load_test({20: 1}, adapters=names, slow=["customer-150"])


@cache
def two_sweeps():
    """Pooled, the first has 94% on target, and the far better second has 80%."""
    return pair(
        load_test({5: 1, 10: 0.98, 11: 0.8, 2.5: 1}, capacity=10.5, stopped_by="interrupted"),
        load_test({5: 1, 10: 1, 40: 1, 160: 0.1, 130: 0.97, 140: 0.7}, capacity=134),
    )


def point(rate, attainment, ttft=0.4, tpot=0.02):
    ttft, tpot = ({"p50": t / 2, "p90": t, "p99": t * 2} for t in (ttft, tpot))
    steady = Steadiness(50, 0, attainment, attainment, attainment)
    return asdict(Point(rate, attainment, ttft, tpot, 0.4, 0, 120, 0, 0, rate, steady))


def at_rate(name, rate, shares):
    runs = [point(rate, share, ttft=1.5 / (share or 0.1)) for share in shares]
    empty = {"capacity": None, "capacity_requests": [], "capacity_notes": [], "curves": []}
    return {"name": name, "runs": runs, **empty}


def searched(name, rate, capacities, tpot=0.02):
    def at(tried, capacity):
        share = max(1 - 0.1 * (tried / capacity) ** 6, 0) if capacity else 0
        return point(tried, share, ttft=2 * (tried / capacity) ** 3 if capacity else 0.1, tpot=tpot)

    return {
        "name": name,
        "runs": [at(rate, each) for each in capacities],
        "capacity": capacities,
        "capacity_requests": [3000] * len(capacities),
        "capacity_notes": ["" if each else "too few were on target" for each in capacities],
        "curves": [[at((c or 0.01) * f, c) for f in (0.8, 0.95, 1.1)] for c in capacities],
    }


def comparison(*policies, **keys):
    rate = policies[0]["runs"][0]["rate"]
    return {
        "workload": "lora",
        "servers": 8,
        "seeds": list(range(1, len(policies[0]["runs"]) + 1)),
        "ttft_target": 2.0,
        "tpot_target": 0.05,
        "tail_limit": None,
        "requests": 3000,
        "ceiling": 1.4 * rate,
        "rate": rate,
        "policies": list(policies),
        "flags": {"--workload": "lora", "--servers": 8},
    } | keys
