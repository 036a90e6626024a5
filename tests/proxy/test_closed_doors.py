"""What no client may do through the router: name a peer, or get past the engines' own key."""

import pytest

from tests.adapter_files import write
from tests.harness import PROMPT, reply, until
from tests.proxy.test_disaggregation import start_sidecar
from tests.proxy.test_teams import get, listing

KEY = {"authorization": "Bearer k"}
PEER = "127.0.0.1:1"
UNGUARDED = ("/invocations", "/pooling", "/tokenize")


@pytest.fixture(params=["serve", "epp", "sidecar"])
def front(request, lab):
    async def start(server):
        if request.param != "sidecar":
            return await (lab.router if request.param == "serve" else lab.picker)(server)
        client = await lab.router()
        client.url = (await start_sidecar(lab, server, [])).url
        return client

    return start


async def test_no_field_or_header_of_any_engine_names_a_peer(lab, front):
    router = await front(server := await lab.scripted())
    fields = {
        "disaggregated_params": {"request_type": "generation_only", "ctx_info_endpoint": PEER},
        "kv_hints": {"actions": []},
        "encoder_handoff": {"url": PEER},
        "routed_dp_rank": 1,
        "disagg_prefill_dp_rank": 1,
    }
    names = "x-override-bootstrap-host x-override-new x-sgl-supernode-peer x-trtllm-disagg-auth"
    headers = dict.fromkeys([*names.split(), "x-body-compressed"], PEER)
    assert (await router.post(PROMPT | fields, headers=headers)).status == 200
    (got,) = server.requests
    assert got.json == PROMPT and got.headers.keys().isdisjoint(headers)

    hint = {"custom_params": {"supernode_peer": PEER}}
    for path, nested in [
        ("/v1/completions", hint),
        ("/v1/completions", {"vllm_xargs": {"kv_transfer_params": PEER}}),
        ("/generate", {"sampling_params": [{}, hint]}),
        ("/vertex_generate", {"parameters": {"sampling_params": hint}}),
    ]:
        answer = await router.post(PROMPT | nested, path)
        assert (answer.status, answer.json["error"]["code"]) == (400, "peer_not_allowed")
    assert len(server.requests) == 1


async def keyed_engine(lab, metrics=b"vllm:num_requests_running 0\n"):
    server = await lab.scripted()
    server.pages |= {"/v1/models": reply(401), "/metrics": reply(200, metrics)}
    return server


@pytest.mark.parametrize("front", ["router", "picker"])
async def test_routes_that_vllm_s_key_leaves_open_close_once_a_server_asks_for_it(lab, front):
    server = await keyed_engine(lab)
    router = await getattr(lab, front)(server, allow_route=("/score",))
    for path in UNGUARDED:
        answer = await router.post(path=path, headers=KEY)
        assert answer.status == 401 and b"--backend-key-file" in answer.body
    assert not server.requests
    for path in ("/v1/completions", "/score"):  # The engine checks one, and a flag opens the other.
        assert (await router.post(path=path)).status == 200
    del server.pages["/v1/models"]
    await until(lambda: not router.endpoints[0].needs_key)
    assert (await router.post(path="/tokenize")).status == 200


async def test_such_a_route_still_reaches_servers_that_are_open_or_check_it_themselves(lab):
    sglang = await keyed_engine(lab, b"sglang:num_running_reqs 0\n")
    servers = [await keyed_engine(lab), await lab.scripted(), sglang]
    router = await lab.router(*servers, config="round-robin")
    await until(lambda: all(endpoint.needs_key is not None for endpoint in router.endpoints))
    router.endpoints[2].metrics.engine = "sglang"  # This preset scrapes nothing.
    for _ in range(4):
        await router.post({"input": "Hi"}, "/classify")
    assert [len(server.requests) for server in servers] == [0, 2, 2]


@pytest.mark.parametrize("front", ["router", "picker"])
async def test_the_model_list_and_adapter_loads_need_the_engines_key(lab, tmp_path, front):
    write(tmp_path / "sql")
    server = await listing(lab, base=None)

    class Guarded(dict):  # As vLLM's middleware.
        def get(self, path, default):
            has_key = server.checks[-1].headers.get("authorization") == KEY["authorization"]
            return (
                reply(401) if path.startswith("/v1") and not has_key else super().get(path, default)
            )

    server.pages = Guarded(server.pages)
    router = await getattr(lab, front)(server, backend_key="k", adapters_dir=tmp_path)
    await until(lambda: router.fleet.lists("sql"))
    for path in ("/v1/models", "/v1/models/sql", "/v1/models/none"):
        assert (await router.get(path)).status == 401
    for named in ({"model": "sql"}, {"model": "base:sql"}, {"lora_path": "sql"}):
        assert (await router.post(PROMPT | named)).status == 401, named
    assert not server.requests
    assert (await router.get("/health")).status == 200
    assert (await get(router, "/v1/models/sql", KEY)).status == 200
    assert (await router.post(PROMPT | {"model": "sql"}, headers=KEY)).status == 200
    assert "load_lora_adapter" in server.requests[0].start


async def test_the_model_list_stays_open_where_the_servers_own_is(lab):
    router = await lab.router(await listing(lab, base=None), backend_key="only-for-loads")
    assert (await router.get("/v1/models")).status == 200
