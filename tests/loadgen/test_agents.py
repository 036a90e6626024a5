import json
from collections import defaultdict
from itertools import pairwise
from statistics import mean

import pytest
from click.testing import CliRunner

from tests.session_files import write_sessions
from warmroute.cli import main
from warmroute.core import Refusal
from warmroute.loadgen import agent_worker
from warmroute.loadgen.transcript import Transcript
from warmroute.report import turns
from warmroute.report.results import Results, Row
from warmroute.workload.agents import FIRST_OWN_RUN, RETRIES
from warmroute.workload.generated_agents import coding_agents
from warmroute.workload.item import Item
from warmroute.workload.words import Writer

PAUSE_SECONDS = 0.01


@pytest.fixture
def agents(run, tmp_path):
    shape = {"shared": 1000, "opening": 2000, "result": 50, "answer": 20}
    folder = write_sessions(tmp_path / "sessions", [4, 5], pause=PAUSE_SECONDS, **shape)
    return lambda *flags, **config: run("--workload", folder, "--duration", 0.4, *flags, **config)


def until_sent(engine, turns, bench):
    """A stage ends by the clock, so a busy machine needs a longer one for so many turns."""
    for seconds in (0.4, 2, 8):
        engine.seen.clear()
        outcome = bench(seconds)
        if len(engine.seen) >= turns:
            break
    return outcome, seconds


def by_session(seen):
    found = defaultdict(list)
    for each in seen:
        found[each.body["messages"][1]["content"]].append(each)
    return list(found.values())


@pytest.mark.parametrize("workers", [1, 2])
def test_a_turn_follows_the_real_answer_before_it_by_its_pause(agents, engine, workers):
    flags = ("--sessions", 2, "--workers", workers, "--split", "a=0.5,b=0.5")
    outcome, seconds = until_sent(engine, 12, lambda each: agents(*flags, "--duration", each))
    sessions = by_session(engine.seen)
    assert len(sessions) > 2 and max(map(len, sessions)) <= 5
    assert len({json.dumps([b["tools"], b["messages"][0]]) for b in engine.bodies}) == 1
    for before, after in (pair for each in sessions for pair in pairwise(each)):
        answer = {"role": "assistant", "content": before.answer}
        assert after.body["messages"][:-1] == [*before.body["messages"], answer]
        assert after.body["model"] == before.body["model"] in ("a", "b")
        assert after.at - before.at >= PAUSE_SECONDS - 0.002
    [stage] = outcome.report["turns"]
    assert stage["seconds"] == pytest.approx(0.95 * seconds)
    assert stage["per_second"] == pytest.approx(mean(stage["per_second_slices"]))
    assert len(engine.seen) - 2 <= stage["finished"] <= len(engine.seen)
    assert stage["cached_share"] > 0.5
    assert outcome.output.count("2 agents finished") == 1
    assert "turns a second" in (outcome.folder / "report.html").read_text()


def test_a_turn_that_still_waits_at_the_end_counts_as_a_miss(agents, engine):
    object.__setattr__(engine.engine.spec, "latency_seconds", 0.8)
    report = agents("--sessions", 3, "--ttft-target-ms", 100).report
    [stage] = report["turns"]
    assert (stage["finished"], stage["still_waiting"]) == (0, 3) and stage["mean_wait"] > 0.79
    goodput = report["summary"]["successes"]["goodput_metrics"]
    assert (goodput["good_requests"], goodput["total_requests"]) == (0, 3)


def test_a_failed_turn_is_sent_again_and_then_its_session_is_given_up(agents, engine, monkeypatch):
    def refuse(request, api, fields):
        sent.append(fields["messages"][1]["content"])
        raise Refusal(503, "busy", "Busy.")

    sent = []
    monkeypatch.setattr(agent_worker, "FIRST_RETRY_SECONDS", 0.0001)
    monkeypatch.setattr(engine, "_job", refuse)
    outcome = agents("--sessions", 1)
    assert sent.count(sent[0]) == RETRIES + 1 < len(sent)
    assert outcome.code == 1 and "sessions were given up" in outcome.output


