"""`plan`, given only a recording of real vLLM, against the capacity that `bench` measures.

A hundred requests are too few to even out chance, so all stages of one run have the same arrivals,
stretched to their rate. The plan and the measurement are then about the same traffic.
"""

import json
import math
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests import processes
from tests.real import servers

TOLERANCE = 0.2
SEEDS = (1, 2, 3)
REQUESTS = 100
# Short requests make a steady stage short. The router times only answers of more than 8 tokens.
LENGTHS = ("--input-tokens", 48, "--output-tokens", 12)
# Machines differ, so these count steps of a lone request. At 55 ms they are 3 s, 250 ms and 2/s.
TTFT_TARGET_STEPS, TPOT_TARGET_STEPS, GUESSED_REQUESTS_A_STEP = 55, 4.5, 0.11
# The rates of the recordings, as shares of the capacity that is expected.
LOADS = {"busy": 1.15, "light": 0.5}
# Further stages go by this factor, until two this close enclose the capacity.
RATE_STEP, MOST_STAGES = 1.35, 4
# CPUs with the same lone step differ fourfold in how well they batch. So a run that is not judged
# comes first, and finds the capacity roughly.
SCOUTING_SEED, SCOUTING_RATE_STEP = 0, 2
# Halvings of the range from half to twice the measured capacity. They leave 2%.
PLAN_SEARCH_STEPS = 6


def warmroute(*args):
    command = [*processes.WARMROUTE, *map(str, args)]
    return subprocess.run(command, check=True, timeout=1800, stdout=subprocess.PIPE).stdout


def latencies(url, out, *flags):
    warmroute("bench", url, *LENGTHS, *flags, "--per-request", "--out", out)
    summary = json.loads((out / "summary_lifecycle_metrics.json").read_text())
    assert not summary["failures"]["count"]
    return summary["successes"]["latency"]


@dataclass
class Stages:
    url: str
    folder: Path
    lone_step_seconds: float
    # By seed, the first stage that missed a target. The one called busy may be below capacity.
    overloaded: dict = field(default_factory=dict)

    def recording(self, seed, name):
        return self.folder / f"{seed}-{name}.jsonl"

    def strain(self, seed, name, rate):
        """Records a stage. Above 1, a P90 missed its target."""
        ttft, tpot = (n * self.lone_step_seconds for n in (TTFT_TARGET_STEPS, TPOT_TARGET_STEPS))
        flags = ("--ttft-target-ms", 1000 * ttft, "--tpot-target-ms", 1000 * tpot)
        # One seed also means the same prompts.
        processes.fetch(self.url + "/reset_prefix_cache", {})
        with processes.router([self.url], *flags, "--record", self.recording(seed, name)) as router:
            load = ("--rate", rate, "--requests", REQUESTS, "--seed", seed)
            found = latencies(router.url, self.folder / f"{seed}-{name}", *load)
            router.process.send_signal(signal.SIGINT)
            assert router.process.wait(30) == 0
        strain = max(
            found["time_to_first_token"]["p90"] / ttft, found["time_per_output_token"]["p90"] / tpot
        )
        print(f"run {seed}, {name}: at {rate:.3g}/s the P90 is {strain:.2f} of its target")
        if strain > 1:
            self.overloaded.setdefault(seed, name)
        return strain

    def rough_capacity(self):
        rate = GUESSED_REQUESTS_A_STEP / self.lone_step_seconds
        strain = self.strain(SCOUTING_SEED, "guess", rate)
        return self.search(SCOUTING_SEED, rate, strain, SCOUTING_RATE_STEP)

    def capacity(self, seed, guess):
        """The busy recording is also the first stage of the search."""
        rate = LOADS["busy"] * guess
        strain = self.strain(seed, "busy", rate)
        self.strain(seed, "light", LOADS["light"] * guess)
        return self.search(seed, rate, strain, RATE_STEP)

    def search(self, seed, rate, strain, rate_step):
        """The rate at which the strain is 1, starting from a stage that has been run."""
        for number in range(MOST_STAGES):
            next_rate = rate / rate_step if strain > 1 else rate * rate_step
            next_strain = self.strain(seed, f"stage-{number}", next_rate)
            if (strain > 1) != (next_strain > 1):
                share = math.log(strain) / math.log(strain / next_strain)
                return rate * (next_rate / rate) ** share
            rate, strain = next_rate, next_strain
        pytest.fail(f"no two stages enclose the capacity; the last was at {rate:.3g}/s")


def measure(url, folder):
    """For each seed, the capacity and the recordings."""
    lone = latencies(url, folder / "lone", "--concurrency", 1, "--requests", 6)
    stages = Stages(url, folder, lone["time_per_output_token"]["median"])
    capacity, runs = stages.rough_capacity(), {}
    for seed in SEEDS:
        capacity = stages.capacity(seed, capacity)
        names = [*LOADS, stages.overloaded[seed]]
        runs[seed] = capacity, {name: stages.recording(seed, name) for name in names}
    return runs


def planned_capacity(recording, near):
    """The highest rate for which `plan` says that one server will do."""
    low, high = near / 2, near * 2
    for _ in range(PLAN_SEARCH_STEPS):
        rate = math.sqrt(low * high)
        quick = ("--requests", 1000, "--against", "none", "--no-find-limit", "--json")
        report = json.loads(warmroute("plan", "--workload", recording, "--rate", rate, *quick))
        assert report["plan"]["engine"] == "as recorded"
        low, high = (rate, high) if report["servers"] == 1 else (low, rate)
    return math.sqrt(low * high)


def test_a_plan_from_a_light_or_a_busy_recording_predicts_the_measured_capacity(tmp_path):
    # A recording does not hold the limit on sequences, so the test lifts it to the simulator's.
    with servers.vllm(1, ["--max-num-seqs", "256"]) as (vllm,):
        runs = measure(vllm.url, tmp_path)
    errors = []
    for seed, (measured, recordings) in runs.items():
        for name, recording in recordings.items():
            planned = planned_capacity(recording, measured)
            errors.append(error := planned / measured - 1)
            print(
                f"run {seed}, {name}: {planned:.3g}/s planned, {measured:.3g}/s real, {error:+.0%}"
            )
    assert max(map(abs, errors)) <= TOLERANCE
