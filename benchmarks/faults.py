"""One server of four fails in each way that we know, behind warmroute and behind its peers.

Usage: python -m benchmarks.faults TRACES_FOLDER [http] [healthy] [--faults F...] [--routers R...]

It exits with an error if warmroute misses one of the limits below.
"""

import argparse
import asyncio
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks import policies, rig
from tests import answers, processes
from warmroute.config.loader import preset_text
from warmroute.mock.server import MockServer
from warmroute.sim import faults
from warmroute.sim.spec import EngineSpec

SERVERS, RATE, TOKENS = 4, 40, 16
# Seconds for which clients wait: in the long runs against silence, and in the others.
SHORT_PATIENCE, PATIENCE = 2.0, 5.0
WARM_UP, REQUESTS, LONG_RUN = 48, 300, 1000
# A bad server's share is counted from when it has had this many requests.
GRACE = 20
# Conditions mostly wait, so more of them run at once than there are cores.
AT_ONCE = 9
# Requests a second that eight simulated servers can just keep on target.
NEAR_CAPACITY = {"conversation": 10, "synthetic": 12.5, "lora": 108, "prefix": 102, "uniform": 90}

SILENT = ["hang", "stall"]
MIDWAY = [f"{kind},after=10" for kind in ("cut", "cut-event", "late-error", "late-abort")]
FAULTS = [*SILENT, "429", "404", "500", "500,share=0.5", "503", "error-event", "abort", "empty"]
FAULTS += ["keep-alive", "asleep", "death", *MIDWAY, "slow-health"]

# Taking turns sends a retry to another server; cache_aware sends it to the same one.
PEER_FLAGS = "--retry-max-retries 5 --retry-initial-backoff-ms 1 --cb-failure-threshold 2"
PEER_FLAGS += " --health-check-interval-secs 1 --health-failure-threshold 1"
# Their only defence against silence. It also ends any good answer that takes over a second.
HASTY = {f"{name}, 1 s limit": name for name in ("vllm-router", "smg")}
OURS = {"warmroute": "default", "warmroute, round-robin": "round-robin"}
ROUTERS = [*OURS, "nginx", "vllm-router", "smg", *HASTY, "epp"]


