"""A stored response or video lives in one server's memory. Its id says where, and whose it is."""

import json
from hashlib import sha256

import pytest
import yaml

from tests import adapter_files
from tests.harness import Message, reply, until
from tests.storing_engine import RESPONSES, VIDEOS, lookups, storing
from warmroute.core.admission.objectives import Objectives, Split
from warmroute.extproc import messages
from warmroute.observe.requests.request_log import RequestLog
from warmroute.wire import stored_ids

ASK = {"model": "m", "input": "Hi"}
SHARING = {"shareCache": True}
TWO_PICKS = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins: [{type: max-score-picker, parameters: {maxNumOfEndpoints: 2}}]
schedulingProfiles: [{name: default, plugins: [{pluginRef: max-score-picker}]}]
"""


@pytest.fixture(params=["proxy", "envoy"])
def start(request, lab):
    return lab.router if request.param == "proxy" else lab.picker


@pytest.fixture
def teams(tmp_path):
    """Writes the file. A team's one key is its name, unless it is given keys."""

    def write(**teams):
        listed = [{"name": name, "keys": [name], **more} for name, more in teams.items()]
        path = tmp_path / f"teams-{len(list(tmp_path.iterdir()))}.yaml"
        path.write_text(yaml.safe_dump({"version": 1, "teams": listed}))
        return path

    return write


def key(text):
    return {"authorization": f"Bearer {text}"}


async def call(router, path, headers=None, method="GET"):
    async with router.session.request(method, router.url + path, headers=headers) as response:
        return Message(f"- {response.status}", response.headers, await response.read())


def last_event(answer):
    return json.loads(answer.body.rpartition(b"data: ")[2])["response"]


@pytest.mark.parametrize("stream", [False, True])
async def test_any_router_continues_retrieves_and_cancels_with_no_search(lab, start, stream):
    servers = await storing(lab, 4)
    made = await (await lab.router(*servers)).post(ASK | {"stream": stream}, RESPONSES)
    name = (last_event(made) if stream else made.json)["id"]
    router = await start(*servers, config="round-robin")
    for _ in range(3):
        name = (await router.post(ASK | {"previous_response_id": name}, RESPONSES)).json["id"]
    assert (await router.get(f"{RESPONSES}/{name}")).json["id"] == name
    assert (await router.post(None, f"{RESPONSES}/{name}/cancel")).json["id"] == name
    assert sorted(len(server.requests) for server in servers) == [0, 0, 0, 5]
    assert len(lookups(servers)) == 1
    await router.settled()


async def test_an_id_from_elsewhere_is_looked_for_with_the_client_s_key(lab, start):
    servers = await storing(lab, 12)
    servers[-1].pages[f"{RESPONSES}/resp_old"] = reply()
    router = await start(*servers, config="round-robin")
    ask = ASK | {"previous_response_id": "resp_old"}
    assert (await router.post(ask, RESPONSES, key("k"))).status == 200
    assert {check.headers["authorization"] for check in lookups(servers)} == {"Bearer k"}
    assert len(servers[-1].requests) == 1


async def test_without_teams_a_client_may_choose_the_id(lab):
    router = await lab.router(*await storing(lab, 3), config="round-robin")
    assert (await router.post(ASK | {"request_id": "resp_1"}, RESPONSES)).json["id"] == "resp_1"
    assert (await router.get(f"{RESPONSES}/resp_1")).json["id"] == "resp_1"


async def test_a_response_that_is_not_stored_is_sent_as_it_came(lab):
    servers = await storing(lab)
    await (await lab.router(*servers)).post(ask := ASK | {"store": False}, RESPONSES)
    assert servers[0].requests[0].body == json.dumps(ask).encode()


async def test_an_id_that_nobody_has_gives_404_and_blames_nobody(lab, start):
    router = await start(*await storing(lab, 2))
    for _ in range(10):
        assert (
            await router.post(ASK | {"previous_response_id": "resp_x"}, RESPONSES)
        ).status == 404
        assert (await router.get(f"{RESPONSES}/resp_x")).status == 404
    assert not any(failed for e in router.endpoints for _, failed, _ in e.health.outcomes)
    await router.settled()


async def test_a_response_on_a_server_that_is_down_is_unavailable_and_not_missing(lab):
    servers = await storing(lab, 2)
    router = await lab.router(*servers)
    name = (await router.post(ASK, RESPONSES)).json["id"]
    next(server for server in servers if server.requests).stop()
    await until(lambda: len(router.fleet.healthy) == 1)
    answer = await router.get(f"{RESPONSES}/{name}")
    assert (answer.status, answer.json["error"]["code"]) == (503, "stored_unavailable")


async def test_after_a_retry_the_id_names_the_server_that_answered(lab):
    servers = await storing(lab, 2)
    servers[0].replies_to_lose = servers[1].replies_to_lose = [1]
    router = await lab.router(*servers)
    name = (await router.post(ASK, RESPONSES)).json["id"]
    assert (await router.get(f"{RESPONSES}/{name}")).json["id"] == name


