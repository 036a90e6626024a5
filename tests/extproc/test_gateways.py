"""What gateways add to a plain Envoy: their own replies, path prefixes, and only picking."""

import asyncio
import json

import grpc
import pytest
import yaml
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub

from tests import processes
from tests.extproc.test_protocol import addresses, destination, headers
from tests.harness import PROMPT, config, until
from warmroute.core.fleet.health import Health
from warmroute.extproc import paths

FILTERS = "type.googleapis.com/envoy.extensions.filters.http"
ERRORS = "llm_d_epp_request_error_total"


async def behind_envoy(lab, picker, edit):
    """`edit` changes the settings of Envoy's HTTP connection manager."""

    def edited(text):
        given = yaml.safe_load(text)
        (chain,) = given["static_resources"]["listeners"][0]["filter_chains"]
        edit(chain["filters"][0]["typed_config"])
        return yaml.safe_dump(given)

    envoy = processes.envoy(picker.port, edit=edited)
    picker.url = (await asyncio.to_thread(lab.stack.enter_context, envoy)).url


async def call(lab, picker):
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{picker.proxy.port}")
    return ExternalProcessorStub(await lab.stack.enter_async_context(channel)).Process(timeout=10)


async def ask_as_nginx(lab, picker, body):
    """As its endpoint_picker.go: no pseudo-headers, text values, one body, then a half-close."""
    stream = await call(lab, picker)
    listed = [{"key": "Content-Type", "value": "application/json"}]
    head = {"headers": {"headers": listed}, "end_of_stream": body is None}
    await stream.write(ProcessingRequest(request_headers=head))
    if body is not None:
        whole = {"body": json.dumps(body).encode(), "end_of_stream": True}
        await stream.write(ProcessingRequest(request_body=whole))
    await stream.done_writing()
    return stream


async def picked(stream):
    """NGINX reads to the call's end before it sends the request on."""
    answers = [answer async for answer in stream]
    assert await stream.code() is grpc.StatusCode.OK
    return destination(answers[0])


async def test_a_reply_of_an_earlier_filter_is_left_alone(lab):
    picker = await lab.picker(server := await lab.scripted(), envoy=False)
    lua = """function envoy_on_request(request)
      local status = request:headers():get("x-refuse")
      if status then request:respond({[":status"] = status}, "from the gateway") end
    end"""
    refusing = {"@type": f"{FILTERS}.lua.v3.Lua", "default_source_code": {"inline_string": lua}}
    await behind_envoy(
        lab,
        picker,
        lambda it: it["http_filters"].insert(0, {"name": "a", "typed_config": refusing}),
    )
    for status in (403, 429):
        answer = await picker.post(headers={"x-refuse": str(status)})
        assert (answer.status, answer.body) == (status, b"from the gateway")
    assert (await picker.post()).status == 200
    assert len(server.requests) == 1


async def test_a_route_works_under_a_prefix_that_the_gateway_strips(lab):
    picker = await lab.picker(server := await lab.scripted(), envoy=False)

    def strip(manager):
        (route,) = manager["route_config"]["virtual_hosts"][0]["routes"]
        route["match"], route["route"]["prefix_rewrite"] = {"prefix": "/team/llama/"}, "/"

    await behind_envoy(lab, picker, strip)
    assert (await picker.post(path="/team/llama/v1/completions/?a=1")).status == 200
    assert [request.start for request in server.requests] == ["POST /v1/completions?a=1 HTTP/1.1"]
    assert await picker.metric("llm_d_epp_request_total", model_name=PROMPT["model"]) == 1
    assert (await picker.get("/team/llama/v1/models")).json["object"] == "list"
    assert (await picker.post(path="/team/llama/sleep")).status == 404
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "path",
    [
        "/team/llama/v1/load_lora_adapter",
        "/team/llama/xv1/completions",
        "/team/../v1/completions",
        "/team/./v1/completions",
        "/team/%2e%2e/v1/completions",
        "/team//v1/completions",
        "/team/sleep?/v1/completions",
        "/team/sleep#/v1/completions",
        "/team/sleep%3F/v1/completions",
        "/team/sleep;/v1/completions",
        "/team/v1/completions/../../sleep",
        "/a" * 9 + "/v1/completions",
    ],
)
async def test_no_prefix_opens_a_closed_route(lab, path):
    stream = await call(lab, await lab.picker(await lab.scripted(), envoy=False))
    await stream.write(headers("request_headers", {":method": "POST", ":path": path}))
    assert (await stream.read()).immediate_response.status.code == 404


