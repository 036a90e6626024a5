import math
from statistics import mean

import pytest

from benchmarks import overload


@pytest.mark.parametrize(
    ("small_prompt_factor", "least_on_target"),
    [
        pytest.param(1, 0.95, id="usual prompts"),
        # The gate limits requests, not tokens, so long prompts pause the streams beside them.
        # About a quarter of high-priority streams then miss the per-token target.
        pytest.param(4, 0.7, id="long prompts"),
    ],
)
def test_at_three_times_capacity_priorities_and_small_tenants_are_protected(
    small_prompt_factor, least_on_target
):
    items = overload.traffic(5000, small_prompt_factor)
    records = overload.simulate(items, 2)
    high, share, endings = overload.judge(items, records)
    assert high >= least_on_target
    # Whatever the prompts, high priority skips the queue and gets its first token in time.
    urgent = [record for item, record in zip(items, records, strict=True) if item.priority]
    assert mean(record.meets(overload.TTFT, math.inf) for record in urgent) >= 0.95
    assert share == pytest.approx(1, abs=0.1)
    assert set(endings) <= {"answered", "rejected-saturated", "rejected-ttl-expired"}


def test_without_the_gate_they_are_not():
    items = overload.traffic(1000)
    assert overload.judge(items, overload.simulate(items, 2, gate=False))[0] < 0.5
