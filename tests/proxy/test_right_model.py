"""The model that was asked for answers, or nobody does."""

from time import monotonic
from unittest.mock import patch

import pytest
import yaml

from tests import engine_weights as engines
from tests.adapter_files import write
from tests.engine_weights import ENGINES, LIST_ADAPTERS, SAGEMAKER_HEADER
from tests.harness import PROMPT, config, reply, until
from tests.proxy.test_where_it_can_run import with_roles
from warmroute.core import Endpoint
from warmroute.core.fleet import models
from warmroute.core.fleet.fleet import Fleet
from warmroute.core.fleet.ledger import Ledger
from warmroute.front.routed import RoutedRequest
from warmroute.wire.apis import APIS
from warmroute.wire.engines import DIALECTS, dialect_at

# What a stored object's route gives was chosen when the object was made.
ROUTES = [api for api in APIS if "{id}" not in api.path]
# Each way to ask for weights, and the weights that it asks for.
ASKS = [
    ({"model": "base"}, "base"),
    ({"model": "sql"}, "sql"),
    ({"model": "base:sql"}, "sql"),
    ({"model": "base", "lora_path": "sql"}, "sql"),
    ({"lora_path": "sql"}, "sql"),
    ({"model": "base", "lora_path": ["sql", "law"]}, "sql+law"),
    ({"model": "base", "lora_request": {"lora_name": "sql"}}, "sql"),
    ({"model": "typo"}, "typo"),
    ({"model": "base:typo"}, "typo"),
    ({"model": "base", "lora_path": "typo"}, "typo"),
]
OWN, OTHERS = {"x-api-key": "own-key"}, {"x-api-key": "all-key"}


async def start(lab, *servers, front="router", **options):
    router = await getattr(lab, front)(*servers, **{"config": "round-robin"} | options)
    await until(lambda: all(each.models for each in router.endpoints))
    return router


async def ran(router, fields, path="/v1/completions", headers=None):
    """The weights that answered, or else the status."""
    answer = await router.post({"prompt": "Hi"} | fields, path, headers)
    return answer.json["ran"] if answer.status == 200 else answer.status


def remove(router, server):
    router.runtime.set_endpoints([each for each in router.endpoints if each.url != server.url])


def test_every_engine_and_every_open_route_has_a_mock_that_says_how_it_chooses():
    assert ENGINES.keys() == {"", *DIALECTS}
    mocked = {path for _, _, routes in ENGINES.values() for path in routes}
    assert {api.path for api in ROUTES} == mocked
    assert all(dialect.routes.keys() <= mocked for dialect in DIALECTS.values())


@pytest.mark.parametrize("engine", ENGINES)
async def test_every_route_runs_the_weights_that_were_asked_for_or_refuses(lab, tmp_path, engine):
    teams = [
        {"name": "own", "keys": ["own-key"], "models": ["base", "sql"], "shareCache": True},
        {"name": "all", "keys": ["all-key"], "shareCache": True},
    ]
    (file := tmp_path / "teams.yaml").write_text(yaml.safe_dump({"version": 1, "teams": teams}))
    server = await engines.start(lab, engine, adapters=["sql", "law"])
    router = await start(lab, server, teams_file=file, backend_key="k")
    await until(lambda: dialect_at(router.endpoints[0]).name == engine)
    routes = ENGINES[engine][2]
    for api in ROUTES:
        path, choose = api.path, routes.get(api.path)
        for fields, wanted in ASKS if choose else ASKS[1:2]:
            got = await ran(router, fields, path, OTHERS)
            # An adapter has its base model's tokeniser.
            is_tokenised = not api.read_prompts and fields.get("model") != "typo"
            right = (wanted, "base") if is_tokenised else (wanted,)
            assert got in (*right, 400, 404), (path, fields)
        if not choose:
            continue
        assert await ran(router, {"model": "base"}, path, OWN) == "base", path
        if engine in LIST_ADAPTERS and choose not in (engines.base, engines.sglang_responses):
            for fields, _ in ASKS[1:4]:
                assert await ran(router, fields, path, OWN) == "sql", (path, fields)
        for fields, headers in [
            ({"model": "law"}, {}),
            ({"model": "base:law"}, {}),
            ({"model": "base", "lora_path": "law"}, {}),
            ({"model": "base", "lora_request": {"lora_name": "law"}}, {}),
            ({"model": "base", "parameters": {"lora_path": "law"}}, {}),
            ({"model": "base"}, {SAGEMAKER_HEADER: "law"}),
        ]:
            assert await ran(router, fields, path, OWN | headers) != "law", (path, fields)


@pytest.mark.parametrize("front", ["router", "picker"])
async def test_invocations_takes_its_model_from_the_header_or_else_the_body(lab, front):
    router = await start(lab, await engines.start(lab, "vllm", adapters=["sql"]), front=front)
    for fields, headers, wanted in [
        ({"model": "sql"}, {}, "sql"),
        ({"model": "sql"}, {"connection": SAGEMAKER_HEADER}, "sql"),
        ({}, {SAGEMAKER_HEADER: "sql"}, "sql"),
        ({"model": "base"}, {SAGEMAKER_HEADER: "sql"}, "sql"),
        ({}, {}, "base"),
        ({"model": "typo"}, {}, 404),
        ({"model": "no\r\nheader"}, {}, 404),
        ({"model": " "}, {}, 404),
    ]:
        assert await ran(router, fields, "/invocations", headers) == wanted, (fields, headers)


