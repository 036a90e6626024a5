"""What `bench` sends for session traces, batches and others' configs."""

import json
from itertools import pairwise

import pytest

from tests.workload.test_api_bodies import APIS, bodies
from tests.workload.test_reader import INPUTS
from warmroute.cli.commands.bench import read_config


def test_a_turn_leaves_its_delay_after_the_answer_before_it_and_carries_that(run, engine, tmp_path):
    # A tenth of each delay, so that the test is quick.
    rows = [
        json.loads(line) for line in (INPUTS / "aiperf-sessions.jsonl").read_text().splitlines()
    ]
    rows = [row | {"delay": row["delay"] / 10} if "delay" in row else row for row in rows]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    outcome = run("--workload", "trace", "--api", "chat", "--per-request")
    assert outcome.counts == (12, 0) and "scheduled time" not in outcome.output
    sizes = [sum(len(m["content"]) for m in body["messages"]) // 4 for body in engine.bodies]
    assert sorted(sizes) == sorted([2000, 2520, 3040, 3560] * 3)
    opening = engine.bodies[0]["messages"][0]
    own = [seen for seen in engine.seen if seen.body["messages"][0] == opening]
    assert [m["content"] for m in own[-1].body["messages"][1::2]] == [s.answer for s in own[:-1]]
    timed = json.loads((outcome.folder / "per_request_lifecycle_metrics.json").read_text())
    timed.sort(key=lambda each: each["info"]["input_tokens"])
    turns = [timed[start : start + 3] for start in range(0, 12, 3)]
    for (before, after), delay in zip(pairwise(turns), (0.03005, 0.08, 0.01502), strict=True):
        planned = sorted(each["info"]["scheduled_time"] for each in after)
        assert planned == pytest.approx(sorted(e["end_time"] + delay for e in before), abs=1e-3)


def test_timed_turns_grow_in_a_closed_loop_too(run, engine):
    trace = INPUTS / "aiperf-sessions-with-timestamps.jsonl"
    assert run("--workload", trace, "--concurrency", 1, "--requests", 6).counts == (6, 0)
    assert {len(body["prompt"]) // 4 for body in engine.bodies} == {2000, 2505, 3010}


@pytest.mark.parametrize("api", APIS)
def test_a_batch_goes_to_its_own_api_as_it_is(run, engine, api):
    outcome = run("--workload", INPUTS / f"{api}-batch.jsonl", "--concurrency", 1, "--requests", 2)
    assert outcome.counts == (2, 0)

    def prompts(found):
        names = ("system", "messages", "instructions", "input", "tools")
        return {json.dumps([body.get(name) for name in names], sort_keys=True) for body in found}

    assert prompts(engine.bodies) == prompts(bodies(api))
    assert {b.get("max_tokens") or b["max_output_tokens"] for b in engine.bodies} == {7, 3}


def test_a_batch_is_translated_for_the_api_that_is_named(run, engine):
    batch = INPUTS / "messages-batch.jsonl"
    run("--data", batch, "--api", "chat", "--concurrency", 1, "--requests", 2)
    sent = sorted((body["messages"] for body in engine.bodies), key=len, reverse=True)
    assert sent == [body["messages"] for body in bodies("chat")]


def test_a_config_that_replays_conversations_runs_given_a_url(run):
    assert run("-c", INPUTS / "bench-conversation-replay.yaml").counts == (6, 0)


def test_a_sweep_without_targets_and_a_data_set_without_a_path_load_given_a_url():
    url = {"server.base_url": "http://127.0.0.1:1"}
    assert read_config(INPUTS / "bench-sweep-without-targets.yaml", url).load.sweep.num_stages == 3
    assert read_config(INPUTS / "bench-sharegpt-without-path.yaml", url).data.type == "shareGPT"
