"""Times each command, admin route and reload once, on a usual input and one ten times as large.

A command's CPU is that of its process and its workers. The other rows give the CPU of a running
router, less what it uses when idle, and its longest stall: the most CPU that it spent while one
call to /healthz waited.
"""

import argparse
import json
import resource
import signal
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import uvloop

from benchmarks import interface_inputs as inputs
from benchmarks import rig
from tests import processes
from tests.real.cluster import valkey
from warmroute.config.loader import preset_text

SCALES = (1, 10)
PROMPT_BYTES = 16_000
PROBE_SECONDS, POLL_SECONDS = 0.01, 0.1
ROUTES = (
    "/",
    "/readyz",
    "/metrics",
    "/debug/endpoints",
    "/debug/status",
    "/debug/troubles",
    "/debug/requests",
    "/admin/adapters",
)
ROUTER_SIZE = (
    f"{inputs.SERVERS} servers, {inputs.ADAPTERS} adapters, {inputs.TEAMS} teams,"
    f" {inputs.REQUESTS:,} requests kept"
)


class Timing(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    stall_seconds: float | None = None

    def __str__(self):
        times = (max(seconds, 0) * 1000 for seconds in self if seconds is not None)
        return " / ".join(f"{milliseconds:,.0f}" for milliseconds in times)


def command(*arguments):
    def cpu_seconds():
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime

    words = [*processes.WARMROUTE, *map(str, arguments)]
    before, began = cpu_seconds(), time.monotonic()
    ended = subprocess.run(words, capture_output=True, text=True, timeout=600)
    if ended.returncode:
        raise RuntimeError(f"{words} failed:\n{ended.stderr}")
    return Timing(cpu_seconds() - before, time.monotonic() - began)


def start(stack, starting):
    """The program, and what it took until it was ready."""
    began = time.monotonic()
    program = stack.enter_context(starting)
    return program, Timing(rig.cpu_seconds(program), time.monotonic() - began)


class Watch:
    """Times what a running router is made to do."""

    def __init__(self, router):
        self._router, self._clock, self._idle_cores = router, rig.cpu_clock(router), 0.0
        idle = self.time(partial(time.sleep, 2))
        self._idle_cores = idle.cpu_seconds / idle.wall_seconds

    def time(self, action):
        with self._probing() as stalls:
            before, began = self._clock(), time.monotonic()
            action()
            cpu_seconds, wall_seconds = self._clock() - before, time.monotonic() - began
        return Timing(cpu_seconds - self._idle_cores * wall_seconds, wall_seconds, max(stalls))

    @contextmanager
    def _probing(self):
        stalls, done = [], threading.Event()

        def probe():
            before = self._clock()
            while not (stalls and done.is_set()):
                processes.fetch(self._router.admin_url + "/healthz")
                # From answer to answer, so that work which began between two calls counts whole.
                stalls.append(self._clock() - before)
                before += stalls[-1]
                done.wait(PROBE_SECONDS)

        (thread := threading.Thread(target=probe)).start()
        try:
            yield stalls
        finally:
            done.set()
            thread.join()


# Each part yields its rows for one scale: a name, the usual input, and the timing.


def help_pages(_, scale):
    if scale == 1:
        yield "`--version`", "", command("--version")
        yield "`--help`", "", command("--help")
        yield "`serve --help`", "", command("serve", "--help")


def checks(folder, scale):
    for kind, (counted, count, write) in inputs.KINDS.items():
        if counted or scale == 1:
            write(path := folder / kind, count * scale)
            # Only this kind cannot be told by its look.
            flags = ["--kind", kind] * (kind == "store-keys")
            size = counted and f"{count:,} {counted}"
            yield f"`check` of {kind}", size, command("check", path, *flags)


def simulations(folder, scale):
    flags = ["default", "round-robin", "--rate", 25, "--seeds", 1, "--html", folder / "page.html"]
    yield "`compare --rate`", "300 requests", command("compare", *flags, "--requests", 300 * scale)
    small = ["--workload", "uniform", "--requests", 300]
    flags = ["--against", "round-robin", "--no-find-limit", "--no-disaggregate"]
    yield "`plan`", "3 requests a second", command("plan", *small, *flags, "--rate", 3 * scale)
    flags = ["llm-d", "--servers", 1, "--seeds", 1, "-o", folder / "tuned.yaml"]
    # With the usual target the server is tried near saturation, where only long runs are steady.
    flags += ["--tpot-target-ms", 12, "--max-requests", 600]
    yield "`tune`", "2 trials", command("tune", *small, *flags, "--trials", 2 * scale)


def load_tests(folder, scale):
    flags = ["--concurrency", 8, "--no-stream", "--output-tokens", 1, "--workers", 1]
    flags += ["--per-request", "--out", folder]
    size = f"{inputs.REQUESTS:,} requests"
    with rig.instant_servers(1) as (url,):
        timing = command("bench", url, *flags, "--force", "--requests", inputs.REQUESTS * scale)
    yield "`bench`, with its report", size, timing
    yield "`bench --diff`", size, command("bench", "--diff", folder, folder)


def start_ups(_, scale):
    count, size = inputs.SERVERS * scale, f"{inputs.SERVERS} servers"
    with rig.instant_servers(count) as urls:
        programs = {name: processes.router(urls, command=name) for name in ("serve", "epp")}
        for name, starting in (programs | {"fleet": processes.fleet(count)}).items():
            with ExitStack() as stack:
                yield f"`{name}` until ready", size, start(stack, starting)[1]


def running_router(folder, scale):
    with ExitStack() as stack:
        deployment = Deployment(stack, folder, scale)
        for name, timing in (*deployment.views(), *deployment.reloads(), *deployment.joining()):
            yield name, ROUTER_SIZE, timing


class Deployment:
    """A router that reads every file that can be reloaded, and has served some requests."""

    def __init__(self, stack, folder, scale):
        self._stack, self._folder = stack, folder
        self._servers, self._adapters = inputs.SERVERS * scale, inputs.ADAPTERS * scale
        # The last server is kept for the reload that adds one.
        urls = stack.enter_context(rig.instant_servers(self._servers + 1))
        self._ports = [urlsplit(url).port for url in urls]
        self._keys = [rig.KEY, *map(inputs.key, range(1, inputs.TEAMS * scale))]
        texts = {
            "config": preset_text("default"),
            "endpoints": inputs.endpoints(self._ports[:-1]),
            "adapters": inputs.adapters(self._adapters),
            "teams": inputs.teams(self._keys),
        }
        requests = inputs.REQUESTS * scale
        flags = [*rig.TARGETS, "--decisions", requests]
        for kind, text in texts.items():
            flags += [f"--{kind}-file", self._write(kind, text)]
        env = processes.STORE_KEY | {"WARMROUTE_STORE": stack.enter_context(valkey()).url}
        self._replica = partial(self._ready, partial(processes.router, [], *flags, env=env))
        self._router = stack.enter_context(self._replica())
        uvloop.run(rig.send(self._router.url, rig.Prompts(PROMPT_BYTES), requests))
        self._watch = Watch(self._router)

    def views(self):
        url = self._router.admin_url
        request = json.loads(self._get("/debug/requests"))["requests"][0]["id"]
        server = f"server-{self._ports[0]}"
        for route in ROUTES:
            yield f"`GET {route}`", self._watch.time(partial(self._get, route))
        routes = {
            "/debug/requests?show=failed": "/debug/requests?show=failed",
            "/debug/decisions/ID": f"/debug/decisions/{request}",
            "/admin/drains/SERVER": f"/admin/drains/{server}",
        }
        for name, route in routes.items():
            yield f"`GET {name}`", self._watch.time(partial(self._get, route))
        yield "`explain`", command("explain", request, "--url", url)
        yield "`adapters`", command("adapters", "--url", url)
        yield "`drain`", command("drain", server, "--url", url)

    def reloads(self):
        """Each adds one entry, and is timed until the router shows it."""
        router, new_key = self._router, inputs.key("new")
        changes = {
            "endpoints": (inputs.endpoints(self._ports), f"/admin/drains/server-{self._ports[-1]}"),
            "adapters": (
                inputs.adapters(self._adapters + 1),
                f"/admin/adapters?name=lora-{self._adapters}",
            ),
        }
        for kind, (text, route) in changes.items():
            yield self._reload(kind, text, partial(self._get, route))
        headers = {"authorization": f"Bearer {new_key}"}
        ask = partial(processes.fetch, router.url + "/v1/models", headers=headers)
        yield self._reload("teams", inputs.teams([*self._keys, new_key]), ask)

        def reload_config():
            self._write("config", preset_text("default") + "- type: decode-filter\n")
            router.process.send_signal(signal.SIGHUP)
            router.wait_until(lambda: f"reloaded {self._folder / 'config'}" in router.output)

        yield "reload of the config, by SIGHUP", self._watch.time(reload_config)

    def joining(self):
        joined = []
        old = self._watch.time(lambda: joined.append(start(self._stack, self._replica())[1]))
        yield "a replica joins: the new one, until ready", joined[0]
        yield "a replica joins: the old one", old

    def _reload(self, kind, text, has_applied):
        def reload():
            self._write(kind, text)
            self._router.wait_until(lambda: time.sleep(POLL_SECONDS) or has_applied())

        return f"reload of the {kind} file", self._watch.time(reload)

    @staticmethod
    @contextmanager
    def _ready(starting):
        with starting() as router:
            ask = partial(processes.fetch, router.admin_url + "/readyz")
            yield router.wait_until(lambda: time.sleep(POLL_SECONDS) or ask())

    def _get(self, route):
        return processes.fetch(self._router.admin_url + route)

    def _write(self, kind, text):
        (draft := self._folder / "draft").write_text(text)
        return draft.replace(self._folder / kind)


PARTS = {
    "help": help_pages,
    "check": checks,
    "simulate": simulations,
    "bench": load_tests,
    "start": start_ups,
    "router": running_router,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    print("| CPU / wall / longest stall, ms | Usual input | Usual | Ten times as large |")
    print("|---|---|---|---|")
    for part in args.only:
        rows = defaultdict(lambda: dict.fromkeys(SCALES, "-"))
        for scale in SCALES:
            with tempfile.TemporaryDirectory() as folder:
                for name, size, timing in PARTS[part](Path(folder), scale):
                    rows[name, size][scale] = str(timing)
        for labels, cells in rows.items():
            print(f"| {' | '.join([*labels, *cells.values()])} |", flush=True)


if __name__ == "__main__":
    main()
