"""Discovery, health, model lists and scraping, against servers over HTTP."""

import asyncio
import json
import socket
from unittest import mock

from tests.adapter_files import write
from tests.harness import FIXTURES, HEAD, PROMPT, answers, hang, post, reply, until
from warmroute.backends import discovery

QUEUE = HEAD + "plugins: [{type: queue-scorer}]\n"


def listing(*servers):
    entries = [{"name": f"s{s.port}", "address": "127.0.0.1", "port": s.port} for s in servers]
    return json.dumps({"endpoints": entries})


async def test_follow_up_turns_find_their_cache(lab):
    router = await lab.router(*await lab.vllm(4))

    async def chat(number):
        messages, places = [{"role": "user", "content": "Same start. " * 10}], []
        for turn in range(4):
            messages.append({"role": "user", "content": f"chat {number}, turn {turn}. " * 40})
            response = await router.post({"messages": messages}, "/v1/chat/completions")
            cached = response.json["usage"]["prompt_tokens_details"]["cached_tokens"]
            assert cached >= 150 * turn
            places.append(response.headers["x-warmroute-endpoint"])
        assert len(set(places)) == 1
        return places[0]

    assert len(set(await asyncio.gather(*map(chat, range(8))))) > 1


async def test_an_adapter_loaded_at_run_time_is_routed_only_where_it_is(lab, tmp_path):
    servers = await lab.vllm(3)
    router = await lab.router(*servers, config="round-robin")
    await router.session.post(
        servers[1].url + "/v1/load_lora_adapter",
        json={"lora_name": "x", "lora_path": str(write(tmp_path))},
    )
    await until(lambda: router.fleet.lists("x"))
    assert [m["id"] for m in (await router.get("/v1/models")).json["data"]] == ["base", "x"]
    for _ in range(4):
        response = await router.post(PROMPT | {"model": "x"})
        assert servers[1].url.endswith(response.headers["x-warmroute-endpoint"])
    await servers[1].stop()
    await until(lambda: not router.endpoints[1].healthy)
    response = await router.post(PROMPT | {"model": "x"})
    assert (response.status, response.json["error"]["code"]) == (503, "model_unavailable")


async def test_an_adapter_unloaded_since_the_last_listing_is_found_elsewhere(lab):
    servers = await lab.vllm(2, adapters=["x"])
    router = await lab.router(*servers, config="round-robin", health_interval=60)
    servers[0].adapters.unload("x")
    assert (await router.post(PROMPT | {"model": "x"})).status == 200


async def test_a_restarted_server_is_no_longer_thought_warm(lab):
    (server,) = await lab.vllm()
    router = await lab.router(server)
    await router.post(PROMPT | {"prompt": "x" * 2560})
    index = next(p.index for p in router.runtime.config.scheduler.plugins if hasattr(p, "index"))
    assert index.blocks(router.endpoints[0]) == 5
    await server.stop()
    await until(lambda: not router.endpoints[0].healthy)
    assert (await router.get("/health")).status == 503
    await lab.vllm(port=server.port)
    await until(lambda: router.endpoints[0].healthy)
    assert index.blocks(router.endpoints[0]) == 0


async def test_requests_that_fail_on_every_server_eject_none(lab):
    bad, other = [await lab.scripted(answers(reply(500))) for _ in range(2)]
    router = await lab.router(bad, other, config="round-robin")
    assert {(await router.post()).status for _ in range(20)} == {500}
    assert not any(endpoint.ejections_in_a_row for endpoint in router.endpoints)


async def test_metrics_that_stop_become_unknown_and_serving_goes_on(lab):
    server = await lab.scripted()
    server.pages["/metrics"] = reply(body=(FIXTURES / "vllm-metrics.txt").read_bytes())
    router = await lab.router(server, config=QUEUE, metrics_staleness_threshold=0.2)
    await until(lambda: router.endpoints[0].metrics.waiting == 3)
    server.pages["/metrics"] = reply(500)
    await until(lambda: router.endpoints[0].metrics.waiting is None)
    assert (await router.post()).status == 200
    (view,) = (await router.get("/debug/endpoints", admin=True)).json["endpoints"]
    assert (view["engine"], view["waiting"], view["healthy"]) == ("vllm", None, True)


