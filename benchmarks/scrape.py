"""How long a scrape of /metrics holds up the event loop, with many adapters in use.

Usage: python -m benchmarks.scrape [ADAPTERS [WORKERS...]]

The router runs as usual, with one addition: a timer in each worker notes the longest gap between
its turns, in wall time and in CPU time of the loop's thread.
"""

import asyncio
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks import instant
from tests import processes
from warmroute import cli
from warmroute.app.runtime import Runtime

SCRAPES = 5
TICK_SECONDS = 0.001
GAPS = "SCRAPE_GAPS_FOLDER"
THIS = [sys.executable, "-m", "benchmarks.scrape"]


async def watch_loop():
    """On SIGUSR1, writes the longest gaps since the last one to a file named for this process."""
    longest = {"wall": 0.0, "cpu": 0.0}

    def report():
        with Path(os.environ[GAPS], str(os.getpid())).open("a") as file:
            print(json.dumps(longest), file=file)
        longest.update(wall=0.0, cpu=0.0)

    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, report)
    report()
    while True:
        wall, cpu = time.perf_counter(), time.thread_time()
        await asyncio.sleep(TICK_SECONDS)
        longest["wall"] = max(longest["wall"], time.perf_counter() - wall)
        longest["cpu"] = max(longest["cpu"], time.thread_time() - cpu)


def run_watched_router():
    tidy = Runtime._tidy

    async def tidy_and_watch(runtime):
        await asyncio.gather(tidy(runtime), watch_loop())

    Runtime._tidy = tidy_and_watch
    cli.main()


def run_server(port, names):
    """An instant server that lists these adapters, and streams two tokens."""
    entries = [*instant.MODELS["data"], *({"id": name, "parent": "base"} for name in names)]
    instant.PAGES[b"/v1/models"] = instant.whole(json.dumps({"data": entries}).encode())
    asyncio.run(instant.main(1000, 2, port))


def longest_gaps(router, folder):
    """Over all workers, since the last call."""
    sizes = {path: path.stat().st_size for path in folder.iterdir()}
    for path in sizes:
        os.kill(int(path.name), signal.SIGUSR1)
    router.wait_until(lambda: all(path.stat().st_size > size for path, size in sizes.items()))
    gaps = [json.loads(path.read_text().splitlines()[-1]) for path in sizes]
    return {clock: max(each[clock] for each in gaps) * 1000 for clock in ("cpu", "wall")}


async def use_all(url, names):
    """One streamed request for each, all on one connection and so all to one worker."""
    async with aiohttp.ClientSession() as session:
        for name in names:
            body = {"model": name, "prompt": "hi", "max_tokens": 2, "stream": True}
            async with session.post(url + "/v1/completions", json=body) as reply:
                reply.raise_for_status()
                await reply.read()


def measure(urls, names, workers):
    with (
        tempfile.TemporaryDirectory() as name,
        processes.router(urls, "--workers", workers, env={GAPS: name}, launcher=THIS) as router,
    ):
        folder, page_url = Path(name), router.admin_url + "/metrics"
        router.wait_until(lambda: len(list(folder.iterdir())) == workers)
        router.wait_until(lambda: names[-1].encode() in processes.fetch(router.url + "/v1/models"))
        # The kernel picks each connection's worker, so go on until every worker has had them all.
        for _ in range(10 * workers):
            asyncio.run(use_all(router.url, names))
            page = processes.fetch(page_url)
            series = page.count(b"\nllm_d_epp_request_total{")
            if page.count(b'\nllm_d_epp_request_total{model_name="lora-0"') == workers:
                break
        longest_gaps(router, folder)
        seconds = []
        for _ in range(SCRAPES):
            began = time.perf_counter()
            processes.fetch(page_url)
            seconds.append(time.perf_counter() - began)
        gaps = longest_gaps(router, folder)
        time.sleep(min(sum(seconds), 5))
        idle = longest_gaps(router, folder)
    print(
        f"| {workers} | {series:,} | {len(page) / 1e6:.0f} | {median(seconds):.2f} "
        f"| {gaps['cpu']:.0f} | {gaps['wall']:.0f} | {idle['cpu']:.0f} | {idle['wall']:.0f} |",
        flush=True,
    )


def main(adapters=2000, *worker_counts):
    names = [f"lora-{number}" for number in range(adapters)]
    head = "| Workers | Series | Page (MB) | Scrape (s) | Stall, CPU (ms) | Stall, wall (ms) "
    print(head + "| Without scrapes, CPU (ms) | Without scrapes, wall (ms) |\n" + "|---" * 8 + "|")
    port = processes.free_port()
    with processes.running([*THIS, "server", port, *names]) as server:
        url = f"http://127.0.0.1:{port}"
        server.wait_for(url + "/health")
        for workers in worker_counts or (1, 2):
            measure([url], names, workers)


if __name__ == "__main__":
    if GAPS in os.environ:
        run_watched_router()
    elif sys.argv[1:2] == ["server"]:
        run_server(int(sys.argv[2]), sys.argv[3:])
    else:
        main(*map(int, sys.argv[1:]))
