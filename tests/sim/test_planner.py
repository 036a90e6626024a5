import json
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.cli import main
from warmroute.cli.commands import compare
from warmroute.cli.options import scenario
from warmroute.report.plan import sentences, table
from warmroute.report.steadiness import Steadiness
from warmroute.sim.experiment import Experiment
from warmroute.sim.planner.bounds import Bounds
from warmroute.sim.planner.sizing import bracket, next_cheaper, size
from warmroute.sim.planner.traffic import growing_requests, levelled, scaled_down
from warmroute.sim.planner.trial import Design, Outcome, Trials
from warmroute.sim.spec import EngineSpec
from warmroute.workload import catalog
from warmroute.workload.item import Item

# Few requests fit in this cache, so a short run is steady.
SMALL = ("--workload", "uniform", "--cache-tokens", 12_000, "--requests", 400, "--jobs", 1)
ONE_DESIGN = ("--batch-tokens", 8192, "--no-disaggregate", "--against", "none", "--no-find-limit")
HEAD = {"format": "warmroute-trace", "version": 2, "block_tokens": 128}
SETUP = {
    "kind": "setup",
    "ttft_target_ms": 700,
    "tpot_target_ms": 90,
    "servers": 3,
    "prefill_servers": 1,
    "cache_tokens": 9000,
    "block_tokens": 16,
    "samples": 500,
    "step_seconds": 0.02,
    "prefill_token_seconds": 1e-4,
}


