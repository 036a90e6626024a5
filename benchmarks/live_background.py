"""Interactive traffic over HTTP, beside a background flood or a team that misbehaves.

Usage: python -m benchmarks.live_background [--only CONDITION]... [--workers N]

Every run starts new simulated servers, and a router that is given only a teams file and targets.
The interactive requests and their times are the same in each run and its baseline.
"""

import asyncio
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from random import Random
from statistics import fmean
from time import monotonic
from typing import NamedTuple

import aiohttp
import click
import uvloop

from benchmarks import neighbours, rig
from tests import processes
from warmroute.config.loader import preset_text
from warmroute.core.api.request import BYTES_PER_TOKEN
from warmroute.report.stats import Record
from warmroute.sim.experiment import Experiment
from warmroute.sim.simulation import SimulatedServer
from warmroute.sim.spec import EngineSpec
from warmroute.workload.catalog import Workload
from warmroute.workload.generated import no_reuse

# Slow servers and few events, so that the whole rig needs only a small part of a core.
SERVERS, SPEED, TOKENS_PER_EVENT = 2, 0.5, 8
TTFT, TPOT = 2.0 / SPEED, 0.05 / SPEED
PRIORITIES = {"interactive": 0, "careless": 0, "batch": -1}
# Far more than the servers can run. Every fourth asks for a whole reply.
FLOOD_CLIENTS = 300
# Tokens are counted from this long after the interactive traffic has begun.
WARM_UP_SECONDS = 15.0
# When a misbehaving team begins.
NEIGHBOUR_AT_SECONDS = 5.0


class Condition(NamedTuple):
    baseline: str | None
    # From the start of the interactive traffic, in seconds.
    flood_at: float | None = None
    # After the warm-up, the load goes from half of the capacity to 90%.
    jumps: bool = False
    neighbour: str = ""


CONDITIONS = {
    "half": Condition(None),
    "flood": Condition("half", flood_at=5.0),
    "flood-first": Condition("half", flood_at=-15.0),
    "jump": Condition(None, jumps=True),
    "jump-in-flood": Condition("jump", flood_at=0.0, jumps=True),
    "stuck-uploads": Condition("half", neighbour="uploads"),
    "long-names": Condition("half", neighbour="names"),
    "dying-long-streams": Condition("half", neighbour="long"),
    "dying-image-streams": Condition("half", neighbour="images"),
}


def capacity():
    """Of the same fleet in the simulator, in requests a second."""
    servers = [SimulatedServer(EngineSpec(speed=SPEED))] * SERVERS
    experiment = Experiment(
        Workload("uniform", no_reuse, ttft_target=TTFT, tpot_target=TPOT), servers, 2000, 101
    )
    return experiment.capacity(preset_text("default"))[0].rate


def arrivals(condition, capacity_rate, seconds, seed):
    before_jump = WARM_UP_SECONDS * capacity_rate / 2

    def at(item):
        if not condition.jumps or item.at < before_jump:
            return item.at / (capacity_rate / 2)
        return WARM_UP_SECONDS + (item.at - before_jump) / (0.9 * capacity_rate)

    items = (item._replace(at=at(item)) for item in no_reuse(Random(seed)))
    return list(takewhile(lambda item: item.at < WARM_UP_SECONDS + seconds, items))


class Clients:
    def __init__(self, session, url, start, seconds):
        self._session, self._url, self._start = session, url + "/v1/chat/completions", start
        self._counted = start + WARM_UP_SECONDS, start + WARM_UP_SECONDS + seconds
        # Output that reached clients in that time. Work that was thrown away is not in it.
        self.tokens = self.failed_in_flood = 0

    async def ask(self, team, item, stream=True):
        """An answer is whole only with exactly the tokens that were asked for."""
        record, tokens = Record(monotonic(), item.prompt_tokens, item.output_tokens), 0
        body = {"model": "base", "max_tokens": item.output_tokens, "stream": stream}
        body["messages"] = [{"role": "user", "content": item.text().decode()}]
        key = {"authorization": f"Bearer {team}"}
        async with self._session.post(self._url, json=body, headers=key) as reply:
            async for line in reply.content:
                if new := len(text_in(line)) // BYTES_PER_TOKEN:
                    tokens, now = tokens + new, monotonic()
                    record.first_token_at = record.first_token_at or now
                    self.tokens += new * (self._counted[0] <= now < self._counted[1])
        record.finished_at = monotonic() if tokens == item.output_tokens else None
        return record

    async def interactive(self, item):
        await asyncio.sleep(self._start + item.at - monotonic())
        return await self.ask("interactive", item)

    async def flood(self, items, at, stream):
        await asyncio.sleep(self._start + at - monotonic())
        for item in items:
            if not (await self.ask("batch", item, stream)).finished_at:
                self.failed_in_flood += 1
                await asyncio.sleep(1)


def text_in(line):
    data = line.removeprefix(b"data: ")
    choices = json.loads(data).get("choices", ()) if data.startswith(b"{") else ()
    return "".join((c.get("delta") or c.get("message") or {}).get("content") or "" for c in choices)


