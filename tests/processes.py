"""Starts programs on loopback and ends them by id. Tests and benchmarks share it."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

WARMROUTE = [sys.executable, "-m", "warmroute"]
ROOT = Path(__file__).parents[1]
ENVOY = ROOT / ".venv/envoy/envoy/_bin/envoy"
# The environment of routers that share a store.
STORE_KEY = {"WARMROUTE_STORE_KEYS": secrets.token_hex()}
_given = set()
# While the fixture `forked_commands` sets it, WARMROUTE starts as a fork.
fork = None


def free_port():
    """Below the ports that the kernel hands out, and never one that a parallel test may choose."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    while True:
        port = secrets.choice(range(10_000 + worker, 32_000, workers))
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            if port not in _given:
                _given.add(port)
                return port


def fetch(url, body=None, timeout=60, headers=None):
    data = None if body is None else json.dumps(body).encode()
    headers = {"content-type": "application/json"} | (headers or {})
    request = urllib.request.Request(url, data, headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=timeout) as response:
        return response.read()


def metric(page, name, **labels):
    """The sum of its samples that have these labels."""
    samples = (
        s for family in text_string_to_metric_families(page.decode()) for s in family.samples
    )
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


class Program:
    def __init__(self, process, log):
        self.process, self.pid, self._log = process, process.pid, log

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait_until(self, condition, timeout=30):
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if condition():
                    return self
            time.sleep(0.02)
        raise RuntimeError(f"{self.process.args[:4]} did not get ready:\n{self.output[-3000:]}")

    def wait_for(self, url, timeout=30):
        return self.wait_until(lambda: fetch(url, timeout=5) is not None, timeout)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)  # Its own group, made by start_new_session.
        self.process.wait()


@contextmanager
def _started(command, stdout, stderr, env, cwd):
    words = [str(part) for part in command]
    is_forked = fork and words[: len(WARMROUTE)] == WARMROUTE
    start = fork if is_forked else partial(subprocess.Popen, start_new_session=True)
    program = Program(start(words, stdout=stdout, stderr=stderr, env=env, cwd=cwd), stdout)
    try:
        yield program
    finally:
        program.kill()


@contextmanager
def running(command, env=None, cwd=None):
    with (
        tempfile.TemporaryFile() as log,
        _started(command, log, log, os.environ | (env or {}), cwd) as program,
    ):
        yield program


def finished(command, whole_env=os.environ, cwd=None, timeout=120):
    """Runs it to its end, and gives its `returncode`, `stdout` and `stderr`."""
    with (
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile("w+") as stderr,
        _started(command, stdout, stderr, whole_env, cwd) as program,
    ):
        status = program.process.wait(timeout)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, status, program.output, stderr.read())


def listens(port, host="127.0.0.1"):
    with socket.create_connection((host, port)):
        return True


@contextmanager
def envoy(picker_port, reply_bodies=True, edit=lambda text: text):
    """Real Envoy, with the config that is shipped."""
    text, port = (ROOT / "deploy/chart/envoy.yaml").read_text(), free_port()
    text = edit(text.replace("8081", str(port)).replace("9002", str(picker_port)))
    if not reply_bodies:
        text = text.replace("response_body_mode: FULL_DUPLEX_STREAMED", "response_body_mode: NONE")
    command = [ENVOY, "--config-yaml", text, "--concurrency", 1, "--disable-hot-restart"]
    with running(command) as program:
        program.port, program.url = port, f"http://127.0.0.1:{port}"
        yield program.wait_until(lambda: listens(port))


def with_tls_to_picker(text):
    """An `edit` for `envoy`."""
    kind = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext"
    return text + f'    transport_socket: {{name: tls, typed_config: {{"@type": {kind}}}}}\n'


@contextmanager
def router(urls, *flags, command="serve", env=None, launcher=WARMROUTE, timeout=30):
    """`warmroute serve` or `epp`, once all its servers are healthy, or drained by a replica."""
    port, metrics_port = free_port(), free_port()
    ports = ["--port", port, "--metrics-port", metrics_port]
    if command == "epp":
        ports[:1] = ["--secure-serving=false", "--grpc-health-port", free_port(), "--grpc-port"]
    with running(
        [*launcher, command, *(f"--endpoints={url}" for url in urls), *ports, *flags], env
    ) as program:
        program.port = port
        program.metric = lambda name, **labels: metric(
            fetch(program.admin_url + "/metrics"), name, **labels
        )
        program.url, program.admin_url = (f"http://127.0.0.1:{p}" for p in (port, metrics_port))
        program.endpoints = lambda: json.loads(fetch(program.admin_url + "/debug/endpoints"))[
            "endpoints"
        ]
        yield program.wait_until(
            lambda: all(e["healthy"] or e["state"] == "draining" for e in program.endpoints()),
            timeout,
        )


@contextmanager
def fleet(servers, *flags):
    with running([*WARMROUTE, "fleet", "--servers", servers, "--port", 0, *flags]) as program:
        program.wait_until(lambda: program.output.count("http://") == servers)
        program.urls = program.output.split()
        yield program
