"""Starts programs on loopback and ends them by id. Tests and benchmarks share it."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress

WARMROUTE = [sys.executable, "-m", "warmroute"]
_given = set()


def free_port():
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _given:
            _given.add(port)
            return port


def fetch(url, body=None, timeout=60):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=timeout) as response:
        return response.read()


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
def running(command, env=None, cwd=None):
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [str(part) for part in command],
            stdout=log,
            stderr=log,
            env=os.environ | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )
        program = Program(process, log)
        try:
            yield program
        finally:
            program.kill()


@contextmanager
def router(urls, *flags):
    """`warmroute serve`, once all its servers are healthy."""
    port, metrics_port = free_port(), free_port()
    ports = ["--port", port, "--metrics-port", metrics_port]
    with running(
        [*WARMROUTE, "serve", *(f"--endpoints={url}" for url in urls), *ports, *flags]
    ) as program:
        program.url, program.admin_url = (f"http://127.0.0.1:{p}" for p in (port, metrics_port))
        program.endpoints = lambda: json.loads(fetch(program.admin_url + "/debug/endpoints"))[
            "endpoints"
        ]
        yield program.wait_until(lambda: all(e["healthy"] for e in program.endpoints()))


@contextmanager
def fleet(servers, *flags):
    with running([*WARMROUTE, "fleet", "--servers", servers, "--port", 0, *flags]) as program:
        program.wait_until(lambda: program.output.count("http://") == servers)
        program.urls = program.output.split()
        yield program
