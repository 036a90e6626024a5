import pytest

from warmroute.core.lifecycle.phases import OVER, REPLYING, SENT, IllegalMove
from warmroute.testing import Router, endpoint


def test_a_flight_goes_from_sent_to_replying_to_over():
    call = Router([], [endpoint("a")]).send()
    assert call.flight.phase is SENT
    assert call.first_token().flight.phase is REPLYING
    assert call.finish().flight.phase is OVER


def test_a_reply_to_an_ended_flight_is_an_illegal_move():
    flight = Router([], [endpoint("a")]).send().finish().flight
    with pytest.raises(IllegalMove, match='from "over" to "replying"'):
        flight.respond(200, 0)
    assert flight.phase is OVER


def test_sending_again_during_the_reply_is_an_illegal_move_and_reserves_nothing():
    flight = Router([], [server := endpoint("a")]).send().first_token().flight
    with pytest.raises(IllegalMove, match='from "replying" to "sent"'):
        flight.start(0)
    assert server.in_flight == 1
