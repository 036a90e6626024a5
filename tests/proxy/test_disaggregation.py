"""Split requests, through `serve` and `sidecar`, against servers that check the protocol."""

import asyncio
import json

import aiohttp
import pytest

from tests.harness import HEAD, STREAM_HEAD, TOKEN, answers, chunk, hang, post, reply, until
from warmroute.app import fronts
from warmroute.app.runtime import Runtime
from warmroute.config.endpoints import from_urls
from warmroute.config.settings import Settings
from warmroute.proxy import sidecar

ALWAYS = f"""{HEAD}
plugins:
- type: disagg-profile-handler
  parameters:
    deciders: {{prefill: always-disagg-pd-decider, encode: always-disagg-multimodal-decider}}
- type: always-disagg-pd-decider
- type: always-disagg-multimodal-decider
- type: encode-filter
- type: prefill-filter
- type: decode-filter
- type: round-robin-picker
- {{type: max-score-picker, name: all, parameters: {{maxNumOfEndpoints: 9}}}}
schedulingProfiles:
- {{name: encode, plugins: [{{pluginRef: encode-filter}}, {{pluginRef: all}}]}}
- {{name: prefill, plugins: [{{pluginRef: prefill-filter}}]}}
- {{name: decode, plugins: [{{pluginRef: decode-filter}}]}}
"""
CHAT = "/v1/chat/completions"
ASK = {
    "model": "m",
    "messages": [{"role": "user", "content": "Hi"}],
    "max_completion_tokens": 500,
    "min_tokens": 20,
    "stream": True,
    "stream_options": {"include_usage": True},
}
CAPPED = {"max_tokens": 1, "max_completion_tokens": 1, "min_tokens": 1, "stream": False}
HANDOFF = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]], "new_in_some_release": 1.5}


def usage(cached):
    return {"usage": {"prompt_tokens": 2000, "prompt_tokens_details": {"cached_tokens": cached}}}


def says(fields, status=200):
    return answers(reply(status, json.dumps(fields).encode()))


prefills = says({"kv_transfer_params": HANDOFF, **usage(0)})


def address(server):
    return f"127.0.0.1:{server.port}"


@pytest.fixture(params=["serve", "sidecar"])
def split(request, lab):
    """A router over servers with roles, which runs the legs itself or leaves them to a sidecar."""

    async def start(decode, prefill=(), encode=(), **options):
        roles = {"decode": [decode], "prefill": prefill, "encode": encode}
        executor = None
        if request.param == "sidecar":
            roles["decode"] = [
                executor := await start_sidecar(lab, decode, [*prefill, *encode], **options)
            ]
            options = {"connector": "sidecar"}
        router = await lab.router(
            *(s for each in roles.values() for s in each), config=ALWAYS, **options
        )
        labels = ({"llm-d.ai/role": role} for role, each in roles.items() for _ in each)
        for endpoint, given in zip(router.endpoints, labels, strict=True):
            router.fleet.set_labels(endpoint, given)
        router.kind, router.executor = request.param, executor or router
        return router

    return start


async def start_sidecar(lab, decoder, peers, **options):
    endpoints = from_urls(server.url for server in (decoder, *peers))
    picker = sidecar.AsTold(endpoints[:1], 0)
    runtime = Runtime(
        sidecar.config(picker), endpoints, Settings(**{"health_interval": 0.03, **options})
    )
    (proxy,) = fronts.sidecars(runtime, picker, [0])
    proxy.runtime = runtime
    runtime.start()
    lab.stack.callback(runtime.stop)
    await proxy.start()
    lab.stack.push_async_callback(proxy.stop)
    picker.first_port, proxy.url = proxy.port, f"http://127.0.0.1:{proxy.port}"
    await until(lambda: all(e.healthy for e in endpoints))
    return proxy


async def settled(router):
    await router.settled()
    await until(
        lambda: not any(e.in_flight for e in router.executor.runtime.fleet.endpoints.values())
    )


