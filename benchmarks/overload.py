"""Flow control at three times capacity: in virtual time, and once over HTTP.

One tenant sends 90% of the requests, a small one 7%, and 3% have a high priority. A second
table shows what a flood of one model does to another.

The small tenant's fair share is all the tokens that it asks for, or half of the tokens served if
that is less. The figures include the flood's first seconds, before the brake has acted. Those weigh
more in a shorter run or on fewer servers, where round-robin with very long prompts can have under
95% of high-priority requests on target.
"""

import asyncio
import json
import math
import sys
import tempfile
from collections import Counter
from itertools import islice
from random import Random
from statistics import mean, quantiles
from time import monotonic

import aiohttp
import psutil
import uvloop

from tests import processes
from warmroute.config import load_text
from warmroute.report.stats import Record
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.world import Clients
from warmroute.workload.generated import no_reuse

# Requests a second: the default policy's capacity on this workload, from docs/benchmarks.md.
SERVER_CAPACITY = 11.6
TTFT, TPOT = 2.0, 0.05
CONFIG = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl={gate}]
plugins:
- type: risk-picker
- type: concurrency-detector
  parameters: {{maxConcurrency: 56}}
- type: {fairness}-fairness-policy
schedulingProfiles:
- {{name: default, plugins: [{{pluginRef: risk-picker}}]}}
flowControl:
  saturationDetector: {{pluginRef: concurrency-detector}}
  defaultRequestTTL: 10s
  defaultPriorityBand: {{fairnessPolicyRef: {fairness}-fairness-policy, maxRequests: {room}}}
