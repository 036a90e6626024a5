"""A request goes only where it fits, and is split only if that leaves its result the same."""

import json

import pytest

from tests.harness import answers, reply, until
from tests.proxy.test_disaggregation import ALWAYS, address, prefills, start_sidecar
from tests.storing_engine import lookups, storing
from warmroute.config.loader import preset_text
from warmroute.testing import Router, endpoint, request

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
EVENTS = b"content-type: text/event-stream\r\n"
TOO_LONG = {
    "vllm": reply(400, b'{"error":{"message":"This model\'s maximum context length is 1024"}}'),
    "sglang": reply(400, b'{"message":"The input is longer than the model\'s context length"}'),
    "in a stream": reply(
        200, b'data: {"error":{"message":"exceeds maximum context length","code":400}}\n\n', EVENTS
    ),
}


async def with_limits(lab, start, *limits):
    servers = [await lab.scripted() for _ in limits]
    for server, limit in zip(servers, limits, strict=True):
        data = [{"id": "m", "max_model_len": limit}, {"id": "sql", "parent": "m"}]
        server.pages["/v1/models"] = reply(body=json.dumps({"data": data}).encode())
    router = await start(*servers, config="round-robin")
    await until(lambda: all(each.models for each in router.endpoints))
    return router, servers


SIZES = {
    "short": ({"prompt": "Hi"}, [2, 2]),
    "many short": ({"prompt": ["word " * 500] * 4}, [2, 2]),
    "long prompt": ({"prompt": "word " * 2000}, [0, 4]),
    "long answer": ({"prompt": "Hi", "max_tokens": 2000}, [0, 4]),
    "adapter": ({"model": "sql", "prompt": "word " * 2000}, [0, 4]),
    "ids that just fit": ({"prompt": [1] * 1000, "max_tokens": 24}, [2, 2]),
    "ids that just do not": ({"prompt": [1] * 1000, "max_tokens": 25}, [0, 4]),
    "too long for all": ({"prompt": "word " * 40_000}, [0, 4]),
}


@pytest.mark.parametrize("front", ["router", "picker"])
async def test_a_request_goes_only_to_servers_whose_context_holds_it(lab, front):
    router, servers = await with_limits(lab, getattr(lab, front), 1024, 32768)
    for name, (body, spread) in SIZES.items():
        for _ in range(4):
            assert (await router.post({"model": "m"} | body)).status == 200
        assert [len(server.requests) for server in servers] == spread, name
        for server in servers:
            server.requests.clear()


@pytest.mark.parametrize("error", TOO_LONG.values(), ids=TOO_LONG)
async def test_an_underestimate_is_retried_on_a_longer_context_without_blame(lab, error):
    router, servers = await with_limits(lab, lab.router, 1024, 1024, 2048, 4096, 32768)
    for server in servers[:-1]:
        server.script = answers(error)
    for _ in range(10):
        before = len(servers[0].requests + servers[1].requests)
        assert (await router.post({"model": "m", "prompt": "Hi"})).body == b"{}"
        assert len(servers[0].requests + servers[1].requests) <= before + 1
    assert servers[0].requests
    assert not any(failed for e in router.endpoints for _, failed, _ in e.health.outcomes)
    await router.settled()


@pytest.mark.parametrize(("limits", "error"), [((9, 9), TOO_LONG["vllm"]), ((9, 99), reply(400))])
async def test_no_other_400_is_retried(lab, limits, error):
    router, servers = await with_limits(lab, lab.router, *limits)
    for server in servers:
        server.script = answers(error)
    for _ in range(2):
        assert (await router.post({"model": "m", "prompt": "Hi"})).status == 400
    assert [len(server.requests) for server in servers] == [1, 1]


def test_a_long_prefill_server_does_not_leave_a_request_without_a_decode_server():
    fleet = [endpoint(role, labels={"llm-d.ai/role": role}) for role in ("prefill", "decode")]
    router = Router(preset_text("default"), fleet)
    for each, limit in zip(fleet, (32768, 1024), strict=True):
        router.fleet.set_models(each, {"m": {"max_model_len": limit}})
    assert router.send(request("word " * 2000, "m")).endpoint == "decode"