async def test_a_missing_metric_is_reported(lab, caplog):
    server = await lab.scripted()
    server.pages["/metrics"] = reply(body=(FIXTURES / "llama-cpp-metrics.txt").read_bytes())
    router = await lab.router(server)
    await until(lambda: router.endpoints[0].metrics.engine == "llama.cpp")
    assert router.endpoints[0].metrics.kv_usage is None
    assert "lack kv_usage" in caplog.text


async def test_the_metrics_source_can_be_another_port_and_path(lab):
    server, exporter = await lab.scripted(), await lab.scripted()
    exporter.pages["/m"] = reply(body=b"sglang:num_queue_reqs 7\n")
    source = {"type": "metrics-data-source", "parameters": {"port": exporter.port, "path": "/m"}}
    router = await lab.router(server, config=f"{HEAD}plugins: [{json.dumps(source)}]")
    await until(lambda: router.endpoints[0].metrics.waiting == 7)
    assert all("/m" not in check.start.split() for check in server.checks)


async def test_the_backend_key_is_for_the_router_s_own_reads_only(lab, caplog):
    server = await lab.scripted()
    router = await lab.router(server, backend_key="s3cret")
    await router.post()
    sent = {(check.start.split()[1], check.headers.get("authorization")) for check in server.checks}
    assert ("/v1/models", "Bearer s3cret") in sent
    # A read without it tells whether clients need it.
    assert {each for each in sent if each[1] != "Bearer s3cret"} == {("/v1/models", None)}
    assert "authorization" not in server.requests[0].headers
    assert "s3cret" not in caplog.text


async def test_the_endpoints_file_is_followed_and_a_bad_one_changes_nothing(lab, tmp_path, caplog):
    first, second = await lab.scripted(hang), await lab.scripted()
    file = tmp_path / "endpoints.yaml"
    file.write_text(listing(first))
    router = await lab.router(endpoints_file=file)
    (kept,) = router.endpoints
    _, writer = await router.connect()
    writer.write(post())
    await until(lambda: first.open_requests)

    file.write_text("endpoints: [")
    await until(lambda: "keeping the current endpoints" in caplog.text)
    (tmp_path / "new").write_text(listing(first, second))
    (tmp_path / "new").replace(file)
    await until(lambda: len(router.fleet.healthy) == 2)
    assert router.endpoints[0] is kept

    file.write_text(listing(second))
    await until(lambda: len(router.endpoints) == 1)
    assert (await router.post()).status == 200
    assert first.open_requests == 1


async def test_a_dns_name_s_addresses_are_followed_and_a_failed_lookup_changes_nothing(lab, caplog):
    server, answers = await lab.scripted(), ["127.0.0.1"]
    loop = asyncio.get_running_loop()

    async def lookup(name, port, **_):
        assert name == "vllm.test"
        if not answers:
            raise socket.gaierror("no answer")
        return [(socket.AF_INET, 1, 6, "", (host, port)) for host in answers * 2]

    with mock.patch.object(discovery, "asyncio", wraps=asyncio) as patched:
        patched.get_running_loop.return_value = mock.Mock(getaddrinfo=lookup, wraps=loop)
        router = await lab.router(endpoints_dns=(f"vllm.test:{server.port}",))
        await until(lambda: router.fleet.healthy)
        answers.clear()
        await until(lambda: "cannot resolve vllm.test" in caplog.text)
        assert [e.url for e in router.fleet.healthy] == [server.url]
        answers += ["127.0.0.1", "127.0.0.2"]
        await until(lambda: len(router.endpoints) == 2)