"""
OBJECTIVE = {
    "apiVersion": "llm-d.ai/v1alpha2",
    "kind": "InferenceObjective",
    "metadata": {"name": "high"},
    "spec": {"priority": 1},
}


def config(servers, fairness="token", gate=True):
    return CONFIG.format(gate=gate, fairness=fairness, room=100 * servers)


def traffic(count, small_prompt_factor=1):
    """With longer prompts, the small tenant too asks for more than half of the fleet."""
    rng, items = Random(101), []
    for item in islice(no_reuse(rng), count):
        (tenant,) = rng.choices(["big", "small", "high"], [90, 7, 3])
        ((name, tokens),) = item.segments
        segments = [(name, tokens * (small_prompt_factor if tenant == "small" else 1))]
        items.append(item._replace(segments=segments, tenant=tenant, priority=tenant == "high"))
    return items


def simulate(items, servers, **options):
    simulation = Simulation(
        load_text(config(servers, **options)),
        [SimulatedServer()] * servers,
        Clients(TTFT, TPOT),
        101,
    )
    return simulation.run(items, 3 * SERVER_CAPACITY * servers)


def judge(items, records):
    """High priority's attainment, the small tenant's tokens over its fair share, and endings.

    A fair share is all that it asked for, or half of what the two tenants got if that is less.
    """
    start, end = records[len(records) // 5].arrived_at, records[-1].arrived_at
    asked, served, endings = Counter(), Counter(), Counter()
    for item, record in zip(items, records, strict=True):
        tokens = record.prompt_tokens + record.output_tokens
        asked[item.tenant] += tokens * (start <= record.arrived_at)
        served[item.tenant] += tokens * (start <= (record.first_token_at or -1) <= end)
        endings["answered" if record.finished_at else record.refusal or "LOST"] += 1
    high = mean(r.meets(TTFT, TPOT) for i, r in zip(items, records, strict=True) if i.priority)
    fair = min(asked["small"], (served["small"] + served["big"]) / 2)
    return high, served["small"] / fair, endings


def show(name, items, records):
    high, share, endings = judge(items, records)
    ended = ", ".join(f"{n / len(items):.0%} {how}" for how, n in endings.most_common())
    print(f"| {name} | {high:.1%} | {share:.2f} | {ended} |", flush=True)


def virtual():
    for factor, title in ((1, ""), (4, ", long prompts"), (8, ", very long prompts")):
        items = traffic(20_000, factor)
        for fairness in ("token", "round-robin", "global-strict"):
            show(fairness + title, items, simulate(items, 8, fairness=fairness))
    show("gate off", items := traffic(5000), simulate(items, 8, gate=False))


def other_models_ttft(servers, seconds, load, gate, seed=101):
    """P99 TTFT of a model at half its capacity, beside one at `load` times its own.

    Each has `servers`. The router's random choices differ with the flood, and nothing else does.
    """

    def arrivals(model, times_capacity):
        rate = times_capacity * SERVER_CAPACITY * servers
        items = islice(no_reuse(Random(f"{model} {seed}")), int(rate * seconds))
        return [item._replace(at=item.at / rate, base_model=model) for item in items]

    items = sorted(arrivals("flooded", load) + arrivals("other", 0.5), key=lambda item: item.at)
    fleet = [SimulatedServer(base_model=model) for model in ("flooded", "other")] * servers
    loaded = load_text(config(servers, gate=gate))
    records = Simulation(loaded, fleet, Clients(TTFT, TPOT), seed).run(items, 1)
    other = [r for item, r in zip(items, records, strict=True) if item.base_model == "other"]
    return quantiles([r.ttft if r.finished_at else math.inf for r in other], n=100)[-1]


def models():
    print("\n| Flow control | Other model's P99 TTFT: quiet | Beside a flood | Ratio |")
    print("|---|---|---|---|")
    for gate in (True, False):
        quiet, flooded = (other_models_ttft(4, 45, load, gate) for load in (0, 3))
        figures = f"{quiet * 1000:.0f} ms | {flooded * 1000:.0f} ms | {flooded / quiet:.2f}"
        print(f"| {'on' if gate else 'off'} | {figures} |", flush=True)


async def send(session, url, item, due):
    await asyncio.sleep(due - monotonic())
    record = Record(due, item.prompt_tokens, item.output_tokens)
    body = {"model": "base", "prompt": item.text().decode(), "max_tokens": item.output_tokens}
    headers = {f"x-llm-d-inference-{name}": item.tenant for name in ("objective", "fairness-id")}
    async with session.post(url, json=body | {"stream": True}, headers=headers) as reply:
        record.refusal, tail = reply.headers.get("x-llm-d-request-dropped-reason", ""), b""
        async for data in reply.content.iter_any():
            tail = tail[-20:] + data
            if b'"choices"' in data:
                record.first_token_at = record.first_token_at or monotonic()
        if b'"ttl_expired"' in tail:  # After a keep-alive, it comes as an event.
            record.refusal = "rejected-ttl-expired"
        record.finished_at = monotonic() if tail.endswith(b"[DONE]\n\n") else None
    return record


def live(servers=2, seconds=90):
    async def drive(router):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            start, url = monotonic() + 0.5, router.url + "/v1/completions"
            calls = asyncio.gather(*(send(session, url, i, start + i.at / rate) for i in items))
            for _ in range(3):
                await asyncio.sleep(seconds / 3)
                sizes.append(f"{psutil.Process(router.pid).memory_info().rss / 1e6:.0f}")
            return await calls

    rate, sizes = 3 * SERVER_CAPACITY * servers, []
    items = traffic(int(rate * seconds))
    with tempfile.NamedTemporaryFile("w") as objectives, processes.fleet(servers) as fleet:
        print(json.dumps(OBJECTIVE), file=objectives, flush=True)
        flags = ["--config-text", config(servers), "--objectives-file", objectives.name]
        flags += ["--ttft-target-ms", TTFT * 1000, "--tpot-target-ms", TPOT * 1000]
        with processes.router(fleet.urls, *flags) as router:
            show(f"token, over HTTP, {servers} servers", items, uvloop.run(drive(router)))
    print(f"router memory after each {seconds // 3} s: {', '.join(sizes)} MB")


if __name__ == "__main__":
    print("| Fairness | High priority on target | Small tenant over its share | Endings |")
    print("|---|---|---|---|")
    for part in (virtual, live, models):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
