"""What running routers show: metrics, and the keys of their records, as one fact on each line."""

import json
import re
import socket
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError

from prometheus_client.parser import text_string_to_metric_families

from tests import processes
from warmroute.testing import Router, endpoint

FILES = Path(__file__).parent / "files"
# The servers of files/endpoints.yaml. Tests put the ports of their own servers in their place.
STORED_PORTS = (18000, 18001)
FLEET_FLAGS = ("--speed", 20, "--block-tokens", 16, "--adapters", "sql", "--kv-events")
KEYED_BY_USERS_NAMES = ("adapters", "labels")
PROMPT = {"model": "base", "prompt": "Say something. " * 60, "max_tokens": 4}
STREAM = PROMPT | {"stream": True, "stream_options": {"include_usage": True}}


@contextmanager
def routers(folder):
    """`plain` runs the default policy. `full` has everything on that adds a metric."""
    with ExitStack() as stack:
        fleet = stack.enter_context(processes.fleet(2, *FLEET_FLAGS))
        listing = (FILES / "endpoints.yaml").read_text()
        for port, url in zip(STORED_PORTS, fleet.urls, strict=True):
            listing = listing.replace(f"port: {port}", f"port: {url.rpartition(':')[2]}")
        (folder / "endpoints.yaml").write_text(listing)
        (folder / "config.yaml").write_text(config := (FILES / "config.yaml").read_text())
        absent_store = stack.enter_context(socket.socket())
        absent_store.bind(("127.0.0.1", 0))

        flags = ["--objectives-file", FILES / "objectives.yaml", "--ttft-target-ms", 2000]
        flags += ["--access-log", folder / "access.jsonl", "--record", folder / "recording.jsonl"]
        plain = stack.enter_context(processes.router(fleet.urls, *flags))
        flags = ["--config-file", folder / "config.yaml", "--workers", 2, "--health-interval", 0.2]
        flags += ["--endpoints-file", folder / "endpoints.yaml"]
        flags += ["--store", f"redis://127.0.0.1:{absent_store.getsockname()[1]}"]
        full = stack.enter_context(processes.router([], *flags, env=processes.STORE_KEY))
        (folder / "config.yaml").write_text(config + "# Edited, to cause a reload.\n")
        yield SimpleNamespace(fleet=fleet, plain=plain, full=full, folder=folder)


def watch(look, running, wanted, seconds):
    """Sends requests and looks until all of `wanted` was seen: some facts come on a timer."""
    seen, deadline = set(), time.monotonic() + seconds
    while time.monotonic() < deadline and not (wanted and wanted <= seen):
        for router in (running.plain, running.full):
            url = router.url + "/v1/completions"
            processes.fetch(url, STREAM, headers={"x-request-id": "pinned"})
            # The precise index has no tokens for this API, and counts a fallback.
            processes.fetch(router.url + "/v1/embeddings", {"model": "base", "input": "Hi"})
            with suppress(HTTPError):
                processes.fetch(url, PROMPT | {"model": "unknown"})
        seen.update(look(running))
        time.sleep(0.05)
    return seen


def metrics(running):
    for router in (running.plain, running.full):
        page = processes.fetch(router.admin_url + "/metrics").decode()
        for family in text_string_to_metric_families(page):
            yield f"{family.name} is a {family.type}"
            for label in {label for sample in family.samples for label in sample.labels}:
                yield f"{family.name} has label {label}"


def records(running):
    for route in ("/debug/endpoints", "/debug/decisions/pinned"):
        yield from keys(route + " ", json.loads(processes.fetch(running.plain.admin_url + route)))
    for line in (running.folder / "access.jsonl").read_text().split("\n")[:-1]:
        yield from keys("--access-log ", json.loads(line))
    plugins = [{"type": "least-queue-filter"}, {"type": "queue-scorer"}]
    record = Router(plugins, [endpoint("127.0.0.1:1", waiting=0)]).send("Hi").record
    yield from keys("Cycle.record() ", record)


def keys(path, value):
    """The path of every key in a JSON value."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield (inner_path := path + "." + re.sub(r"127\.0\.0\.1:\d+", "<server>", key))
            if key not in KEYED_BY_USERS_NAMES or "/debug/" not in path:
                yield from keys(inner_path, inner)
    elif isinstance(value, list):
        for inner in value:
            yield from keys(path + "[]", inner)
