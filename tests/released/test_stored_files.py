"""A file of each released format still opens, with all that it says."""

import json
import re

import pytest
import yaml
from click.testing import CliRunner

from tests import processes
from tests.released.served import FILES, PROMPT, keys
from tests.released.write import COMPARE, REPORTS, in_subprocess
from warmroute.cli import main
from warmroute.config import adapters, key_edits, load_file
from warmroute.sim import spec_file
from warmroute.testing import Router, endpoint


def warmroute(*arguments):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


def simulated(*flags):
    report = json.loads(warmroute("compare", "round-robin", *COMPARE, "--rate", 2, *flags))
    return report["policies"][0]["runs"][0]


def stored(name):
    return json.loads((FILES / name).read_text())


def test_config():
    config = load_file(FILES / "config.yaml")
    assert not config.warnings
    assert config.scheduler.detector.params.max_concurrency == 56
    assert config.scheduler.flow_rules
    profile = Router(config.text, [endpoint("a")]).send("Hi").record["profiles"]["default"]
    assert [each["name"] for each in profile["filters"]] == ["decode-filter"]
    weights = {each["name"]: each["weight"] for each in profile["scorers"]}
    assert weights == {"prefix": 3, "queue-scorer": 2}


def test_endpoints_file(running):
    racks = {e["url"]: e["labels"]["topology.kubernetes.io/rack"] for e in running.full.endpoints()}
    assert racks == dict(zip(running.fleet.urls, ["rack-0", "rack-1"], strict=True))


def test_objectives_file(running):
    headers = {"x-request-id": "aliased", "x-llm-d-inference-objective": "interactive"}
    body = PROMPT | {"model": "alias"}
    processes.fetch(running.plain.url + "/v1/completions", body, headers=headers)
    record = json.loads(processes.fetch(running.plain.admin_url + "/debug/decisions/aliased"))
    assert (record["priority"], record["client_model"], record["model"]) == (7, "alias", "sql")


def test_a_bench_config_runs_and_its_report_opens_beside_the_stored_one(running, tmp_path):
    # Its answers of four tokens would come in one packet, and so have no time per token.
    stored_text, config = (FILES / "bench-config.yaml").read_text(), tmp_path / "config.yaml"
    config.write_text(re.sub(r": 4\b", ": 400", stored_text))
    in_subprocess("bench", running.plain.url, "-c", config, "--out", tmp_path / "new")
    ran = yaml.safe_load((tmp_path / "new/config.yaml").read_text())
    assert ran | {"server": None} == yaml.safe_load(config.read_text()) | {"server": None}

    old, new, page = FILES / "bench-report.json", tmp_path / "new/report.json", tmp_path / "page"
    assert set(keys("", stored(old))) - set(keys("", stored(new))) == set()
    warmroute("bench", "--diff", old, new, "--html", page)
    assert old.name in page.read_text()


@pytest.mark.parametrize("name", REPORTS)
def test_a_new_report_has_all_the_keys_of_the_stored_one(name, tmp_path, monkeypatch):
    """No command reads these reports, but users' scripts do."""
    monkeypatch.chdir(tmp_path)  # `tune` writes a config there.
    new = json.loads(warmroute(*REPORTS[name], "--max-requests", 300))
    assert set(keys("", stored(name))) - set(keys("", new)) == set()


def test_engine_file_of_version_1():
    """It was fitted to a server four times as fast as the default one."""
    calibrated = simulated("--engine", FILES / "engine-v1.json")
    assert calibrated["tpot"]["p50"] < simulated()["tpot"]["p50"] / 2


@pytest.mark.parametrize("name", ["engine-v1.json", "engine-v2.json"])
def test_engine_files_open_with_every_figure(name):
    spec, figures = spec_file.load(FILES / name), stored(name)["engine"]
    assert spec.bend == tuple((p["tokens"], p["seconds"]) for p in figures.pop("bend", ()))
    assert {key: getattr(spec, key) for key in figures} == figures


@pytest.mark.parametrize("name", ["recording-v1.jsonl", "recording-v2.jsonl"])
def test_recording(name):
    """It has one prompt, sent twice to the base model and twice to an adapter."""
    run = simulated("--workload", FILES / name, "--servers", 1)
    assert run["hit_rate"] == pytest.approx(0.5, abs=0.1)
    assert run["failed"] == 0
    assert run["adapter_loads"] > 0


def test_a_recording_of_version_2_sets_the_target_that_the_router_had():
    flags = ["--workload", FILES / "recording-v2.jsonl", "--rate", 2, "--seeds", 1, "--jobs", 1]
    assert "2000 ms" in warmroute("compare", "round-robin", *flags).replace(",", "")


def test_teams_file():
    search, batch = key_edits.read_teams((FILES / "teams.yaml").read_text(), "teams.yaml").listed
    assert (search.name, search.priority, search.tokens_per_minute) == ("search", 10, 600_000)
    assert set(search.models) == {"base", "sql"}
    assert (batch.name, batch.priority, batch.max_open_requests) == ("batch", -1, 32)


def test_adapters_file():
    (sql,) = adapters.from_text((FILES / "adapters.yaml").read_text(), "a.yaml", has_folder=False)
    said = (sql.name, sql.path, sql.base_model, sql.min_copies)
    assert said == ("sql", "/adapters/sql-2024-06", "llama-3-8b", 2)
