"""Each figure of a load test, against the records of a server whose true values are known."""

from math import nan
from random import Random

import pytest

from warmroute.report import bench
from warmroute.report.results import Results, Row, StageInfo

PROMPT, ANSWER, CACHED = 100, 20, 25
TARGETS = {"request_latency": 1000}


def answer(at, ttft=0.1, decode=1.4, streamed=True, stage=0, adapter="a", tokens=ANSWER, **more):
    end = at + ttft + decode
    times = {"first_token": at + ttft, "last_token": end} if streamed else {}
    counts = {"prompt_tokens": PROMPT, "output_tokens": tokens, "cached_tokens": CACHED}
    return Row(stage, adapter, at, at, 500, end=end, **times, **counts, **more)


def report(rows, *stages, targets=TARGETS, windows=()):
    results = Results()
    results.stages, results.windows = [StageInfo(*stage) for stage in stages], dict(windows)
    results.add(rows)
    return bench.build(results, [], targets)


def rates(summary):
    ok = summary["successes"]
    goodput = {name: ok["goodput_metrics"][name] for name in ("request_goodput", "token_goodput")}
    return ok["throughput"] | goodput


def true_rates(requests, good_share=1.0):
    return {
        "requests_per_sec": requests,
        "input_tokens_per_sec": requests * PROMPT,
        "output_tokens_per_sec": requests * ANSWER,
        "total_tokens_per_sec": requests * (PROMPT + ANSWER),
        "request_goodput": requests * good_share,
        "token_goodput": requests * good_share * (PROMPT + ANSWER),
    }


def open_loop(rate, seconds, start=0, **shape):
    return [answer(start + n / rate, **shape) for n in range(round(rate * seconds))]


def queue(rate, seconds, served, **shape):
    return [
        answer(n / rate, ttft=0.1 + n / served - n / rate, **shape) for n in range(rate * seconds)
    ]


def in_step(clients, rounds, **shape):
    return [answer(1.5 * n, **shape) for n in range(rounds) for _ in range(clients)]


SERVERS = {  # its records, the stage's rate and clients, and requests a second sent and answered
    "200 tokens a second for 3 s": (lambda **k: open_loop(10, 3, **k), (10, 0), 10, 10),
    "nearly idle": (lambda **k: open_loop(0.2, 25, **k), (0.2, 0), 0.2, 0.2),
    "overloaded twice": (lambda **k: queue(20, 10, 10, **k), (20, 0), 20, 10),
    "clients in step": (lambda **k: in_step(30, 4, **k), (None, 30), 20, 20),
}


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(("records", "stage", "sent", "answered"), SERVERS.values(), ids=SERVERS)
def test_rates_leave_out_the_start_and_the_drain(records, stage, sent, answered, streamed):
    (summary,) = report(records(streamed=streamed), stage)["stages"]
    assert rates(summary) == pytest.approx(true_rates(answered), rel=0.005)
    assert summary["load_summary"]["achieved_rate"] == pytest.approx(sent)
    assert summary["steady_seconds"] < summary["benchmark_time_seconds"]


def test_answers_of_many_lengths_at_random_times_give_the_rate_that_was_asked_for():
    """Over the whole stage, it would be some 20% low."""
    rng = Random(1)
    lengths = [1 + int(rng.expovariate(1 / 100)) for _ in range(3000)]
    rows = [answer(rng.uniform(0, 60), decode=n / 50, tokens=n) for n in lengths]
    found = rates(report(rows, (50, 0))["summary"])
    assert found["output_tokens_per_sec"] == pytest.approx(sum(lengths) / 60, rel=0.03)


def test_failures_add_to_no_rate_and_late_answers_to_no_goodput():
    kinds = [{}, {}, {"ttft": 0.6, "decode": 0.9}, {"cause": "Timeout"}]
    rows = [answer(n / 40, **kinds[n % 4]) for n in range(401)]
    summary = report(rows, (40, 0), targets={"ttft": 0.5})["summary"]
    assert rates(summary) == pytest.approx(true_rates(30, good_share=2 / 3), rel=0.01)
    share = summary["successes"]["goodput_metrics"]["goodput_percentage"]
    assert share == pytest.approx(50, abs=0.2)


def test_the_whole_run_leaves_out_the_pauses_between_its_stages():
    rows = open_loop(10, 5) + open_loop(10, 5, start=60, stage=1)
    assert rates(report(rows, (10, 0), (10, 0))["summary"]) == pytest.approx(true_rates(10))


def test_a_rare_adapter_s_rates_are_its_part_of_the_stage_s():
    rows = [answer(n / 10, adapter="rare" if n in (50, 51) else "a") for n in range(101)]
    (rare,) = report(rows, (10, 0))["adapter_stages"]["rare"]
    assert rare["load_summary"]["achieved_rate"] == pytest.approx(0.2, rel=0.02)
    assert rates(rare)["requests_per_sec"] == pytest.approx(2 / rare["steady_seconds"])


def test_a_burst_has_no_steady_rate_and_says_so():
    found = report(in_step(30, 1), (None, 30))
    assert found["summary"]["steady_seconds"] is None
    assert found["stages"][0]["load_summary"]["achieved_rate"] is None
    assert found["notes"][0].startswith("No rate is steady in stage 0")


def test_agents_turns_are_counted_once_the_first_have_ended():
    rows = [answer(agent / 10 + 1.5 * turn) for agent in range(15) for turn in range(6)]
    found = report(rows, (None, 15), windows={0: (0.5, 9)})
    assert found["turns"][0]["per_second"] == pytest.approx(10, rel=0.02)
    assert rates(found["summary"]) == pytest.approx(true_rates(10), rel=0.01)


def test_times_and_sizes():
    rows = open_loop(10, 3, decode=1.9)
    for row in rows:
        row.planned -= 0.02
    empty = Row(0, "a", 3, 3, 500, end=5, prompt_tokens=PROMPT, cached_tokens=nan)
    (summary,) = report([*rows, empty], (10, 0))["stages"]
    ok = summary["successes"]
    assert {name: stat["min"] for name, stat in ok["latency"].items() if stat} == pytest.approx(
        {
            "request_latency": 2,
            "time_to_first_token": 0.1,
            "time_per_output_token": 1.9 / (ANSWER - 1),
            "normalized_time_per_output_token": 2 / ANSWER,
            "request_latency_from_schedule": 2,
            "time_to_first_token_from_schedule": 0.12,
        }
    )
    assert summary["load_summary"]["schedule_delay"]["median"] == pytest.approx(0.02)
    assert (summary["benchmark_time_seconds"], summary["load_summary"]["send_duration"]) == (5, 3)
    assert (ok["prompt_tokens"]["total"], ok["prompt_tokens"]["cached"]) == (3100, 750)
    assert (ok["output_tokens"]["total"], ok["request_size_bytes"]["mean"]) == (600, 500)
