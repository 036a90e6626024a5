import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests import processes
from tests.harness import PROMPT

pytestmark = pytest.mark.usefixtures("forked_commands")

REQUESTS = "llm_d_epp_request_total"


def cached(url, number):
    """Each on a new connection, so the kernel deals them to the workers."""
    body = PROMPT | {"prompt": f"{number:4}" * 1000}
    usage = json.loads(processes.fetch(url + "/v1/completions", body))["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def workers(router):
    return sorted(psutil.Process(router.pid).children(), key=lambda child: child.pid)


@pytest.fixture(scope="module")
def fleet():
    with processes.fleet(4) as program:
        yield program


@pytest.mark.parametrize("victim", [0, 1], ids=["the leader", "another"])
def test_workers_route_as_one_and_a_killed_one_is_replaced_and_warmed(fleet, victim):
    prompts = range(100 * victim, 100 * victim + 24)
    with processes.router(fleet.urls, "--workers", 2) as router:
        router.wait_until(lambda: router.metric("warmroute_peers") == 2)
        assert not any(cached(router.url, n) for n in prompts)
        assert all(cached(router.url, n) for n in prompts)
        counts = [router.metric(REQUESTS, worker=number) for number in "01"]
        assert sum(counts) == 48 and min(counts) > 0
        assert router.metric("llm_d_epp_ready_endpoints") == 4

        killed = workers(router)[victim]
        killed.kill()
        router.wait_until(lambda: killed not in workers(router))
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(cached, [router.url] * 16, range(1000, 1016)))
        router.wait_until(lambda: router.metric("warmroute_peers", worker=str(victim)))
        # The heartbeat that follows the last of the warming.
        router.wait_until(lambda: router.metric("warmroute_peers") == 2)
        assert all(cached(router.url, n) for n in prompts)
        assert not any(e["in_flight"] > 1 for e in router.endpoints())


def test_sigterm_drains_every_worker_and_leaves_none_behind(fleet):
    with (
        processes.router(fleet.urls, "--workers", 2, "--drain-delay", 0) as router,
        ThreadPoolExecutor(6) as pool,
    ):
        children, long = workers(router), PROMPT | {"max_tokens": 150}
        open_calls = [
            pool.submit(processes.fetch, router.url + "/v1/completions", long) for _ in range(6)
        ]
        router.wait_until(lambda: sum(e["in_flight"] for e in router.endpoints()) == 6)
        os.kill(router.pid, signal.SIGTERM)
        assert all(b"usage" in call.result() for call in open_calls)
        assert router.process.wait(10) == 0
        assert not any(child.is_running() for child in children)
        assert "Traceback" not in router.output


def test_picker_workers_share_their_ports(fleet):
    with ExitStack() as stack:
        picker = stack.enter_context(processes.router(fleet.urls, "--workers", 2, command="epp"))
        picker.wait_until(lambda: picker.metric("warmroute_peers") == 2)
        envoys = [stack.enter_context(processes.envoy(picker.port)) for _ in range(2)]
        assert not any(cached(envoys[0].url, n) for n in range(500, 508))
        assert all(cached(envoys[1].url, n) for n in range(500, 508))


def test_a_lost_store_means_local_routing_and_a_warning_without_its_password(fleet):
    store = f"valkey://:hunter2@127.0.0.1:{processes.free_port()}"
    env = {"WARMROUTE_STORE": store, "WARMROUTE_STORE_KEYS": "none"}
    with processes.router(fleet.urls, env=env) as router:
        assert [bool(cached(router.url, 900)) for _ in range(2)] == [False, True]
        router.wait_until(lambda: "no store at 127.0.0.1" in router.output)
        assert "hunter2" not in router.output
        assert "messages in the store are not encrypted" in router.output


URL = ["--endpoints", "127.0.0.1:{taken}"]
MISTAKES = {
    "a port in use": ([*URL, "--workers", "2", "--port", "{taken}"], "Choose another with --port"),
    "a metrics port in use": (
        [*URL, "--workers", "2", "--metrics-port", "{taken}"],
        "--metrics-port",
    ),
    "a bad store": (
        [*URL, "--store", "valkey:6379", "--store-key-file", "{keys}"],
        "--store should be a URL",
    ),
    "a store without a key": ([*URL, "--store", "redis://127.0.0.1:{taken}"], "needs a key"),
    "a bad name": (["--endpoints-dns", "http://vllm"], "should be like"),
    "a selector alone": (["--endpoint-selector", "a=b"], "go together"),
    "no cluster": (["--pool-name", "p"], "no access to Kubernetes"),
}


@pytest.mark.parametrize(("flags", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes(fleet, flags, message, tmp_path):
    ports = ["--port", str(processes.free_port()), "--metrics-port", "0"]
    (keys := tmp_path / "keys").write_text("none\n")
    flags = [flag.format(taken=fleet.urls[0].rpartition(":")[2], keys=keys) for flag in flags]
    env = {"KUBECONFIG": str(tmp_path / "absent"), "PATH": os.environ["PATH"]}
    command = [*processes.WARMROUTE, "serve", *ports, *flags]
    done = processes.finished(command, env, timeout=30)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_the_dashboard_counts_and_finds_the_requests_of_every_worker(fleet):
    def get(path):
        return json.loads(processes.fetch(router.admin_url + path))

    with processes.router(fleet.urls, "--workers", 2) as router:
        router.wait_until(lambda: router.metric("warmroute_peers") == 2)
        names = [f"mine-{number}" for number in range(24)]
        for name in names:
            processes.fetch(router.url + "/v1/completions", PROMPT, headers={"x-request-id": name})
        assert all(router.metric(REQUESTS, worker=number) for number in "01")
        assert [row["id"] for row in get("/debug/requests?id=mine")["requests"]] == names[::-1]
        router.wait_until(lambda: sum(m["ended"] for m in get("/debug/status")["models"]) == 24)
        router.wait_until(lambda: sum(s["answers"] for s in get("/debug/status")["servers"]) == 24)
        shown = get("/debug/status")
        on_servers = sum(server["counts"]["answered"] for server in shown["servers"])
        assert on_servers == shown["total"]["requests"] == 24


def test_every_worker_routes_to_the_ranks_that_the_first_has_found():
    with (
        processes.fleet(1, "--ranks", 3) as ranked,
        processes.router(ranked.urls, "--workers", 2) as router,
    ):
        router.wait_until(lambda: router.metric("warmroute_peers") == 2)
        router.wait_until(lambda: [e["engine"] for e in router.endpoints()] == ["vllm"] * 3)
        assert not any(cached(router.url, n) for n in range(16))
        assert all(cached(router.url, n) for n in range(16))
        assert all(router.metric(REQUESTS, worker=number) for number in "01")
