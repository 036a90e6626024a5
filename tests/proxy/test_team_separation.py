"""One team cannot use another's cache or sessions, or go before it in an engine's queue."""

import json
from functools import partial

import pytest
import yaml

from tests.extproc.test_gateways import ask_as_nginx, picked
from tests.harness import PROMPT, post, reply, until
from tests.proxy import test_continuation as cut_streams
from tests.proxy.test_disaggregation import ALWAYS, ASK, CHAT, prefills
from tests.proxy.test_kv_events import PRECISE, caches, precise
from tests.proxy.test_teams import AUDIO, FORM, form, key, listing
from warmroute.wire import apis
from warmroute.wire.engines import DIALECTS

LONG = PROMPT | {"prompt": "The plan for the next quarter is a secret. " * 20}


@pytest.fixture
def teams(tmp_path):
    def write(**more):
        given = {"a": {}, "b": {}} | more
        listed = [{"name": name, "keys": [f"{name}-key"], **each} for name, each in given.items()]
        (tmp_path / "teams.yaml").write_text(yaml.safe_dump({"version": 1, "teams": listed}))
        return tmp_path / "teams.yaml"

    return write


async def cached(router, team, **more):
    answer = await router.post(LONG | more, headers=key(team))
    return answer.json["usage"]["prompt_tokens_details"]["cached_tokens"]


async def sent(router, server, team, body=PROMPT, path="/v1/completions", **headers):
    answer = await router.post(body, path, key(team) | headers)
    assert answer.status == 200, answer.body
    return server.requests[-1]


def code(answer):
    return answer.status, answer.json["error"]["code"]


async def engine(lab, metrics, owner="vllm"):
    server = await listing(lab, owner, base=None)
    server.pages["/metrics"] = server.pages["/prometheus/metrics"] = reply(200, metrics)
    return server


async def scraped(router):
    await until(lambda: all(endpoint.metrics.engine for endpoint in router.endpoints))
    return router


@pytest.mark.parametrize("front", ["router", "picker"])
async def test_a_team_s_cache_is_its_own_and_outlives_the_router(lab, teams, front):
    (server,) = await lab.vllm()
    router = await getattr(lab, front)(server, teams_file=teams())
    assert [await cached(router, team) for team in "ab"] == [0, 0]
    assert [await cached(router, team, cache_salt="mine") for team in "ab"] == [0, 0]
    assert await cached(router, "a", cache_salt="mine") > 0
    other = await lab.router(server, teams_file=teams(a={"keys": ["a-key", "new-key"]}))
    assert await cached(other, "new") > 0


async def test_a_body_whose_model_is_rewritten_keeps_its_salt(lab, teams):
    server = await listing(lab, "vllm", base=None, sql="base")
    router = await lab.router(server, teams_file=teams())
    await until(lambda: router.fleet.lists("sql"))
    plain = (await sent(router, server, "a")).json
    rewritten = await sent(router, server, "a", **{"x-llm-d-model-name-rewrite": "sql"})
    assert rewritten.json == plain | {"model": "sql"} and plain["cache_salt"]


async def test_only_teams_that_opt_in_share_a_cache(lab, teams):
    file = teams(c={"shareCache": True}, d={"shareCache": ["base"]}, e={"shareCache": ["other"]})
    router = await lab.router(*await lab.vllm(), teams_file=file)
    assert [await cached(router, team) > 0 for team in "acdeb"] == [0, 0, 1, 0, 0]


async def test_a_salt_depends_on_a_secret_and_cannot_be_borrowed(lab, teams):
    server = await lab.scripted()
    router = await lab.router(server, teams_file=teams())
    salt = (await sent(router, server, "a")).json["cache_salt"]
    borrowed = await sent(router, server, "b", PROMPT | {"cache_salt": salt})
    elsewhere = await lab.router(server, teams_file=teams(a={"keys": ["other-key"]}))
    same_name = await sent(elsewhere, server, "other")
    assert len({salt, borrowed.json["cache_salt"], same_name.json["cache_salt"]}) == 3


@pytest.mark.parametrize("config", ["default", "round-robin"])
async def test_the_router_s_indexes_use_the_salt_that_the_engine_gets(lab, teams, config):
    server = await lab.scripted()
    router = await lab.router(server, teams_file=teams(), config=config)
    salts = []
    router.runtime.request_log.on_start.append(lambda request: salts.append(request.cache_salt))
    for own in (None, "", "a/b@" * 99, "\ud800"):
        got = (await sent(router, server, "a", PROMPT | {"cache_salt": own})).json["cache_salt"]
        assert got == salts[-1] and got.isalnum() and len(got) <= 128  # As vLLM demands.
    assert len(set(salts)) == 3
    wrong = await router.post(PROMPT | {"cache_salt": 1}, headers=key("a"))
    assert code(wrong) == (400, "invalid_cache_salt")


