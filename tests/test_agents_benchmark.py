"""The rivals of `make bench-agents` do what they are there for, and its verdicts can fail."""

import json
from dataclasses import replace

import pytest

from benchmarks.agents import measure, policies, tiers, verdicts
from benchmarks.agents.conditions import SETUPS, Condition, Setup
from benchmarks.agents.results import Results
from benchmarks.agents.rivals.base import MAX_WAIT_SECONDS

# Each server holds three of these sessions, and is given six. Slow steps keep a run short.
SMALL = Setup("small", "llama8b-h100", 5, 1, 10, "", (("cache_tokens", 16_384), ("speed", 0.01)))
RUN = measure.Run(SMALL, sessions=24, seconds=600, seed=measure.FIRST_HELD_OUT_SEED)
SETTINGS = {
    "session-pin": {},
    "thunder-agent": {"intervalSeconds": 1},
    "progress-ttl": policies.SETTINGS["progress-ttl"][0] | {"statsWindowSize": 4},
}


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sessions")
    requests = [
        {"in": 64 * blocks, "out": 4, "hash_ids": list(range(blocks)), "think_time": 1}
        for blocks in range(64, 80)
    ]
    (folder / "one.json").write_text(json.dumps({"block_size": 64, "requests": requests}))
    return folder


@pytest.fixture(scope="module")
def results(sessions):
    return Results(sessions / "results.jsonl", sessions)


def rival(name):
    # The rule goes by the profile's speed, so it is told of the slowness as a dearer miss.
    slowness = {"missCostFactor": 100} if name == "progress-ttl" else {}
    return policies.rival(name, SETTINGS[name] | slowness, SMALL.spec())


@pytest.mark.parametrize("name", policies.ADMITTING)
def test_admission_keeps_the_caches_that_a_pin_loses_within_the_longest_wait(results, name):
    pin, admitting = results.get(RUN, rival("session-pin")), results.get(RUN, rival(name))
    assert admitting["cached"] > pin["cached"] + 0.2
    assert admitting["turns_per_second"] > pin["turns_per_second"]
    assert MAX_WAIT_SECONDS / 4 < admitting["longest_ttft"] < MAX_WAIT_SECONDS + 50


def test_a_stopped_run_finds_its_results_and_no_others(results, sessions):
    figures = results.get(RUN, rival("session-pin"))
    again = Results(sessions / "results.jsonl", sessions)
    assert again.find(RUN, rival("session-pin")) == figures
    assert again.find(RUN._replace(sessions=25), rival("session-pin")) is None


def figures(turns_per_second, **changes):
    plain = {"mean_ttft": 10, "timeouts": 0, "long_over_rest": 1, "chats_on_target": 0.9}
    return plain | {"turns_per_second": turns_per_second} | changes


@pytest.mark.parametrize(
    ("ours", "without_ids", "chats", "failing"),
    [
        (figures(2), figures(2), 0, []),
        (figures(1.6), figures(1.6), 0, ["With short pauses"]),
        (figures(1.4), figures(1.4), 0, ["With short pauses", "Everywhere"]),
        (figures(2, mean_ttft=11), figures(2, mean_ttft=11), 0, ["Everywhere"]),
        (figures(2), figures(1.8), 0, ["Without session ids"]),
        (figures(2), figures(2, timeouts=1), 0, ["No client"]),
        (figures(2, long_over_rest=1.6), figures(2), 0, ["Prompts over 80k"]),
        (figures(2, chats_on_target=0.8), figures(2), 1, ["Short chats"]),
    ],
)
def test_each_verdict_fails_for_its_own_fault(ours, without_ids, chats, failing):
    rivals = {"session-pin": figures(1, timeouts=3), "thunder-agent": figures(1.5)}
    row = verdicts.Row(Condition(SETUPS[0], 2, chats), 32, ours, without_ids, rivals)
    failed = [line for line in verdicts.verdicts([row]).splitlines() if line.startswith("FAILS")]
    assert len(failed) == len(failing)
    assert all(words in line for words, line in zip(failing, failed, strict=True))


def test_a_rival_is_told_the_size_of_the_tier_and_so_pauses_nobody_who_fits(results):
    changes = (*SMALL.engine_changes, ("host_cache_tokens", 4 * 16_384))
    run = RUN._replace(setup=replace(SMALL, engine_changes=changes), seconds=200)
    pin, admitting = (results.get(run, rival(name)) for name in ("session-pin", "thunder-agent"))
    assert admitting["longest_ttft"] < 1.5 * pin["longest_ttft"]


def test_the_verdicts_on_tiers_name_the_variant_that_falls_short():
    rivals = {"session-pin": 1.0, "thunder-agent": 1.2}
    row = tiers.Row(tiers.Condition(4, "twice"), 160, [1.5, 1.2, 1.16, 1.1], rivals)
    lines = verdicts.verdicts([row], tiers.PROMISES).splitlines()
    assert [line.split(":")[0] for line in lines[::3]] == ["FAILS (2 of 4)", "FAILS (3 of 4)"]
    assert lines[-1] == "  tier4-twice: unlisted, no counts: 1.10 times"