def test_the_warm_up_is_left_out_and_each_stage_has_new_sessions(agents, engine):
    def bench(seconds):
        times = ("--warmup", seconds / 2, "--duration", seconds / 2)
        return agents("--sessions", 1, 2, *times, load={"interval": 0})

    outcome, seconds = until_sent(engine, 24, bench)
    lengths = [stage["seconds"] for stage in outcome.report["turns"]]
    assert lengths == pytest.approx([seconds / 2] * 2)
    assert 0 < sum(outcome.counts) < len(engine.seen)
    assert max(map(len, by_session(engine.seen))) <= 5


def test_a_run_can_be_repeated_from_its_config_and_compared_by_turns(agents, run):
    slow = agents("--sessions", 1, "--session-header", "x-session-id")
    quick = run("-c", slow.folder / "config.yaml", "--cut-pauses", 0.0001)
    assert quick.report["setup"]["config"]["api.session_id_header_key"] == "x-session-id"
    diff = CliRunner().invoke(main, ["bench", "--diff", str(slow.folder), str(quick.folder)])
    assert "At 1 agent" in diff.output and diff.exit_code == 0


def test_the_built_in_sessions_are_cut_to_the_listed_context(run, engine):
    outcome = run("--sessions", 2, "--duration", 0.2, "--cut-pauses", 0.01)
    assert outcome.code == 0 and "left out" in outcome.output
    assert outcome.report["over_context"] == 0


def test_a_recording_gives_sessions_with_their_adapters(run, engine, tmp_path):
    rows = [
        {"timestamp": 10 * turn + own, "input_length": 512 * (turn + 3), "output_length": 4}
        | {"hash_ids": [100 * own + block for block in range(turn + 3)], "adapter": adapter}
        for turn in range(3)
        for own, adapter in enumerate(["a", ""])
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ("--sessions", 2, "--workload", "trace.jsonl")
    outcome, _ = until_sent(engine, 8, lambda seconds: run(*flags, "--duration", seconds))
    assert outcome.code == 0
    assert {body["model"] for body in engine.bodies} == {"a", "base"}
    assert max(len(body["messages"]) for body in engine.bodies) == 5


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--sessions", 2, "--rate", 1], "not with another load"),
        (["--sessions", 2, "--api", "completion"], "must be chat"),
        (["--sessions", 2, "--turns", 3], "cannot go with --turns"),
        (["--sessions", 2, "--workload", "prefix"], "has no sessions"),
        (["--workload", "agent"], "--sessions N"),
    ],
)
def test_flags_that_do_not_fit_agents_are_refused(run, engine, flags, said):
    outcome = run(*flags)
    assert outcome.code == 2 and said in outcome.output and not engine.seen


def test_every_prompt_has_its_length_and_alternating_roles():
    for session in coding_agents().sessions[:5]:
        transcript = Transcript(Writer(0))
        for item in session.items():
            ask = transcript.ask(item, "")
            roles, texts = zip(*ask.messages, strict=True)
            assert roles == ("system", *("user", "assistant") * (len(roles) // 2 - 1), "user")
            tools = json.dumps(ask.verbatim["tools"], separators=(",", ":"))
            assert len(tools + "".join(texts)) / 4 == pytest.approx(item.prompt_tokens, abs=30)
            transcript.hear(item, " yes" * item.output_tokens)


def test_an_answer_longer_than_the_recorded_growth_is_cut_and_stays_so():
    transcript, runs = Transcript(Writer(0)), [(FIRST_OWN_RUN + n, 3) for n in range(3)]
    for length in (1, 2, 3):
        item = Item(0.0, runs[:length], 10)
        ask = transcript.ask(item, "")
        transcript.hear(item, f" an{length}" * 10)
    assert [text for role, text in ask.messages if role == "assistant"] == [" an1" * 2, " an2" * 2]


def test_failed_and_late_turns_add_to_the_waits_and_not_to_the_rate():
    done = {"prompt_tokens": 100, "cached_tokens": 75}
    results = Results()
    results.add(
        [
            Row(0, "", 0, 0, 0, first_token=1, end=2, **done),
            Row(0, "", 2, 2, 0, cause="Timeout", end=7),
            Row(0, "", 8, 8, 0, first_token=20, end=21, prompt_tokens=100, cached_tokens=0),
        ]
    )
    figures = turns.summarize(results.table(), (0, 10))
    wanted = {"per_second": 0.1, "cached_share": 0.75, "mean_wait": 6, "longest_wait": 12}
    assert figures.items() >= (wanted | {"still_waiting": 1}).items()