def invoke(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def planned(*words):
    return json.loads(invoke("plan", "--json", *words).stdout)


def recording(folder, *setups):
    rows = [{"timestamp": 200 * n, "input_length": 900, "output_length": 20} for n in range(100)]
    (path := folder / "traffic.jsonl").write_text(
        "\n".join(map(json.dumps, [HEAD, *rows, *setups]))
    )
    return path


def described(*words):
    return scenario.experiment(compare.command.make_context("", list(map(str, words))).params)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(needed=st.integers(1, 300), guess=st.integers(1, 200), ended_early=st.booleans())
def test_the_search_ends_on_a_pass_whose_next_cheaper_fleet_fails(needed, guess, ended_early):
    def run(servers):
        return Outcome(servers, servers, 0, servers >= needed, None if ended_early else 1)

    passed, failed = bracket(run, guess, 1, 200)
    if needed > 200:
        assert passed is None and failed.servers == 200
    else:
        assert next_cheaper(passed.servers) < needed <= passed.servers
        assert failed.servers < needed if failed else passed.servers == 1


@settings(derandomize=True, max_examples=200, deadline=None)
@given(needed=st.integers(1, 100), warming_up=st.integers(0, 10), guess=st.integers(1, 100))
def test_a_growing_backlog_decides_no_plan_until_it_is_confirmed(needed, warming_up, guess):
    def run(servers):
        passed = servers >= needed + warming_up
        return Outcome(servers, servers, 0, passed, 1, requests_to_confirm=int(not passed))

    def confirm(outcome):
        confirmed.append(outcome.servers)
        return replace(outcome, passed=outcome.servers >= needed, requests_to_confirm=0)

    confirmed, design = [], SimpleNamespace(least_servers=1)
    found = size(SimpleNamespace(design=design, rate=1, run=run, confirm=confirm), guess, 200)
    assert next_cheaper(found.passed.servers) < needed <= found.passed.servers
    assert found.passed.servers == 1 or found.failed.servers == confirmed[-1]
    assert warming_up or len(confirmed) <= 1


def test_misses_while_the_caches_fill_do_not_fail_a_fleet(monkeypatch):
    def attempt(run, config_text, rate):
        first_half = 0.74 if run.requests < 6000 else 1.0
        steadiness = Steadiness(15, 0.0, 0.0, first_half, second_half=1.0)
        return SimpleNamespace(attainment=(first_half + 1) / 2, steadiness=steadiness)

    monkeypatch.setattr(Experiment, "attempt", attempt)
    base = described("--workload", "uniform", "--requests", 3000)
    design = Design("engine", base.servers[0], None, "default", scenario.policy_text("default"))
    assert size(Trials(base, design, 1), most=1).passed.requests >= 6000


def test_the_plan_holds_on_another_seed_and_one_server_fewer_does_not():
    report = planned(*SMALL, *ONE_DESIGN, "--rate", 8, "--spares", 2, "--find-limit")
    servers = report["plan"]["run"]["servers"]
    assert (report["version"], report["servers"]) == (1, servers + 2)
    assert f"With {servers - 1} servers in service" in sentences(report)[2]
    assert report["plan"]["limit"] == "KV memory" and 2 < report["limit"]["servers"] < servers + 2
    run = ("--rate", 8, "--seed", 9, "--seeds", 1, "--json")
    shares = [
        json.loads(invoke("compare", "default", *SMALL, *run, "--servers", count).stdout)
        for count in (servers, servers - 1)
    ]
    enough, fewer = (each["policies"][0]["runs"][0]["attainment"] for each in shares)
    assert enough >= 0.9 > fewer


@pytest.mark.parametrize(("prices", "engine"), [((1, 9), "a100"), ((9, 1), "h100")])
def test_prices_choose_the_engine(prices, engine):
    engines = ("--engine", "llama8b-a100", "--price", prices[0])
    engines += ("--engine", "llama8b-h100", "--price", prices[1])
    report = planned(*SMALL, *ONE_DESIGN, "--rate", 2, *engines)
    assert report["plan"]["engine"] == f"llama8b-{engine}"
    assert report["plan"]["cost_per_hour"] == report["servers"]
    assert len(report["ruled_out"]) == 1
    assert table(report).rows[0][-1] == f"{report['servers']}.00"


def test_more_adapter_slots_are_chosen_when_they_are_the_limit():
    flags = ("--adapters", 12, "--zipf", 0, "--rate", 10, "--requests", 400, *ONE_DESIGN)
    pinned, free = planned(*flags, "--adapter-slots", 4), planned(*flags)
    assert free["plan"]["adapter_slots"] > 4 and free["servers"] < pinned["servers"]
    assert f"and {free['plan']['adapter_slots']} adapter slots" in sentences(free)[1]


def test_no_adapter_slots_are_added_that_save_no_server():
    report = planned(*SMALL[:2], *SMALL[4:], *ONE_DESIGN, "--adapters", 6, "--rate", 0.5)
    assert (report["servers"], report["plan"]["adapter_slots"]) == (1, 4)
    assert [each["adapter_slots"] for each in report["other_designs"]] == [6]


def test_a_large_fleet_says_that_it_is_scaled_and_the_page_has_its_curve(tmp_path):
    flags = ("--max-requests", 300, "--batch-tokens", 8192, "--no-disaggregate", "--rate", 100)
    flags += ("--no-find-limit",)
    page = tmp_path / "plan.html"
    said = invoke("plan", "least-in-flight", *SMALL, *flags, "--against", "none", "--html", page)
    assert "needs about" in said.stdout and "scaled from a simulation of 4" in said.stdout
    assert page.read_text().count("<circle") == 4


def test_a_split_fleet_has_spares_in_each_role():
    flags = ("--rate", 3, "--disaggregate", "--spares", 1, "--batch-tokens", 8192)
    report = planned(*SMALL, *flags, "--against", "round-robin", "--no-find-limit")
    plan, (rival,) = report["plan"], report["other_policies"]
    assert plan["prefill_servers"] == plan["run"]["prefill_servers"] + 1 >= 2
    assert plan["servers"] == plan["run"]["servers"] + 2
    assert (rival["policy"], rival["prefill_servers"]) == ("round-robin", 0)


@pytest.mark.parametrize(
    ("flag", "value", "reason"),
    [
        ("--tpot-target-ms", 3, "100% of requests miss the TPOT target"),
        ("--ttft-target-ms", 5, "100% of requests miss the TTFT target"),
        ("--cache-tokens", 512, "100% of requests do not fit in a KV cache of 512 tokens"),
    ],
)
def test_a_target_out_of_reach_is_explained(flag, value, reason):
    result = invoke("plan", "--workload", "uniform", "--rate", 5, flag, value)
    assert result.exit_code == 1 and reason in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "--rate is needed"),
        ("--rate 1 --engine llama8b-h100 --engine llama8b-a100", "one --price for each"),
        ("round-robin --rate 1 --disaggregate", "cannot split"),
    ],
)
def test_bad_flags_are_refused(words, message):
    result = invoke("plan", *words.split())
    assert result.exit_code == 2 and message in result.stderr


def test_servers_taken_in_turn_gain_no_cache_from_a_larger_fleet():
    pooled = Bounds(catalog.BUILT_IN["chat"], EngineSpec(), 1)
    in_turn = replace(pooled, follows_prefixes=False)
    assert in_turn.load(32).prefill_seconds > 2 * pooled.load(32).prefill_seconds


