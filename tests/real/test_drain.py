"""Drains across replicas on real Valkey, and real vLLM's pause and sleep."""

import subprocess
import urllib.request
from contextlib import ExitStack

from tests import processes
from tests.real import servers
from tests.real.cluster import valkey
from tests.real.traffic import failures, next_servers, steady


def drain(router, name, *flags):
    command = [*processes.WARMROUTE, "drain", name, "--url", router.admin_url, *flags]
    subprocess.run([*command, "--timeout", "30"], check=True, timeout=60)


def shown(router, name):
    return next(each for each in router.endpoints() if each["name"] == name)


def test_a_drain_holds_in_every_replica_and_waits_for_their_requests():
    with ExitStack() as stack:
        fleet, store = stack.enter_context(processes.fleet(2)), stack.enter_context(valkey())
        drained, other = (url.removeprefix("http://") for url in fleet.urls)

        def replica():
            flags = ["--store", store.url, "--name-endpoint"]
            return stack.enter_context(
                processes.router(fleet.urls, *flags, env=processes.STORE_KEY)
            )

        one, two = replica(), replica()
        one.wait_until(lambda: one.metric("warmroute_peers") == 1)
        with steady(two.url, tokens=60) as results:
            one.wait_until(lambda: shown(one, drained)["in_flight"])
            drain(one, drained)
            assert shown(two, drained)["in_flight"] == 0
            assert next_servers(two, results, 12) == {other}
            late = replica()
            late.wait_until(lambda: shown(late, drained)["state"] == "draining")
            drain(late, drained, "--undo")
            assert [shown(each, drained)["state"] for each in (one, two)] == ["in_service"] * 2
        assert not failures(results)


def test_a_paused_or_sleeping_vllm_is_out_of_service_until_it_goes_on():
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with servers.vllm(1) as (server,), processes.router([server.url]) as router:
        name = server.url.removeprefix("http://")
        for stop, go_on in (("/pause", "/resume"), ("/sleep?level=0", "/wake_up")):
            opener.open(server.url + stop, b"", timeout=30).close()
            router.wait_until(lambda: shown(router, name)["state"] == "asleep")
            opener.open(server.url + go_on, b"", timeout=30).close()
            router.wait_until(lambda: shown(router, name)["state"] == "in_service")
        body = {"model": servers.MODEL, "prompt": "Hello", "max_tokens": 4}
        assert b"usage" in processes.fetch(router.url + "/v1/completions", body)
        drain(router, name)
