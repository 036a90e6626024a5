"""Priorities and background work under the default policy, with no config for either."""

from itertools import count, repeat
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.background import Flood
from tests.harness import config
from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.core import Outcome, Usage
from warmroute.core.fleet.pools import ROLE_LABEL
from warmroute.core.lifecycle.phases import REPLYING, SENT, WAITING
from warmroute.plugins.default_policy.priorities import plugin
from warmroute.plugins.default_policy.priorities.giving_way import MOST_TIMES
from warmroute.sim.call import Call
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.testing import Router, endpoint, request
from warmroute.workload.item import Item

DEFAULT = preset_text("default")
TTFT, TPOT = 1.0, 0.05
# What the overload guide of release 0.2 recommends.
RELEASED = config(
    "risk-picker",
    ("concurrency-detector", {"maxConcurrency": 56}),
    "token-fairness-policy",
    featureGates=["flowControl"],
    schedulingProfiles=[{"name": "default", "plugins": [{"pluginRef": "risk-picker"}]}],
    flowControl={
        "saturationDetector": {"pluginRef": "concurrency-detector"},
        "defaultRequestTTL": "10s",
        "defaultPriorityBand": {"fairnessPolicyRef": "token-fairness-policy", "maxRequests": 800},
    },
)
NAMES = count(1)


def simulate(text=DEFAULT, servers=1, clients=None, **spec):
    fleet = [SimulatedServer(EngineSpec(**spec))] * servers
    return Simulation(load_text(text), fleet, clients or Clients(TTFT, TPOT), 1)


def items(prompt, answer):
    return (Item(0.0, [(next(NAMES), prompt)], answer) for _ in repeat(None))


def send_at(simulation, times, prompt=500, answer=20, **fields):
    """Gives a list that fills with the calls."""
    calls, source = [], items(prompt, answer)

    def send():
        calls.append(Call(simulation, next(source)._replace(**{"priority": 10, **fields})))
        calls[-1].flight.start(simulation.now)

    for at in times:
        simulation.later(at, send)
    return calls


def on_target(calls):
    return fmean(call.record.meets(TTFT, TPOT) for call in calls)


def answered(calls):
    return [call for call in calls if call.record.finished_at]


def stops(calls):
    return sum(call.flight.request.gave_way for call in calls)


def router(text=DEFAULT, **metrics):
    return Router(text, [endpoint("a", **metrics)])


def background(router, **fields):
    return router.send(request("text", priority=-1, stream=True, **fields))


@pytest.mark.parametrize("can_stop", [True, False])
def test_rollouts_do_not_lock_out_chats_under_the_released_flow_control_config(can_stop):
    simulation = simulate(RELEASED, 2, Clients(TTFT, TPOT, can_give_way=can_stop))
    rollouts = send_at(simulation, [0] * 150, 100, 20_000, priority=-1)
    chats = send_at(simulation, [7 + n / 100 for n in range(48 if can_stop else 16)], answer=60)
    simulation.run_until(9.5)
    assert on_target(chats) == 1
    assert sum(bool(call.flight.attempts) for call in rollouts) >= 0.8 * 2 * 56


def test_background_work_waits_where_other_configs_shed_it():
    busy = router(waiting=50)
    calls = [background(busy) for _ in range(40)]
    busy.advance(1)
    assert not any(call.refusal for call in calls)
    assert calls[-1].held
    assert calls[-1].flight.waits[-1].reason == "background"


def test_a_full_queue_refuses_the_team_that_filled_it(monkeypatch):
    monkeypatch.setattr(plugin, "MOST_WAITING", 10)
    busy = router()
    greedy = [background(busy, tenant="greedy") for _ in range(40)]
    modest = [background(busy, tenant="modest") for _ in range(3)]
    assert sum(call.held for call in greedy + modest) == 10
    assert {call.refusal.status for call in greedy if call.refusal} == {429}
    assert not any(call.refusal for call in modest)


def test_teams_get_equal_tokens_of_the_room():
    simulation = simulate(cache_tokens=16_000)
    floods = [
        Flood(simulation, items(1000, 40), 60, "many"),
        Flood(simulation, items(2000, 80), 8, "few"),
    ]
    simulation.run_until(5)
    many, few = (len(answered(flood.calls)) for flood in floods)
    assert few > 8
    assert many / (2 * few) == pytest.approx(1, abs=0.3)


