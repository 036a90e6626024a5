"""Teams as their clients meet them, at the proxy and behind real Envoy."""

import asyncio
import json
from time import monotonic

import pytest
import yaml

from tests.harness import (
    PROMPT,
    STREAM_HEAD,
    TOKEN,
    Message,
    answers,
    chunk,
    config,
    hang,
    post,
    reply,
    until,
)
from warmroute.front import keys

OBJECTIVES = """
apiVersion: llm-d.ai/v1alpha2
kind: InferenceObjective
metadata: {name: top}
spec: {priority: 99}
---
apiVersion: llm-d.ai/v1alpha2
kind: InferenceObjective
metadata: {name: low}
spec: {priority: 2}
---
apiVersion: llm-d.ai/v1alpha2
kind: InferenceModelRewrite
spec:
  rules:
  - {matches: [{model: {value: granted}}], targets: [{modelRewrite: law}]}
  - {matches: [{model: {value: back-door}}], targets: [{modelRewrite: law}]}
"""
FORM = b"content-type: multipart/form-data; boundary=b\r\n"
AUDIO = b"/v1/audio/transcriptions"


@pytest.fixture(autouse=True)
def quick_reloads(monkeypatch):
    monkeypatch.setattr(keys, "WATCH_SECONDS", 0.01)


@pytest.fixture(params=["proxy", "envoy"])
def start(request, lab):
    return lab.router if request.param == "proxy" else lab.picker


@pytest.fixture
def teams(tmp_path):
    """Writes the file. Each team's key is its name and "-key", unless it is given keys."""

    def write(**teams):
        listed = [{"name": name, "keys": [f"{name}-key"], **more} for name, more in teams.items()]
        (tmp_path / "teams.yaml").write_text(yaml.safe_dump({"version": 1, "teams": listed}))
        return tmp_path / "teams.yaml"

    return write


@pytest.fixture
def objectives(tmp_path):
    (tmp_path / "objectives.yaml").write_text(OBJECTIVES)
    return tmp_path / "objectives.yaml"


def key(team, **more):
    return {"authorization": f"Bearer {team}-key"} | more


async def get(router, path, headers, base=None):
    async with router.session.get((base or router.url) + path, headers=headers) as response:
        return Message(f"- {response.status}", response.headers, await response.read())


async def statuses(router, *teams):
    return [(await router.post(headers=key(team))).status for team in teams]


async def until_statuses(router, **wanted):
    async with asyncio.timeout(10):
        while await statuses(router, *wanted) != list(wanted.values()):
            await asyncio.sleep(0.01)


async def listing(lab, owner="vllm", script=None, **parents):
    server = await lab.scripted(script or answers(reply()))
    data = [{"id": n, "root": n, "parent": p, "owned_by": owner} for n, p in parents.items()]
    server.pages["/v1/models"] = reply(body=json.dumps({"data": data}).encode())
    return server


def started(router):
    requests = []
    router.runtime.request_log.on_start.append(requests.append)
    return requests


def form(*heads_and_values):
    parts = (
        b"--b\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % p for p in heads_and_values
    )
    return b"".join(parts) + b"--b--\r\n"


async def test_the_key_decides_and_headers_can_only_ask_for_less(lab, start, teams, objectives):
    file = teams(a={"priority": 10, "ttftTargetMs": 500}, b={})
    router = await start(await lab.scripted(), teams_file=file, objectives_file=objectives)
    requests = started(router)
    more = {"x-llm-d-inference-objective": "top", "x-llm-d-slo-ttft-ms": "1", "x-slo-tpot-ms": "1"}
    less = {"x-gateway-inference-objective": "low", "x-slo-ttft-ms": "9000"}
    other = {"x-llm-d-inference-fairness-id": "b"}
    for headers in (
        key("a"),
        key("a", **more),
        key("a", **less),
        key("a", **other),
        key("b", **more),
    ):
        assert (await router.post(headers=headers)).status == 200
    assert [(r.team, r.tenant, r.priority, r.ttft_target, r.tpot_target) for r in requests] == [
        ("a", "a", 10, 0.5, 0),
        ("a", "a", 10, 0.5, 0),
        ("a", "a", 2, 9, 0),
        ("a", "a", 10, 0.5, 0),
        ("b", "b", 0, 0, 0),
    ]
    assert (await router.post()).status == 401


