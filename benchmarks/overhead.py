"""Router CPU per request and per streamed chunk, beside the Rust routers and nginx.

All routers run from start to end and take many short turns, so that a noisy moment falls on few
turns, and on the neighbouring turns of the other routers too.
"""

import argparse
import json
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import uvloop

from benchmarks import agent_requests, rig, without
from benchmarks.agent_requests import AgentRequests
from tests import processes
from warmroute.config.loader import preset_text

CLIENTS, TURNS_PER_ROUND = 32, 4
# With fewer clients than sessions, a session's turn has ended before its next begins.
AGENTS_LOAD = agent_requests.SESSIONS // 2, 2 * agent_requests.SESSIONS
# What makes the requests, the clients, and the requests of one turn, which lasts about 0.15 s.
REQUESTS = {
    "1 KB": (partial(rig.Prompts, 1_000), CLIENTS, 512),
    "32 KB": (partial(rig.Prompts, 32_000), CLIENTS, 256),
    "400 KB": (partial(rig.Prompts, 400_000), CLIENTS, 64),
    **{api: (partial(AgentRequests, api), *AGENTS_LOAD) for api in agent_requests.APIS},
    "chat, first seen": (partial(AgentRequests, "chat", are_new=True), *AGENTS_LOAD),
}
# Streams take one turn in a round, because it lasts three seconds.
STREAMS, EVENTS, EVENTS_PER_SECOND = 128, 300, 100
PLAIN = "warmroute, plain"
ROUTERS = {
    "warmroute": rig.deployed,
    PLAIN: processes.router,
    "vllm-router": partial(rig.peer, "vllm-router"),
    "vllm-router, 1 thread": partial(rig.peer, "vllm-router", threads=1),
    "vllm-router 0.1.14, 1 thread": partial(rig.peer, "vllm-router", threads=1, is_older=True),
    "smg": partial(rig.peer, "smg"),
    "smg, 1 thread": partial(rig.peer, "smg", threads=1),
    "nginx": partial(rig.peer, "nginx"),
}
LOADS = REQUESTS | {"chunk": (partial(rig.Prompts, 1_000), STREAMS, STREAMS)}
COLUMNS = list(LOADS)


async def turn(router, meter, column, prompts):
    """Microseconds for one request or chunk, on connections that are already open."""
    streamed = column == "chunk"
    _, connections, count = LOADS[column]
    clients = [await rig.connect(router.url, iter(())) for _ in range(connections)]
    await rig.send_on(clients, (prompts.request() for _ in clients))
    before = meter.seconds()
    events = await rig.send_on(clients, (prompts.request(streamed) for _ in range(count)))
    seconds = meter.seconds() - before
    for client in clients:
        client.transport.close()
    assert not streamed or events == STREAMS * EVENTS, f"only {events} events arrived"
    return seconds / (events if streamed else count) * 1e6


async def measure(routers, columns, rounds):
    """Each router's idle share of a core, and its cost in each turn of each column."""
    idle = dict(zip(routers, await rig.idle_cores(routers.values()), strict=True))
    meters = {name: rig.Meter(router, idle[name]) for name, router in routers.items()}
    costs = {name: {column: [] for column in columns} for name in routers}
    for column in columns:
        prompts = {name: LOADS[column][0]() for name in routers}
        # The first turns of requests fill caches, and are not counted.
        warm_up, turns = (2, rounds * TURNS_PER_ROUND) if column in REQUESTS else (0, rounds)
        for number in range(-warm_up, turns):
            for name in reversed(routers) if number % 2 else routers:
                cost = await turn(routers[name], meters[name], column, prompts[name])
                if number >= 0:
                    costs[name][column].append(cost)
    return idle, costs


def row(name, values, digits=0):
    print(f"| {name} | " + " | ".join(f"{value:,.{digits}f}" for value in values) + " |")


def report(idle, costs, columns, comparisons):
    """`comparisons` has a row's title, the router above the line, and those that may be below."""
    print(f"| CPU, µs | {' | '.join(columns)} | Idle, % of a core |")
    print("|---" * (len(columns) + 2) + "|")
    for name, turns in costs.items():
        cells = [f"{median(turns[c]):,.{0 if c in REQUESTS else 1}f}" for c in columns]
        print(f"| {name} | {' | '.join(cells)} | {idle[name] * 100:.2f} |")
    for title, ours, others in comparisons:
        if ours in costs and others:
            cheapest = {c: min((costs[name][c] for name in others), key=median) for c in columns}
            cells = [rig.paired_ratio(costs[ours][c], cheapest[c]) for c in columns]
            print(f"| {title} | {' | '.join(cells)} | |")


@contextmanager
def splitting(urls):
    """A router that splits every request over a prefill and a decode server."""
    roles = ["prefill", "decode"] * (len(urls) // 2)
    entries = [
        {"address": "127.0.0.1", "port": url.rpartition(":")[2], "labels": {"llm-d.ai/role": role}}
        for url, role in zip(urls, roles, strict=True)
    ]
    with tempfile.NamedTemporaryFile("w") as listing:
        print(json.dumps({"endpoints": entries}), file=listing, flush=True)
        flags = ("--endpoints-file", listing.name, "--config-text", preset_text("pd-decode-first"))
        with processes.router([], *flags) as router:
            yield router


@contextmanager
def release(commit, urls):
    """The router as it was at that commit."""
    with tempfile.TemporaryDirectory() as folder:
        source = subprocess.check_output(["git", "archive", commit, "src"], cwd=processes.ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
        with processes.router(urls, env={"PYTHONPATH": f"{folder}/src"}) as router:
            yield router


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    parser.add_argument("--split", action="store_true", help="measure split requests instead")
    parser.add_argument("--against", metavar="COMMIT", help="also measure warmroute as it was then")
    parser.add_argument("--without", nargs="+", choices=without.TRICKS, default=[])
    args = parser.parse_args()
    starts, columns = {name: ROUTERS[name] for name in args.only}, args.columns
    rust = [name for name in starts if name.startswith(("vllm", "smg"))]
    comparisons = [(f"{n} ÷ the cheapest Rust router", n, rust) for n in ("warmroute", PLAIN)]
    if args.against:
        starts = {args.against: partial(release, args.against), PLAIN: ROUTERS[PLAIN]} | starts
        comparisons.append((f"{PLAIN} ÷ {args.against}", PLAIN, [args.against]))
    for trick in args.without:
        name = f"without {trick}"
        starts[name] = partial(rig.deployed, launcher=without.launcher(trick))
        comparisons.append((f"warmroute ÷ {name}", "warmroute", [name]))
    if args.split:
        starts, columns = {PLAIN: ROUTERS[PLAIN], "split": splitting}, ["32 KB", "400 KB"]
        comparisons = [("split ÷ plain", "split", [PLAIN])]
    # The clients and the servers keep to one core. The routers may use any.
    core = max(os.sched_getaffinity(0))
    with rig.instant_servers(8, EVENTS_PER_SECOND, EVENTS, core) as urls, ExitStack() as stack:
        routers = {name: stack.enter_context(start(urls)) for name, start in starts.items()}
        rig.pin(os.getpid(), core)
        idle, costs = uvloop.run(measure(routers, columns, args.rounds))
    report(idle, costs, columns, comparisons)


if __name__ == "__main__":
    main()
