"""A file of each released format still opens, with all that it says."""

import json

import msgspec
import pytest
from click.testing import CliRunner

from tests import processes
from tests.released.served import FILES, PROMPT, keys
from tests.released.write import BENCH, COMPARE, OPEN_PROMPT, WARM_PROMPT, in_subprocess, replica
from warmroute.cli import main
from warmroute.config import load_file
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


def test_bench_report_opens_beside_a_new_one_that_has_all_its_keys(running, tmp_path):
    in_subprocess("bench", running.plain.url, *BENCH, "--out", tmp_path / "new")
    old, new, page = FILES / "bench-report.json", tmp_path / "new/report.json", tmp_path / "page"
    assert set(keys("", stored(old))) - set(keys("", stored(new))) == set()
    warmroute("bench", "--diff", old, new, "--html", page)
    assert old.name in page.read_text()


def test_a_new_compare_report_has_all_the_keys_of_the_stored_one():
    """No command reads this report, but users' scripts do."""
    new = json.loads(warmroute("compare", "default", *COMPARE))
    assert set(keys("", stored("compare-report.json"))) - set(keys("", new)) == set()


def test_calibration_file():
    """It was fitted to a server four times as fast as the default one."""
    calibrated = simulated("--engine", FILES / "engine.json")
    assert calibrated["tpot"]["p50"] < simulated()["tpot"]["p50"] / 2


def test_recording():
    """It has one prompt, sent twice to the base model and twice to an adapter."""
    run = simulated("--workload", FILES / "recording.jsonl", "--servers", 1)
    assert run["hit_rate"] == pytest.approx(0.5, abs=0.1)
    assert run["failed"] == 0
    assert run["adapter_loads"] > 0


def test_peer_messages():
    messages = [bytes.fromhex(line) for line in (FILES / "peer-messages.hex").read_text().split()]
    kinds = {event[0] for message in messages for event in msgspec.msgpack.decode(message)[3]}
    assert kinds == {0, 1, 2, 3, 4}  # Sent, FirstToken, Finished, Ask and Warm.
    router, sharing = replica("newcomer", "prefix-cache-scorer")
    for message in messages:
        sharing.receive(message, router.now)
    assert sharing.unreadable == 0
    (leg,) = [leg for each in router.fleet.endpoints.values() for leg in each.legs]
    assert (leg.endpoint.name, leg.remote, leg.cycle.request.stream) == ("b", True, True)
    assert leg.first_token_at is not None

    def favourites(scorer, asked):
        scorers = router.send(asked).finish().record["profiles"]["default"]["scorers"]
        (scores,) = [each["scores"] for each in scorers if each["name"] == scorer]
        return [name for name, score in scores.items() if score == max(scores.values())]

    assert favourites("prefix-cache-scorer", WARM_PROMPT) == ["c"]
    assert favourites("prefix-cache-scorer", OPEN_PROMPT) == ["b"]

    router, sharing = replica("newcomer", "risk-picker")
    for message in messages:
        sharing.receive(message, router.now)
    plugins = {plugin.name: plugin for plugin in router.dispatcher.scheduler.plugins}
    adapters = plugins["lora-placement-producer"].snapshot(router.fleet.endpoints["default/a"])
    assert adapters == ["sql"]