class Result(NamedTuple):
    ends: list[str]
    # How many requests reached the bad server, and its share after the first GRACE.
    reached: int
    late_share: float

    @property
    def lost(self):
        return sum(end != answers.WHOLE for end in self.ends)

    @property
    def lost_late(self):
        return sum(end != answers.WHOLE for end in self.ends[len(self.ends) // 2 :])


@contextmanager
def router_url(name, urls):
    with ExitStack() as stack:
        if name == "epp":
            picker = stack.enter_context(processes.router(urls, command="epp"))
            program = processes.envoy(picker.port)
        elif name in OURS:
            config = Path(stack.enter_context(TemporaryDirectory()), "config.yaml")
            config.write_text(preset_text(OURS[name]))
            program = processes.router(urls, "--config-file", config)
        else:
            flags = PEER_FLAGS.split() + ["--request-timeout-secs", 1] * (name in HASTY)
            program = rig.peer(HASTY.get(name, name), urls, 1, "round_robin", flags, plain=True)
        yield stack.enter_context(program).url


async def load(session, url, prompts, count, patience=PATIENCE, after_each=lambda: None):
    """Poisson arrivals. Half of the requests are streamed."""
    rng, loop, calls = Random(count), asyncio.get_running_loop(), []
    due = loop.time()
    for _ in range(count):
        due += rng.expovariate(RATE)
        await asyncio.sleep(due - loop.time())
        body = answers.question(prompts.text(), TOKENS, stream=rng.random() < 0.5)
        calls.append(asyncio.create_task(answers.ask(session, url, body, patience)))
        after_each()
    return await asyncio.gather(*calls)


async def condition(router, fault):
    mocks = [MockServer(EngineSpec(block_tokens=64), seed=n) for n in range(SERVERS)]
    for mock in mocks:
        await mock.start()
    prompts, count, seen = rig.Prompts(2048), LONG_RUN if fault in SILENT else REQUESTS, []
    with ExitStack() as stack:
        starting = router_url(router, [mock.url for mock in mocks])
        url = await asyncio.to_thread(stack.enter_context, starting)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            # A peer is ready as soon as it knows one server.
            for _ in range(10):
                warm = await load(session, url, prompts, WARM_UP)
                if set(warm) == {answers.WHOLE} and (
                    router in ("warmroute", "epp") or all(mock.requests for mock in mocks)
                ):
                    break
            else:
                raise RuntimeError(f"{router} fails with healthy servers: {Counter(warm)}")
            bad = max(mocks, key=lambda mock: mock.requests)
            bad.fault, bad.requests = faults.parse(fault), 0
            patience = SHORT_PATIENCE if fault in SILENT else PATIENCE
            ends = await load(
                session, url, prompts, count, patience, lambda: seen.append(bad.requests)
            )
    for mock in mocks:
        await mock.stop()
    later = sum(reached >= GRACE for reached in seen)
    return Result(ends, bad.requests, max(bad.requests - GRACE, 0) / later if later else 0.0)


def run_condition(router, fault):
    return uvloop.run(condition(router, fault))


def over_http(routers, kinds):
    """Prints the tables, and gives the limits that were missed."""
    pairs = [(r, f) for f in kinds for r in routers if f in SILENT or r not in HASTY]
    with ProcessPoolExecutor(AT_ONCE) as pool:
        results = dict(zip(pairs, pool.map(run_condition, *zip(*pairs, strict=True)), strict=True))
    quick, silent, envoy, missed = {}, {}, {}, []
    for (router, fault), result in results.items():
        if router == "epp":
            continue
        if fault in SILENT:
            silent.setdefault(fault, {})[router] = f"{result.lost} / {result.lost_late}"
            within = result.lost < 0.03 * LONG_RUN and not result.lost_late
        else:
            share = "" if fault == "death" else f", {result.late_share:.0%}"
            quick.setdefault(router, {})[fault] = f"{result.lost}{share}"
            # A server with a slow /health still answers, so it should keep its traffic.
            within = not result.lost and (result.late_share < 0.05 or fault == "slow-health")
        if router in OURS and not within:
            missed.append(
                f"{router}, {fault}: {dict(Counter(result.ends))}, {result.late_share:.1%}"
            )
    for fault in kinds if {"epp", "nginx"} <= set(routers) else ():
        # A dead server counts nothing, but each request sent there is lost.
        ours, plain = (
            result.lost if fault == "death" else result.reached
            for result in (results["epp", fault], results["nginx", fault])
        )
        envoy[fault] = f"{ours} / {plain} = {ours / plain:.2f}"
        if ours > plain / 4 and fault != "slow-health":
            missed.append(f"epp, {fault}: {envoy[fault]}")
    policies.table(f"Lost of {REQUESTS}, bad server's share after its first {GRACE}", quick)
    policies.table(f"Lost of {LONG_RUN:,}, in all / in the last half", silent)
    policies.table("Sent to the bad server", {"epp behind Envoy / round-robin": envoy})
    return missed


def healthy():
    """Simulated: the policy benchmarks' workloads, with no fault, up to three times capacity."""
    columns, missed = {}, []
    for times in (1, 2, 3):
        cells = columns[f"{times}x capacity"] = {}
        for workload, rate in NEAR_CAPACITY.items():
            names = ["default", "round-robin", "llm-d-lora" if workload == "lora" else "llm-d"]
            flags = [*policies.ONE_SEED, "--rate", times * rate]
            found = policies.compare(workload, names, *flags, requests=4000)
            counts = [len(policy["runs"][0]["ejections"]) for policy in found.values()]
            cells[workload] = " / ".join(map(str, counts))
            if any(counts):
                missed.append(f"{workload} at {times}x capacity: {cells[workload]} ejections")
    policies.table("Ejections under default / round-robin / llm-d", columns)
    return missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("traces", type=Path)
    parser.add_argument("parts", nargs="+", choices=["http", "healthy"])
    parser.add_argument("--faults", nargs="+", default=FAULTS)
    parser.add_argument("--routers", nargs="+", default=ROUTERS, choices=ROUTERS)
    given = parser.parse_args()
    policies.traces = given.traces
    misses = over_http(given.routers, given.faults) if "http" in given.parts else []
    misses += healthy() if "healthy" in given.parts else []
    sys.exit("\n".join(f"Missed: {miss}" for miss in misses) or None)