async def test_every_route_with_a_text_prompt_is_salted_or_refused(lab, teams):
    file = teams(open={"shareCache": True})
    unsalted = {}
    for name, page in [
        ("vllm", b"vllm:num_requests_running 0\n"),
        ("sglang", b"sglang:num_running_reqs 0\n"),
        ("trtllm-serve", b"trtllm_num_requests_running 0\n"),
    ]:
        server = await engine(lab, page, name)
        router = await scraped(await lab.router(server, teams_file=file))
        unsalted[name] = set()
        for api in apis.APIS:
            if api.read_prompts and api.name not in ("audio", "images", "videos"):
                server.requests.clear()
                answer = await router.post(PROMPT, api.path, key("a"))
                if server.requests:
                    fields = server.requests[0].json
                    assert fields.get("parameters", fields)["cache_salt"], api.path
                elif answer.status == 403:
                    assert code(answer) == (403, "cache_not_private")
                    unsalted[name].add(api.path)
        assert unsalted[name].isdisjoint(DIALECTS[name].salted_routes)
        assert "cache_salt" not in (await sent(router, server, "open")).json
    assert unsalted["vllm"] >= {"/cohere/v2/chat", "/v2/embed"}
    assert unsalted["sglang"] >= {"/v1/embeddings", "/v1/score", "/api/chat", "/encode"}
    assert unsalted["trtllm-serve"] >= {"/v1/completions", "/v1/responses", "/v1/messages"}


async def test_sglang_s_own_shapes_are_salted_where_it_reads_the_salt(lab, teams):
    server = await listing(lab, "sglang", base=None)
    router = await lab.router(server, teams_file=teams())
    batch = {"text": ["x", "y"], "cache_salt": ["1", "2"]}
    a, b = [(await sent(router, server, t, batch, "/generate")).json["cache_salt"] for t in "ab"]
    assert len({*a, *b, "1", "2"}) == 6
    vertex = {"instances": [{"text": "x"}], "parameters": {"priority": 9, "stream": False}}
    got = await sent(router, server, "a", vertex, "/vertex_generate")
    assert got.json["parameters"].keys() == {"stream", "cache_salt"}
    embeds = await router.post({"model": "base", "input": "x"}, "/invocations", key("a"))
    assert code(embeds) == (403, "cache_not_private")


async def test_a_request_passes_over_servers_that_would_drop_its_salt(lab, teams):
    servers = [await listing(lab, owner, base=None) for owner in ("sglang", "llamacpp", "vllm")]
    router = await lab.router(*servers, teams_file=teams(), config="round-robin")
    for _ in range(3):
        await router.post({"model": "base", "input": "x"}, "/v1/embeddings", key("a"))
    assert [len(server.requests) for server in servers] == [0, 0, 3]


@pytest.mark.parametrize(("caching", "status"), [(b"True", 403), (b"False", 200)])
async def test_a_server_without_a_prefix_cache_needs_no_salt(lab, teams, caching, status):
    page = b'vllm:num_requests_running 0\nvllm:cache_config_info{enable_prefix_caching="%b"} 1\n'
    router = await scraped(await lab.router(await engine(lab, page % caching), teams_file=teams()))
    embed = await router.post({"model": "base", "texts": ["x"]}, "/v2/embed", key("a"))
    lines = FORM + b"x-api-key: a-key\r\n"
    sound = await router.raw(post(form((b'name="model"', b"base")), lines, AUDIO))
    assert [embed.status, sound.status] == [status, status]


async def test_both_legs_of_a_split_have_the_salt(lab, teams):
    prefill, decode = await lab.scripted(prefills), await lab.scripted()
    router = await lab.router(prefill, decode, config=ALWAYS, teams_file=teams())
    for endpoint, role in zip(router.endpoints, ("prefill", "decode"), strict=True):
        router.fleet.set_labels(endpoint, {"llm-d.ai/role": role})
    second = await sent(router, decode, "a", ASK, CHAT)
    assert prefill.requests[0].json["cache_salt"] == second.json["cache_salt"]


async def test_a_continued_stream_keeps_its_salt(lab, teams):
    router = await cut_streams.start(lab, cut_streams.after(4), teams_file=teams())
    await router.post(cut_streams.CHAT, CHAT, key("a"))
    first, second = router.asked
    assert first.json["cache_salt"] == second.json["cache_salt"]


