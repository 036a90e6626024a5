"""A capacity is given only when steady runs establish it."""

import gc
import math
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.config.loader import preset_text
from warmroute.report.capacity import ATTAINMENT, Limits, Trial, scout, search
from warmroute.report.steadiness import Doubt, Visit, judge
from warmroute.sim.call import Call
from warmroute.sim.experiment import Experiment
from warmroute.sim.simulation import SimulatedServer
from warmroute.sim.spec import EngineSpec
from warmroute.workload import catalog
from warmroute.workload.item import Item

LIMITS = Limits(precision=1.04, most_runs=32, longest=8)
ROUND_ROBIN = preset_text("round-robin")


def curve(capacity, steepness, tried):
    def try_at(rate, length):
        tried.append(rate)
        missed = 0.1 * math.exp(min(steepness * math.log(rate / capacity), math.log(10)))
        return Trial(1 - missed - ATTAINMENT)

    return try_at


@settings(derandomize=True, deadline=None)
@given(st.floats(0.02, 50), st.floats(2, 500))
def test_the_search_finds_the_crossing_from_any_guess(capacity, steepness):
    found = search(curve(capacity, steepness, []), 1.0, 1.17, 1, LIMITS)
    assert found.rate == pytest.approx(capacity, rel=0.04)


@pytest.mark.parametrize(("off_by", "most_runs"), [(1.03, 2), (0.97, 2), (1.1, 3), (0.9, 3)])
def test_a_good_guess_needs_few_runs(off_by, most_runs):
    tried = []
    search(curve(10, 5, tried), 10 * off_by, 1.04, 1, LIMITS)
    assert len(tried) <= most_runs


@pytest.mark.parametrize(("guess", "better"), [(150, 10), (25, 10), (19, 19), (2, 2)])
def test_scouting_replaces_only_a_guess_that_is_far_too_high(guess, better):
    tried = []
    try_at = curve(10, 5, tried)
    assert scout(lambda rate: try_at(rate, 1).margin, guess) == pytest.approx(better, rel=0.1)
    assert len(tried) == len(set(tried))
    assert (len(tried) == 1) == (better == guess)


def test_scouting_that_never_passes_leaves_the_verdict_to_whole_runs():
    assert scout(lambda rate: -ATTAINMENT, 100) == 100


def test_no_whole_run_is_spent_near_a_ceiling_that_is_out_of_reach():
    experiment = Experiment(
        catalog.BUILT_IN["lora"], [SimulatedServer()], 1200, 0, most_requests=1200
    )
    whole_runs = []

    class Watched(Experiment):
        def attempt(self, config_text, rate):
            whole_runs.extend([rate] * (self.requests == experiment.requests))
            return super().attempt(config_text, rate)

    Watched(**vars(experiment)).capacity(ROUND_ROBIN)
    assert 0 < max(whole_runs) < experiment.ceiling() / 4


def test_a_search_that_never_fails_gives_no_figure():
    found = search(lambda rate, length: Trial(0.1), 1, 2, 1, LIMITS)
    assert found.rate is None and "every rate tried passed" in found.note


def test_a_doubt_lengthens_the_runs_up_to_the_limit():
    def try_at(needed):
        return lambda rate, length: (
            Trial(0.1, Doubt("it was short")) if length < needed else curve(3, 9, [])(rate, length)
        )

    found = search(try_at(4), 1, 2, 1, LIMITS)
    assert found.length == 4 and found.rate == pytest.approx(3, rel=0.04)
    found = search(try_at(9), 1, 2, 1, LIMITS)
    assert (found.rate, found.length, found.note) == (None, 8, "at 1/s it was short")


DOUBTS = {  # Each request's stay and whether it is on target, by its arrival in 1,000 s.
    "steady": (lambda at: 5, lambda at: at % 10 > 0, None),
    "a few long stays": (lambda at: 1 if at % 50 else 300, lambda at: True, "lasted only"),
    "backlog": (lambda at: 1 + 0.03 * at, lambda at: True, "by 3% of the arrivals"),
    "decline": (lambda at: 5, lambda at: at < 880, "fell from 100%"),
}


@pytest.mark.parametrize(("stay", "on_target", "reason"), DOUBTS.values(), ids=DOUBTS)
def test_doubts_of_a_run_that_passed(stay, on_target, reason):
    doubt = judge([Visit(at, stay(at), on_target(at)) for at in range(1000)]).doubt_of_pass()
    assert reason in doubt.reason if reason else doubt is None


def test_a_failure_from_the_cold_start_is_doubted():
    steadiness = judge([Visit(at, 5, at > 300) for at in range(1000)])
    assert "still rising" in steadiness.doubt_of_failure(ATTAINMENT).reason


def test_long_answers_are_not_credited_with_the_time_that_memory_takes_to_fill():
    rng = Random(0)
    trace = [Item(at, [(at, 1000)], round(rng.expovariate(1 / 1500)) + 2) for at in range(1000)]
    server = SimulatedServer(EngineSpec(cache_tokens=250_000))
    short = Experiment(catalog.from_trace("reasoning", trace), [server], 300, 0)
    found, _ = short.capacity(ROUND_ROBIN)
    assert short.run(ROUND_ROBIN, 1.4 * found.rate).attainment > ATTAINMENT
    longer = replace(short, requests=2 * int(found.length))
    assert longer.run(ROUND_ROBIN, 0.95 * found.rate).attainment > ATTAINMENT


def test_only_a_hopeless_run_is_ended_early():
    experiment = Experiment(catalog.BUILT_IN["uniform"], [SimulatedServer()], 600, 0)
    assert experiment.attempt(ROUND_ROBIN, 25) is None
    assert experiment.run(ROUND_ROBIN, 25).attainment < 0.5
    assert experiment.attempt(ROUND_ROBIN, 10) == experiment.run(ROUND_ROBIN, 10)


@pytest.mark.parametrize("policy", ["default", "llm-d-lora"])
def test_answered_requests_are_freed_without_the_garbage_collector(policy):
    experiment = Experiment(catalog.BUILT_IN["lora"], [SimulatedServer()] * 2, 100, 0)
    simulation = experiment.simulation(preset_text(policy), 10)
    gc.disable()
    try:
        simulation.run(experiment.items, 10)
        kept = [each for each in gc.get_objects() if type(each) is Call]
    finally:
        gc.enable()
    assert not [call for call in kept if call.world is simulation]