def test_giving_way_is_no_failure_and_keeps_its_place():
    busy = router()
    first = background(busy).first_token()
    later = [background(busy) for _ in range(30)]
    assert later[-1].held
    assert first.flight.give_way(busy.now)
    (leg,) = first.dropped
    assert (leg.outcome, leg.fault) == (Outcome.CANCELLED, None)
    waiting = [call for call in later if call.held]
    next(call for call in later if call.legs).flight.cancel(busy.now)
    busy.advance(0.1)
    assert len(first.legs) == 2
    assert first.legs[1].sent_at <= min((c.legs[0].sent_at for c in waiting if c.legs), default=1)
    result = first.finish(Usage(1, 1)).flight.result(busy.now)
    assert (result.retries, result.answered, result.grade) == (0, True, "done")
    assert not any(failed for _, failed, *_ in leg.endpoint.health.outcomes)


def test_one_that_gave_way_outlasts_the_ttl_and_a_shutdown():
    busy = router(RELEASED)
    call = background(busy).first_token()
    for _ in range(56):
        busy.send(request("text", priority=10))
    busy.advance(0.1)
    assert call.flight.request.gave_way == 1
    busy.now += 20
    busy.advance(0.1)
    assert len(call.legs) == 1
    busy.dispatcher.admission.timers.close(busy.now)
    assert (len(call.legs), call.refusal) == (2, None)


def test_work_that_outlives_its_reply_is_never_stopped():
    busy = router()
    assert not background(busy, outlives_reply=True).flight.give_way(busy.now)


@pytest.mark.parametrize("stream", [True, False])
def test_it_gives_way_when_a_burst_needs_the_memory_and_is_then_finished(stream):
    simulation = simulate(clients=Clients(TTFT, TPOT, stream), cache_tokens=20_000)
    work = send_at(simulation, [0] * 8, 2000, 500, priority=-1)
    burst = send_at(simulation, [1.5] * 6, 2000)
    simulation.run_until(12)
    assert on_target(burst) == 1
    assert 0 < stops(work) < 8
    assert len(answered(work)) == 8
    assert not simulation.ejections


def test_it_leaves_memory_for_a_burst_even_if_it_cannot_be_stopped():
    simulation = simulate(clients=Clients(TTFT, TPOT, can_give_way=False), cache_tokens=40_000)
    work = send_at(simulation, [0] * 30, 2500, 600, priority=-1)
    burst = send_at(simulation, [2] * 3, 1500)
    simulation.run_until(3)
    assert on_target(burst) == 1
    assert sum(bool(call.flight.attempts) for call in work) >= 10


def test_it_gives_way_at_the_limit_of_an_engines_batch():
    simulation = simulate(max_sequences=8)
    send_at(simulation, [0] * 20, 100, 5000, priority=-1)
    burst = send_at(simulation, [3.5] * 4)
    simulation.run_until(5)
    assert on_target(burst) == 1


def test_it_frees_an_adapter_slot():
    simulation = simulate(adapter_slots=2)
    for adapter in "ab":
        send_at(simulation, [0.01], 100, 5000, priority=-1, adapter=adapter)
    wanted = send_at(simulation, [1.5], adapter="c")
    simulation.run_until(3, "abc")
    assert on_target(wanted) == 1


@pytest.mark.parametrize(("clients", "most_tpot"), [(Clients(TTFT, 0.03), 0.03), (Clients(), 0.05)])
def test_it_fills_what_the_others_leave_with_or_without_targets(clients, most_tpot):
    simulation = simulate(clients=clients)
    flood = Flood(simulation, items(1500, 50), 60)
    chats = send_at(simulation, [n / 4 for n in range(20)], answer=60)
    simulation.run_until(7)
    assert max(call.record.tpot for call in chats) < most_tpot
    assert len(answered(flood.calls)) > 60


def test_a_prompt_that_needs_most_of_the_memory_is_not_starved_by_small_ones():
    simulation = simulate(cache_tokens=12_000)
    Flood(simulation, items(1500, 150), 12)
    large = send_at(simulation, [0.5], 8000, priority=-1, tenant="batch")
    simulation.run_until(12)
    assert answered(large)


def test_no_request_gives_way_for_ever():
    busy = router(RELEASED.replace("56", "2"))
    call = background(busy)
    for _ in range(MOST_TIMES + 2):
        chats = [busy.send(request("", priority=10)) for _ in range(2)]
        busy.advance(0.03)
        for chat in chats:
            chat.flight.cancel(busy.now)
        busy.advance(0.03)
    assert call.flight.request.gave_way == MOST_TIMES


