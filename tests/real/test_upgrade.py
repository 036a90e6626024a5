"""A release's life under agents' load: upgrades, and a fleet that goes to zero and comes back.

Helm, the API server, the Deployment controller, Valkey and the routers are real. The model servers
are simulated. It is one run, so that the five-minute stream overlaps everything else.
"""

import http.client
import json
import random
import select
import threading
import time
import urllib.error
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest

from tests import processes
from tests.real.cluster import Cluster
from tests.real.node import Node
from warmroute.sim.spec import EngineSpec

PORT = processes.free_port()
AGENTS, SERVERS, MOST_TURNS, TOOL_SECONDS = 12, 4, 200, 2.0
# A server of its own keeps the long streams' tokens few.
SLOW_SPEED = 0.05
TEAMS = """\
version: 2
teams:
- {name: agents, keys: [sk-agents-0123456789]}
- {name: batch, keys: [sk-batch-0123456789], tokensPerMinute: 60}
...
"""
DEBUG = {"authorization": "Bearer debug-0123456789"}
# Teams and the debug token are there to see accounts and drains. All else is the chart's default.
VALUES = {
    "pool": {"selector": {"app": "vllm"}, "targetPorts": [PORT]},
    "teams": {"secret": "teams"},
    "extraEnvFrom": [{"secretRef": {"name": "router-env"}}],
    "extraArgs": ["--name-endpoint"],
}


class Turn(NamedTuple):
    agent: int
    pod: str
    server: str
    prompt_tokens: int
    cached_tokens: int


def cached_share(turns):
    return sum(t.cached_tokens for t in turns) / sum(t.prompt_tokens for t in turns)


def key(team):
    return {"authorization": f"Bearer sk-{team}-0123456789"}


def stream(connection, **body):
    """The server's name and the usage. Raises unless the answer is whole."""
    body |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    headers = key("agents") | {"content-type": "application/json"}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
    reply = connection.getresponse()
    text = reply.read().decode()
    assert reply.status == 200 and text.endswith("data: [DONE]\n\n"), text[-300:]
    usage = json.loads(text.split("data: ")[-2])["usage"]
    assert usage["completion_tokens"] == body["max_tokens"]
    return reply.headers["x-warmroute-endpoint"], usage


@contextmanager
def agents(node):
    """Gives their turns and failures. They keep connections open, and never retry."""
    turns, failures, stop = [], [], threading.Event()

    def agent(number):
        rng, connection = random.Random(number), None
        messages = [{"role": "system", "content": "You are a coding agent. " * 200}]
        messages.append({"role": "user", "content": rng.randbytes(20_000).hex()})
        for _ in range(MOST_TURNS):
            if stop.wait(TOOL_SECONDS * rng.uniform(0.5, 1.5)):
                break
            try:
                # As clients' pools do, it drops a connection that the other side has closed.
                socket = connection and connection.sock
                if not socket or select.select([socket], [], [], 0)[0]:
                    pod = rng.choice(node.in_service())
                    connection = http.client.HTTPConnection(pod.address, 8080, timeout=60)
                server, usage = stream(connection, model="base", messages=messages, max_tokens=8)
                cached = usage["prompt_tokens_details"]["cached_tokens"]
                turns.append(Turn(number, pod.name, server, usage["prompt_tokens"], cached))
            except Exception as error:
                failures.append(repr(error))
                connection = None
            messages.append({"role": "assistant", "content": "Let me look."})
            messages.append({"role": "user", "content": rng.randbytes(100).hex()})
        if connection:
            connection.close()

    threads = [threading.Thread(target=agent, args=(number,)) for number in range(AGENTS)]
    for thread in threads:
        thread.start()
    try:
        yield turns, failures
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def long_stream(node, pod, seconds):
    """A future of when it ended. No step of an engine is quicker than `step_seconds`."""
    tokens, ended = int(seconds * SLOW_SPEED / EngineSpec().step_seconds), Future()

    def run():
        connection = http.client.HTTPConnection(pod.address, 8080, timeout=60)
        try:
            messages = [{"role": "user", "content": "Think hard."}]
            stream(connection, model="slow", messages=messages, max_tokens=tokens)
            ended.set_result(time.monotonic())
        except Exception as error:
            ended.set_exception(error)
        connection.close()

    before = servers(pod)["slow-rank-0"]["in_flight"]
    threading.Thread(target=run, daemon=True).start()
    node.wait_until(lambda: servers(pod)["slow-rank-0"]["in_flight"] > before)
    return ended


def servers(pod):
    page = processes.fetch(f"http://{pod.address}:9090/debug/endpoints", headers=DEBUG)
    return {each["name"]: each for each in json.loads(page)["endpoints"]}


def status(pod, team, prompt="Hi"):
    body = {"model": "base", "prompt": prompt, "max_tokens": 1}
    try:
        processes.fetch(f"http://{pod.address}:8080/v1/completions", body, headers=key(team))
    except urllib.error.HTTPError as error:
        return error.code
    return 200