async def test_nixl_caps_the_prefill_and_hands_its_params_to_the_decode(lab, split):
    prefill, decode = await lab.scripted(prefills), await lab.scripted()
    router = await split(decode, [prefill])
    assert (await router.post(ASK, CHAT)).status == 200
    (first,), (second,) = prefill.requests, decode.requests
    remote = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
    params = {"do_remote_decode": True, "do_remote_prefill": False, **remote}
    prompt = {"model": "m", "messages": ASK["messages"]}
    assert first.json == prompt | CAPPED | {"kv_transfer_params": params}
    assert second.json == ASK | {"kv_transfer_params": HANDOFF}
    assert first.headers["x-request-id"] == second.headers["x-request-id"]
    assert "x-prefiller-host-port" not in first.headers | second.headers
    await settled(router)


async def test_the_responses_api_is_capped_in_its_own_words_and_digits_are_kept(lab, split):
    prefill, decode = await lab.scripted(prefills), await lab.scripted()
    router = await split(decode, [prefill])
    await router.raw(post(b'{"top_p":0.10,"input":"\\u00e9"}', path=b"/v1/responses"))
    assert prefill.requests[0].json["max_output_tokens"] == 1
    assert "max_tokens" not in prefill.requests[0].json
    assert decode.requests[0].body.startswith(b'{"top_p":0.10,"input":"\\u00e9",')


async def test_embeddings_are_never_split(lab, split):
    prefill, decode = await lab.scripted(prefills), await lab.scripted()
    await (await split(decode, [prefill])).post({"input": "Hi"}, "/v1/embeddings")
    assert (prefill.requests, decode.requests[0].json) == ([], {"input": "Hi"})


async def test_shared_storage(lab, split):
    prefill, decode = await lab.scripted(), await lab.scripted()
    await (await split(decode, [prefill], connector="shared-storage")).post(ASK, CHAT)
    assert prefill.requests[0].json.items() >= (CAPPED | {"cache_hit_threshold": 0}).items()
    assert "kv_transfer_params" not in prefill.requests[0].json
    assert decode.requests[0].json == ASK | {"cache_hit_threshold": 0}


async def meeting_pair(lab):
    """Neither answers until both have been asked, as with the concurrent connectors."""
    both = asyncio.Barrier(2)

    async def script(request, reader, writer):
        await both.wait()
        writer.write(reply())

    return await lab.scripted(script), await lab.scripted(script)


async def test_sglang_sends_one_body_to_both_at_once(lab, split):
    prefill, decode = await meeting_pair(lab)
    router = await split(decode, [prefill], connector="sglang", bootstrap_port=1234)
    for _ in range(2):
        assert (await router.post(ASK, CHAT)).status == 200
    assert [r.json for r in prefill.requests] == [r.json for r in decode.requests]
    first, second = (request.json for request in decode.requests)
    assert 0 <= first.pop("bootstrap_room") != second["bootstrap_room"] < 2**63
    assert first == ASK | {"bootstrap_host": "127.0.0.1", "bootstrap_port": 1234}
    await settled(router)


async def test_each_sglang_prefill_server_is_asked_once_for_its_own_bootstrap_port(lab, split):
    async def after_the_prefills(request, reader, writer):
        await until(lambda: sum(len(server.requests) for server in servers) == 6)
        writer.write(reply())

    decode = await lab.scripted(after_the_prefills)
    ports = {"/server_info": 9001, "/get_server_info": 9002}
    servers = [await lab.scripted() for _ in ports]
    for server, (path, port) in zip(servers, ports.items(), strict=True):
        server.pages[path] = reply(body=b'{"disaggregation_bootstrap_port": %d}' % port)
    router = await split(decode, servers, connector="sglang")
    await asyncio.gather(*(router.post(ASK, CHAT) for _ in range(6)))
    for server, (path, port) in zip(servers, ports.items(), strict=True):
        assert {request.json["bootstrap_port"] for request in server.requests} == {port}
        assert sum(f" {path} " in check.start for check in server.checks) == 1
    assert {request.json["bootstrap_port"] for request in decode.requests} == {9001, 9002}


async def test_a_prefill_server_that_failed_to_name_its_port_is_asked_again(lab, split):
    prefill, decode = await meeting_pair(lab)
    router = await split(decode, [prefill], connector="sglang")
    for page in (reply(503), reply(body=b'{"disaggregation_bootstrap_port": 9001}')):
        prefill.pages["/server_info"] = page
        await router.post(ASK, CHAT)
    assert [request.json["bootstrap_port"] for request in decode.requests] == [8998, 9001]