@pytest.fixture
def destinations(monkeypatch):
    """What the picker offers each time. The gateway then takes the last, as if it fell back."""
    offered, routed = [], messages.routed

    def to_the_last(addresses, *more):
        offered.append(addresses.split(","))
        return routed(offered[-1][-1], *more)

    monkeypatch.setattr(messages, "routed", to_the_last)
    return offered


async def test_a_response_is_found_after_a_gateway_has_fallen_back(lab, destinations):
    router = await lab.picker(*await storing(lab, 2), config=TWO_PICKS)
    name = (await router.post(ASK, RESPONSES)).json["id"]
    assert (await router.get(f"{RESPONSES}/{name}")).status == 200
    assert [len(each) for each in destinations] == [2, 1]


async def test_a_gateway_gets_no_fallbacks_for_a_background_response(lab, destinations):
    router = await lab.picker(*await storing(lab, 2), config=TWO_PICKS)
    await router.post(ASK | {"background": True}, RESPONSES)
    assert [len(each) for each in destinations] == [1]


async def test_a_weighted_rewrite_keeps_to_the_version_whose_server_has_the_response(lab):
    router = await lab.router(*await storing(lab, model="v1"), *await storing(lab, model="v2"))
    await until(lambda: all(endpoint.models for endpoint in router.endpoints))
    router.runtime.dispatcher.objectives = Objectives(rewrites={"m": Split(["v1", "v2"], [1, 1])})
    name = (await router.post(ASK, RESPONSES)).json["id"]
    for turn in range(12):
        ask = ASK | {"input": f"Turn {turn}", "previous_response_id": name}
        assert (await router.post(ask, RESPONSES)).status == 200


async def test_what_is_retrieved_shows_the_model_that_the_client_named(lab, start):
    servers = await storing(lab, model="v1")
    first, router = await lab.router(*servers), await start(*servers)
    first.runtime.dispatcher.objectives = Objectives(rewrites={"m": Split(["v1"], [1])})
    response, video = [(await first.post(ASK, path)).json["id"] for path in (RESPONSES, VIDEOS)]
    assert [each.json["model"] for each in servers[0].requests] == ["v1", "v1"]
    shown = [
        (await router.get(f"{RESPONSES}/{response}")).json,
        last_event(await router.get(f"{RESPONSES}/{response}?stream=true")),
        (await router.post(None, f"{RESPONSES}/{response}/cancel")).json,
        (await router.get(f"{VIDEOS}/{video}")).json,
    ]
    assert [each["model"] for each in shown] == ["m"] * 4


async def test_a_retrieved_response_shows_a_catalog_adapter_s_own_name(lab, tmp_path):
    adapter_files.write(tmp_path / "sql")
    (server,) = await storing(lab)
    router = await lab.router(server, adapters_dir=tmp_path)
    made = (await router.post(ASK | {"model": "sql"}, RESPONSES)).json
    assert server.requests[-1].json["model"].startswith("sql--")
    assert (await router.get(f"{RESPONSES}/{made['id']}")).json["model"] == made["model"] == "sql"


async def test_a_video_is_followed_fetched_and_deleted_with_no_search(lab, start):
    servers = await storing(lab, 3)
    router = await start(*servers, config="round-robin")
    path = f"{VIDEOS}/" + (name := (await router.post(ASK, VIDEOS)).json["id"])
    assert (await router.get(path)).json["id"] == name
    content = (await router.get(f"{path}/content")).json["id"]
    assert any(f"{VIDEOS}/{content}" in server.pages for server in servers)
    assert len(lookups(servers)) == 2
    assert (await call(router, path, method="DELETE")).json["id"] == name
    assert (await router.get(path)).status == 404


# Teams


async def reach(router, name, headers):
    follow = ASK | {"previous_response_id": name}
    return [
        (await call(router, f"{RESPONSES}/{name}", headers)).status,
        (await router.post({}, f"{RESPONSES}/{name}/cancel", headers)).status,
        (await router.post(follow, RESPONSES, headers)).status,
        (await router.post(follow, f"{RESPONSES}/render", headers)).status,
    ]


async def test_a_response_stays_its_team_s_across_a_restart_and_new_keys(lab, start, teams):
    servers = await storing(lab, 2)
    before = await lab.router(*servers, teams_file=teams(a={}, b={}))
    name = (await before.post(ASK, RESPONSES, key("a"))).json["id"]
    router = await start(*servers, teams_file=teams(a={"keys": ["new"]}, b={}))
    for store in (False, True):
        answer = await router.post(ASK | {"request_id": name, "store": store}, RESPONSES, key("b"))
        assert (answer.status, answer.json["error"]["code"]) == (400, "request_id_not_allowed")
    assert await reach(router, name, key("b")) == [404] * 4
    assert sum(len(server.requests) for server in servers) == 1 and not lookups(servers)
    assert await reach(router, name, key("new")) == [200] * 4


