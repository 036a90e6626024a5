"""A worker that replaces another carries on where that one was."""

import json
import signal
import sys

import psutil
import pytest

from tests import processes
from tests.harness import PROMPT, config
from warmroute.app import heartbeat

pytestmark = pytest.mark.usefixtures("forked_commands")

OBJECTIVES = """
apiVersion: inference.networking.x-k8s.io/v1alpha2
kind: InferenceModelRewrite
metadata: {name: alias}
spec: {rules: [{matches: [{model: {value: alias}}], targets: [{modelRewrite: base}]}]}
"""
RELOADS = "warmroute_reloads_total"


@pytest.fixture(scope="module")
def fleet():
    with processes.fleet(2) as program:
        yield program


def workers(router):
    return sorted(psutil.Process(router.pid).children(), key=lambda child: child.pid)


def replace_all(router):
    old = workers(router)
    for worker in old:
        worker.kill()
    router.wait_until(lambda: not set(old) & set(workers(router)))
    router.wait_until(lambda: router.metric("warmroute_peers") == 2)


def listing(urls):
    ports = [url.rpartition(":")[2] for url in urls]
    return json.dumps(
        {"endpoints": [{"name": p, "address": "127.0.0.1", "port": p} for p in ports]}
    )


def test_new_workers_get_the_last_good_endpoints_and_objectives(fleet, tmp_path):
    endpoints, objectives = tmp_path / "endpoints.yaml", tmp_path / "objectives.yaml"
    endpoints.write_text(listing(fleet.urls[:1]))
    objectives.write_text(OBJECTIVES)
    flags = ["--endpoints-file", endpoints, "--objectives-file", objectives]
    with processes.router([], *flags, "--workers=2", "--health-interval=50ms") as router:
        endpoints.write_text(listing(fleet.urls))
        router.wait_until(lambda: len(router.endpoints()) == 2)
        endpoints.write_text("endpoints: [")
        objectives.unlink()
        replace_all(router)
        router.wait_until(lambda: router.metric("llm_d_epp_ready_endpoints") == 2)
        assert b"usage" in processes.fetch(
            router.url + "/v1/completions", PROMPT | {"model": "alias"}
        )
        endpoints.write_text(listing(fleet.urls[1:]))
        router.wait_until(lambda: len(router.endpoints()) == 1)


@pytest.mark.parametrize("by_signal", [False, True], ids=["watched", "SIGHUP"])
def test_new_workers_run_the_last_good_reloaded_config(fleet, tmp_path, by_signal):
    path = tmp_path / "config.yaml"
    path.write_text(config("queue-scorer"))
    flags = ["--config-file", path, "--health-interval", "60s" if by_signal else "50ms"]

    def change(text, outcome):
        path.write_text(text)
        if by_signal:
            router.process.send_signal(signal.SIGHUP)
        router.wait_until(lambda: router.metric(RELOADS, outcome=outcome) == 2)

    with processes.router(fleet.urls, *flags, "--workers=2") as router:
        router.wait_until(lambda: router.metric("warmroute_peers") == 2)
        change(config("kv-cache-utilization-scorer"), "loaded")
        change(config("no-such-plugin"), "refused")
        replace_all(router)
        for name in map(str, range(8)):
            processes.fetch(router.url + "/v1/completions", PROMPT, headers={"x-request-id": name})
            decision = processes.fetch(f"{router.admin_url}/debug/decisions/{name}")
            assert b"kv-cache-utilization-scorer" in decision and b"queue-scorer" not in decision


def test_a_frozen_worker_is_replaced_and_its_waiting_connections_are_served(fleet):
    impatient = "from warmroute.app import heartbeat; heartbeat.FROZEN_SECONDS = 3"
    command = [sys.executable, "-c", f"{impatient}; import warmroute.cli as c; c.main()"]
    with processes.router(fleet.urls, "--workers=2", launcher=command) as router:
        router.wait_until(lambda: router.metric("warmroute_peers") == 2)
        frozen, other = workers(router)
        frozen.suspend()
        for _ in range(20):
            assert b"usage" in processes.fetch(router.url + "/v1/completions", PROMPT, timeout=20)
        router.wait_until(lambda: "worker 0 is frozen" in router.output)
        assert other in workers(router) and frozen not in workers(router)


async def test_a_worker_has_longer_to_start_than_to_answer():
    heart = heartbeat.Heartbeat()
    assert not heart.has_stopped(heartbeat.START_SECONDS - 1)
    heart.beat()
    assert not heart.has_stopped(1)
    assert not heart.has_stopped(heartbeat.FROZEN_SECONDS - 1)
    assert heart.has_stopped(1)