def test_the_longest_known_route_wins_and_a_closed_one_is_not_shortened():
    is_open = {b"/v1/rerank", b"/rerank", b"/generate"}.__contains__
    assert paths.split_prefix(b"/a/v1/rerank", is_open) == (b"/a", b"/v1/rerank")
    assert paths.split_prefix(b"/a/inference/v1/generate", is_open)[0] == b""


@pytest.mark.parametrize(
    ("given", "body", "route"),
    [
        ({}, {"messages": []}, b"/v1/chat/completions"),
        ({b"anthropic-version": b"1"}, {"messages": []}, b"/v1/messages"),
        ({}, {"prompt": "a"}, b"/v1/completions"),
        ({}, {"input": [{"role": "user"}]}, b"/v1/responses"),
        ({}, {"input": ["a", "b"]}, b"/v1/embeddings"),
        ({}, {"input": "a", "encoding_format": "float"}, b"/v1/embeddings"),
        ({b"x-original-path": b"/team/tokenize"}, {"prompt": "a"}, b"/tokenize"),
        ({b"x-forwarded-path": b"/sleep"}, {"prompt": "a"}, b"/v1/completions"),
        ({}, ["no object"], b""),
    ],
)
def test_without_a_path_the_body_tells_the_route(given, body, route):
    assert paths.guess(given, json.dumps(body).encode(), b"/tokenize".__eq__) == route


async def test_nginx_gets_a_destination_for_each_request_and_prefixes_stay_together(lab):
    servers = [await lab.scripted() for _ in range(3)]
    text = config("prefix-cache-scorer", "max-score-picker")
    picker = await lab.picker(*servers, envoy=False, config=text)
    chat = {"model": "m", "messages": [{"role": "user", "content": "long " * 500}]}
    assert len({await picked(await ask_as_nginx(lab, picker, chat)) for _ in range(6)}) == 1
    for body in (None, {"model": "m", "other": 1}):
        assert await picked(await ask_as_nginx(lab, picker, body)) in addresses(servers)


async def test_an_unreported_request_counts_as_load_for_a_while_and_blames_nobody(lab, monkeypatch):
    monkeypatch.setattr(Health, "was_overdue", lambda *_: True)
    picker = await lab.picker(await lab.scripted(), envoy=False)
    await picked(await ask_as_nginx(lab, picker, PROMPT | {"max_tokens": 20}))
    assert picker.in_flight == [1]
    await picker.settled()
    assert not picker.endpoints[0].health.outcomes
    assert not await picker.metric(ERRORS)
    assert not await picker.metric("llm_d_epp_request_duration_seconds_count")


async def test_a_half_closed_request_keeps_its_place_in_the_queue_until_a_reset(lab):
    text = config(
        ("concurrency-detector", {"maxConcurrency": 1}),
        featureGates=["flowControl"],
        flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}},
    )
    picker = await lab.picker(server := await lab.scripted(), envoy=False, config=text)
    flow_control = picker.runtime.dispatcher.admission.flow_control
    await picked(await ask_as_nginx(lab, picker, PROMPT | {"max_tokens": 40}))
    leaving, staying = [await ask_as_nginx(lab, picker, PROMPT) for _ in range(2)]
    await until(lambda: len(flow_control.waiting) == 2)
    leaving.cancel()
    assert [await picked(staying)] == addresses([server])
    assert await picker.metric(ERRORS) == 1
