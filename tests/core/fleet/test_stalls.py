"""Slow is not dead, in virtual time. The test plays the servers."""

from types import SimpleNamespace

import pytest

from tests.core.fleet.test_health import ejections, fleet_of
from warmroute.core import Metrics, Usage
from warmroute.core.api.faults import Fault
from warmroute.core.api.health_state import State
from warmroute.core.fleet.health import TICK_SECONDS
from warmroute.testing import request

# As vLLM's gauges and counter stand after its last step, however long the next one takes.
IDLE = {"generated_tokens": 128, "running": 0, "waiting": 0}
BUSY = IDLE | {"running": 4}


def warmed_up(names="abcd", size=0):
    """Every server has given quick answers of both kinds, at 5 ms a token."""
    router, servers = fleet_of(names, policy="round-robin")
    for stream in [True] * len(names) + [False] * len(names):
        call = router.send(request(stream=stream, size=size))
        router.advance(0.05)
        if stream:
            call.first_token()
        router.advance(0.05 * stream)
        call.finish(Usage(10, 10))
    return router, servers


def leave_open_on_a(router, count=4, stream=True, **fields):
    total = count * len(router.fleet.endpoints)
    calls = [router.send(request(stream=stream, **fields)) for _ in range(total)]
    for call in calls:
        if call.endpoint != "a":
            call.finish()
    return [call for call in calls if not call.flight.over]


def pass_time(router, seconds, scraped=None):
    """`scraped` is what a's metrics show all the while."""
    for _ in range(round(seconds / TICK_SECONDS)):
        router.advance(TICK_SECONDS)
        if scraped:
            router.fleet.observe(
                router.fleet.endpoints["default/a"], Metrics(**scraped), router.now
            )
        router.fleet.tick(router.now)


def let_flow(router, calls, seconds, scraped=None):
    progress = SimpleNamespace(events=1)
    for call in calls:
        call.first_token().flight.leg.progress = progress
        call.flight.can_resume = lambda: True
    for _ in range(round(seconds / TICK_SECONDS)):
        progress.events += 20
        pass_time(router, TICK_SECONDS, scraped)


def are_untouched(router, calls):
    kept = all(len(call.legs) == 1 and not call.refusal for call in calls)
    return bool(calls) and kept and not ejections(router)


def have_moved(calls):
    return bool(calls) and "a" not in {call.endpoint for call in calls}


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize(
    ("scraped", "limit"), [(BUSY, None), (IDLE, None), (None, 16)], ids=["busy", "idle", "limit"]
)
def test_requests_on_a_hung_server_move_within_two_seconds(scraped, limit, stream):
    router, servers = warmed_up()
    stuck = leave_open_on_a(router, stream=stream, max_output_tokens=limit)
    pass_time(router, 1.5, scraped)
    assert have_moved(stuck) and "hung" in servers[0].trouble and not servers[0].legs


def test_streams_that_all_stop_at_once_show_a_hang_without_counters():
    router, servers = warmed_up()
    let_flow(router, stuck := leave_open_on_a(router, 5), 2)
    pass_time(router, 1.5)
    assert have_moved(stuck) and "hung" in servers[0].trouble


def test_a_stalled_stream_that_cannot_move_is_kept_until_the_last_resort():
    router, servers = warmed_up()
    stuck = [call.first_token() for call in leave_open_on_a(router)]
    pass_time(router, 10, BUSY)
    assert not servers[0].healthy and not any(call.refusal for call in stuck)
    pass_time(router, 21, BUSY)
    assert {call.refusal.code for call in stuck} == {"backend_timeout"}


@pytest.mark.parametrize("sign", ["tokens", "generated_tokens", "kv_usage"])
def test_a_slow_server_that_shows_work_has_not_hung(sign):
    router, _ = warmed_up()
    first, *waiting = leave_open_on_a(router)
    if sign == "tokens":
        let_flow(router, [first], 20, BUSY)
    else:
        for step in range(80):
            pass_time(router, TICK_SECONDS, BUSY | {"running": 4 + step, sign: step / 100})
    assert are_untouched(router, waiting)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("limit", [None, 30_000])
@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
def test_without_counters_minutes_of_silence_are_no_evidence(stream, limit, count):
    router, _ = warmed_up()
    calls = leave_open_on_a(router, count, stream, max_output_tokens=limit)
    pass_time(router, 120)
    assert are_untouched(router, calls)
    # With several such requests it is passed by, in case it has hung after all.
    assert ("a" in {router.send().endpoint for _ in range(4)}) == (count == 1)


@pytest.mark.parametrize("scraped", [IDLE, BUSY], ids=["late gauges", "gauges on time"])
@pytest.mark.parametrize(("size", "seconds"), [(18_000, 2.25), (400_000, 30)])
def test_cold_prompts_after_cache_hits_get_the_time_that_they_may_take(scraped, size, seconds):
    router, _ = warmed_up(size=size)
    calls = leave_open_on_a(router, 3, size=size)
    pass_time(router, seconds, scraped)
    assert are_untouched(router, calls)
    pass_time(router, seconds, scraped)
    assert have_moved(calls) and ejections(router)


def test_a_step_may_have_begun_as_late_as_the_last_scrape_that_showed_work():
    router, _ = warmed_up()
    calls = leave_open_on_a(router)
    pass_time(router, 0.5, BUSY)
    router.advance(0.2)
    calls.append(router.send(request(stream=True, size=60_000, subset=frozenset("a"))))
    pass_time(router, 2.5, BUSY | {"generated_tokens": 200})
    assert are_untouched(router, calls)


def test_a_load_that_the_router_asks_for_later_does_not_excuse_a_hang():
    router, servers = warmed_up()
    stuck = leave_open_on_a(router)
    pass_time(router, 0.75, BUSY)
    router.fleet.health.began_load(servers[0], router.now)
    pass_time(router, 0.75, BUSY)
    assert have_moved(stuck)


def test_requests_that_late_gauges_have_yet_to_count_are_not_taken_for_forgotten():
    router, _ = warmed_up()
    calls = leave_open_on_a(router, 1, stream=False)
    for step in range(40):
        newest = router.send(request(subset=frozenset("a")))
        pass_time(router, TICK_SECONDS, IDLE | {"running": 1, "generated_tokens": step})
        newest.flight.cancel(router.now)
    assert are_untouched(router, calls)


def test_one_stream_that_a_working_engine_no_longer_counts_is_moved():
    router, _ = warmed_up()
    lost, *others = leave_open_on_a(router)
    for step in range(28):
        let_flow(router, others, TICK_SECONDS, IDLE | {"running": 3, "generated_tokens": step})
    assert have_moved([lost]) and are_untouched(router, others)


def miss_health_checks(router, server, seconds):
    for _ in range(seconds // 4):
        pass_time(router, 4, BUSY)
        router.fleet.eject(server, Fault.SILENT.value)


@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_server_that_is_too_busy_with_a_prompt_for_its_health_check_stays(names):
    router, (server, *_) = warmed_up(names)
    calls = leave_open_on_a(router, 1, size=400_000)
    miss_health_checks(router, server, 24)
    assert server.healthy and are_untouched(router, calls)


def test_a_request_stays_on_a_server_that_is_down_until_there_is_another():
    router, (server, other) = warmed_up("ab")
    calls = leave_open_on_a(router, 1)
    router.fleet.drain(other)
    miss_health_checks(router, server, 60)
    assert server.health.state is State.DOWN and are_untouched(router, calls)
    router.fleet.drain(other, on=False)
    pass_time(router, TICK_SECONDS)
    assert have_moved(calls)
