"""The limit that `plan` names. `make bench-plan` checks more and larger plans."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from random import Random

import pytest

from tests.released.served import FILES
from tests.sim.test_planner import HEAD, ONE_DESIGN, planned
from warmroute.report.plan import html, sentences
from warmroute.sim.experiment import Experiment
from warmroute.sim.planner.limit import find_limit
from warmroute.sim.planner.sizing import Sized
from warmroute.sim.planner.trial import Design, Outcome
from warmroute.sim.simulation import SimulatedServer
from warmroute.workload.catalog import BUILT_IN, Workload
from warmroute.workload.generated import shared_prefix

QUICK = (*ONE_DESIGN, "--jobs", 1, "--requests", 100, "--host-cache-tokens", 0)


def trace(folder, prompt, answer):
    rng, at, rows = Random(1), 0, [HEAD]
    for _ in range(300):
        at += rng.expovariate(1e-3)
        rows.append({"timestamp": at, "input_length": prompt, "output_length": answer})
    (path := folder / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "--workload", path


def limited(policy, *flags):
    report = planned(policy, *QUICK, *flags, "--find-limit")
    return report, " ".join(sentences(report))


def servers_on_another_seed(policy, *flags):
    return planned(policy, *QUICK, *flags, "--seed", 9)["servers"]


def test_a_cache_that_only_overload_fills_is_not_the_limit(tmp_path):
    flags = ("least-in-flight", *trace(tmp_path, 2000, 8), "--rate", 24, "--tpot-target-ms", 500)
    report, said = limited(*flags, "--cache-tokens", 20_000)
    assert "The limit is prefill: with prompts computed 2 times as fast, it would need 1" in said
    assert servers_on_another_seed(*flags, "--cache-tokens", 200_000) == report["servers"] == 2


def test_first_tokens_that_wait_for_adapters_are_limited_by_slots(tmp_path):
    flags = ("default", *trace(tmp_path, 200, 8), "--adapters", 4, "--zipf", 0, "--rate", 1)
    flags += ("--ttft-target-ms", 60)
    report, said = limited(*flags, "--adapter-slots", 2)
    assert report["plan"]["limit"] == "adapter slots" and "--max-loras" in said
    assert servers_on_another_seed(*flags, "--adapter-slots", 8) == report["limit"]["servers"] == 1


def test_clients_that_leave_early_are_the_limit_of_a_plan_without_a_fleet(tmp_path):
    flags = ("least-in-flight", *trace(tmp_path, 200, 200), "--rate", 0.1)
    report, said = limited(*flags, "--client-timeout", "500ms")
    assert report["servers"] is None
    assert "The limit is the clients' timeout" in said and "would need 1 server" in said


def test_a_short_run_is_lengthened_until_shared_prompts_are_cached(monkeypatch):
    fewer_prompts = Workload("prefix", partial(shared_prefix, groups=20))
    monkeypatch.setitem(BUILT_IN, "prefix", fewer_prompts)
    flags = ("--workload", "prefix", "--rate", 0.1, "--ttft-target-ms", 100, "--requests", 50)
    assert planned(*QUICK, *flags)["servers"] == 1


def race(rate, servers, **rates_a_server):
    """A server carries one request a second, or as many as given for the relaxed resource."""

    def attempt(resource, design, load, servers):
        each = rates_a_server.get(resource and resource.name, 1)
        return Outcome(servers, servers, 0, load <= each * servers, None)

    design = Design("engine", SimulatedServer(), None, "default", "")
    passed = Outcome(servers, servers, 0, True, None)
    sized = Sized(design, rate, passed, replace(passed, servers=servers - 1, passed=False))
    with ThreadPoolExecutor(1) as pool:
        limit = find_limit(pool, attempt, Experiment(BUILT_IN["uniform"], (), 0, 1), sized)
    return [resource.name for resource in limit.resources], limit


@pytest.mark.parametrize("seed", range(5))
def test_the_race_finds_the_resource_that_carries_most(seed):
    rng = Random(seed)
    for _ in range(8):
        servers, gain = rng.choice([2, 3, 5, 12]), rng.uniform(1.3, 2)
        best, other = rng.sample(["prefill", "decode", "KV memory", "sequence slots"], 2)
        rate = servers - rng.random()
        names, limit = race(rate, servers, **{best: gain, other: gain / 1.15})
        fewest = limit.relaxed.passed.servers
        assert names == [best]
        assert (fewest - 1) * gain < rate <= limit.load <= fewest * gain
        assert fewest < servers or limit.load > servers


def test_resources_that_do_alike_are_all_named_and_those_that_do_nothing_are_not():
    assert race(3.5, 4, prefill=1.5, decode=1.5)[0] == ["prefill", "decode"]
    assert race(3.5, 4)[0] == []


def test_a_report_of_an_earlier_release_still_reads():
    report = json.loads((FILES / "plan-report.json").read_text())
    assert "needs 1 server" in html(report, {})
    report["plan"] |= {"limit": "decode", "next_cheaper": report["plan"]["run"]}
    assert "The limit is decode." in sentences(report)
