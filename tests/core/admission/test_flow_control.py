from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import config
from warmroute.core import Usage
from warmroute.testing import Router, endpoint, request

TOKENS, TURNS = "token-fairness-policy", "round-robin-fairness-policy"


def with_flow_control(*plugins, servers=("a",), band=None, most=1, **section):
    """Each server takes `most` requests at a time."""
    detector = ("concurrency-detector", {"maxConcurrency": most})
    section |= {"saturationDetector": {"pluginRef": detector[0]}, "defaultPriorityBand": band or {}}
    text = config(detector, *plugins, featureGates=["flowControl"], flowControl=section)
    return Router(text, [endpoint(name) for name in servers])


def served(router, calls, count=None, usage=lambda name: Usage()):
    """The names of the calls, in the order in which they are let through."""
    order = []
    while len(order) != count:
        router.advance(0.02)
        active = [n for n, call in calls.items() if call.legs and call.legs[0].outcome is None]
        if not active:
            break
        (name,) = active
        order.append(name)
        calls[name].finish(usage(name))
    return order


def send(router, **requests):
    return {name: router.send(request("text", **fields)) for name, fields in requests.items()}


def refusal(call):
    return call.refusal and (call.refusal.status, call.refusal.reason)


def test_higher_priorities_go_first_and_equals_in_order():
    router = with_flow_control()
    calls = send(router, busy={}, low={"priority": -1}, one={}, two={}, high={"priority": 5})
    assert served(router, calls) == ["busy", "high", "one", "two", "low"]


ORDERINGS = {
    "fcfs-ordering-policy": ["none", "lax", "tight"],
    "edf-ordering-policy": ["none", "lax", "tight"],
    "slo-deadline-ordering-policy": ["tight", "lax", "none"],
}


@pytest.mark.parametrize(("policy", "want"), ORDERINGS.items())
def test_orderings(policy, want):
    router = with_flow_control(policy, band={"orderingPolicyRef": policy})
    calls = send(router, busy={}, none={}, lax={"ttft_target": 9}, tight={"ttft_target": 1})
    assert served(router, calls)[1:] == want


def test_round_robin_gives_tenants_turns():
    router = with_flow_control(TURNS, band={"fairnessPolicyRef": TURNS})
    names = ["b1", "b2", "b3", "b4", "a1", "a2", "c1"]
    calls = send(router, **{name: {"tenant": name[0]} for name in names})
    assert served(router, calls) == ["b1", "c1", "a1", "b2", "a2", "b3", "b4"]


@pytest.mark.parametrize(("policy", "share"), [(TOKENS, 0.5), (TURNS, 0.9)])
def test_only_token_fairness_evens_out_long_answers(policy, share):
    router = with_flow_control(policy, band={"fairnessPolicyRef": policy})
    answers = {"w": 900, "t": 100}
    calls = send(router, **{f"{t}{n}": {"tenant": t} for t in answers for n in range(200)})
    order = served(router, calls, 200, lambda name: Usage(1, answers[name[0]]))
    tokens = Counter(name[0] for name in order for _ in range(answers[name[0]]))
    assert tokens["w"] / tokens.total() == pytest.approx(share, abs=0.03)


def test_an_idle_tenant_earns_no_credit():
    router = with_flow_control(TOKENS, band={"fairnessPolicyRef": TOKENS})
    for names in (["late"], [f"early{n}" for n in range(50)]):
        calls = send(router, **{name: {"tenant": name[0]} for name in names})
        served(router, calls, usage=lambda _: Usage(1, 256))
    calls = send(router, **{f"{t}{n}": {"tenant": t} for t in "le" for n in range(20)})
    order = served(router, calls, 20, lambda _: Usage(1, 256))
    assert 9 <= sum(name[0] == "e" for name in order) <= 11


def test_a_request_expires_with_llm_d_s_status_and_reason():
    router = with_flow_control(defaultRequestTTL="2s")
    waiting = send(router, busy={}, waiting={})["waiting"]
    router.advance(1.9)
    assert waiting.held
    router.advance(0.2)
    assert refusal(waiting) == (429, "rejected-ttl-expired")


BOUNDS = {
    "requests": {"maxRequests": 2},
    "bytes": {"maxBytes": "2Ki"},
    "a band's requests": {"band": {"maxRequests": 2}},
    "a band's bytes": {"band": {"maxBytes": "2k"}},
}