async def test_pages_that_an_engine_lacks_do_not_make_its_sidecar_refuse_requests(lab):
    proxy = await start_sidecar(lab, await lab.scripted(), [await lab.scripted()])
    async with aiohttp.ClientSession() as session:
        for _ in range(10):
            async with session.get(proxy.url + "/server_info") as response:
                assert response.status == 404


async def test_mooncake_asks_for_engine_ids_once_and_sends_both_at_once(lab, split):
    (prefill, decode), bootstrap = await meeting_pair(lab), await lab.scripted()
    bootstrap.pages["/query"] = reply(body=b'{"0": {"engine_id": "e0"}, "1": {"engine_id": "e1"}}')
    router = await split(decode, [prefill], connector="mooncake", bootstrap_port=bootstrap.port)
    for _ in range(3):
        assert (await router.post(ASK, CHAT)).status == 200
    assert len(bootstrap.checks) == 1
    for first, second in zip(prefill.requests, decode.requests, strict=True):
        params = first.json["kv_transfer_params"]
        assert first.json.items() >= CAPPED.items() and params["transfer_id"].startswith("xfer-")
        assert (params["do_remote_decode"], params["do_remote_prefill"]) == (True, False)
        assert second.json["kv_transfer_params"] == {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": params["transfer_id"],
            "remote_engine_id": "e" + first.headers["x-data-parallel-rank"],
            "remote_bootstrap_addr": bootstrap.url,
        }


def pictures(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return ASK | {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "?"}, *parts]}]
    }


async def test_media_is_fanned_out_and_its_params_reach_the_prefill(lab, split):
    async def encodes(request, reader, writer):
        ((part,),) = [message["content"] for message in request.json["messages"]]
        assert request.json.items() >= CAPPED.items() and "x-client" not in request.headers
        await says({"ec_transfer_params": {part["image_url"]["url"]: 1}})(request, reader, writer)

    encoders = [await lab.scripted(encodes) for _ in range(2)]
    prefill, decode = await lab.scripted(prefills), await lab.scripted()
    router = await split(decode, [prefill], encoders)
    await router.post(pictures("a", "b", "a", "c"), CHAT, {"x-client": "1"})
    assert sorted(len(encoder.requests) for encoder in encoders) == [1, 2]
    ids = {r.headers["x-request-id"][-6:] for encoder in encoders for r in encoder.requests}
    assert ids == {"-enc-0", "-enc-1", "-enc-2"}
    assert prefill.requests[0].json["ec_transfer_params"] == {"a": 1, "b": 1, "c": 1}
    await settled(router)


async def test_a_failed_encode_is_done_by_the_decode_server(lab, split):
    encoder, decode = await lab.scripted(says({}, 500)), await lab.scripted()
    router = await split(decode, encode=[encoder])
    assert (await router.post(pictures("a"), CHAT)).status == 200
    assert encoder.requests and decode.requests[0].json == pictures("a")


@pytest.mark.parametrize("failure", [says({}, 500), says({}, 400), answers(b"", close=True)])
async def test_after_a_failed_prefill_the_decode_server_does_it_itself(lab, split, failure):
    prefill, decode = await lab.scripted(failure), await lab.scripted()
    router = await split(decode, [prefill])
    assert (await router.post(ASK, CHAT)).status == 200
    assert prefill.requests and [request.json for request in decode.requests] == [ASK]
    await settled(router)


@pytest.mark.parametrize("split", ["serve"], indirect=True)
async def test_a_failed_or_frozen_prefill_is_first_retried_elsewhere(lab, split):
    servers = [await lab.scripted(script) for script in (says({}, 500), hang, prefills)]
    router = await split(decode := await lab.scripted(), servers, health_timeout=0.15)
    servers[1].frozen = True
    await router.post(ASK, CHAT)
    assert [request.json["kv_transfer_params"] for request in decode.requests] == [HANDOFF]


@pytest.mark.parametrize("broken", ["prefill", "decode"])
async def test_with_concurrent_legs_a_failure_ends_the_other_at_once(lab, split, broken):
    async def fails(request, reader, writer):
        await until(lambda: waiting.open_requests)
        writer.write(reply(500))

    failing, waiting = await lab.scripted(fails), await lab.scripted(hang)
    prefill, decode = (failing, waiting) if broken == "prefill" else (waiting, failing)
    router = await split(decode, [prefill], connector="sglang")
    assert (await router.post(ASK, CHAT)).status == (502 if broken == "prefill" else 500)
    await until(lambda: not waiting.open_requests)
    assert len(decode.requests) == 1
    await settled(router)


