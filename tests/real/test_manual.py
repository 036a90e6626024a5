"""Runs the manual's set-up steps in a fresh copy of the project, and each of its warmroute
commands with our own hosts and for a short time."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import venv
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import yaml

from tests import processes, walkthrough
from tests.harness import PROMPT
from tests.real.cluster import valkey
from tests.test_docs import PAGES, commands
from warmroute.config.loader import preset_text

# tests/test_walkthrough.py runs the commands of its pages, in their order.
COMMANDS = commands(set(PAGES) - {processes.ROOT / page for page in walkthrough.PAGES})
KEY = "sk-manual-example"
SHORT = {
    "compare": ["--requests", 200, "--max-requests", 3000, "--seeds", 1],
    "tune": ["--requests", 200, "--seeds", 1, "--trials", 3],
    "plan": ["--requests", 200, "--max-requests", 300, "--against", "none"],
    "calibrate": ["--longest-prompt", 1024],
}


@pytest.fixture(scope="module")
def world():
    with ExitStack() as stack:
        fleet = stack.enter_context(processes.fleet(2, "--adapters", "a", "b", "c"))
        router = stack.enter_context(processes.router(fleet.urls))
        yield SimpleNamespace(urls=fleet.urls, router=router, store=stack.enter_context(valkey()))


def pointed_here(words, world):
    first, second = world.urls
    ours = {
        **dict.fromkeys(("http://gpu-1:8000", "http://10.0.0.1:8000"), first),
        **dict.fromkeys(("http://gpu-2:8000", "http://10.0.0.2:8000"), second),
        **dict.fromkeys(("URL", "http://127.0.0.1:8080"), world.router.url),
        "http://127.0.0.1:9090": world.router.admin_url,
        "redis://valkey:6379": world.store.url,
        "10.0.1.1:8000": second,
        "0.0.0.0": "127.0.0.1",
        "8200": first.rpartition(":")[2],
        "REQUEST_ID": "first",
        # The other tests go on with the first server.
        "gpu-1": second.removeprefix("http://"),
    }
    unknown = [word for word in words if word not in ours and re.search(r":|\d\.\d+\.\d", word)]
    assert not unknown, "give these a stand-in, so that nothing else is contacted"
    return [ours.get(word, word) for word in words]


def shortened(words):
    if words[0] == "bench" and "--rate" in words:
        return [*words, "--duration", "0.5s"]
    if words[0] == "bench" and "--concurrency" in words:
        return [*words, "--requests", 64]
    if words[0] == "bench" and "--sessions" in words:
        # Open turns get their answers, which takes minutes if many agents share two servers.
        few = [max(int(word) // 16, 1) if word.isdecimal() else word for word in words]
        return [*few, "--duration", "15s"]  # Enough for some agents' cold first turns.
    if "--sessions" in words or "agent" in words:
        words = [*words, "--duration", "5m"]  # Simulated agents would work for an hour.
    return [*words, *SHORT.get(words[0], [])]


def write_inputs(words, world, folder):
    rows = (
        {"timestamp": 10 * n, "input_length": 1024, "output_length": 8, "hash_ids": [n % 5, 5 + n]}
        for n in range(100)
    )
    servers = [{"address": "127.0.0.1", "port": url.rpartition(":")[2]} for url in world.urls]
    bench = {
        "server": {"base_url": world.router.url},
        "load": {"stages": [{"rate": 10, "duration": 1}]},
    }
    texts = dict.fromkeys(
        (w for w in words if w.endswith(".jsonl")), "\n".join(map(json.dumps, rows))
    )
    texts["endpoints.yaml"] = yaml.safe_dump({"endpoints": servers})
    texts["inference-perf.yaml"] = yaml.safe_dump(bench)
    texts["teams.yaml"] = yaml.safe_dump({"version": 1, "teams": [{"name": "a", "keys": [KEY]}]})
    texts["store.key"] = secrets.token_hex() + "\n"
    texts["my.yaml"] = texts["router.yaml"] = preset_text("llm-d")
    for name in texts if "--record" not in words else ["endpoints.yaml"]:
        (folder / name).write_text(texts[name])
    if words[0] == "explain":
        processes.fetch(
            world.router.url + "/v1/completions", PROMPT, headers={"x-request-id": "first"}
        )
    for name in (word for word in words if word.endswith(".json") and "--engine" in words):
        run(["calibrate", world.urls[0], *SHORT["calibrate"], "-o", name], folder)
    for name in ("before", "after") if "--diff" in words else ():
        run(["bench", "-c", "inference-perf.yaml", "--out", name], folder)


def run(words, folder):
    command = [*processes.WARMROUTE, *map(str, words)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and done.stdout, done.stderr


def serve(words, folder):
    """Until it has answered a request."""
    port, health, admin = (processes.free_port() for _ in range(3))
    flags = ["--port", port, "--metrics-port", admin]
    if words[0] == "epp":
        flags[:1] = ["--grpc-health-port", health, "--grpc-port"]
    elif words[0] == "fleet":
        flags = ["--port", 0]
    with ExitStack() as stack:
        command = [*processes.WARMROUTE, *words, *flags]
        program, url = stack.enter_context(processes.running(command, cwd=folder)), None
        if words[0] == "epp":
            url = stack.enter_context(processes.envoy(port)).url
        elif words[0] == "fleet":
            url = program.wait_until(lambda: "http://" in program.output).output.split()[0]
        url = url or f"http://127.0.0.1:{port}"
        headers = {"authorization": f"Bearer {KEY}"}
        ask = partial(processes.fetch, url + "/v1/completions", PROMPT, headers=headers)
        program.wait_until(lambda: b" the sun" in ask())
        program.process.send_signal(signal.SIGINT)
        assert program.process.wait(20) == 0 and "Traceback" not in program.output


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_it_works(words, world, tmp_path):
    words = pointed_here(words, world)
    write_inputs(words, world, tmp_path)
    if words[0] in ("serve", "epp", "sidecar", "fleet"):
        serve(words, tmp_path)
    else:
        run(shortened(words), tmp_path)


@pytest.mark.parametrize("page", walkthrough.PAGES)
def test_the_set_up_steps_work_in_a_fresh_copy(page, tmp_path):
    """`make test` leaves out tests/real, so the copy does not run this test again."""
    copy, empty = tmp_path / "warmroute", tmp_path / "environment"
    ignored = (processes.ROOT / ".gitignore").read_text().replace("/", "").split()
    shutil.copytree(processes.ROOT, copy, ignore=shutil.ignore_patterns(".git", *ignored))
    # A bare `pip install` must not reach the environment that runs this test.
    venv.create(empty, with_pip=True)
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "MAKEFLAGS")}
    env["PATH"] = f"{empty / 'bin'}:{os.defpath}"
    steps = [step.code for step in walkthrough.steps(walkthrough.read(page)) if step.is_setup]
    script = "\n".join([*steps, "warmroute --version"])
    done = subprocess.run(
        ["bash", "-ec", script], cwd=copy, env=env, capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "warmroute, version" in done.stdout
    if "make demo" in steps:
        assert "cache hit rate" in done.stdout
    if "make test" in steps:
        assert re.search(r"\d+ passed", done.stdout)
