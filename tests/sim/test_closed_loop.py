import json
from itertools import pairwise

import pytest
from click.testing import CliRunner

from warmroute.cli import main
from warmroute.cli.commands import compare
from warmroute.cli.options import scenario
from warmroute.config.loader import preset_text
from warmroute.core.lifecycle.lifecycle import RequestLifecycle
from warmroute.sim import faults
from warmroute.sim.agent_experiment import AgentExperiment
from warmroute.sim.simulation import SimulatedServer
from warmroute.sim.spec import EngineSpec
from warmroute.workload.agents import FIRST_OWN_RUN, Agents, Session, Turn
from warmroute.workload.catalog import Workload
from warmroute.workload.item import Item

POLICY = preset_text("least-in-flight")


def turn(pause, tokens=2048, output=20, sub_agents=()):
    return Turn(pause, Item(0, [(0, 512), (FIRST_OWN_RUN, tokens - 512)], output), sub_agents)


def experiment(*turns, seconds=100, spec=None, **more):
    servers = [SimulatedServer(spec or EngineSpec())]
    agents = Agents([Session(turns)])
    return AgentExperiment(Workload("w"), servers, 50, 1, agents=agents, seconds=seconds, **more)


def test_a_turn_follows_the_answer_before_it_and_a_new_session_starts_cold():
    _, records = experiment(turn(1), turn(7, 3072)).record(POLICY, 1)
    gaps = [later.arrived_at - earlier.finished_at for earlier, later in pairwise(records[:4])]
    assert gaps == pytest.approx([7, 1, 7])
    assert [record.cached_tokens for record in records[:4]] == [0, 2048, 512, 2048]


def test_sub_agents_run_together_and_their_parent_waits_for_the_last():
    sub_agents = [Session([turn(0, output=10)]), Session([turn(0, output=500)])]
    _, records = experiment(turn(0), turn(2, sub_agents=sub_agents)).record(POLICY, 1)
    first, quick, slow, second = records[:4]
    assert quick.arrived_at == slow.arrived_at == first.finished_at
    assert second.arrived_at == pytest.approx(slow.finished_at + 2)


def test_a_client_gives_up_after_five_silent_minutes_and_tries_again():
    slow = EngineSpec(prefill_token_seconds=1.0, batch_tokens=256)
    point, records = experiment(turn(0, 9000), seconds=500, spec=slow).record(POLICY, 1)
    assert (point.timeouts, point.still_waiting, point.turns, point.attainment) == (1, 1, 2, 0)
    assert point.longest_ttft == pytest.approx(300)
    assert point.mean_ttft == pytest.approx((300 + 500 - records[1].arrived_at) / 2)


def test_a_long_answer_is_not_silence():
    slow = EngineSpec(step_seconds=1.0)
    point, records = experiment(turn(0, output=400), seconds=500, spec=slow).record(POLICY, 1)
    assert point.timeouts == 0
    assert records[0].finished_at > 400


def test_refused_agents_back_off():
    point, records = experiment(turn(0), faults=[faults.parse("429")]).record(POLICY, 1)
    assert point.throughput == 0
    assert 6 <= len(records) < 50


def test_chats_are_scored_apart():
    point, records = experiment(turn(5), chats_per_second=1).record(POLICY, 1)
    assert point.chat_attainment == 1
    assert {record.prompt_tokens for record in records} == {2048}


@pytest.fixture
def run(tmp_path):
    """On sessions of 4,000 tokens, of which a server's cache holds four."""
    requests = [
        {"in": 4000 + n, "out": 20, "think_time": 6, "hash_ids": list(range(62))} for n in range(60)
    ]
    folder = tmp_path / "sessions"
    folder.mkdir()
    (folder / "a.json").write_text(json.dumps({"block_size": 64, "requests": requests}))

    def run(command, status=0):
        flags = f"--workload {folder} --cache-tokens 16384 --ttft-target-ms 80 --duration 150"
        name, *rest = command.split()
        result = CliRunner().invoke(main, [name, *flags.split(), "--jobs", "1", *rest])
        assert result.exit_code == status, result.output
        return result

    return run


def test_compare_finds_how_many_agents_keep_their_cache(run, tmp_path):
    page = tmp_path / "page.html"
    result = run(f"compare cache-aware --servers 1 --seeds 1 --json --html {page}")
    report = json.loads(result.stdout)
    assert (report["load_unit"], report["policies"][0]["capacity"]) == ("agents", [4])
    assert "a capacity of 4 agents" in page.read_text()
    assert "requests a second" not in page.read_text()


def test_compare_ranks_a_number_of_agents_by_turns_a_second(run):
    flags = "--servers 3 --seeds 1 --sessions 8 --burst 2 --context-tokens 4059"
    result = run(f"compare round-robin cache-aware {flags}")
    assert "With 8 agents, cache-aware is ahead: it finishes 1." in result.stdout
    assert "--burst has no effect with agents" in result.stderr
    assert "left out 20 of 60 turns" in result.stderr


def test_plan_finds_the_servers_whose_caches_hold_the_agents(run):
    flags = "--sessions 7 --against none --batch-tokens 8192 --json"
    report = json.loads(run("plan least-in-flight --sessions 3 --against none --json").stdout)
    assert report["servers"] == 1
    report = json.loads(run(f"plan {flags}").stdout)
    plan = report["plan"]
    assert (plan["limit"], report["limit"]["servers"]) == ("KV memory", 1)
    assert plan["servers"] >= 2
    assert plan["run"]["attainment"] >= 0.92 > plan["next_cheaper"]["attainment"]


def test_tune_searches_for_turns_a_second(run, tmp_path):
    pytest.importorskip("optuna")
    flags = f"--servers 2 --sessions 4 --trials 1 --seeds 1 --json -o {tmp_path / 'tuned.yaml'}"
    report = json.loads(run(f"tune llm-d {flags}").stdout)
    assert report["unit"] == "turns a second"
    assert report["before"] == [pytest.approx(4 / 6.2, rel=0.1)]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare --rate 3", "Agents set their own pace"),
        ("plan", "--sessions is needed"),
        ("compare --sessions 2 --workload chat", '"chat" has no sessions'),
        ("compare --sessions 2 --context-tokens 100", "longer than the 100 tokens"),
    ],
)
def test_flags_that_do_not_fit_agents_are_refused(run, command, message):
    assert message in run(command, status=2).stderr


@pytest.mark.parametrize(("flag", "session"), [("", "agent-1-1"), ("--no-session-ids", "")])
def test_the_router_is_told_the_session_and_the_longest_pause(monkeypatch, flag, session):
    flags = f"--sessions 1 --duration 1 --max-pause 30 {flag}".split()
    base, sent = scenario.experiment(compare.command.make_context("", flags).params), []
    monkeypatch.setattr(RequestLifecycle, "start", lambda self, now: sent.append(self.request))
    base.run(POLICY, 1)
    assert [(each.session, each.max_pause_seconds) for each in sent] == [(session, 30)]
