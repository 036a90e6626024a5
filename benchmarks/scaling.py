"""Server-hours over a simulated day: our signal, llm-d's threshold rules, and foresight.

Usage: python -m benchmarks.scaling TRACE_OR_WORKLOAD

All three use the default routing policy. The signal has nothing to tune, so it sets the share of
requests on target. Each rival is then tightened or eased until two of its runs enclose that share,
and its hours are interpolated. --tune tries every form of each rival, to find the cheapest.

The threshold rule is the best of the few forms that were tried on seed 1. Without its limits on how
fast servers come and go, it swung between 2 and 32 servers. Compressing the day makes its slopes
twelve times steeper, and leaves the bursts and the start-up time as they are.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from random import Random
from statistics import fmean
from typing import NamedTuple

import click

from benchmarks.scaling_fleet import DECIDE_SECONDS, ScalingSimulation, Signal, Thresholds
from warmroute.cli.options.scenario import load_workload
from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.sim import profiles
from warmroute.sim.planner.bounds import Bounds
from warmroute.sim.world import Clients

STARTUP_SECONDS = 120
LIMITS = 1, 32
# The night's rate, as a share of the afternoon's.
TROUGH = 0.25
# Bursts keep their real length in a compressed day. They begin and end over RAMP_SECONDS.
BURSTS_AN_HOUR, BURST_SECONDS, BURST_FACTOR, RAMP_SECONDS = 2, (120, 360), (1.3, 1.8), 30
# The search for equal attainment changes a rival's tightness by this factor at a time.
STEP, MOST_RUNS = 1.15, 8


class Result(NamedTuple):
    hours: float
    attainment: float


@dataclass(frozen=True)
class Day:
    source: str
    engine: str
    seconds: int
    # The afternoon's rate is the ceiling of this many servers.
    peak_servers: int
    seed: int

    @cached_property
    def workload(self):
        return load_workload(self.source)

    @cached_property
    def spec(self):
        return profiles.load(self.engine)

    @cached_property
    def items(self):
        """The workload's requests in their order, with Poisson arrivals at the day's rates."""
        rng, times = Random(f"day {self.seed}"), []
        peak = Bounds(self.workload, self.spec, 0).ceiling(self.peak_servers)
        count = round(BURSTS_AN_HOUR * self.seconds / 3600)
        bursts = [
            (
                (number + rng.uniform(0.2, 0.8)) * self.seconds / count,
                rng.uniform(*BURST_SECONDS),
                rng.uniform(*BURST_FACTOR),
            )
            for number in range(count)
        ]
        for second in range(self.seconds):
            rate = peak * (TROUGH + (1 - TROUGH) * math.sin(math.pi * second / self.seconds) ** 2)
            for start, length, factor in bursts:
                inside = min(second - start, start + length - second) / RAMP_SECONDS
                rate *= 1 + (factor - 1) * min(max(inside, 0), 1)
            at = second
            while (at := at + rng.expovariate(rate)) < second + 1:
                times.append(at)
        items = self.workload.items(len(times), self.seed)
        return [item._replace(at=at) for item, at in zip(items, times, strict=True)]

    def simulation(self, rule):
        return ScalingSimulation(
            load_text(preset_text("default")),
            self.spec,
            Clients(self.workload.ttft_target, self.workload.tpot_target),
            self.seed,
            rule,
            servers=math.ceil(TROUGH * self.peak_servers) + 1,
            limits=LIMITS,
            startup_seconds=STARTUP_SECONDS,
            seconds=self.seconds,
        )

    def run(self, rule):
        simulation, workload = self.simulation(rule), self.workload
        records = simulation.run(self.items, 1)
        met = fmean(each.meets(workload.ttft_target, workload.tpot_target) for each in records)
        return Result(simulation.server_seconds / 3600, met)


class Foresight:
    """Knows every request to come, and starts each server in time. No HPA stands in its way."""

    def __init__(self, day, tightness, smooth_seconds, spare):
        tpot, self.times = day.workload.tpot_target, [item.at for item in day.items]
        requests = [(0, item.prompt_tokens, item.output_tokens) for item in day.items]
        self.work = [0, *accumulate(1 / day.spec.full_rate([each], tpot) for each in requests)]
        self.tightness, self.smooth_seconds, self.spare = tightness, smooth_seconds, spare

    def __call__(self, simulation):
        ahead = range(DECIDE_SECONDS // 2, STARTUP_SECONDS + DECIDE_SECONDS, DECIDE_SECONDS)
        return max(self.needed(simulation.now + seconds) for seconds in ahead)

    def needed(self, at):
        first, last = (
            bisect_left(self.times, at + half * self.smooth_seconds) for half in (-0.5, 0.5)
        )
        busy = (self.work[last] - self.work[first]) / self.smooth_seconds
        return math.ceil(self.tightness * busy + self.spare)


def thresholds(day, tightness, **form):
    """A tightness of 1 is llm-d's 16 running requests a server."""
    return Thresholds(16 / tightness, **form)