async def test_a_model_outside_the_list_is_hidden_and_refused_however_it_is_named(
    lab, start, teams, objectives
):
    server = await listing(lab, base=None, sql="base", law="base")
    other = await listing(lab, big=None)
    file = teams(a={"models": ["base", "sql", "granted"]}, b={}, c={"models": ["sql"]})
    router = await start(
        server, other, teams_file=file, objectives_file=objectives, allow_route=("/extra",)
    )
    await until(lambda: router.fleet.lists("big") and router.fleet.lists("law"))

    async def listed(team):
        return (await get(router, "/v1/models", key(team))).json["data"]

    assert [entry["id"] for entry in await listed("a")] == ["base", "sql", "granted"]
    assert "law" not in str(await listed("a")) and "base" not in str(await listed("c"))
    assert len(await listed("b")) == 6
    assert [(await get(router, "/v1/models/law", key(t))).status for t in "ab"] == [404, 200]

    async def status(fields, path="/v1/completions", team="a", **headers):
        return (await router.post({"prompt": "x"} | fields, path, key(team, **headers))).status

    names = ["law", "big", "LAW", "back-door", "base:law", "sql:law", "big:sql", "big:base"]
    for name in [*names, "law--wr0123456789ab", "sql--wr0123456789ab", "no-such"]:
        assert await status({"model": name}) == 404, name
    base = {"model": "base"}
    for fields in ({"lora_path": "law"}, {"lora_path": ["sql", "law"]}, {"lora_path": {"a": 1}}):
        assert await status(base | fields) == 404, fields
    for fields in ({"lora_request": {"lora_name": "sql"}}, {"lora": [{"id": 0}]}, {"lora_id": "x"}):
        assert await status(base | fields) == 403, fields
    for fields in ({}, {"model": ""}, {"model": ["law"]}):
        assert await status(fields) == 400, fields
    for path in ("/tokenize", "/v1/messages", "/v1/embeddings", "/generate", "/extra"):
        assert await status({"model": "law"}, path) == 404, path
    assert await status(base | {"parameters": {"lora_path": "law"}}, "/vertex_generate") == 404
    assert await status(base, "/v1/completions?mod%65l=law") == 403
    assert await status(base, **{"x-llm-d-model-name-rewrite": "law"}) == 404
    assert await status(base, team="c") == 404
    assert not server.requests and not other.requests

    for fields in (base, {"model": "granted"}, {"model": "base:sql"}, base | {"lora_path": "sql"}):
        assert await status(fields) == 200, fields
    assert await status({"model": "base:sql"}, team="c") == 200
    assert await status({"model": "law"}, team="b") == 200


async def test_a_form_is_checked_too_and_must_be_unambiguous(lab, teams):
    server = await listing(lab, base=None, law="base")
    router = await lab.router(server, teams_file=teams(a={"models": ["base"]}))
    own, sound = (b'name="model"', b"base"), (b'name="file"; filename="a; b.wav"', b"RIFF")
    cases = [
        (form(own, (b'name="model"', b"law")), FORM, 404),
        (form(own, (b'name="x"; name="model"', b"law")), FORM, 403),
        (form(own, (b'name = "model"', b"law")), FORM, 403),
        (form(own, (b'name="lora_path"', b"law")), FORM, 403),
        (PROMPT, b"content-type: application/x-www-form-urlencoded\r\n", 403),
        (form(own, sound), FORM, 200),
    ]
    for body, lines, status in cases:
        answer = await router.raw(post(body, lines + b"x-api-key: a-key\r\n", AUDIO))
        assert answer.status == status, body
    assert len(server.requests) == 1


