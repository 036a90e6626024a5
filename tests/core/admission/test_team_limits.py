"""Teams' limits in virtual time, in one process and over replicas that exchange real messages."""

import heapq
from itertools import count
from random import Random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.sync.test_sharing import Replica, exchange
from warmroute.core import Refusal
from warmroute.core.admission.team_limits import BURST_SECONDS, TeamLimits
from warmroute.core.api.team import Team
from warmroute.core.sync.messages import Message

# A thousand tokens a second.
RATE = 60_000


def limits(**given):
    found = TeamLimits()
    found.use([Team("a", **{"tokens_per_minute": RATE} | given), Team("b")], 0)
    return found


def wait_for(limits, now, prompt=100, output=0):
    """The request's Retry-After, or 0 if it is admitted."""
    try:
        limits.admit("a", prompt, output, now)
    except Refusal as refusal:
        assert refusal.status == 429
        return refusal.retry_after_seconds
    return 0


def replica(name, **given):
    made = Replica(name)
    made.limits = made.dispatcher.team_limits
    made.limits.use([Team("a", **{"tokens_per_minute": RATE} | given)], 0)
    return made


def served_a_minute(replicas, shape, linked=True, minutes=4):
    """Clients ask for far more than the rate. Messages take 20 ms, and answers 50 tokens a second.

    Gives the tokens that the servers worked on in each minute.
    """
    rng, events, order, served = Random(1), [], count(), [0] * (minutes + 1)

    def at(time, action, *arguments):
        heapq.heappush(events, (time, next(order), action, arguments))

    def ask(now, one):
        prompt, limit, output = shape(rng)
        try:  # Four bytes a token is a third too low for these prompts.
            reservation = one.limits.admit("a", prompt * 0.67, limit, now)
        except Refusal:
            return
        served[int(now // 60)] += prompt
        at(now + 0.5, answer, one, reservation, prompt, output, 0)

    def answer(now, one, reservation, prompt, output, sent):
        served[int(now // 60)] += (more := min(25, output - sent))
        if sent + more == output:
            one.limits.settle(reservation, prompt, output, now, exact=True)
        else:
            one.limits.streamed(reservation, sent + more, now)
            at(now + 0.5, answer, one, reservation, prompt, output, sent + more)

    def deliver(now, message):
        for each in replicas:
            each.sharing.receive(message, now)

    for second in range(0, minutes * 60, 2):  # In bursts.
        for _ in range(30):
            at(second + rng.random() * 0.1, ask, rng.choice(replicas))
    while (event := heapq.heappop(events))[0] < minutes * 60 - 2:
        now, _, action, arguments = event
        action(now, *arguments)
        for each in replicas if linked else ():
            if each.sharing.has_news:
                at(now + 0.02, deliver, each.sharing.take())
    return served[:minutes]


SHAPES = {  # Each gives a request's prompt, its max_tokens and its answer.
    "chat": lambda rng: (rng.randint(100, 600), 512, rng.randint(20, 300)),
    "embeddings": lambda rng: (rng.randint(100, 900), 0, 0),
    "short prompts, whole answers": lambda rng: (10, 400, 400),
    "no max_tokens": lambda rng: (200, None, rng.randint(50, 400)),
    "agents with a huge max_tokens": lambda rng: (1500, 32_000, rng.randint(50, 300)),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_two_replicas_hold_a_team_within_a_tenth_of_its_rate_in_every_minute(shape):
    served = served_a_minute([replica("1"), replica("2")], shape, minutes=3)
    assert served == pytest.approx([RATE] * 3, rel=0.1)


def test_streams_longer_than_any_estimate_are_held_to_the_rate_too():
    replicas = [replica(name, tokens_per_minute=5 * RATE) for name in "12"]
    served = served_a_minute(replicas, lambda rng: (50, None, rng.randint(500, 2500)))
    assert sum(served) == pytest.approx(4 * 5 * RATE, rel=0.1)


def test_without_the_store_each_replica_holds_the_team_to_the_rate_by_itself():
    served = served_a_minute([replica("1"), replica("2")], SHAPES["chat"], False, minutes=2)
    assert served == pytest.approx([2 * RATE] * 2, rel=0.1)


def test_a_team_without_limits_has_no_account():
    assert limits().admit("b", 1e9, None, 0) is None


def test_a_burst_is_charged_for_its_answers_before_they_exist():
    one = limits()
    assert sum(not wait_for(one, 0, prompt=1, output=999) for _ in range(100)) == BURST_SECONDS + 1


def test_a_request_larger_than_a_minute_s_allowance_runs_and_is_then_paid_off():
    one = limits()
    assert wait_for(one, 0, prompt=3 * RATE) == 0
    assert wait_for(one, 0) == 180 - BURST_SECONDS
    assert wait_for(one, 174) > 0
    assert wait_for(one, 175) == 0


def test_a_request_that_used_nothing_is_given_back():
    one = limits()
    one.settle(one.admit("a", 3 * RATE, 0, 0), 0, 0, 1, exact=False)
    assert wait_for(one, 1) == 0


def test_a_stream_is_charged_while_it_runs_and_not_again_at_its_end():
    one, two = limits(), limits()
    reservation = one.admit("a", 0, 100, 0)
    one.streamed(reservation, 15_000, 0)
    assert wait_for(one, 0) == 10
    two.streamed(reservation := two.admit("a", 0, 100, 0), 15_000, 0)
    two.settle(reservation, 0, 15_000, 0, exact=True)
    assert wait_for(two, 0) == 10


@settings(max_examples=50)
@given(st.integers(5001, 200_000), st.integers(0, 200_000), st.floats(0, 1))
def test_a_client_that_waits_as_told_is_admitted_whatever_open_requests_turn_out_to_use(
    estimate, used, share
):
    one = limits()
    reservation = one.admit("a", estimate, 0, 0)
    wait = wait_for(one, 0)
    assert (wait - 1) * 1000 < estimate - 5000 <= wait * 1000
    one.settle(reservation, estimate, used, wait * share, exact=False)
    assert wait_for(one, wait + 1e-6) == 0


def test_a_burst_over_two_replicas_is_given_turns_and_each_client_gets_in_at_its_own():
    replicas, turns = [replica("1"), replica("2")], []
    for number in range(30):
        turns.append(wait_for(replicas[number % 2].limits, 0, prompt=750))
        exchange(*replicas)
    assert turns == sorted(turns) and turns[-1] == 17
    for number, turn in enumerate(turns):
        for each in replicas:
            each.now = turn
        assert not turn or wait_for(replicas[1 - number % 2].limits, turn, prompt=750) == 0
        exchange(*replicas)


def test_clients_that_do_not_wait_cannot_push_a_turn_beyond_a_minute():
    one = limits()
    assert max(wait_for(one, 0, prompt=1000) for _ in range(500)) == 60
    assert [wait_for(one, 7, prompt=7000) for _ in range(2)] == [0, 2]


def test_a_debt_survives_a_reload_and_is_paid_at_the_new_rate():
    one = limits()
    one.admit("a", 25_000, 0, 0)
    one.use([Team("a", tokens_per_minute=2 * RATE)], 0)
    assert wait_for(one, 0) == 10


def test_open_requests_count_over_replicas_until_they_end_or_their_replica_dies():
    one, two = (replica(name, tokens_per_minute=0, max_open_requests=2) for name in "12")
    reservation, _ = (one.limits.admit("a", 1, 1, 0) for _ in range(2))
    exchange(one, two)
    assert wait_for(two.limits, 0) == 1
    one.limits.settle(reservation, 1, 1, 0, exact=True)
    exchange(one, two)
    assert [wait_for(two.limits, 0) for _ in range(2)] == [0, 1]
    two.sharing.expire(two.now + 4)
    assert [wait_for(two.limits, 4) for _ in range(2)] == [0, 1]


def test_a_new_replica_learns_a_team_s_debt():
    one = replica("1")
    one.limits.admit("a", 25_000, 0, 0)
    for _ in range(3):
        one.sharing.take()
    exchange(one, two := replica("2"))
    assert wait_for(two.limits, 0) == 20


def test_the_first_release_reads_a_message_about_teams():
    class Released(msgspec.Struct, array_like=True):
        version: int
        sender: str
        number: int
        events: list

    one = replica("1")
    one.limits.admit("a", 1, 1, 0)
    message = one.sharing.take()
    assert msgspec.msgpack.decode(message, type=Message).teams["a"].open_requests == 1
    assert msgspec.msgpack.decode(message, type=Released).version == 1