def test_a_reader_that_closes_the_pipe_does_not_cost_the_page(tmp_path, monkeypatch):
    def closed(*_):
        raise BrokenPipeError

    monkeypatch.setattr("click.echo", closed)
    with pytest.raises(BrokenPipeError):
        invoke("plan", *SMALL, "--rate", 5, "--tpot-target-ms", 3, "--html", tmp_path / "page")
    assert "miss the TPOT target" in (tmp_path / "page").read_text()


def test_a_peak_is_counted_once():
    times = [*range(100), *(100 + n / 3 for n in range(301))]
    trace = [Item(at, [(0, 10)], 1) for at in times]
    workload, factor = levelled(catalog.from_trace("day", trace), 100)
    assert factor == pytest.approx(1.5, rel=0.01)
    assert workload.trace[200].at == pytest.approx(workload.trace[-1].at / 2, rel=0.01)


def test_a_run_outlasts_the_growth_of_generated_chats():
    chat = catalog.BUILT_IN["chat"]
    prompts = [item.prompt_tokens for item in chat.items(20_000, seed=7)]
    after = prompts[growing_requests(chat) :]
    assert fmean(prompts[:3000]) < 0.7 * fmean(after) < 0.77 * fmean(after[:3000])
    assert growing_requests(catalog.BUILT_IN["prefix"]) == 0


def test_the_first_guess_goes_by_chats_that_have_grown():
    chat = catalog.BUILT_IN["chat"]
    sampled = fmean(item.prompt_tokens for item in Bounds(chat, EngineSpec(), 1).sample.items)
    late = fmean(item.prompt_tokens for item in chat.items(6000, 1, skip=20_000))
    assert sampled == pytest.approx(late, rel=0.1)


def test_a_scale_model_has_as_many_adapters_a_server():
    items = scaled_down(catalog.BUILT_IN["lora"], 1 / 8).items(2000, 1)
    assert len({item.adapter for item in items}) == 8


def test_a_recording_describes_the_fleet_and_flags_override_it(tmp_path):
    path = recording(tmp_path, SETUP, SETUP | {"samples": 60, "step_seconds": 9})
    base = described("--workload", path)
    assert (base.workload.ttft_target, base.workload.tpot_target) == (0.7, 0.09)
    assert [s.labels["llm-d.ai/role"] for s in base.servers] == ["prefill", "decode", "decode"]
    assert (base.servers[0].spec.step_seconds, base.servers[0].spec.cache_tokens) == (0.02, 9000)
    other = described("--servers", 5, "--workload", path, "--engine", "llama8b-h100")
    assert len(other.servers) == 5 and other.servers[0].spec.cache_tokens > 9000
    report = planned("--workload", path, "--requests", 400, *ONE_DESIGN)
    assert (report["rate"], report["plan"]["engine"]) == (pytest.approx(5), "as recorded")
    assert sentences(report)[0].endswith("needs 1 server (at the recorded speeds).")


def test_a_setup_line_may_have_its_keys_in_any_order_and_its_numbers_in_any_form(tmp_path):
    rewritten = dict(sorted((SETUP | {"servers": 3.0, "cache_tokens": "9000"}).items()))
    base = described("--workload", recording(tmp_path, rewritten))
    assert [server.spec.cache_tokens for server in base.servers] == [9000] * 3


def test_speeds_from_few_timings_are_not_used(tmp_path, capsys):
    base = described("--workload", recording(tmp_path, SETUP | {"samples": 3}))
    assert base.servers[0].spec.step_seconds == EngineSpec().step_seconds
    assert "has 3 timings" in capsys.readouterr().err


def test_a_damaged_setup_line_is_named_and_a_cut_one_is_skipped(tmp_path):
    result = invoke("plan", "--workload", recording(tmp_path, SETUP | {"servers": -1}))
    assert result.exit_code == 2 and "traffic.jsonl:102" in result.stderr
    path = recording(tmp_path, SETUP, SETUP | {"servers": 7})
    path.write_text(path.read_text()[:-9])
    assert len(described("--workload", path).servers) == 3


def test_a_scale_model_has_as_many_shared_prefixes_for_each_server_as_its_fleet():
    items = scaled_down(catalog.BUILT_IN["prefix"], 1 / 10).items(20_000, 1)
    assert len({item.segments[0] for item in items}) == 40
    unshared = catalog.BUILT_IN["uniform"]
    assert scaled_down(unshared, 1 / 10).items(100, 1) == unshared.items(100, 1)