def first_turns(turns, pod):
    """Each agent's first two there. Later ones would hide a cache that was lost."""
    each = [[t for t in turns if (t.agent, t.pod) == (n, pod.name)][:2] for n in range(AGENTS)]
    return [turn for two in each for turn in two] if min(map(len, each)) == 2 else None


@pytest.fixture
def world(tmp_path):
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(tmp_path))
        cluster.start_api()
        cluster.start_controllers()
        flags = {f"vllm-{n}": ["--block-tokens", 16] for n in range(SERVERS + 1)}
        flags["slow"] = ["--model", "slow", "--speed", SLOW_SPEED]
        addresses = {name: f"127.0.0.{number}" for number, name in enumerate(flags, 2)}
        for name, address in addresses.items():
            stack.enter_context(processes.fleet(1, "--host", address, "--port", PORT, *flags[name]))
            cluster.add_pod(name, address)
        token = DEBUG["authorization"].split()[1]
        for name, data in (
            ("teams", {"teams.yaml": TEAMS}),
            ("router-env", {"WARMROUTE_DEBUG_TOKEN": token}),
        ):
            cluster.call("secrets", {"metadata": {"name": name}, "stringData": data})
        yield cluster, stack.enter_context(Node(cluster, tmp_path)), addresses


def test_upgrades_and_scaling_to_zero_lose_nothing(world):
    cluster, node, addresses = world
    drained = f"vllm-{SERVERS}-rank-0"

    def roll_out(**values):
        """Gives the new pod as soon as it is ready."""
        before = set(node.pods)
        cluster.install(VALUES | values)
        return node.wait_until(lambda: [p for p in node.in_service() if p.name not in before])[0]

    first = old = roll_out()
    connection = http.client.HTTPConnection(first.address, 9090)
    connection.request("PUT", f"/admin/drains/{drained}", headers=DEBUG)
    assert connection.getresponse().status == 200
    connection.close()
    # At a token a second, this debt lasts for hours.
    assert [status(first, "batch", "word " * 10_000), status(first, "batch")] == [200, 429]

    with agents(node) as (turns, failures):
        node.wait_until(lambda: len(turns) > 6 * AGENTS)
        before = cached_share(turns[-2 * AGENTS :])
        assert before > 0.95
        began_at, five_minutes = time.monotonic(), long_stream(node, first, 301)
        recording = {"recording": {"enabled": True}}
        for change in ({"image": "warmroute:next", "workers": 2}, recording):
            # It outlasts the old pod's time in service, and so needs it to wait.
            short = long_stream(node, old, 60)
            new = roll_out(**change)
            assert servers(new)[drained]["state"] == "draining" and status(new, "batch") == 429
            node.wait_until(lambda old=old: old.stopped_at)
            after = cached_share(node.wait_until(lambda new=new: first_turns(turns, new)))
            print(f"cached share: {before:.1%} before, {after:.1%} in a new pod's first turns")
            assert after > before - 0.02 and short.result(120) > old.stopped_at
            old = new
        assert drained not in {turn.server for turn in turns}
        assert sum(not pod.is_router for pod in node.pods.values()) == 1, "Valkey was replaced"
        (file,) = new.mounts["/recordings"].iterdir()
        assert file.read_text().count("\n") > AGENTS

        # The same checks fail without Valkey.
        alone = roll_out(valkey={"enabled": False}, minReadySeconds=0)
        lost = cached_share(node.wait_until(lambda: first_turns(turns, alone)))
        print(f"cached share without Valkey: {lost:.1%}")
        assert lost < before - 0.02
        assert servers(alone)[drained]["state"] != "draining" and status(alone, "batch") == 200
    print(f"{len(turns)} turns, {len(failures)} failed")
    assert not failures

    # The stream's server goes too. Its process lives on, as vLLM's does in its grace period.
    cluster.kubectl("delete", "pods", "-l", "app=vllm", "--wait=false")
    node.wait_until(lambda: not servers(alone))
    assert not five_minutes.done()
    empty = roll_out(minReadySeconds=0)
    assert status(empty, "agents") == 503
    token = node.secret("router-metrics-token")["token"]
    url, scraper = f"http://{empty.address}:9090/metrics", {"authorization": f"Bearer {token}"}
    wanted = "warmroute_desired_replicas"
    node.wait_until(lambda: processes.metric(processes.fetch(url, headers=scraper), wanted) == 1)
    cluster.add_pod("woken", addresses["vllm-0"])
    node.wait_until(lambda: status(empty, "agents") == 200)

    ended_at = five_minutes.result(400)
    print(f"{ended_at - began_at:.0f} s stream, {ended_at - first.stopped_at:.0f} s after SIGTERM")
    assert ended_at - began_at >= 300
    for pod in (pod for pod in node.pods.values() if pod.stopped_at):
        assert pod.program.process.wait(30) == 0 and "Traceback" not in pod.program.output