async def drive(router, condition, items, seconds, pipe):
    connector, no_limit = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=no_limit) as session:
        lead_seconds = -min(condition.flood_at or 0, 0)
        clients = Clients(session, router.url, monotonic() + lead_seconds, seconds)
        # These share no prompt with the interactive requests, which come from the same names.
        batch = islice(no_reuse(Random(0)), len(items), 100_000)
        flood = [
            asyncio.create_task(clients.flood(batch, condition.flood_at, stream=bool(number % 4)))
            for number in range(FLOOD_CLIENTS * (condition.flood_at is not None))
        ]
        if pipe:
            addresses = router.port, router.admin_url
            asyncio.get_running_loop().call_later(NEIGHBOUR_AT_SECONDS, pipe.send, addresses)
        async with asyncio.timeout(5 * (WARM_UP_SECONDS + seconds)):
            records = await asyncio.gather(*map(clients.interactive, items))
        clients.failed_in_flood += sum(not task.cancel() for task in flood)
        await asyncio.gather(*flood, return_exceptions=True)
        return records, clients


def times_given_way(access_log):
    whole_lines = Path(access_log).read_text().split("\n")[:-1]
    return sum(json.loads(line).get("gave_way", 0) for line in whole_lines)


def peak_mib(program):
    status = Path(f"/proc/{program.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(name, capacity_rate, seconds, seed, workers):
    condition, pipe, other_urls = CONDITIONS[name], None, []
    items, began = arrivals(condition, capacity_rate, seconds, seed), monotonic()
    with ExitStack() as stack:
        if condition.neighbour:
            pipe, theirs = multiprocessing.Pipe()
            arguments = theirs, condition.neighbour, seconds
            neighbour = multiprocessing.Process(target=neighbours.play, args=arguments)
            neighbour.start()
            stack.callback(neighbour.kill)
            theirs.close()
            other_urls = pipe.recv()
        teams = stack.enter_context(tempfile.NamedTemporaryFile("w", suffix=".json"))
        listed = [{"name": t, "keys": [t], "priority": p} for t, p in PRIORITIES.items()]
        print(json.dumps({"version": 2, "teams": listed}), file=teams, flush=True)
        flags = "--speed", SPEED, "--tokens-per-event", TOKENS_PER_EVENT
        fleet = stack.enter_context(processes.fleet(SERVERS, *flags))
        flags = "--teams-file", teams.name, "--workers", workers
        access_log = stack.enter_context(tempfile.NamedTemporaryFile())
        flags += "--access-log", access_log.name
        flags += "--ttft-target-ms", TTFT * 1000, "--tpot-target-ms", TPOT * 1000
        router = stack.enter_context(processes.router([*fleet.urls, *other_urls], *flags))
        records, clients = uvloop.run(drive(router, condition, items, seconds, pipe))
        cores = sum(map(rig.cpu_seconds, (fleet, router))) / (monotonic() - began)
        load = os.getloadavg()[0]
        click.echo(
            f"{name}: the fleet and router took {cores:.2f} cores; load {load:.1f}", err=True
        )
        # Those after a jump are scored alone, so that the calm before it does not hide a miss.
        since = WARM_UP_SECONDS if condition.jumps else 0
        scored = [record for record, item in zip(records, items, strict=True) if item.at >= since]
        return {
            "requests": len(scored),
            "on_target": fmean(record.meets(TTFT, TPOT) for record in scored),
            "lost": sum(not record.finished_at for record in records)
            + (pipe.recv() if pipe else 0),
            "tokens": clients.tokens,
            "gave_way": times_given_way(access_log.name),
            "failed_in_flood": clients.failed_in_flood,
            "peak_mib": peak_mib(router) if workers == 1 else None,
        }


def print_table(runs):
    columns = "Condition | Requests | On target | Change, in points | Lost | Tokens ÷ baseline"
    print(f"| {columns} | Gave way | Flood's failures | Router's peak |\n{'|---' * 9}|")
    for name, run in runs.items():
        base = runs[CONDITIONS[name].baseline or name]
        cells = [
            f"`{name}` | {run['requests']} | {run['on_target']:.1%}",
            f"{100 * (run['on_target'] - base['on_target']):+.1f} | {run['lost']}",
            f"{run['tokens'] / base['tokens']:.2f} | {run['gave_way']:.0f}",
            f"{run['failed_in_flood']}",
            f"{run['peak_mib']:.0f} MiB" if run["peak_mib"] else "",
        ]
        print(f"| {' | '.join(cells)} |")


@click.command()
@click.option("--only", multiple=True, type=click.Choice(list(CONDITIONS)))
@click.option("--seconds", default=60.0, help="Of each run, after its warm-up.")
@click.option("--seed", default=301)
@click.option("--workers", default=1)
@click.option("--jobs", default=1, help="How many runs go on at once.")
@click.option("--capacity", "rate", type=float, help="In requests a second, to skip the search.")
def main(only, seconds, seed, workers, jobs, rate):
    wanted = {*only, *(CONDITIONS[name].baseline for name in only)}
    names = [name for name in CONDITIONS if name in wanted or not only]
    rate = rate or capacity()
    print(f"The fleet's capacity is {rate:.1f} requests a second.", flush=True)
    run = partial(measure, capacity_rate=rate, seconds=seconds, seed=seed, workers=workers)
    with ProcessPoolExecutor(jobs) as pool:
        print_table(dict(zip(names, pool.map(run, names), strict=True)))


if __name__ == "__main__":
    main()
