"""A stored response lives in one server's memory, and is found there again."""

import json
from itertools import count

import msgspec
import pytest

from tests.core.test_sharing import Replica, exchange
from tests.harness import reply, until
from warmroute.core import stored
from warmroute.core.objectives import Objectives, Split
from warmroute.core.stored import Owner, Stored

ROUTE = "/v1/responses"
ASK = {"model": "m", "input": "Hi"}
_numbers = count()


@pytest.fixture(params=["proxy", "envoy"])
def start(request, lab):
    return lab.router if request.param == "proxy" else lab.picker


async def storing(lab, how_many=4):
    return [await _storing(lab) for _ in range(how_many)]


async def _storing(lab):
    """As vLLM with its store switched on."""

    async def script(request, reader, writer):
        path = request.start.split()[1]
        if path.endswith("/cancel"):
            writer.write(server.pages.get(path.removesuffix("/cancel"), reply(404)))
            return
        previous = request.json.get("previous_response_id")
        if previous and f"{ROUTE}/{previous}" not in server.pages:
            writer.write(reply(404))
            return
        made = {"id": f"resp_{next(_numbers)}", "output": [{"id": "msg_1", "text": "Hello"}]}
        answer = server.pages[f"{ROUTE}/{made['id']}"] = reply(body=json.dumps(made).encode())
        if request.json.get("stream"):
            event = (
                b"event: response.created\ndata: %b\n\n" % json.dumps({"response": made}).encode()
            )
            answer = reply(body=event, lines=b"content-type: text/event-stream\r\n")
        writer.write(answer)

    server = await lab.scripted(script)
    server.pages["/v1/models"] = reply(body=b'{"data":[{"id":"m"}]}')
    return server


def lookups(servers):
    return [check for server in servers for check in server.checks if ROUTE in check.start]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_is_continued_retrieved_and_cancelled_with_no_search(lab, start, stream):
    servers = await storing(lab)
    router = await start(*servers, config="round-robin")
    made = (await router.post(ASK | {"stream": stream}, ROUTE)).body
    name = made.partition(b'"id": "')[2].partition(b'"')[0].decode()
    for _ in range(3):
        name = (await router.post(ASK | {"previous_response_id": name}, ROUTE)).json["id"]
    assert (await router.get(f"{ROUTE}/{name}")).json["id"] == name
    assert (await router.post(None, f"{ROUTE}/{name}/cancel")).json["id"] == name
    assert sorted(len(server.requests) for server in servers) == [0, 0, 0, 5]
    assert len(lookups(servers)) == 1
    await router.settled()


async def test_an_unknown_id_is_looked_for_on_every_server_with_the_client_s_key(lab, start):
    servers = await storing(lab, 12)
    servers[-1].pages[f"{ROUTE}/resp_old"] = reply()
    router = await start(*servers, config="round-robin")
    ask, key = ASK | {"previous_response_id": "resp_old"}, {"authorization": "Bearer k"}
    assert (await router.post(ask, ROUTE, key)).status == 200
    assert {check.headers["authorization"] for check in lookups(servers)} == {"Bearer k"}
    assert (await router.post(ask, ROUTE)).status == 200
    assert len(servers[-1].requests) == 2 and len(lookups(servers[-1:])) == 1


async def test_an_id_that_nobody_has_gives_404_and_blames_nobody(lab, start):
    servers = await storing(lab, 2)
    router = await start(*servers)
    for _ in range(10):
        assert (await router.post(ASK | {"previous_response_id": "resp_x"}, ROUTE)).status == 404
        assert (await router.get(f"{ROUTE}/resp_x")).status == 404
    assert not any(failed for e in router.endpoints for _, failed in e.health.outcomes)
    await router.settled()


async def test_a_response_on_a_server_that_is_down_is_unavailable_and_not_missing(lab):
    servers = await storing(lab, 2)
    router = await lab.router(*servers)
    name = (await router.post(ASK, ROUTE)).json["id"]
    next(server for server in servers if server.requests).stop()
    await until(lambda: len(router.fleet.healthy) == 1)
    answer = await router.get(f"{ROUTE}/{name}")
    assert (answer.status, answer.json["error"]["code"]) == (503, "stored_unavailable")


def test_the_least_recently_used_owner_is_forgotten_at_the_bound(monkeypatch):
    monkeypatch.setattr(stored, "MAX_STORED", 2)
    table = Stored()
    for path in "abc":
        table.add(Owner(path, "server"))
        table.owner("a")
    assert [bool(table.owner(path)) for path in "abc"] == [True, False, True]


def test_peers_learn_owners_from_a_trailing_field_that_older_releases_skip():
    one, two = Replica("1"), Replica("2")
    exchange(one, two)
    one.dispatcher.stored.add(owner := Owner(f"{ROUTE}/resp_1", "default/a"))
    assert one.sharing.has_news
    two.sharing.receive(message := one.sharing.take(), two.now)
    assert two.dispatcher.stored.owner(owner.path) == owner and not two.sharing.has_news
    first = msgspec.defstruct("First", ["version", "sender", "number", "events"], array_like=True)
    older = msgspec.msgpack.decode(message, type=first)
    assert (older.version, older.events) == (1, [])


async def test_a_weighted_rewrite_keeps_to_the_version_whose_server_has_the_response(lab):
    servers = await storing(lab, 2)
    for server, version in zip(servers, (b"v1", b"v2"), strict=True):
        server.pages["/v1/models"] = reply(body=b'{"data":[{"id":"%b"}]}' % version)
    router = await lab.router(*servers)
    await until(lambda: all(endpoint.models for endpoint in router.endpoints))
    router.runtime.dispatcher.objectives = Objectives(rewrites={"m": Split(["v1", "v2"], [1, 1])})
    name = (await router.post(ASK, ROUTE)).json["id"]
    for turn in range(12):
        ask = ASK | {"input": f"Turn {turn}", "previous_response_id": name}
        assert (await router.post(ask, ROUTE)).status == 200
