import pytest

from warmroute.loadgen.schema import Stage, Sweep
from warmroute.loadgen.sweep import find_capacity, saturation, stages_up_to
from warmroute.report.results import Results, Row


def queue(per_second, answer_seconds):
    """A server that starts this many answers a second, in order of arrival."""

    def run_stage(stage):
        results, free_at = Results(), 0.0
        for number in range(stage.num_requests):
            at = number / stage.rate
            free_at = max(free_at, at) + 1 / per_second
            end = free_at + answer_seconds
            results.add([Row(0, "", at, at, 1, first_token=free_at, last_token=end, end=end)])
        return results.table()

    return run_stage


def test_stages_are_lengthened_until_a_queue_can_no_longer_hide_an_overload():
    """A stage of 10 s keeps 90% within the target at 25 a second."""
    found = find_capacity(queue(20, 3), 5, Sweep(stage_duration=10), {"ttft": 2})
    assert found.length > 10 and found.rate == pytest.approx(20, rel=0.08)


def test_answers_longer_than_any_stage_give_no_figure():
    found = find_capacity(queue(20, 60), 5, Sweep(stage_duration=10), {"ttft": 2})
    assert found.rate is None and found.length == 80 and "lasted only 1.3 times" in found.note


def test_saturation_is_the_rate_at_which_a_burst_is_answered():
    rows = queue(20, 3)(Stage(rate=1_000_000, num_requests=2000))
    assert saturation(rows, Sweep()) == pytest.approx(20, rel=0.02)


def test_answers_that_end_together_do_not_pass_for_a_higher_saturation():
    results = Results()
    results.add(Row(0, "", at, at, 1, first_token=at, end=at + 1.5) for at in [0, 1.5] * 300)
    assert saturation(results.table(), Sweep()) == pytest.approx(200)


@pytest.mark.parametrize(
    ("kind", "top", "rates"),
    [("linear", 9, [1, 5, 9]), ("geometric", 9, [1, 7, 9]), ("linear", 0.3, [0.1, 0.2, 0.3])],
)
def test_stages_up_to_saturation(kind, top, rates):
    stages = stages_up_to(top, Sweep(type=kind, num_stages=3, stage_duration=10))
    assert [stage.rate for stage in stages] == pytest.approx(rates)
    assert [stage.count for stage in stages] == [round(10 * rate) for rate in rates]
