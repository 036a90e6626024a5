import asyncio
import json
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from tests import processes
from tests.harness import HEAD, PROMPT
from warmroute.app import lifecycle
from warmroute.backends.watched_file import WatchedFiles
from warmroute.cli import COMMANDS, main
from warmroute.config.loader import preset_text
from warmroute.front.keys import Keys


def run(*args):
    return CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)


@pytest.mark.parametrize("name", COMMANDS)
def test_help(name):
    result = run(name, "--help")
    assert result.exit_code == 0 and "Usage" in result.output


@pytest.fixture
def piped():
    """Gives a text the kind of path that a shell's `<(...)` does."""
    reading, writing = os.pipe()

    def path(text):
        with open(writing, "w") as pipe:
            pipe.write(text)
        return f"/dev/fd/{reading}"

    yield path
    os.close(reading)


def test_check_reads_a_config_from_a_pipe(piped):
    result = run("check", piped(preset_text("round-robin")))
    assert result.exit_code == 0 and "round-robin" in result.stdout


def test_keys_from_a_pipe_let_their_holders_in(piped, monkeypatch):
    async def admitted(settings):
        (keys := Keys(settings)).start(WatchedFiles())
        keys.stop()
        return [bool(keys.team_of(key)) for key in (b"right", b"wrong")]

    found = []
    monkeypatch.setattr("warmroute.app.process.prepare_to_serve", lambda *_: None)
    monkeypatch.setattr(lifecycle, "serve", lambda _c, _e, settings, *_: found.append(settings))
    run("serve", "--endpoints=127.0.0.1:1", "--api-key-file", piped("right\n"))
    assert found[0].requires_keys and asyncio.run(admitted(found[0])) == [True, False]


def test_check_prints_the_pipeline_and_opens_no_connection(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    (tmp_path / "c").write_text(HEAD + "plugins: [{type: prefix-cache-scorer}]")
    result = run("check", tmp_path / "c")
    assert result.exit_code == 0 and "max-score-picker  [added]" in result.output


ONE = ("serve", "--endpoints", "127.0.0.1:1")
MISTAKES = {
    "no file": (("check", "missing.yaml"), "missing.yaml: cannot be read"),
    "no servers": (("serve",), "--endpoints, --endpoints-file"),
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


def test_sigterm_lets_an_open_request_finish_and_logs_no_prompt():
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


def test_a_relay_interval_that_could_pass_for_a_hang_is_refused():
    result = run("serve", "--relay-interval", "50")
    assert result.exit_code == 2 and "50 seconds is too long. The most is 200ms." in result.output


def test_the_picker_warns_that_it_relays_no_tokens():
    result = run("epp", "--relay-interval", "50ms", "--grpc-port", "none")
    assert "--relay-interval has no effect" in result.output


def test_a_fleet_with_roles_is_split_through_a_sidecar_with_llm_d_s_flags(tmp_path):
    listing, port = tmp_path / "endpoints.yaml", processes.free_port()
    with processes.fleet(2, "--prefill", 1, "--racks", 2, "--endpoints-file", listing) as fleet:
        prefill, decode = (url.rpartition(":")[2] for url in fleet.urls)
        flags = f"--port={port} --vllm-port={decode} --connector=nixlv2 --secure-proxy=false -v=4"
        command = [
            *processes.WARMROUTE,
            "sidecar",
            *flags.split(),
            "--peers",
            f"127.0.0.1:{prefill}",
        ]
        listing.write_text(listing.read_text().replace(decode, str(port)))
        config = ("--config-text", preset_text("pd-decode-first"), "--connector", "sidecar")
        with (
            processes.running(command) as sidecar,
            processes.router([], "--endpoints-file", listing, *config) as router,
        ):
            processes.fetch(router.url + "/v1/completions", PROMPT | {"prompt": "x" * 8000})
            assert "--v has no effect" in sidecar.output
        page = processes.fetch(fleet.urls[0] + "/metrics").decode()
        assert re.search(r"prompt_tokens_total\S+ 2000", page)


def test_calibrating_on_a_fleet_server_gives_a_file_that_compare_takes(tmp_path):
    file = tmp_path / "engine.json"
    with processes.fleet(1, "--cache-tokens", 6400, "--adapters", "a") as fleet:
        command = [
            "calibrate",
            fleet.urls[0],
            "-o",
            file,
            "--max-sequences",
            2,
            "--longest-prompt",
            1024,
        ]
        subprocess.run([*processes.WARMROUTE, *map(str, command)], check=True, timeout=120)
    assert json.loads(file.read_text())["engine"]["cache_tokens"] == 6400
    flags = ["--engine", file, "--requests", 50, "--seeds", 1, "--rate", 1]
    assert run("compare", "default", *flags).exit_code == 0