@pytest.mark.parametrize("bound", BOUNDS.values(), ids=BOUNDS)
def test_a_full_queue_refuses_the_newcomer(bound):
    router = with_flow_control(**bound)
    calls = send(router, **{name: {"size": 1000} for name in "abcd"})
    assert refusal(calls["d"]) == (429, "rejected-saturated")
    assert served(router, calls) == ["a", "b", "c"]


def test_a_full_queue_makes_room_for_higher_priorities_but_not_for_a_giant():
    router = with_flow_control(maxRequests=2, maxBytes=100)
    high = {"priority": 1}
    calls = send(router, busy={}, old={}, new={}, giant=high | {"size": 101}, high=high)
    assert served(router, calls) == ["busy", "high", "old"]
    assert refusal(calls["new"]) == refusal(calls["giant"]) == (429, "rejected-saturated")


def test_under_token_fairness_a_hog_cannot_fill_the_queue():
    router = with_flow_control(TOKENS, band={"fairnessPolicyRef": TOKENS, "maxRequests": 3})
    calls = send(router, **{name: {"tenant": name[0]} for name in ("h1", "h2", "h3", "h4", "s1")})
    assert set(served(router, calls)) == {"h1", "h2", "h3", "s1"}


def test_an_empty_pool_is_waited_for_under_its_own_ttl():
    router = with_flow_control(servers=(), defaultRequestTTL="1s", noEndpointRequestTTL="10s")
    too_early = router.send()
    router.advance(5)
    calls = send(router, one={}, two={})
    router.advance(6)
    assert refusal(too_early) == (503, "rejected-no-endpoints")
    router.fleet.add(endpoint("a"))
    assert served(router, calls) == ["one", "two"]


def test_draining_refuses_those_that_wait():
    router = with_flow_control()
    waiting = send(router, busy={}, waiting={})["waiting"]
    router.dispatcher.admission.timers.close(router.now)
    assert refusal(waiting) == refusal(router.send()) == (503, "rejected-shutting-down")


def test_the_usage_limit_moves_the_ceiling():
    router = with_flow_control(("static-usage-limit-policy", {"threshold": 0.5}), servers="abcd")
    assert [router.send().held for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(("waiting", "shed"), [(4, False), (5, True), (None, True)])
def test_with_flow_control_off_only_sheddable_requests_are_refused(waiting, shed):
    router = Router(config("random-picker"), [endpoint("a", waiting=waiting)])
    calls = send(router, usual={}, sheddable={"priority": -1})
    assert calls["usual"].endpoint == "a"
    assert refusal(calls["sheddable"]) == ((429, "rejected-saturated") if shed else None)


STEPS = st.tuples(
    st.sampled_from(["send", "send", "send", "finish", "cancel", "wait"]),
    st.integers(-1, 1),
    st.sampled_from("xyz"),
    st.integers(0, 60),
)


@given(st.lists(STEPS, max_size=60))
def test_every_request_ends_once_and_the_bounds_hold(steps):
    band = {"fairnessPolicyRef": TOKENS, "maxRequests": 4}
    router = with_flow_control(
        TOKENS, band=band, maxRequests=6, maxBytes=150, defaultRequestTTL="100ms"
    )
    flow_control, calls = router.dispatcher.admission.flow_control, []
    for action, priority, tenant, number in steps:
        if action == "send":
            calls.append(router.send(request(priority=priority, tenant=tenant, size=number)))
        elif action == "wait":
            router.advance(number / 1000)
        elif action == "cancel" and calls:
            calls.pop(number % len(calls)).flight.cancel(router.now)
        for call in calls if action == "finish" else ():
            if call.legs and call.legs[0].outcome is None:
                call.finish()
        assert router.dispatcher.admission.waiting == sum(call.held for call in calls) <= 6
        assert (
            flow_control.size == sum(call.flight.request.size for call in calls if call.held) <= 150
        )
    router.advance(1)
    assert all(len(call.legs) + bool(call.refusal) == 1 for call in calls)
    assert not any(queue.bands for queue in flow_control.queues.values())
    assert not (flow_control.size or router.dispatcher.admission.waiting)
