import json
import os
import subprocess

import pytest
import yaml
from click.testing import CliRunner

from tests import processes
from tests.harness import HEAD
from warmroute.cli import main
from warmroute.config import load_file
from warmroute.config.loader import preset_text
from warmroute.sim.tuning import Space

SMALL = ["--servers", "2", "--requests", "300", "--seeds", "1"]


def run(*args):
    return CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)


def test_one_seed_gives_one_result_under_any_hash_seed():
    command = [*processes.WARMROUTE, "compare", "all", *SMALL, "--rate", "12", "--json"]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}, timeout=120)
        for seed in "12"
    )
    assert first == second
    assert json.loads(first)["version"] == 1


def test_the_table_and_the_page_keep_names_as_text(tmp_path):
    (config := tmp_path / "<b>[red].yaml").write_text(preset_text("dynamo"))
    page = tmp_path / "out.html"
    args = ("compare", config, "round-robin", "--workload", "chat", *SMALL, "--html", page)
    args += ("--tpot-target-ms", 10)
    result = run(*args)
    assert (
        result.exit_code == 0 and "<b>[red].yaml" in result.output and "Simulated" in result.output
    )
    html = page.read_text()
    assert "&lt;b&gt;" in html and "<b>" not in html and "http" not in html
    assert html.count("<polyline") == 4
    assert "--force" in run(*args).output and page.read_text() == html


def test_a_large_fleet_is_not_credited_with_a_burst_that_it_absorbs(tmp_path):
    """Forty idle servers hold all of a short run at once, at any rate."""
    flags = ["--servers", 40, "--seeds", 1, "--requests", 600, "--max-requests", 600]
    flags += ["--html", tmp_path / "page"]
    result = run("compare", "default", "round-robin", *flags)
    (row,) = [line for line in result.stdout.splitlines() if line.startswith(" default")]
    assert "not found" in row
    for text in (result.stderr, (tmp_path / "page").read_text()):
        said = "no capacity was found for default and round-robin: under default, with 600 requests"
        assert text.lower().count(said) == 1
        assert "times as long as a request stays" in text


def test_a_short_recording_gives_the_capacity_of_a_long_run(tmp_path):
    rows = [{"timestamp": 50 * n, "input_length": 400, "output_length": 60} for n in range(100)]
    (trace := tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    flags = ["round-robin", "--workload", trace, "--servers", 1, "--seeds", 1, "--json"]
    report = json.loads(run("compare", *flags, "--requests", 100).stdout)
    (capacity,) = report["policies"][0]["capacity"]
    assert report["requests"] > 100
    assert capacity == pytest.approx(report["ceiling"], rel=0.1)


def test_policies_are_searched_on_runs_of_one_length():
    report = json.loads(run("compare", "round-robin", "default", *SMALL, "--json").stdout)
    assert {p["capacity_requests"][0] for p in report["policies"]} == {report["requests"]}


def test_a_rate_that_only_a_short_run_holds_gets_a_warning():
    flags = ["compare", "round-robin", "--workload", "uniform", "--requests", 50, "--seeds", 1]
    assert "may not keep up this rate" in run(*flags, "--rate", 1000).stderr
    assert not run(*flags, "--rate", 1).stderr


def test_tune_writes_nothing_without_a_capacity_to_improve_on(tmp_path):
    flags = ["--workload", "chat", "--requests", 300, "--max-requests", 300, "-o", tmp_path / "out"]
    result = run("tune", "llm-d", *flags)
    assert result.exit_code == 2 and "no capacity was found for llm-d" in result.stderr
    assert not (tmp_path / "out").exists()


MISTAKES = {
    "policy": (["llmd"], 'Did you mean "llm-d"?'),
    "workload": (["--workload", "prefx"], 'Did you mean "prefix"?'),
    "trace": (["--workload", __file__], "test_compare_and_tune.py:1: is neither"),
    "split": (["--split", "a=0.5"], "total 0.5"),
    "nan": (["--noise", "nan"], "--noise"),
    "nowhere to write": (["--html", "/no/such/folder/x"], "cannot write"),
}


@pytest.mark.parametrize(("args", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes(args, message):
    result = run("compare", *args)
    assert result.exit_code == 2 and message in result.output


def test_tune_repairs_a_bad_weight_and_checks_it_on_other_seeds(tmp_path):
    (given := tmp_path / "given.yaml").write_text(f"""{HEAD}
plugins: [{{type: active-request-scorer}}, {{type: lora-affinity-scorer}}]
schedulingProfiles:
- name: default
  plugins: [{{pluginRef: active-request-scorer, weight: 30}}, {{pluginRef: lora-affinity-scorer}}]
""")
    flags = ["--adapters", 8, "--zipf", 0, "--trials", 4, "-o", tmp_path / "tuned.yaml", "--json"]
    flags += ["--tpot-target-ms", 10, "--max-requests", 4800]
    report = json.loads(run("tune", given, *SMALL, *flags).output)
    assert report["check_seeds"] == [2] and report["after"][0] > 1.2 * report["before"][0]
    assert not load_file(tmp_path / "tuned.yaml").warnings


@pytest.mark.parametrize("preset", ["llm-d-lora", "llm-d-recommended"])
def test_tuning_adds_only_what_llm_d_knows(preset):
    space = Space(preset_text(preset), preset)
    tuned = yaml.safe_load(space.text([knob.high for knob in space.knobs]))
    assert len(tuned["plugins"]) == len(yaml.safe_load(preset_text(preset))["plugins"])
    added = {key for plugin in tuned["plugins"] for key in plugin.get("parameters", ())}
    assert added and added <= {"matchLengthWeight", "affinityThreshold", "maxTTFTPenaltyMs"}


def test_a_policy_may_follow_an_engine():
    command = main.get_command(None, "compare")
    words = ["--engine", "llama8b-h100", "default", "--engine", "llama8b-a100"]
    given = command.make_context("compare", words).params
    assert ("default",) in given.values() and ("llama8b-h100", "llama8b-a100") in given.values()