@pytest.mark.parametrize("streamed", [True, False])
async def test_clients_get_the_prefill_s_cached_tokens(lab, split, streamed):
    text = json.dumps(usage(2000)).encode()

    async def script(request, reader, writer):
        whole = STREAM_HEAD + chunk(TOKEN + b"data: " + text + b"\n\n") + chunk(b"")
        data = whole if streamed else reply(body=text)
        cut = data.rindex(b"2000") + 2
        writer.write(data[:cut])
        await asyncio.sleep(0.01)
        writer.write(data[cut:])

    router = await split(await lab.scripted(script), [await lab.scripted(prefills)])
    assert json.loads((await router.post(ASK, CHAT)).body.rpartition(b"data: ")[2]) == usage(0)
    page = (await router.get("/metrics", admin=True)).body.decode()
    assert 'request_cached_tokens_sum{model_name="m",target_model_name="m"} 0.0' in page
    assert 'disagg_decision_total{decision_type="prefill-decode"} 1.0' in page


async def test_clients_cannot_name_peers(lab, split):
    prefill, decode, stranger = [await lab.scripted(prefills) for _ in range(3)]
    router = await split(decode, [prefill])
    named = dict.fromkeys(["x-prefiller-host-port", "x-encoder-hosts-ports"], address(stranger))
    theirs = {"kv_transfer_params": {"remote_port": stranger.port}, "bootstrap_port": stranger.port}
    await router.post(pictures("a") | theirs, CHAT, named)
    assert not stranger.requests and not stranger.checks
    assert [request.json for request in decode.requests] == [
        pictures("a") | {"kv_transfer_params": HANDOFF}
    ]


async def test_the_sidecar_contacts_only_allowed_hosts_and_ports(lab):
    allowed, decode, stranger = [await lab.scripted(prefills) for _ in range(3)]
    proxy, session = await start_sidecar(lab, decode, [allowed]), (await lab.router()).session
    for header, status in (("x-prefiller-host-port", 403), ("x-encoder-hosts-ports", 200)):
        named = {header: address(stranger)}
        async with session.post(proxy.url + CHAT, json=pictures("a"), headers=named) as response:
            assert response.status == status
    assert not stranger.requests and not stranger.checks
    decode.pages["/metrics"] = reply(body=b"the engine's")
    assert await (await session.get(proxy.url + "/metrics")).read() == b"the engine's"


@pytest.mark.parametrize("connector", ["nixlv2", "sglang"])
async def test_a_client_that_leaves_cancels_every_leg(lab, split, connector):
    prefill, decode = await lab.scripted(hang), await lab.scripted(hang)
    router = await split(decode, [prefill], connector=connector)
    _, writer = await router.connect()
    writer.write(post())
    await until(lambda: prefill.open_requests and (decode.open_requests or connector == "nixlv2"))
    assert router.in_flight == [1, 1]
    writer.close()
    await until(lambda: not prefill.open_requests and not decode.open_requests)
    await settled(router)


async def test_the_prefill_s_load_is_released_while_the_decode_goes_on(lab, split):
    async def streams(request, reader, writer):
        writer.write(STREAM_HEAD + chunk(TOKEN))
        await reader.read()

    router = await split(decode := await lab.scripted(streams), [await lab.scripted(prefills)])
    _, writer = await router.connect()
    writer.write(post())
    await until(lambda: decode.open_requests and router.in_flight == [1, 0])


async def test_data_parallel_ranks_are_reached_through_the_primary_port(lab):
    primary, rank = await lab.scripted(), await lab.scripted()
    handler = {"type": "data-parallel-profile-handler", "parameters": {"primaryPort": primary.port}}
    config = f"{HEAD}plugins: [{json.dumps(handler)}]"
    await (await lab.router(rank, config=config, connector="sidecar")).post()
    assert primary.requests[0].headers["x-data-parallel-host-port"] == address(rank)
    await (await lab.router(rank, config=config)).post()
    assert (len(primary.requests), len(rank.requests)) == (1, 1)
