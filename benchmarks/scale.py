"""How the router's cost grows: with servers, with open streams, and with time."""

import asyncio
import sys
import time
from collections import deque
from statistics import fmean
from unittest import mock

import uvloop

from benchmarks import rig
from tests import processes
from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.core import Usage
from warmroute.core.admission import admission
from warmroute.core.scheduling.scheduler import Scheduler
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.world import Clients
from warmroute.testing import Router, endpoint, request
from warmroute.workload.catalog import BUILT_IN


def decision_microseconds(servers, size, in_flight, count=3000, **targets):
    """Hashing, scoring, picking and every ledger event of a request; the best of five runs."""
    idle = {"waiting": 0, "running": 1, "max_adapters": 4, "cache_tokens": 409_600}
    fleet = [endpoint(f"s{n}", models=["base"], kv_usage=n / 999, **idle) for n in range(servers)]
    router, prompts, calls = Router(preset_text("default"), fleet), rig.Prompts(size), deque()
    times = []
    for _ in range(6):
        requests = [request(prompts.text(), stream=True, **targets) for _ in range(count)]
        began = time.process_time()
        for each in requests:
            router.now += 0.01
            calls.append(router.send(each))
            if len(calls) > 2:
                calls[-3].first_token()
            if len(calls) > in_flight:
                calls.popleft().finish(Usage(size // 4, 100, None))
        times.append((time.process_time() - began) / count * 1e6)
    return min(times[1:])


def decisions():
    for size in (1_000, 32_000):
        few, many = (decision_microseconds(n, size, in_flight=4 * n) for n in (8, 100))
        print(
            f"decision, {size // 1000} KB prompt: {few:.0f} µs among 8 servers, {many:.0f} µs among"
            f" 100, ratio {many / few:.2f}"
        )


def busy_decisions():
    """With targets, so that harm is weighed. Nothing is held, as then no pick would be timed."""
    with mock.patch.object(admission, "MAX_HELD", 0):
        for servers in (8, 100):
            cost = decision_microseconds(servers, 32_000, 2000, ttft_target=2, tpot_target=0.5)
            print(f"decision, 2,000 in flight on {servers}: {cost:.0f} µs")


def decisions_a_request():
    """Simulated, near capacity and with targets. A held request is decided more than once."""
    for name, rate in (("lora", 105), ("prefix", 95)):
        workload, schedule = BUILT_IN[name], Scheduler.schedule
        clients = Clients(workload.ttft_target, workload.tpot_target)
        simulation = Simulation(
            load_text(preset_text("default")), [SimulatedServer()] * 8, clients, 1
        )
        with mock.patch.object(Scheduler, "schedule", autospec=True, side_effect=schedule) as spy:
            records = simulation.run(workload.items(5000, 1), rate)
        share = fmean(each.meets(workload.ttft_target, workload.tpot_target) for each in records)
        each = spy.call_count / len(records)
        print(f"{name} at {rate}/s: {each:.2f} decisions a request, {share:.0%} on target")


def idle():
    with rig.instant_servers(100) as urls, processes.router(urls) as router:
        time.sleep(2)
        assert all(e["engine"] == "vllm" for e in router.endpoints())
        before = rig.cpu_seconds(router)
        time.sleep(10)
        share = (rig.cpu_seconds(router) - before) / 10
    print(f"100 idle servers: {share:.1%} of a core")


def streams(count=5000):
    async def hold(router):
        prompts = rig.Prompts(32_000)
        clients = [
            await rig.connect(router.url, iter([prompts.request(stream=True)]))
            for _ in range(count)
        ]
        async with asyncio.timeout(60):
            while min(client.events for client in clients) < 3:
                await asyncio.sleep(0.2)
        assert sum(e["in_flight"] for e in router.endpoints()) == count
        for client in clients:
            client.done.cancel()
        return rig.megabytes(router)

    with rig.instant_servers(8, 1, 600) as urls, processes.router(urls) as router:
        size = uvloop.run(hold(router))
    print(f"{count:,} open streams, 32 KB prompts: {size:.0f} MB")


def memory():
    prompts, sizes = rig.Prompts(4000, shared_part=0), []
    with rig.instant_servers(8) as urls, processes.router(urls) as router:
        for _ in range(4):
            uvloop.run(rig.send(router.url, prompts, 50_000))
            sizes.append(f"{rig.megabytes(router):.1f}")
    print(f"after each 50,000 unique 4 KB prompts: {', '.join(sizes)} MB")


def start_up():
    with rig.instant_servers(8) as urls:
        began = time.monotonic()
        with processes.router(urls):
            print(f"ready after {time.monotonic() - began:.2f} s")


if __name__ == "__main__":
    for part in (decisions, busy_decisions, decisions_a_request, idle, streams, memory, start_up):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
