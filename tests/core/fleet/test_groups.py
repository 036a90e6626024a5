"""Models do not share a fate: each group of servers has its own queue, limits and budgets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.core.admission.test_flow_control import TOKENS, refusal, with_flow_control
from tests.core.admission.test_waits import PAUSE
from tests.harness import config
from warmroute.core import Usage
from warmroute.core.admission import admission
from warmroute.core.admission.throttle import LEAST_SHARE, PROTECT_SECONDS
from warmroute.core.api.faults import Fault
from warmroute.core.api.health_state import ANYONE, Streak
from warmroute.core.fleet.retry_budget import BUDGET_BURST
from warmroute.testing import Router, endpoint, request


def fleet(*plugins, servers=None, **section):
    """Each server takes one request at a time."""
    router = with_flow_control(*plugins, servers=(), **section)
    for name, models in (servers or {"a1": ["a"], "b1": ["b"]}).items():
        router.fleet.add(endpoint(name, models=models))
    return router


def send(router, model, count=1, **fields):
    return [router.send(request("text", model, **fields)) for _ in range(count)]


def test_a_flood_fills_only_its_own_servers_and_holds_up_nobody_else():
    router = fleet(servers={"a1": ["a"], "a2": ["a"], "a3": ["a"], "b1": ["b"]})
    flood = send(router, "b", 48, priority=10)
    router.advance(1)
    assert sum(not call.held for call in flood) == 1
    assert not any(call.held for call in send(router, "a", 3))


@pytest.mark.parametrize(
    "bound", [{"maxRequests": 2}, {"maxBytes": 20}, {"band": {"maxRequests": 2}}]
)
def test_each_model_has_the_whole_of_a_limit(bound):
    router = fleet(**bound)
    for model in "ab":
        calls = send(router, model, 4, size=10)
        assert [call.held for call in calls] == [False, True, True, False]


def test_when_memory_runs_out_the_largest_queue_pays():
    router = fleet()
    router.dispatcher.admission.flow_control.max_bytes = 50
    flood, other = send(router, "a", 6, size=10, priority=1), send(router, "b", 2, size=10)
    assert other[1].held
    assert refusal(flood[-1]) == (429, "rejected-saturated")


@pytest.mark.parametrize("outage", ["eject", "remove"])
def test_a_model_without_servers_waits_by_itself_for_their_return(outage):
    router = fleet(defaultRequestTTL="1s", noEndpointRequestTTL="10s")
    busy, waiting = send(router, "a", 2, priority=1)
    server = busy.legs[0].endpoint
    router.fleet.remove(server) if outage == "remove" else router.fleet.eject(server, "down")
    router.advance(5)
    assert waiting.held
    assert send(router, "b")[0].endpoint == "b1"
    router.fleet.add(endpoint("a2", models=["a"]))
    router.advance(0.01)
    assert waiting.endpoint == "a2"


def test_those_that_waited_for_a_first_server_join_their_model_s_queue():
    router = with_flow_control(servers=())
    calls = send(router, "a", 2) + send(router, "b")
    for name in "ab":
        router.fleet.add(endpoint(name, models=[name]))
    router.advance(0.1)
    assert [call.held for call in calls] == [False, True, False]


@pytest.mark.parametrize("name", ["another name", "adapter", "base:adapter"])
def test_all_names_of_the_same_servers_share_one_queue(name):
    router = fleet(servers={"b1": ["b"]})
    router.fleet.add(endpoint("a1", models=["base", "another name"], adapters=["adapter"]))
    busy, low = send(router, "base", 2)
    (high,) = send(router, name, priority=1)
    assert list(router.dispatcher.admission.waiting_by_group().values()) == [2]
    busy.finish()
    router.advance(0.01)
    assert (high.held, low.held) == (False, True)


def test_an_adapter_whose_parent_is_spelled_otherwise_waits_with_its_server_s_model():
    router = fleet()
    router.fleet.add(endpoint("a2", models=["a"], adapters=["adapter"]))
    assert send(router, "adapter")[0].flight.request.group == "a"


def test_made_up_names_share_one_queue():
    router = fleet()
    for number in range(100):
        send(router, f"made-up-{number}")
    assert set(router.dispatcher.admission.flow_control.queues) == {""}
    assert set(router.fleet.pools.by_name) == {"a", "b"}


def test_with_one_model_a_made_up_name_does_not_skip_its_queue():
    router = fleet(servers={"a1": ["a"]})
    busy, first = send(router, "a", 2)
    busy.finish()
    (second,) = send(router, "made-up")
    assert (first.held, second.held) == (False, True)


def test_tokens_served_by_one_model_do_not_count_at_another():
    router = fleet(TOKENS, band={"fairnessPolicyRef": TOKENS})
    busy, _ = send(router, "b", 2, tenant="both")
    send(router, "b", tenant="only b")
    send(router, "b", tenant="third")
    for _ in range(3):
        send(router, "a", tenant="only b")[0].finish(Usage(1, 100_000))
    busy.finish()
    router.advance(0.01)
    (leg,) = router.fleet.endpoints["default/b1"].legs
    assert leg.cycle.request.tenant == "only b"


def test_a_flood_asks_for_more_servers_of_its_own_model_only():
    router = fleet()
    dispatcher = router.dispatcher
    send(router, "a", 100)
    (steady,) = send(router, "b")
    for _ in range(30):
        steady.finish()
        (steady,) = send(router, "b")
        router.advance(1)
        dispatcher.demand.tick(
            router.now, dispatcher.admission.waiting, {}, dispatcher.admission.waiting_by_group()
        )
    assert dispatcher.demand.desired() == {("a", "both"): 2, ("b", "both"): 1}


def test_only_the_saturated_model_sheds():
    servers = [endpoint("a1", models=["a"], waiting=50), endpoint("b1", models=["b"], waiting=0)]
    router = Router(config("random-picker"), servers)
    assert refusal(send(router, "a", priority=-1)[0]) == (429, "rejected-saturated")
    assert send(router, "b", priority=-1)[0].endpoint == "b1"


def test_one_model_cannot_use_up_the_holds_of_another(monkeypatch):
    monkeypatch.setattr(admission, "MAX_HELD", 1)
    router = Router(config(PAUSE), [endpoint(model, models=[model]) for model in "ab"])
    calls = [router.send(request(model=model, tenant="cooling")) for model in "aab"]
    assert [call.held for call in calls] == [True, False, True]


def test_one_model_cannot_use_up_the_retries_of_another():
    servers = [endpoint(f"{model}{n}", models=[model]) for model in "ab" for n in (1, 2)]
    router = Router(config("random-picker"), servers)
    for server in servers:
        server.health.streaks[ANYONE] = Streak(misses=1)
    calls = send(router, "a", BUDGET_BURST + 5) + send(router, "b")
    retried = [call.flight.retry(Fault.BUSY, 0.0) for call in calls]
    assert retried[-2:] == [False, True]


def braked(seconds_per_token, priorities=(1, 0)):
    """A router whose ten servers have answered 200 requests at that speed."""
    router = with_flow_control(servers="abcdefghij")
    for number in range(200):
        priority = priorities[0] if number % 20 == 0 else priorities[1]
        call = send(router, "base", priority=priority, tpot_target=0.01)[0].first_token()
        router.advance(9 * seconds_per_token)
        call.finish(Usage(1, 10))
    return router


def admitted(router, priority):
    return sum(not call.held for call in send(router, "base", 10, priority=priority))


def test_slow_answers_take_room_from_lower_priorities_but_never_all_of_it():
    router = braked(0.02)
    assert admitted(router, 0) == 10 * LEAST_SHARE
    assert admitted(router, 1) == 10 - 10 * LEAST_SHARE


def test_the_brake_is_off_with_fast_answers_or_one_priority_or_after_a_while():
    assert admitted(braked(0.005), 0) == 10
    assert admitted(braked(0.02, priorities=(0, 0)), 0) == 10
    router = braked(0.02)
    router.advance(PROTECT_SECONDS)
    assert admitted(router, 0) == 10


def test_lower_priorities_wait_while_prompts_pile_up_in_the_servers():
    router = with_flow_control(servers="ab", most=10)
    streams = send(router, "base", 7, priority=1, stream=True, ttft_target=1)
    assert not send(router, "base")[0].held
    router.advance(0.5)
    (low,) = send(router, "base")
    assert low.held
    for call in streams:
        call.first_token()
    router.advance(3)
    assert not low.held


ACTIONS = ["send", "send", "send", "finish", "cancel", "wait", "add", "remove"]
STEPS = st.tuples(
    st.sampled_from(ACTIONS), st.sampled_from(["a", "b", "ab", "c"]), st.integers(0, 40)
)


@given(st.lists(STEPS, max_size=50))
def test_every_request_ends_once_however_the_groups_change(steps):
    router, calls = fleet(maxRequests=4, defaultRequestTTL="50ms"), []
    flow_control = router.dispatcher.admission.flow_control
    for action, name, number in steps:
        if action == "send":
            calls += send(router, name, priority=number % 2, size=number)
        elif action == "wait":
            router.advance(number / 1000)
        elif action == "cancel" and calls:
            calls.pop(number % len(calls)).flight.cancel(router.now)
        elif action == "add":
            router.fleet.add(endpoint(f"{name}1", models=list(name)))
        elif action == "remove" and (server := router.fleet.endpoints.get(f"default/{name}1")):
            router.fleet.remove(server)
        for call in calls if action == "finish" else ():
            if call.legs and call.legs[0].outcome is None:
                call.finish()
        assert router.dispatcher.admission.waiting_by_group().total() == sum(
            call.held for call in calls
        )
    router.advance(0.2)
    assert all(len(call.legs) + bool(call.refusal) == 1 for call in calls)
    assert not any(each.size or each.requests for each in flow_control.queues.values())