ONE = {"prompt": "Hi"}
# Each kind's route and body, and whether vLLM and SGLang can split it.
KINDS = {
    "one prompt": (COMPLETIONS, ONE | {"n": 1, "best_of": None, "echo": False}, True, True),
    "token ids": (COMPLETIONS, {"prompt": [1, 2, 3]}, True, True),
    "list of one": (COMPLETIONS, {"prompt": [[1, 2]]}, True, True),
    "prompt list": (COMPLETIONS, {"prompt": ["A", "B"]}, False, True),
    "list of ids": (COMPLETIONS, {"prompt": [[1], [2]]}, False, True),
    "n": (CHAT, {"messages": [], "n": 2}, False, False),
    "best_of": (COMPLETIONS, ONE | {"best_of": 2}, False, False),
    "beam search": (COMPLETIONS, ONE | {"use_beam_search": True}, False, True),
    "echo": (COMPLETIONS, ONE | {"echo": True, "logprobs": 0}, False, False),
    "prompt logprobs": (COMPLETIONS, ONE | {"prompt_logprobs": 0}, False, True),
    "truncation": (COMPLETIONS, ONE | {"truncate_prompt_tokens": -1}, False, True),
    "unknown field": (COMPLETIONS, ONE | {"new_in_some_release": 1}, False, True),
    "hidden states": (COMPLETIONS, ONE | {"return_hidden_states": True}, False, False),
    "function": (RESPONSES, {"input": "Hi", "tools": [{"type": "function"}]}, True, True),
    "engine's tool": (RESPONSES, {"input": "Hi", "tools": [{"type": "mcp"}]}, False, False),
    "continued": (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}, False, False),
    "background": (RESPONSES, {"input": "Hi", "background": True}, False, False),
    "messages": ("/v1/messages", {"messages": [], "tools": [{"name": "f"}]}, True, False),
    "batch of chats": (CHAT + "/batch", {"messages": [[]]}, False, False),
    "vllm's own": ("/inference/v1/generate", {"sampling_params": {"n": 1}}, True, False),
    "vllm's own n": ("/inference/v1/generate", {"sampling_params": {"n": 2}}, False, False),
    "sglang's own": ("/generate", {"text": "Hi", "return_logprob": True}, False, True),
    "sglang's own n": ("/generate", {"sampling_params": [{"n": 2}]}, False, False),
    "sglang's logprobs": ("/generate", {"return_logprob": 1, "logprob_start_len": 0}, False, False),
}


async def with_roles(start, servers, **options):
    router = await start(*servers.values(), config=ALWAYS, **options)
    for each, role in zip(router.endpoints, servers, strict=True):
        router.fleet.set_labels(each, {"llm-d.ai/role": role})
    return router


@pytest.mark.parametrize("connector", ["nixlv2", "sglang"])
@pytest.mark.parametrize("front", ["serve", "epp", "sidecar"])
async def test_only_what_gives_the_same_result_is_split(lab, front, connector):
    prefill, decode = await lab.scripted(prefills), await lab.scripted()
    servers, is_sglang = {"prefill": prefill, "decode": decode}, connector == "sglang"
    listing = b'{"data":[{"id":"m","owned_by":"%b"}]}' % (b"sglang" if is_sglang else b"vllm")
    prefill.pages["/v1/models"] = decode.pages["/v1/models"] = reply(body=listing)
    if front == "epp":
        router = await with_roles(lab.picker, servers)
    else:
        router = await with_roles(lab.router, servers, connector=connector)
    await until(lambda: all(each.models for each in router.endpoints))
    if front == "sidecar":  # Told to split everything, as by another router.
        router.url = (await start_sidecar(lab, decode, [prefill], connector=connector)).url
    for name, (path, body, *splits) in KINDS.items():
        answer = await router.post(body, path, {"x-prefiller-host-port": address(prefill)})
        if is_sglang and not splits[1]:
            assert (answer.status, answer.json["error"]["code"]) == (400, "cannot_split"), name
            assert not decode.requests
            continue
        got = decode.requests.pop()
        if front == "epp":
            assert ("x-prefiller-host-port" in got.headers) == splits[is_sglang], name
        else:
            sent = {field: value for field, value in got.json.items() if field != "request_id"}
            assert (sent != body) == splits[is_sglang], name
    assert front == "epp" or len(prefill.requests) <= sum(k[2 + is_sglang] for k in KINDS.values())


async def test_what_sglang_cannot_split_goes_to_a_server_that_runs_both_stages(lab):
    servers = {role: await lab.scripted() for role in ("prefill", "decode", "both")}
    router = await with_roles(lab.router, servers, connector="sglang")
    for _ in range(3):
        assert (await router.post(ONE | {"n": 2})).status == 200
    assert [len(server.requests) for server in servers.values()] == [0, 0, 3]


async def test_a_split_response_is_stored_and_continued_on_its_decode_server_alone(lab):
    prefill = await lab.scripted(prefills)
    (decode,) = await storing(lab)
    prefill.pages["/v1/models"] = decode.pages["/v1/models"]
    router = await with_roles(lab.router, {"prefill": prefill, "decode": decode})
    ask = {"model": "m", "input": "Hi"}
    name = (await router.post(ask, RESPONSES)).json["id"]
    assert (await router.post(ask | {"previous_response_id": name}, RESPONSES)).status == 200
    assert not lookups([prefill, decode])
    assert [each.json["store"] for each in prefill.requests] == [False]
    assert ["store" in each.json for each in decode.requests] == [False, False]
