import json
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from tests import processes
from tests.harness import HEAD, PROMPT
from warmroute.cli import COMMANDS, main


def run(*args):
    return CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)


@pytest.mark.parametrize("name", COMMANDS)
def test_help(name):
    result = run(name, "--help")
    assert result.exit_code == 0 and "Usage" in result.output


def test_check_prints_the_pipeline_and_opens_no_connection(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    (tmp_path / "c").write_text(HEAD + "plugins: [{type: prefix-cache-scorer}]")
    result = run("check", tmp_path / "c")
    assert result.exit_code == 0 and "max-score-picker  [added]" in result.output


ONE = ("serve", "--endpoints", "127.0.0.1:1")
MISTAKES = {
    "no file": (("check", "missing.yaml"), "missing.yaml: cannot be read"),
    "no servers": (("serve",), "--endpoints or --endpoints-file"),
    "bad url": (("serve", "--endpoints", "a:1", "ftp://b"), '"ftp://b" is not a URL'),
    "bad config": ((*ONE, "--config-text", "plugins: 5"), "--config-text:1: "),
    "two configs": ((*ONE, "--config-text", "", "--config-file", "f"), "not both"),
    "bad duration": ((*ONE, "--client-timeout", "nan"), "must be above 0"),
    "bad size": ((*ONE, "--max-body-bytes", "lots"), "should be a size"),
    "bad route": ((*ONE, "--allow-route", "sleep"), "should be a path"),
    "bad speed": (("fleet", "--speed", "inf"), "not a finite number"),
}


@pytest.mark.parametrize(("args", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_get_a_message_and_status_2(args, message):
    result = run(*args)
    assert result.exit_code == 2 and message in result.output


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [
            *processes.WARMROUTE,
            "serve",
            "--endpoints",
            f"127.0.0.1:{port}",
            "--port",
            port,
        ]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2 and "Choose another with --port" in result.stderr


def test_p9_sigterm_lets_an_open_request_finish_and_logs_no_prompt():
    with (
        processes.fleet(2, "--adapters", "a", "b") as fleet,
        processes.router(fleet.urls, "--drain-delay", "0") as router,
        ThreadPoolExecutor() as pool,
    ):
        slow = PROMPT | {"model": "b", "max_tokens": 150}
        answer = pool.submit(processes.fetch, router.url + "/v1/completions", slow)
        router.wait_until(lambda: any(e["in_flight"] for e in router.endpoints()))
        router.process.send_signal(signal.SIGTERM)
        assert json.loads(answer.result())["usage"]["completion_tokens"] == 150
        assert router.process.wait(20) == 0
        assert PROMPT["prompt"] not in router.output and "Traceback" not in router.output


def test_the_demo_beats_round_robin_on_cache_hits():
    output = subprocess.check_output([*processes.WARMROUTE, "demo"], text=True, timeout=120)
    baseline, ours = map(int, re.findall(r"(\d+)%", output))
    assert ours > baseline + 10 and "curl" in output