async def test_an_adapter_goes_to_the_engine_that_applies_it_on_that_route(lab):
    servers = [await engines.start(lab, engine, adapters=["sql"]) for engine in ("sglang", "vllm")]
    router = await start(lab, *servers)
    assert [await ran(router, {"model": "sql"}, "/v1/responses") for _ in range(3)] == ["sql"] * 3
    assert not servers[0].requests
    router.fleet.drain(router.endpoints[1])
    assert await ran(router, {"model": "sql"}, "/v1/responses") == 503
    remove(router, servers[1])
    refused = await router.post({"model": "sql"}, "/v1/responses")
    assert (refused.status, refused.json["error"]["code"]) == (400, "adapter_not_supported")


@pytest.mark.parametrize("path", ["/v1/completions", "/classify", "/invocations"])
@pytest.mark.parametrize("order", [LIST_ADAPTERS, LIST_ADAPTERS[::-1]])
async def test_a_retry_on_another_engine_names_the_adapter_in_that_engine_s_way(lab, order, path):
    busy, other = [await engines.start(lab, engine, adapters=["sql"]) for engine in order]

    async def refuse(request, reader, writer):
        writer.write(reply(503))

    busy.script = refuse
    for fields, _ in ASKS[1:5]:
        router, before = await start(lab, busy, other), len(busy.requests)
        assert [await ran(router, fields, path) for _ in range(2)] == ["sql"] * 2, fields
        assert len(busy.requests) > before


async def test_a_gateway_s_fallbacks_read_the_adapter_s_name_as_the_pick_does(lab):
    servers = [await engines.start(lab, engine, adapters=["sql"]) for engine in LIST_ADAPTERS]
    both = config(("random-picker", {"maxNumOfEndpoints": 2}))
    router = await start(lab, *servers, config=both)
    named, prepare = [], RoutedRequest.prepare_attempt

    def spy(routed, leg, is_continuation):
        named.append(routed.destinations(leg))
        prepare(routed, leg, is_continuation)

    with patch.object(RoutedRequest, "prepare_attempt", spy):
        assert [await ran(router, {"model": name}) for name in ("base", "sql")] == ["base", "sql"]
    assert [len(each) for each in named] == [2, 1]


async def test_a_name_that_no_server_lists_goes_only_to_engines_that_check_names(lab):
    servers = [await engines.start(lab, engine, metrics=False) for engine in ENGINES]
    router = await start(lab, *servers)
    assert [await ran(router, {"model": "typo"}) for _ in servers] == [404] * len(servers)
    assert servers[0].requests and not any(server.requests for server in servers[1:])
    servers[0].loaded.add("resolved")
    assert await ran(router, {"model": "resolved"}) == "resolved"


async def test_sglang_whose_list_cannot_be_read_does_not_stand_in_for_another_model(lab):
    unread, listed = [await engines.start(lab, "sglang", name) for name in ("big", "base")]
    unread.pages["/v1/models"] = reply(401)
    router = await lab.router(unread, listed, config="round-robin")
    await until(lambda: router.endpoints[0].metrics.engine)
    assert [await ran(router, {"model": "base"}) for _ in range(2)] == ["base"] * 2


async def test_an_adapter_s_namesake_on_another_base_model_does_not_answer(lab):
    ours, theirs = [await engines.start(lab, "sglang", name, ["sql"]) for name in ("base", "big")]
    router = await start(lab, ours, theirs)
    assert [await ran(router, {"model": "base:sql"}) for _ in range(2)] == ["sql"] * 2
    assert not theirs.requests


async def test_llama_cpp_answers_to_its_aliases_and_to_any_name_through_a_rewrite(lab, tmp_path):
    server = await engines.start(lab, "llama.cpp")
    server.pages["/v1/models"] = engines.page({"data": [{"id": "base", "aliases": ["small"]}]})
    router = await start(lab, server)
    assert [await ran(router, {"model": name}) for name in ("small", "gpt-4")] == ["base", 404]
    rule = {"apiVersion": "llm-d.ai/v1alpha2", "kind": "InferenceModelRewrite"}
    rule["spec"] = {"rules": [{"targets": [{"modelRewrite": "base"}]}]}
    (file := tmp_path / "rewrites.yaml").write_text(yaml.safe_dump(rule))
    router = await start(lab, server, objectives_file=file)
    assert await ran(router, {"model": "gpt-4"}) == "base"


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llama.cpp"])
async def test_a_model_whose_last_server_has_left_gives_503_and_asks_for_a_server(lab, engine):
    stays, leaves = await engines.start(lab, engine, "big"), await engines.start(lab, "sglang")
    router = await start(lab, stays, leaves)
    demand, now = router.runtime.dispatcher.demand, monotonic()
    demand.tick(now, 0, {})
    remove(router, leaves)
    for later, fields in enumerate([PROMPT, {"model": "base", "lora_path": "sql"}], 1):
        demand.tick(now + 10_000 * later, 0, {})
        assert demand.desired()["base", "both"] == 0
        assert await ran(router, fields) == 503
        demand.tick(now + 10_000 * later + 1, 0, {})
        assert demand.desired()["base", "both"] == 1
    assert not stays.requests
    router.runtime.set_endpoints([*router.endpoints, Endpoint("back", leaves.url)])
    await until(lambda: len(router.fleet.healthy) == 2)
    assert await ran(router, PROMPT) == "base"


