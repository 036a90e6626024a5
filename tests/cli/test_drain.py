import asyncio
import json
import subprocess
from base64 import b64encode

import psutil
import pytest
from click.testing import CliRunner

from tests import processes
from tests.harness import PROMPT, answers, ok, reply, until
from warmroute.cli import main
from warmroute.core import Endpoint
from warmroute.core.api.health_state import State

pytestmark = pytest.mark.usefixtures("forked_commands")


def name_of(server):
    return server.url.removeprefix("http://")


async def drain(router, server, *flags, env=None):
    words = ["drain", server, "--url", router.admin_url, *flags]
    return await asyncio.to_thread(CliRunner().invoke, main, words, env=env)


async def test_it_returns_once_the_server_is_empty_and_undo_reverses_it(lab):
    release = asyncio.Event()

    async def slow(*args):
        await release.wait()
        await ok(*args)

    server = await lab.scripted(slow)
    router = await lab.router(server)
    call = asyncio.create_task(router.post())
    await until(lambda: server.open_requests)

    late = await drain(router, name_of(server), "--timeout", "0.1")
    assert late.exit_code == 1
    assert "last server in service" in late.output
    assert "still waits for 1 request to end" in late.output
    assert (await router.post()).status == 503

    draining = asyncio.create_task(drain(router, name_of(server)))
    release.set()
    assert (await call).status == 200
    assert "is empty" in (await draining).output
    assert (await drain(router, name_of(server), "--undo")).exit_code == 0
    assert (await router.post()).status == 200


async def test_a_drain_outlives_a_restart_new_labels_and_an_absence(lab):
    server, other = await lab.scripted(), await lab.scripted()
    router = await lab.router(server, other)
    first, second = router.endpoints
    assert "Warning" not in (await drain(router, first.name)).output

    server.stop()
    await until(lambda: first.resets)
    await server.start(server.port)
    router.runtime.set_endpoints([Endpoint(first.name, first.url, {"zone": "b"}), second])
    seen = len(server.checks)
    await until(lambda: len(server.checks) > seen + 4)
    assert first.health.state is State.DRAINING

    router.runtime.set_endpoints([second])
    assert (await router.get("/debug/endpoints", True)).json["drained_and_absent"] == [first.id]
    router.runtime.set_endpoints([first, second])
    seen = len(server.checks)
    await until(lambda: len(server.checks) > seen + 4)
    assert [(await router.post()).status for _ in range(6)] == [200] * 6
    assert not server.requests


async def test_a_name_must_pick_one_server(lab):
    router = await lab.router(a := await lab.scripted(), b := await lab.scripted())
    unknown = await drain(router, "gpu-9")
    assert unknown.exit_code == 2 and name_of(a) in unknown.output
    router.runtime.set_endpoints([Endpoint("gpu", a.url, {}, "x"), Endpoint("gpu", b.url, {}, "y")])
    assert "Say which: x/gpu, y/gpu" in (await drain(router, "gpu")).output
    assert (await drain(router, "y/gpu")).exit_code == 0
    assert [e.health.state is State.DRAINING for e in router.endpoints] == [False, True]


async def test_the_token_is_needed_where_one_is_set(lab):
    router = await lab.router(server := await lab.scripted(), debug_token="sesame")
    refused = await drain(router, name_of(server))
    assert refused.exit_code == 2 and "WARMROUTE_DEBUG_TOKEN" in refused.output
    assert router.endpoints[0].healthy
    allowed = await drain(router, name_of(server), env={"WARMROUTE_DEBUG_TOKEN": "sesame"})
    assert allowed.exit_code == 0


NOT_ORDERS = {  # method, headers, status
    "a script elsewhere": ("PUT", {"origin": "http://page.test"}, 403),
    "a sandboxed frame": ("PUT", {"origin": "null"}, 403),
    "no origin, but a browser": ("PUT", {"sec-fetch-site": "cross-site"}, 403),
    "a preflight": ("OPTIONS", {"origin": "http://page.test"}, 403),
    "a form": ("POST", {}, 405),
    "an image": ("GET", {}, 200),
}


@pytest.mark.parametrize(("method", "headers", "status"), NOT_ORDERS.values(), ids=NOT_ORDERS)
async def test_a_web_page_cannot_drain_even_with_cached_credentials(lab, method, headers, status):
    router = await lab.router(server := await lab.scripted(), debug_token="sesame")
    url = f"{router.admin_url}/admin/drains/{name_of(server)}"
    headers = headers | {"authorization": f"Basic {b64encode(b':sesame').decode()}"}
    async with router.session.request(method, url, headers=headers) as response:
        assert response.status == status
    assert router.endpoints[0].healthy


async def test_faults_and_states_are_shown(lab):
    router = await lab.router(server := await lab.scripted(answers(reply(500))))
    await router.post(headers={"x-request-id": "r1"})
    found = (await router.get("/debug/decisions/r1", True)).json
    fault = found["attempts"][0]["legs"][0]["fault"]
    assert found["faults"] == [{"endpoint": name_of(server), "stage": "decode", "fault": fault}]
    (shown,) = (await router.get("/debug/endpoints", True)).json["endpoints"]
    assert (shown["state"], shown["faults"]) == ("in_service", {fault: 1})
    assert 0 <= shown["state_seconds"] < 60
    assert await router.metric("warmroute_endpoint_faults_total", fault=fault) == 1
    assert await router.metric("warmroute_endpoint_state_changes_total", state="in_service") == 1


@pytest.mark.parametrize("victim", [0, 1], ids=["the leader", "another"])
def test_every_worker_keeps_to_a_drain_even_one_that_restarts(victim):
    with processes.fleet(2) as fleet, processes.router(fleet.urls, "--workers", 2) as router:
        router.wait_until(lambda: router.metric("warmroute_peers") == 2)
        name = fleet.urls[0].removeprefix("http://")
        command = [*processes.WARMROUTE, "drain", name, "--url", router.admin_url]
        subprocess.run(command, check=True, timeout=30)

        killed = sorted(psutil.Process(router.pid).children(), key=lambda c: c.pid)[victim]
        killed.kill()
        router.wait_until(lambda: not killed.is_running())
        for number in range(20):
            body = PROMPT | {"prompt": f"{number:4}" * 100}
            assert json.loads(processes.fetch(router.url + "/v1/completions", body))["usage"]
        pages = [processes.fetch(url + "/metrics") for url in fleet.urls]
        assert [bool(processes.metric(p, "vllm:prompt_tokens_total")) for p in pages] == [
            False,
            True,
        ]