async def test_the_list_holds_where_the_config_reads_no_bodies(lab, teams):
    servers = [await listing(lab, base=None), await listing(lab, big=None)]
    text = config(
        "passthrough-parser", requestHandler={"parsers": [{"pluginRef": "passthrough-parser"}]}
    )
    router = await lab.router(*servers, config=text, teams_file=teams(a={"models": ["base"]}))
    await until(lambda: router.fleet.lists("big") and router.fleet.lists("base"))
    assert not router.runtime.handler.read_apis
    assert (await router.post(PROMPT | {"model": "big"}, headers=key("a"))).status == 404
    assert await statuses(router, *"aaaaaa") == [200] * 6 and not servers[1].requests


async def test_a_team_does_not_fall_through_to_an_engine_that_answers_to_any_name(lab, teams):
    file = teams(a={"models": ["base"]}, b={"models": ["big"]})
    router = await lab.router(await listing(lab, "sglang", big=None), teams_file=file)
    await until(lambda: router.fleet.lists("big"))
    assert await statuses(router, "a") == [404]
    unnamed = [await router.post({"text": "x"}, "/generate", key(team)) for team in "ab"]
    assert [answer.status for answer in unnamed] == [400, 200]


async def test_a_team_s_requests_bring_back_a_model_that_has_no_server_left(lab, teams):
    servers = [await listing(lab, "sglang", big=None), await listing(lab, "sglang", base=None)]
    router = await lab.router(*servers, teams_file=teams(a={"models": ["base"]}))
    await until(lambda: router.fleet.lists("big") and router.fleet.lists("base"))
    demand, now = router.runtime.dispatcher.demand, monotonic()
    demand.tick(now, 0, {})
    router.runtime.set_endpoints([e for e in router.endpoints if "big" in e.models])
    demand.tick(now + 1000, 0, {})
    assert demand.desired()["base", "both"] == 0
    assert await statuses(router, "a") == [503]
    demand.tick(now + 1001, 0, {})
    assert demand.desired()["base", "both"] == 1


async def test_the_admin_port_shows_no_key_and_no_prompt(lab, teams, caplog):
    file = teams(a={"models": ["base"]})
    router = await lab.router(await listing(lab, base=None), teams_file=file)
    for team, model in (("a", "other"), ("a", "base"), ("wrong", "base")):
        body = {"model": model, "prompt": "private words"}
        await router.post(body, "/v1/completions?token=a-key", key(team, **{"x-request-id": team}))
    file.write_text(file.read_text() + "a-key: [a-key")
    await until(lambda: "keeping the current teams" in caplog.text)
    paths = ("/metrics", "/debug/status", "/debug/requests", "/debug/decisions/a")
    pages = [await router.get(path, admin=True) for path in paths]
    assert [page.status for page in pages] == [200] * 4
    shown = b"".join(page.body for page in pages).decode() + caplog.text
    assert "invalid_api_key" in shown and "teams.yaml" in shown
    assert not any(secret in shown for secret in ("a-key", "wrong-key", "private"))


async def test_a_team_over_its_rate_gets_429_and_is_admitted_after_retry_after(lab, start, teams):
    usage = b'{"usage":{"prompt_tokens":1000,"completion_tokens":4999}}'
    server = await lab.scripted(answers(reply(body=usage)))
    file = teams(a={"tokensPerMinute": 60_000}, b={}, slow={"tokensPerMinute": 60})
    router = await start(server, teams_file=file)
    assert await statuses(router, "slow", "b", "b", "a") == [200] * 4
    refused, slow = [await router.post(headers=key(team)) for team in ("a", "slow")]
    assert (refused.status, refused.json["error"]["code"]) == (429, "rate_limit_exceeded")
    assert 5980 < int(slow.headers["retry-after"]) <= 5994
    assert (await router.post(path="/tokenize", headers=key("slow"))).status == 200
    await asyncio.sleep(int(refused.headers["retry-after"]))
    assert await statuses(router, "a") == [200]
    await router.settled()