async def test_media_that_a_client_names_is_kept_apart(lab, teams):
    server = await lab.scripted()
    router = await lab.router(server, teams_file=teams())
    image = {"type": "image_url", "image_url": None, "uuid": "logo"}
    chat = {"model": "base", "messages": [{"role": "user", "content": [image]}]}
    tokens = {"token_ids": [1], "features": {"mm_hashes": {"image": ["logo"]}}}
    names = []
    for team in "aab":
        (message,) = (await sent(router, server, team, chat, CHAT)).json["messages"]
        got = await sent(router, server, team, tokens, "/inference/v1/generate")
        assert got.json["features"]["mm_hashes"]["image"] == [message["content"][0]["uuid"]]
        names.append(message["content"][0]["uuid"])
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize("front", ["router", "picker"])
async def test_a_team_cannot_pick_its_place_in_the_engine_or_another_s_session(lab, teams, front):
    server = await lab.scripted()
    router = await getattr(lab, front)(server, teams_file=teams())
    body = PROMPT | {"priority": -99, "rid": "x", "session_id": "s", "conversation_params": {}}
    headers = {"X-Vllm-Priority": "-99", "x-override-priority": "99", "x-session-id": "s"}
    got = await sent(router, server, "a", body, **headers)
    assert got.json | {"cache_salt": ""} == PROMPT | {"session_id": "a:s", "cache_salt": ""}
    assert got.headers["x-session-id"] == "a:s"
    assert got.headers.keys().isdisjoint({"x-vllm-priority", "x-override-priority"})
    session = await router.post(PROMPT | {"session_params": {"id": "s"}}, headers=key("a"))
    assert code(session) == (403, "session_not_allowed")


async def test_without_teams_a_client_s_priority_and_salt_pass(lab):
    router = await lab.router(server := await lab.scripted())
    body = PROMPT | {"priority": -1, "cache_salt": "s", "session_id": "s"}
    await router.post(body, headers={"x-vllm-priority": "-1"})
    (got,) = server.requests
    assert (got.body, got.headers["x-vllm-priority"]) == (json.dumps(body).encode(), "-1")


async def test_a_gateway_that_cannot_edit_gets_no_request_that_needs_edits(lab, teams):
    async def refusal(picker, body):
        answers = [answer async for answer in await ask_as_nginx(lab, picker, body)]
        return json.loads(answers[0].immediate_response.body)["error"]["code"]

    async def picker_for(team):  # The gateway's own requests here carry no key.
        picker = await lab.picker(server, envoy=False, teams_file=teams(a=team))
        picker.runtime.handler.check_key = lambda *_: picker.runtime.handler.keys.team_of(b"a-key")
        return picker

    server = await lab.scripted()
    assert await refusal(await picker_for({}), PROMPT) == "cache_not_private"
    picker = await picker_for({"shareCache": True})
    assert await refusal(picker, PROMPT | {"priority": -1}) == "field_not_allowed"
    assert await refusal(picker, PROMPT | {"kv_transfer_params": {}}) == "peer_not_allowed"
    assert await picked(await ask_as_nginx(lab, picker, PROMPT))


async def test_kv_events_match_a_team_s_own_prompts_only(lab, teams):
    (server,) = await lab.vllm(kv_events="")
    router = await lab.router(server, config=precise(), teams_file=teams())
    known = caches(router)
    await until(lambda: known.servers)
    # An event that comes before the subscription does is only noticed at the next.
    for number in range(200):
        await cached(router, "a", cache_salt=str(number))
        if known.index.blocks:
            break
    await router.session.post(server.url + "/reset_prefix_cache")
    await until(lambda: not known.index.blocks)
    exact = partial(router.metric, "warmroute_prefix_exact_requests_total", plugin_name=PRECISE)
    before = await exact()
    assert await cached(router, "a") == 0
    await until(lambda: known.index.blocks)
    assert [await cached(router, team) > 0 for team in "ab"] == [True, False]
    assert await exact() - before == 3


@pytest.mark.parametrize("models", [reply(404), reply(body=b'{"data":[{"id":"base"}]}')])
async def test_a_server_that_names_no_engine_is_not_trusted_with_a_salt(lab, teams, models):
    server = await lab.scripted()
    server.pages["/v1/models"] = models
    router = await lab.router(server, teams_file=teams(open={"shareCache": True}))
    assert code(await router.post(PROMPT, headers=key("a"))) == (403, "cache_not_private")
    assert not server.requests
    await sent(router, server, "open")