@pytest.mark.parametrize("name", ["resp_old", "../x", ["resp_old"]])
async def test_a_team_cannot_reach_what_was_stored_for_no_team(lab, teams, name):
    servers = await storing(lab)
    servers[0].pages[f"{RESPONSES}/resp_old"] = reply()
    router = await lab.router(*servers, teams_file=teams(a={}))
    answer = await router.post(ASK | {"previous_response_id": name}, RESPONSES, key("a"))
    assert answer.status == 404 and not servers[0].requests


async def test_a_video_stays_its_team_s_across_a_restart_and_an_added_key(lab, start, teams):
    (server,) = await storing(lab)
    before = await lab.router(server, teams_file=teams(a={}, b={}), backend_key="k")
    name = (await before.post(ASK, VIDEOS, key("a"))).json["id"]
    kept = next(path for path in server.pages if path.startswith(VIDEOS)).removesuffix("/content")
    router = await start(server, teams_file=teams(a={"keys": ["new", "a"]}, b={}), backend_key="k")
    for path in (f"{VIDEOS}/{name}", f"{VIDEOS}/{name}/content", kept):
        assert (await call(router, path, key("b"))).status == 404
    assert (await call(router, f"{VIDEOS}/{name}", key("b"), "DELETE")).status == 404
    assert (await call(router, f"{VIDEOS}/{name}", key("new"))).json["id"] == name


async def test_a_chain_is_one_session_on_any_router_and_only_its_team_s(
    lab, start, teams, monkeypatch
):
    async def turn(router, team, **fields):
        return (await router.post(ASK | fields, RESPONSES, key(team))).json["id"]

    sessions = []
    monkeypatch.setattr(
        RequestLog, "started", lambda _, life: sessions.append(life.request.session)
    )
    servers, options = await storing(lab, 2), {"teams_file": teams(a=SHARING, b=SHARING)}
    first, second = await lab.router(*servers, **options), await start(*servers, **options)
    name = await turn(first, "a")
    for router in (second, first, second):
        name = await turn(router, "a", previous_response_id=name)
    await turn(second, "a")
    await turn(second, "b", program_id=sessions[0])
    await turn(second, "a", previous_response_id=name, program_id="mine")
    *chain, same_prompt, other_team, named = sessions
    assert chain == [chain[0]] * 4 and chain[0].startswith("a:chain-")
    assert same_prompt.startswith("a:chain-") and chain[0] not in (same_prompt, other_team)
    assert named == "a:mine"


async def test_a_chain_keeps_its_version_where_one_server_has_both(lab):
    async def version(**fields):
        made = (await router.post(ASK | fields, RESPONSES)).json
        return server.requests[-1].json["model"], made["id"]

    def weigh(*weights):
        rewrites = {"m": Split(["v1", "v2"], weights)}
        router.runtime.dispatcher.objectives = Objectives(rewrites=rewrites)

    (server,) = await storing(lab)
    server.pages["/v1/models"] = reply(body=b'{"data":[{"id":"v1"},{"id":"v2"}]}')
    router = await lab.router(server)
    await until(lambda: router.endpoints[0].models)
    weigh(1, 1)
    chains = [await version(input=f"Task {n}") for n in range(12)]
    versions = [each for each, _ in chains]
    assert set(versions) == {"v1", "v2"}
    # A client that resends its history is still known by its opening.
    later = [{"role": "assistant", "content": "ok"}, {"role": "user", "content": "more"}]
    for n, expected in enumerate(versions):
        resent = [{"role": "user", "content": f"Task {n}"}, *later]
        assert (await version(input=resent))[0] == expected
    for weights in ((1, 1), (1, 9)):
        weigh(*weights)
        chains = [await version(previous_response_id=name) for _, name in chains]
        assert [each for each, _ in chains] == versions
    weigh(0, 1)
    assert {(await version(previous_response_id=name))[0] for _, name in chains} == {"v2"}


async def test_a_client_that_resends_its_history_is_one_session_too(lab, monkeypatch):
    requests = []
    monkeypatch.setattr(RequestLog, "started", lambda _, life: requests.append(life.request))
    router, history = await lab.router(*await storing(lab)), []
    for turn in range(3):
        history.append({"role": "user", "content": f"Part {turn}. " * 6000})
        assert (await router.post(ASK | {"input": history}, RESPONSES)).status == 200
        history.append({"role": "assistant", "content": "ok"})
    (name,) = {request.session for request in requests}
    assert name.startswith("chain-")


@pytest.mark.parametrize(("backend_key", "status"), [("k", 404), ("", 403)])
async def test_the_engine_s_id_of_a_video_is_of_no_use_to_another_team(
    lab, teams, backend_key, status
):
    (server,) = await storing(lab)
    await (await lab.router(server)).post(ASK, VIDEOS)
    engine_id = next(path for path in server.pages if path.startswith(VIDEOS)).split("/")[3]
    router = await lab.router(server, teams_file=teams(a={}, b={}), backend_key=backend_key)
    wrapped = stored_ids.for_video(stored_ids.StoredId(engine_id), sha256(b"b").digest())
    assert (await call(router, f"{VIDEOS}/{wrapped}", key("b"))).status == status
    assert (await router.post(ASK, VIDEOS, key("a"))).status == (200 if backend_key else 403)
