"""One run of the demo: its dashboard in a browser, and its recording replayed."""

import json
import re
import signal

import pytest
from playwright.sync_api import expect

from tests import browser, processes
from warmroute.cli.commands.demo import ADAPTERS, CHATS, TURNS

pytestmark = pytest.mark.usefixtures("forked_commands")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    recording = tmp_path_factory.mktemp("demo") / "demo.jsonl"
    with processes.running([*processes.WARMROUTE, "demo", "--stay", "--record", recording]) as demo:
        demo.wait_until(lambda: "curl" in demo.output, 90)
        demo.dashboard, demo.chat = re.findall(r"http://\S+", demo.output)
        demo.hits = dict(re.findall(r"(round-robin|warmroute)\D+(\d+)%", demo.output))
        demo.recording = recording
        yield demo
        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait(20) == 0 and "Traceback" not in demo.output
        assert demo.output.endswith("The demo has ended.\n")


def test_it_beats_round_robin_on_cache_hits(demo):
    assert int(demo.hits["warmroute"]) > int(demo.hits["round-robin"]) + 20


def test_it_shows_the_collapse_of_agents_and_its_cure(demo):
    rows = re.findall(r"(?:cache-aware|warmroute)\W+\d+\W+\d+\W+(\d+)%", demo.output)
    fitting, collapsed, cured = map(int, rows)
    assert min(fitting, cured) > collapsed + 15


def test_its_dashboard_has_live_figures_and_explains_a_request(demo):
    with browser.chromium() as chromium:
        page = chromium.new_page()
        page.goto(demo.dashboard)
        expect.set_options(timeout=20_000)
        expect(page.locator("#troubles")).to_contain_text("4 of 4 servers in service")
        expect(page.locator("[data-key='TTFT, median'] .value")).to_contain_text(re.compile(r"\d"))
        expect(page.locator("#adapters")).to_contain_text(re.compile(r"vllm-\d"))
        page.locator("#requests tr", has_text="done").first.locator("a").press("Enter")
        expect(page.locator(".opening")).to_contain_text(re.compile(r"^vllm-\d won because"))


@pytest.fixture
def first_round(demo, tmp_path):
    """The requests behind the demo's table."""
    demo.wait_until(lambda: demo.recording.read_text().count("\n") > CHATS * TURNS)
    lines = demo.recording.read_text().splitlines()[: 1 + CHATS * TURNS]
    (path := tmp_path / "first.jsonl").write_text("\n".join(lines))
    times = [json.loads(line)["timestamp"] / 1000 for line in lines[1:]]
    return path, (len(times) - 1) / (max(times) - min(times))


def run(*arguments):
    done = processes.finished([*processes.WARMROUTE, *arguments])
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_its_recording_gives_the_live_hit_rate_in_compare(demo, first_round):
    path, rate = first_round
    flags = "--servers 4 --block-tokens 64 --adapter-slots 2 --ttft-target-ms 1000 --requests 1800"
    flags += " --seeds 1"
    report = run("compare", "default", "--workload", path, "--rate", rate, *flags.split(), "--json")
    replayed = json.loads(report)["policies"][0]["runs"][0]
    assert replayed["hit_rate"] * 100 == pytest.approx(int(demo.hits["warmroute"]), abs=3)
    assert replayed["adapter_loads"]


def test_bench_replays_it_with_its_adapters(first_round, tmp_path):
    with processes.fleet(1, "--speed", 20, "--adapters", *ADAPTERS) as fleet:
        run("bench", fleet.urls[0], "--workload", first_round[0], "--out", tmp_path / "out")
    for adapter in ADAPTERS:
        report = json.loads(
            (tmp_path / f"out/adapter_{adapter}_lifecycle_metrics.json").read_text()
        )
        assert report["successes"]["count"] == pytest.approx(CHATS * TURNS / len(ADAPTERS), abs=1)