async def test_a_model_that_its_server_has_swapped_for_another_gives_503(lab):
    server = await engines.start(lab, "sglang", adapters=["sql"])
    router = await start(lab, server)
    server.pages["/v1/models"] = (await engines.start(lab, "sglang", "big")).pages["/v1/models"]
    await until(lambda: router.fleet.lists("big"))
    assert [await ran(router, {"model": name}) for name in ("base", "sql")] == [503, 503]


@pytest.mark.parametrize("front", ["router", "picker"])
@pytest.mark.parametrize("engine", LIST_ADAPTERS)
async def test_an_adapter_whose_last_server_has_left_gives_503_unless_vllm_finds_it(
    lab, engine, front
):
    stays, leaves = [await engines.start(lab, engine, adapters=names) for names in ([], ["sql"])]
    router = await start(lab, stays, leaves, front=front)
    remove(router, leaves)
    assert await ran(router, {"model": "sql"}) == 503
    await router.settled()
    stays.loaded.add("sql")
    assert await ran(router, {"model": "sql"}) == ("sql" if engine == "vllm" else 503)


def test_only_the_latest_names_that_left_are_remembered(monkeypatch):
    monkeypatch.setattr(models, "MAX_DEPARTED", 2)
    fleet = Fleet(Ledger())
    for name in "abc":
        fleet.add(server := Endpoint(name, models={name: {}}))
        fleet.remove(server)
    assert [fleet.has_left(name) for name in "abc"] == [False, True, True]


async def test_a_catalog_adapter_reaches_sglang_s_own_routes_under_its_version(lab, tmp_path):
    write(tmp_path / "sql")
    server = await engines.start(lab, "sglang")
    router = await start(lab, server, adapters_dir=tmp_path)
    await until(lambda: router.fleet.lists("sql"))
    assert await ran(router, {"model": "sql"}, "/v1/responses") == 400
    assert not server.loaded
    for path in ("/generate", "/encode", "/vertex_generate", "/v1/completions"):
        for fields, _ in ASKS[1:5]:
            assert {await ran(router, fields, path)} == server.loaded, (path, fields)
    assert (
        await ran(router, {"parameters": {"lora_path": "sql"}}, "/vertex_generate") in server.loaded
    )
    assert (await router.post({"model": "base", "lora_path": "sql"})).json["model"] == "base"


async def test_a_catalog_adapter_does_not_answer_for_another_base_model(lab, tmp_path):
    write(tmp_path / "sql", base_model_name_or_path="base")
    servers = [await engines.start(lab, "sglang", name) for name in ("base", "big")]
    router = await start(lab, *servers, adapters_dir=tmp_path)
    await until(lambda: router.fleet.lists("sql"))
    assert await ran(router, {"model": "base:sql"}) in servers[0].loaded
    assert await ran(router, {"model": "big:sql"}) == 404
    assert await ran(router, {"model": "big", "lora_path": "sql"}) == 404


async def test_a_split_names_the_adapter_as_its_decode_server_reads_it(lab):
    servers = [await engines.start(lab, engine, adapters=["sql"]) for engine in LIST_ADAPTERS]
    router = await with_roles(lab.router, dict(zip(("prefill", "decode"), servers, strict=True)))
    await until(lambda: all(each.models for each in router.endpoints))
    assert await ran(router, {"model": "sql"}) == "sql"
    assert servers[0].requests


async def test_an_unknown_server_without_a_list_gets_no_name_that_others_list(lab):
    (listed,), silent = await lab.vllm(), await lab.scripted()
    silent.pages["/v1/models"] = reply(404)
    router = await lab.router(silent, listed, config="round-robin")
    for model, status in [("base", 200), ("base", 200), ("mistyped", 404), ("mistyped", 404)]:
        assert (await router.post({"model": model, "prompt": "Hi"})).status == status
    assert not silent.requests


@pytest.mark.parametrize(
    ("metrics", "status"),
    [(b"", 503), (b"sglang:num_running_reqs 0\n", 503), (b"vllm:num_requests_running 0\n", 200)],
)
async def test_a_list_behind_a_key_leaves_names_to_engines_that_check_them(lab, metrics, status):
    server = await lab.scripted()
    server.pages |= {"/v1/models": reply(401), "/metrics": reply(body=metrics)}
    router = await lab.router(server)
    await until(lambda: not metrics or router.endpoints[0].metrics.engine)
    answer = await router.post({"model": "any", "prompt": "Hi"})
    assert (answer.status, b"--backend-key-file" in answer.body) == (status, status == 503)
