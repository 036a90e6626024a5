"""How well the speeds in a recording predict the capacity of a simulated engine like vLLM on a CPU.

It mirrors tests/real/test_plan.py, without the noise of a real machine.
"""

from dataclasses import replace
from random import Random

from warmroute.config.loader import preset_text
from warmroute.core.prediction.speeds import model_groups
from warmroute.sim import recorded
from warmroute.sim.experiment import Experiment
from warmroute.sim.simulation import SimulatedServer
from warmroute.sim.spec import EngineSpec
from warmroute.workload.catalog import Workload
from warmroute.workload.item import Item
from warmroute.workload.setup import Setup

POLICY = preset_text("default")
USUAL = EngineSpec(noise=0.05)
CPU = EngineSpec(0.055, 2.6e-3, decode_seconds=5e-3, latency_seconds=0.06, noise=0.1)
ENGINES = {
    "Each sequence costs the same": CPU,
    "The first sequences cost more": replace(
        CPU,
        prefill_token_seconds=2e-3,
        decode_seconds=3e-3,
        bend=((1, 0.0), (2, 0.012), (4, 0.028), (8, 0.04), (16, 0.045), (48, 0.02)),
    ),
}
# Of the recordings, as shares of the capacity.
LOADS = (0.5, 1.15, 2)
SEEDS = (1, 2, 3)
RECORDED_REQUESTS, SEARCH_REQUESTS = 100, 400


def traffic(seed):
    rng, at = Random(seed), 0.0
    trace = [Item(at := at + rng.expovariate(1), [(n, 48)], 12) for n in range(RECORDED_REQUESTS)]
    return Workload("short", trace=trace, random_start=False, ttft_target=3, tpot_target=0.25)


def capacity(workload, spec, guess):
    run = Experiment(workload, [SimulatedServer(spec)], SEARCH_REQUESTS, seed=1)
    return run.capacity(POLICY, guess)[0].rate


def as_recorded(workload, spec, rate):
    run = Experiment(workload, [SimulatedServer(spec)], RECORDED_REQUESTS, seed=1)
    simulation = run.simulation(POLICY, RECORDED_REQUESTS / rate)
    simulation.run(run.items, rate)
    (group,) = model_groups(simulation.dispatcher.scheduler.plugins).values()
    costs = {f"{name}_seconds": cost for name, cost in group.engine_fit.costs()._asdict().items()}
    return recorded.engine(Setup(samples=group.timing.samples, **costs), USUAL)


def main():
    print(f"| Engine | {' | '.join(f'At {load:.0%}' for load in LOADS)} |\n|---|{'--:|' * 3}")
    for name, spec in ENGINES.items():
        errors = {load: [] for load in LOADS}
        for workload in map(traffic, SEEDS):
            real = capacity(workload, spec, guess=2)
            for load in LOADS:
                predicted = capacity(workload, as_recorded(workload, spec, load * real), real)
                errors[load].append(f"{predicted / real - 1:+.0%}")
        print(f"| {name} | {' | '.join(map(', '.join, errors.values()))} |", flush=True)


if __name__ == "__main__":
    main()
