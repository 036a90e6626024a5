import pytest

from benchmarks import overload


@pytest.mark.parametrize("small_prompt_factor", [1, 4, 8])
def test_at_three_times_capacity_priorities_and_small_tenants_are_protected(small_prompt_factor):
    items = overload.traffic(5000, small_prompt_factor)
    records = overload.simulate(items, 2)
    high, share, endings = overload.judge(items, records)
    assert high >= 0.95
    assert share == pytest.approx(1, abs=0.1)
    assert set(endings) <= {"answered", "rejected-saturated", "rejected-ttl-expired"}


def test_without_the_gate_they_are_not():
    items = overload.traffic(1000)
    assert overload.judge(items, overload.simulate(items, 2, gate=False))[0] < 0.5


@pytest.mark.parametrize("gate", [True, False], ids=["gate on", "gate off"])
def test_a_flood_of_one_model_does_not_delay_another(gate):
    quiet, flooded = (overload.other_models_ttft(2, 30, load, gate) for load in (0, 3))
    assert flooded == pytest.approx(quiet, rel=0.1)
