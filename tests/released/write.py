"""Wrote surface/ and files/ from the first release, commit 0860ffb.

    PYTHONPATH=THAT_CHECKOUT/src python -m tests.released.write

Run it on a release's code only, and never to make a test pass. The config and objectives files
are ones that users write, so they were written by hand.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

from tests import processes
from tests.released import declared, served
from tests.released.served import FILES
from warmroute.core import Usage
from warmroute.core.sync.state_sync import StateSync
from warmroute.testing import Router, endpoint, request

SURFACE = Path(__file__).parent / "surface"
COMPARE = ["--servers", 2, "--requests", 50, "--seeds", 1, "--jobs", 1, "--json"]
BENCH = ["--requests", 12, "--rate", 50, "--input-tokens", 300, "--output-tokens", 4, "--seed", 1]
BENCH += ["--split", "base=0.5,sql=0.5", "--ttft-target-ms", 2000, "--prefix-tokens", 256]
WARM_PROMPT, OPEN_PROMPT = "Said before. " * 200, "Still open. " * 200


def in_subprocess(*arguments):
    command = [str(part) for part in (*processes.WARMROUTE, *arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def replica(name, *plugins):
    """A router of four servers that shares with peers."""
    servers = [endpoint(n, models=["base"], adapters=["sql"], max_adapters=2) for n in "abcd"]
    index = {"type": "approx-prefix-cache-producer", "parameters": {"blockSizeTokens": 128}}
    router = Router([index, *({"type": plugin} for plugin in plugins)], servers)
    return router, StateSync(name, router.dispatcher, lambda: None)


def peer_messages():
    """What "old" tells "newcomer": every kind of event, and one request that stays open."""
    (router, old), (_, newcomer) = replica("old", "risk-picker"), replica("newcomer")
    router.send(request(WARM_PROMPT, subset=frozenset(["c:8000"]))).finish(Usage(650, 10, 0))
    old.take(), old.take()  # Before the newcomer joined.
    ended = router.send(request("Hi", "sql", subset=frozenset(["a:8000"])))
    ended.first_token().finish(Usage(1, 10, 0))
    router.send(request(OPEN_PROMPT, stream=True, subset=frozenset(["b:8000"]))).first_token()
    for _ in range(7):
        yield (message := old.take())
        newcomer.receive(message, 0)
        old.receive(newcomer.take(), 0)


def write_surface(name, lines):
    (SURFACE / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(lines))))


def main(folder):
    for look in (declared.python_names, declared.flags, declared.plugins):
        write_surface(look.__name__, look())
    (FILES / "peer-messages.hex").write_text("".join(f"{m.hex()}\n" for m in peer_messages()))
    (FILES / "compare-report.json").write_text(in_subprocess("compare", "default", *COMPARE))

    listing = ["--endpoints-file", FILES / "endpoints.yaml", "--force", "--racks", 2]
    with processes.fleet(2, *listing, "--port", served.STORED_PORTS[0], "--speed", 4) as fleet:
        probes = ["--longest-prompt", 1024, "--max-sequences", 4]
        in_subprocess("calibrate", fleet.urls[0], *probes, "-o", FILES / "engine.json", "--force")
    with served.routers(folder) as running:
        for model in ("base", "base", "sql", "sql"):
            body = {"model": model, "prompt": "Recorded. " * 410, "max_tokens": 8}
            processes.fetch(running.plain.url + "/v1/completions", body)
        recording = folder / "recording.jsonl"
        running.plain.wait_until(lambda: recording.read_text().count("\n") == 5)
        (FILES / "recording.jsonl").write_text(recording.read_text())
        in_subprocess("bench", running.plain.url, *BENCH, "--out", folder / "bench")
        shutil.copy(folder / "bench/report.json", FILES / "bench-report.json")
        for look in (served.metrics, served.records):
            write_surface(look.__name__, served.watch(look, running, wanted=None, seconds=4))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
