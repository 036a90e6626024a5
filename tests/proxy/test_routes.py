"""Paths that have no record: those opened by a flag, and those that are mistyped."""

import pytest

from tests.harness import post, reply, until


async def test_an_allowed_route_is_routed_by_its_model(lab):
    servers = {"a": await lab.scripted(), "b": await lab.scripted()}
    for model, server in servers.items():
        server.pages["/v1/models"] = reply(body=b'{"data":[{"id":"%b"}]}' % model.encode())
    router = await lab.router(*servers.values(), config="round-robin", allow_route=("/v1/judge",))
    await until(lambda: all(endpoint.models for endpoint in router.endpoints))
    for model in "aaabbb":
        assert (await router.post({"model": model, "query": "Hi"}, "/v1/judge")).status == 200
    for model, server in servers.items():
        assert [request.json["model"] for request in server.requests] == [model] * 3


@pytest.mark.parametrize("body", [b"--form\r\n\xff\x00", b"[1]", b""])
async def test_an_allowed_route_takes_a_body_that_is_no_json_object(lab, body):
    server = await lab.scripted()
    router = await lab.router(server, allow_route=("/upload",))
    assert (await router.raw(post(body, path=b"/upload"))).status == 200
    assert (await router.raw(post(body))).status == 400
    assert [request.body for request in server.requests] == [body]


HINTS = {
    "/chat/completions": "Did you mean /v1/chat/completions? An OpenAI client's base URL must end",
    "/models": "Did you mean /v1/models?",
    "/v1/v1/messages": "Did you mean /v1/messages? This client adds /v1",
    "/v1/v1/sleep": "--allow-route",
}


@pytest.mark.parametrize(("path", "hint"), HINTS.items(), ids=HINTS)
async def test_a_missing_or_doubled_v1_gets_a_404_that_says_so(lab, path, hint):
    server = await lab.scripted()
    response = await (await lab.router(server)).post(path=path)
    assert (response.status, response.json["error"]["code"]) == (404, "unknown_route")
    assert hint in response.json["error"]["message"] and not server.requests