def paced(window_seconds, add_every_seconds, remove_every_seconds, queued=math.inf):
    return {
        "queued": queued,
        "window_seconds": window_seconds,
        "add_every_seconds": add_every_seconds,
        "remove_every_seconds": remove_every_seconds,
    }


class Rival(NamedTuple):
    name: str
    make: Callable
    # What --tune tries. The first is the one that is reported.
    forms: list[dict]
    # Where the search for equal attainment begins.
    tightness: float


RIVALS = (
    Rival(
        "llm-d's thresholds",
        thresholds,
        [paced(150, 45, 120), paced(150, 45, 120, 1), paced(300, 60, 120), paced(600, 0, 0), {}],
        1.25,
    ),
    Rival(
        "Foresight",
        Foresight,
        [{"smooth_seconds": 45, "spare": 0.3}, {"smooth_seconds": 120, "spare": 0}],
        0.87,
    ),
)


def matched(day, make, tightness, attainment):
    """The hours and the tightness at which a rival has that attainment."""
    result = day.run(make(day, tightness))
    factor = STEP if result.attainment < attainment else 1 / STEP
    for _ in range(MOST_RUNS):
        other = day.run(make(day, tightness * factor))
        if (other.attainment < attainment) != (result.attainment < attainment):
            share = (attainment - result.attainment) / (other.attainment - result.attainment)
            return result.hours + share * (other.hours - result.hours), tightness * factor**share
        result, tightness = other, tightness * factor
    raise click.ClickException(f"no setting near the stored one gives {attainment:.1%} on target")


def tune(day):
    ours = day.run(Signal())
    print(f"signal: {ours.hours:.2f} hours, {ours.attainment:.1%} on target")
    for rival in RIVALS:
        for form in rival.forms:
            try:
                found = matched(day, partial(rival.make, **form), rival.tightness, ours.attainment)
                outcome = "{:.2f} hours at tightness {:.2f}".format(*found)
            except click.ClickException as error:
                outcome = error.message
            print(f"{rival.name} {form}: {outcome}", flush=True)


def report(days):
    names = " | ".join(f"{rival.name} | Signal against it" for rival in RIVALS)
    print(f"| Seed | Requests | On target | Signal, server-hours | {names} |\n{'|--:' * 8}|")
    for day in days:
        ours = day.run(Signal())
        cells = [day.seed, f"{len(day.items):,}", f"{ours.attainment:.1%}", f"{ours.hours:.1f}"]
        for rival in RIVALS:
            make = partial(rival.make, **rival.forms[0])
            hours, _ = matched(day, make, rival.tightness, ours.attainment)
            cells += [f"{hours:.1f}", f"{ours.hours / hours - 1:+.0%}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


@click.command(help=__doc__)
@click.argument("source")
@click.option("--engine", default="llama8b-h100")
@click.option("--hours", default=2.0, help="The length of the day.")
@click.option("--peak-servers", default=5, help="The afternoon's load, in wholly busy servers.")
@click.option("--seed", "seeds", multiple=True, type=int, default=(101, 102))
@click.option("--tune", "tunes", is_flag=True, help="On seed 1.")
def main(source, engine, hours, peak_servers, seeds, tunes):
    day = partial(Day, source, engine, round(hours * 3600), peak_servers)
    if tunes:
        tune(day(1))
    else:
        report(map(day, seeds))


if __name__ == "__main__":
    main()
