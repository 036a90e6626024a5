"""Injected faults in virtual time. `make soak` runs a million requests through random ones."""

import logging
import sys
from collections import Counter
from dataclasses import replace
from itertools import accumulate
from random import Random

import pytest

from tests.sim.schedules import random_faults
from warmroute.cli.options.scenario import load_workload
from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.core import Outcome
from warmroute.core.api.plugin import Plugin
from warmroute.sim import faults
from warmroute.sim.faults import Kind
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.workload.catalog import BUILT_IN
from warmroute.workload.item import Item

TOKENS = 16


class Audit(Plugin):
    """From the ledger's side: what each request's legs gave its client."""

    def __init__(self):
        self.sent, self.wrong, self.answers, self._tokens = [], 0, 0, {}

    def on_send(self, leg):
        self.sent.append(leg.endpoint.name)

    def on_finish(self, leg):
        request = leg.cycle.request
        before = self._tokens.pop(request.arrived_at, 0)
        if leg.outcome is Outcome.DONE:
            self.answers += 1
            # A stream that lacked only its end is finished by one token without text.
            self.wrong += before > TOKENS or leg.usage.output_tokens != max(TOKENS - before, 1)
        elif shown := before + leg.progress.events * (leg.first_token_at is not None):
            self._tokens[request.arrived_at] = shown


def simulate(injected, requests, rate, preset="default", servers=4, **clients):
    rng = Random(1)
    times = accumulate(rng.expovariate(1) for _ in range(requests))
    items = [Item(at, ((number % 16, 16),), TOKENS) for number, at in enumerate(times)]
    config, fleet = load_text(preset_text(preset)), [SimulatedServer()] * servers
    simulation = Simulation(config, fleet, Clients(**clients), 1, faults=injected)
    simulation.audit = audit = Audit()
    simulation.dispatcher.ledger.listen(audit)
    simulation.records = simulation.run(items, rate)
    simulation.lost = [r for r in simulation.records if r.finished_at is None]
    assert audit.answers == requests - len(simulation.lost) and not audit.wrong
    assert not (simulation.jobs or simulation.parked or simulation.dispatcher.admission.waiting)
    for endpoint, engine in simulation.engines.items():
        assert not (endpoint.in_flight or endpoint.legs or engine.waiting)
    assert not any(ejection.mistaken for ejection in simulation.ejections)
    return simulation


FAILURES = [kind.value for kind in Kind if kind is not Kind.SLOW_HEALTH] + ["500,share=0.5"]


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("preset", ["default", "least-in-flight"])
@pytest.mark.parametrize("fault", FAILURES)
def test_one_bad_server_loses_no_request_and_gets_few(fault, preset, stream):
    run = simulate([faults.parse(f"{fault},from=2")], 500, 40, preset, stream=stream, timeout=3)
    assert not run.lost
    assert run.audit.sent[200:].count("server-0") < 0.05 * 300


@pytest.mark.parametrize("fault", ["500", "hang", "asleep", "death"])
def test_a_server_gets_its_share_again_after_its_fault(fault):
    run = simulate([faults.parse(f"{fault},from=2,until=5")], 800, 40, "least-in-flight")
    assert not run.lost and run.audit.sent[-200:].count("server-0") > 20


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("kind", ["hang", "stall"])
def test_requests_that_a_working_server_forgets_are_sent_elsewhere(kind, stream):
    fault = faults.parse(f"{kind},share=0.1,from=1")
    run = simulate([fault], 1500, 150, "round-robin", stream=stream, timeout=8)
    assert not run.lost and len(run.audit.sent) > 1500


def test_a_working_server_whose_clients_keep_leaving_is_ejected():
    run = simulate([faults.parse("hang,share=0.3,from=1")], 1500, 150, "round-robin", timeout=2)
    assert "until it left" in run.ejections[0].reason and run.ejections[0].at < 5


def test_clients_of_a_lone_hung_server_give_up():
    run = simulate([faults.parse("hang")], 20, 10, servers=1, timeout=2)
    assert [record.refusal for record in run.records] == ["client_timeout"] * 20


def test_an_ejection_is_reported_with_its_reason():
    first = simulate([faults.parse("500,server=2,from=1")], 300, 40).ejections[0]
    assert first.server == "server-2" and first.at > 1 and "server error" in first.reason


@pytest.mark.parametrize("workload", ["lora", "prefix"])
def test_no_healthy_server_is_ejected_or_doubted_far_past_capacity(workload):
    config, servers = load_text(preset_text("default")), [SimulatedServer()] * 4
    simulation = Simulation(config, servers, Clients(2, 0.05), 1)
    simulation.run(BUILT_IN[workload].items(800, 1), 150)
    assert not simulation.ejections
    assert not any(endpoint.health.faults for endpoint in simulation.engines)


def test_a_server_that_is_deep_in_a_very_long_prompt_is_not_taken_for_hung():
    items = [Item(number / 4, ((number, 20_000),), TOKENS) for number in range(200)]
    items[100] = items[100]._replace(segments=((1000, 300_000),))
    config = load_text(preset_text("round-robin"))
    simulation = Simulation(config, [SimulatedServer()] * 8, Clients(), 1)
    simulation.run(items, 1)
    assert not any(endpoint.health.faults for endpoint in simulation.engines)


def test_requests_that_queued_behind_a_long_prompt_are_not_overdue_when_it_ends(shared):
    workload = load_workload(str(shared / "traces/synthetic_trace.jsonl"))
    servers = [SimulatedServer(EngineSpec(noise=0.05))] * 8
    simulation = Simulation(load_text(preset_text("round-robin")), servers, Clients(), 101)
    simulation.run(workload.items(4000, 101)[:200], 37.5)
    assert not simulation.ejections


def random_outages(requests, rate, longest_seconds, **options):
    """Two of six servers fail at a time, so a request's three tries can find a good one."""
    injected = []
    for half in (0, 1):
        rng, at = Random(half), 1.0
        for fault in random_faults(rng, range(half, 6, 2)):
            until = at + rng.uniform(0.1, 1) * longest_seconds
            injected.append(replace(fault, starts_at=at, ends_at=until))
            if (at := until) > requests / rate:
                break
    run = simulate(injected, requests, rate, servers=6, timeout=60, **options)
    assert {fault.kind for fault in injected} == set(Kind)
    assert not run.lost, Counter(record.refusal for record in run.lost)
    return run, injected


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
def test_random_faults_of_every_kind_lose_nothing(stream):
    random_outages(4000, 40, 8, stream=stream)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    total = int(sys.argv[1])
    for streamed, count in ((True, total * 4 // 5), (False, total // 5)):
        done, schedule = random_outages(count, 200, min(20, count / 4000), stream=streamed)
        print(
            f"{count:,} requests, stream={streamed}: {len(schedule)} faults,"
            f" {len(done.audit.sent) - count:,} retries, {len(done.ejections)} ejections,"
            f" {len(done.lost)} lost",
            flush=True,
        )
