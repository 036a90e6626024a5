from hypothesis import given
from hypothesis import strategies as st

from tests.core.admission.test_flow_control import refusal, send, served, with_flow_control
from tests.harness import config
from warmroute.core import Hold, Plugin
from warmroute.core.admission.admission import MAX_RECORDED_WAITS
from warmroute.core.lifecycle.lifecycle import RequestLifecycle
from warmroute.testing import Call, Router, endpoint, request

PAUSE = "test-pause"


class Pause(Plugin, type=PAUSE):
    """A reason that the router does not know: the tenant "cooling" waits until it is let go."""

    def setup(self, wiring):
        self.holds, self.is_on = [], True

    def on_picked(self, cycle):
        if self.is_on and cycle.request.tenant == "cooling":
            cycle.hold = Hold(cycle.now + 240, "cooling")
            self.holds.append(cycle.hold)


def wake(router, for_good=True):
    (pause,) = (each for each in router.dispatcher.scheduler.plugins if isinstance(each, Pause))
    pause.is_on = not for_good
    for hold in pause.holds:
        hold.wake()
    router.advance(0)


def reasons(call):
    return [wait.reason for wait in call.flight.waits]


def test_a_plugin_s_own_reason_holds_a_request_that_has_waited_for_flow_control():
    router = with_flow_control(PAUSE)
    calls = send(router, busy={}, agent={"tenant": "cooling"})
    router.advance(1)
    calls["busy"].finish()
    router.advance(99)
    assert calls["agent"].held and router.dispatcher.admission.waiting == 1
    wake(router)
    assert calls["agent"].endpoint == "a" and router.dispatcher.admission.waiting == 0
    queued, paused = calls["agent"].flight.waits
    assert (queued.reason, queued.began_at, round(queued.ended_at, 1)) == ("flow_control", 0, 1)
    assert (paused.reason, paused.began_at, paused.ended_at) == ("cooling", queued.ended_at, 100)


def test_a_held_request_gives_up_its_room_but_keeps_its_place():
    router = with_flow_control(PAUSE)
    calls = send(router, agent={"tenant": "cooling"}, busy={}, later={}, high={"priority": 1})
    assert calls["busy"].endpoint == "a"
    wake(router)
    assert served(router, calls) == ["busy", "high", "agent", "later"]
    assert reasons(calls["agent"]) == ["cooling", "flow_control"]


def test_a_full_queue_drops_a_later_request_and_not_one_that_returns():
    router = with_flow_control(PAUSE, maxRequests=1)
    calls = send(router, agent={"tenant": "cooling"}, busy={}, later={})
    wake(router)
    assert refusal(calls["later"]) == (429, "rejected-saturated")
    assert served(router, calls) == ["busy", "agent"]


def test_time_on_hold_does_not_count_against_the_queue_s_ttl():
    router = with_flow_control(PAUSE, defaultRequestTTL="2s")
    agent = send(router, agent={"tenant": "cooling"}, busy={})["agent"]
    router.advance(100)
    wake(router)
    router.advance(1.9)
    assert agent.held
    router.advance(0.2)
    assert refusal(agent) == (429, "rejected-ttl-expired")


def test_a_front_end_hears_each_wait_begin_and_none_for_a_request_that_passes(monkeypatch):
    heard, start = [], RequestLifecycle.start

    def listen(lifecycle, now):
        lifecycle.on_wait = lambda wait: heard.append((wait.reason, wait.deadline))
        start(lifecycle, now)

    monkeypatch.setattr(RequestLifecycle, "start", listen)
    router = with_flow_control(PAUSE, defaultRequestTTL="2s")
    busy = router.send()
    assert heard == [] and busy.flight.waits == ()
    Call(router, request(tenant="cooling"))
    busy.finish()
    router.advance(0.001)
    assert heard == [("flow_control", 2), ("cooling", 240.001)]


def test_the_record_of_waits_is_bounded():
    router = Router(config(PAUSE), [endpoint("a")])
    call = router.send(request(tenant="cooling"))
    router.advance(240 * 2 * MAX_RECORDED_WAITS)
    assert reasons(call) == ["cooling"] * MAX_RECORDED_WAITS


@given(st.lists(st.tuples(st.sampled_from("SSPPFCWT"), st.integers(0, 9)), max_size=40))
def test_the_count_and_the_ceiling_hold_through_any_mix_of_waits(steps):
    router, calls = with_flow_control(PAUSE, most=2, maxRequests=4), []
    admission, (server,) = router.dispatcher.admission, router.fleet.endpoints.values()
    for action, number in steps:
        if action in "SP":
            tenant = "cooling" if action == "P" else "other"
            calls.append(router.send(request(tenant=tenant, priority=number % 2)))
        elif action == "W":
            wake(router, for_good=number == 0)
        elif action == "T":
            router.advance(number / 1000)
        elif calls:
            call = calls.pop(number % len(calls))
            call.finish() if action == "F" and call.legs else call.flight.cancel(router.now)
            assert all(wait.ended_at is not None for wait in call.flight.waits)
        assert admission.waiting == sum(call.held for call in calls)
        assert server.in_flight <= 2
    for call in calls:
        call.flight.cancel(router.now)
    assert not (admission.waiting or admission.flow_control.size or server.in_flight)
