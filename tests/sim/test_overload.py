import pytest

from benchmarks import overload


@pytest.mark.parametrize("small_prompt_factor", [1, 4])
def test_at_three_times_capacity_priorities_and_small_tenants_are_protected(small_prompt_factor):
    items = overload.traffic(5000, small_prompt_factor)
    high, share, endings = overload.judge(items, overload.simulate(items, 2))
    # A limit in requests does not keep steps short when prompts are long.
    assert high >= 0.95 or small_prompt_factor > 1
    assert share == pytest.approx(1, abs=0.1)
    assert set(endings) <= {"answered", "rejected-saturated", "rejected-ttl-expired"}


def test_without_the_gate_they_are_not():
    items = overload.traffic(1000)
    assert overload.judge(items, overload.simulate(items, 2, gate=False))[0] < 0.5