def test_it_does_not_evict_idle_sessions():
    simulation, turns = simulate(cache_tokens=100_000, cache_answers=True), []

    def agent(history):
        item = Item(0.0, [*history, (next(NAMES), 500)], 10, answer=next(NAMES))
        turns.append(call := Call(simulation, item))
        call.on_end = lambda: simulation.later(
            3, lambda: agent([*item.segments, (item.answer, 10)])
        )
        call.flight.start(simulation.now)

    for n in range(3):
        simulation.later(n, lambda: agent([(next(NAMES), 15_000)]))
    floods = []
    simulation.later(25, lambda: floods.append(Flood(simulation, items(4000, 10), 10)))
    simulation.run_until(37)
    later = [call.record for call in answered(turns) if call.record.arrived_at > 25]
    assert min(record.cached_tokens / record.prompt_tokens for record in later) > 0.9
    assert len(answered(floods[0].calls)) > 5


def test_a_higher_priority_goes_first_among_those_from_zero_up():
    simulation = simulate()
    simulation.dispatcher.admission.expect_priority("teams", 10)
    low = send_at(simulation, [0] * 100, 3000, priority=0)
    middle = send_at(simulation, [1] * 10, 3000, priority=5)
    high = send_at(simulation, [1.5, 2, 2.5], answer=60)
    simulation.run_until(5)
    assert on_target(high) == 1
    assert len(answered(middle)) == 10
    assert 10 < len(answered(low)) < 60
    assert not any(call.record.refusal for call in low)


def test_a_lower_priority_does_not_wait_on_a_fleet_with_room():
    simulation = simulate()
    send_at(simulation, [0.01])
    low = send_at(simulation, [n / 5 for n in range(1, 10)], priority=0)
    simulation.run_until(3)
    assert not any(call.flight.waits for call in low)


def test_it_fills_a_fleet_of_prefill_and_decode_servers():
    fleet = [SimulatedServer(labels={ROLE_LABEL: role}) for role in ("prefill", "decode")]
    simulation = Simulation(load_text(DEFAULT), fleet, Clients(TTFT, TPOT), 1)
    flood = Flood(simulation, items(3000, 30), 60)
    chats = send_at(simulation, [n / 4 for n in range(10)], 3000)
    simulation.run_until(3.5)
    assert on_target(chats) == 1
    assert sum(call.record.split for call in answered(flood.calls)) > 10


STEPS = st.tuples(
    st.sampled_from(["send", "send", "first_token", "finish", "cancel", "give_way", "advance"]),
    st.integers(0, 99),
)


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(STEPS, min_size=10, max_size=40))
def test_whatever_happens_each_request_ends_once_and_none_is_refused(steps):
    busy, calls = router(cache_tokens=2000, kv_usage=0.5), []
    busy.dispatcher.admission.expect_priority("teams", 1)
    for action, number in steps:
        flights = [call.flight for call in calls if not call.flight.over]
        flight = flights[number % len(flights)] if flights else None
        if action == "send":
            calls.append(busy.send(request("word " * 200, priority=number % 4 - 2, stream=True)))
        elif action == "advance":
            busy.advance(number / 500)
        elif flight and action == "cancel":
            flight.cancel(busy.now)
        elif flight and flight.phase is not WAITING:
            if action != "give_way":
                flight.respond(200, busy.now)
                flight.first_token(busy.now)
            if action == "finish":
                flight.finish(200, busy.now)
            elif action == "give_way" and flight.request.is_background:
                assert flight.give_way(busy.now)
    for _ in range(3 * len(calls)):
        for flight in (call.flight for call in calls):
            if flight.phase in (SENT, REPLYING):
                flight.finish(200, busy.now)
        busy.advance(0.03)
    assert all(call.flight.over and not call.refusal for call in calls)
    assert all(call.flight.result(busy.now).retries == 0 for call in calls)
    assert not (busy.dispatcher.admission.waiting or busy.fleet.healthy[0].in_flight)
    assert busy.dispatcher.admission.timers.next_at > busy.now + 1000


def test_autoscaling_does_not_count_it():
    def desired(priority):
        simulation = simulate(max_sequences=8)
        dispatcher = simulation.dispatcher
        send_at(simulation, [0.01] * 100, 100, 5000, priority=priority)

        def tick():
            waiting = dispatcher.admission.waiting_by_group()
            dispatcher.demand.tick(simulation.now, waiting.total(), {}, waiting)

        for second in range(1, 5):
            simulation.later(second, tick)
        simulation.run_until(5)
        return max(dispatcher.demand.desired().values())

    assert desired(-1) == 1 < desired(0)
