from warmroute.core import Hold
from warmroute.core.admission.session_line import Line, Patience, PausedTurn
from warmroute.core.admission.timers import Timers
from warmroute.testing import endpoint

A, B = BOTH = [endpoint("a"), endpoint("b")]


def joined(line, arrived_at, candidates=BOTH, priority=0, deadline=240.0):
    turn = PausedTurn((-priority, arrived_at), deadline, candidates, Hold(deadline))
    Timers().add(turn.hold, lambda now: None)
    line.join(turn)
    return turn


def test_turns_go_by_priority_and_then_in_order_of_arrival():
    line = Line()
    late, early, urgent = joined(line, 2), joined(line, 1), joined(line, 3, priority=5)
    for turn, behind in ((urgent, early), (early, late)):
        assert line.open_to(turn) == BOTH and not line.open_to(behind)
        line.leave(turn)


def test_a_turn_tied_to_one_server_keeps_nobody_from_the_others():
    line = Line()
    joined(line, 1, [A])
    assert line.open_to(joined(line, 2)) == [B]


def test_turns_with_one_deadline_begin_to_leave_before_it():
    line = Line()
    for number in range(11):
        joined(line, number, deadline=100.0)
    assert not line.is_overdue(2.0, 79.0)
    assert line.is_overdue(2.0, 80.0)


def test_clients_that_keep_hanging_up_are_paused_for_less_and_an_odd_one_changes_nothing():
    patience = Patience()
    for _ in range(5):
        patience.hung_up(3.0, 0.0)
        for _ in range(20):
            patience.stayed()
    assert patience.seconds(0.0) > 1e9
    for _ in range(3):
        patience.hung_up(60.0, 0.0)
    assert 30 < patience.seconds(0.0) < 60 < patience.seconds(3600.0)