async def test_a_stream_is_charged_before_it_ends(lab, teams):
    async def script(request, reader, writer):
        writer.write(
            STREAM_HEAD + chunk(TOKEN * 1000) if request.json.get("stream") else reply(400)
        )

    file = teams(a={"tokensPerMinute": 600})
    router = await lab.router(
        await lab.scripted(script), teams_file=file, metrics_staleness_threshold=0.1
    )
    reader, writer = await router.connect()
    writer.write(post(PROMPT | {"stream": True}, b"x-api-key: a-key\r\n"))
    await reader.readline()
    await until_statuses(router, a=429)
    assert router.in_flight == [1]


async def test_a_team_s_open_requests_are_limited_and_a_hang_up_frees_one(lab, start, teams):
    server = await lab.scripted(hang)
    router = await start(server, teams_file=teams(a={"maxOpenRequests": 2}))
    clients = [await router.connect() for _ in range(2)]
    for _, writer in clients:
        writer.write(post(lines=b"x-api-key: a-key\r\n"))
    await until(lambda: server.open_requests == 2)
    refused = await router.post(headers=key("a"))
    assert (refused.status, refused.json["error"]["code"]) == (429, "too_many_open_requests")
    server.script = answers(reply())
    clients[0][1].transport.abort()
    await until(lambda: router.in_flight == [1])
    assert await statuses(router, "a", "a") == [200, 200]


async def test_the_file_is_watched_and_no_state_of_it_opens_the_router(lab, teams, caplog):
    router = await lab.router(await lab.scripted(), teams_file=(file := teams(a={}, b={})))
    twice = "version: 1\nteams: [{name: a, keys: [a-key, c-key]}, {name: b, keys: [c-key]}]"
    for text, problem in {"": "is empty", "teams: [": "not valid YAML", twice: "one team"}.items():
        file.write_text(text)
        await until(lambda problem=problem: problem in caplog.text)
        assert await statuses(router, "a", "c") == [200, 401]
    assert "-key" not in caplog.text
    teams(a={"keys": []}, b={}, c={})
    await until_statuses(router, a=401, b=200, c=200)
    teams()
    await until_statuses(router, b=401, c=401)
    assert (await router.post()).status == 401


async def test_the_file_of_plain_keys_is_watched_and_an_empty_one_lets_nobody_in(lab, tmp_path):
    (file := tmp_path / "keys").write_text("a-key\n")
    router = await lab.router(await lab.scripted(), api_key_file=file)
    requests = started(router)
    await router.post(headers=key("a", **{"x-llm-d-inference-fairness-id": "own"}))
    assert (requests[0].team, requests[0].tenant) == ("", "own")
    file.write_text("b-key\n")
    await until_statuses(router, a=401, b=200)
    file.write_text("")
    await until_statuses(router, b=401)
    assert (await router.post()).status == 401


async def test_beside_a_teams_file_plain_keys_are_the_default_team_s(lab, teams, tmp_path):
    (file := tmp_path / "keys").write_text("plain-key\na-key\n")
    router = await lab.router(await lab.scripted(), api_key_file=file, teams_file=teams(a={}))
    requests = started(router)
    assert await statuses(router, "plain", "a") == [200, 200]
    assert [request.team for request in requests] == ["default", "a"]
    teams(a={}, default={"keys": [], "models": []})
    await until_statuses(router, plain=404, a=200)


async def test_a_token_closes_the_metrics_and_opens_nothing_else(lab):
    router = await lab.router(await lab.scripted(), metrics_token="m-key", debug_token="d-key")
    asked = [("/metrics", {}), ("/metrics", key("d")), ("/metrics", key("m"))]
    asked += [("/debug/endpoints", key("m")), ("/healthz", {})]
    found = [await get(router, path, headers, router.admin_url) for path, headers in asked]
    assert [answer.status for answer in found] == [401, 401, 200, 401, 200]
