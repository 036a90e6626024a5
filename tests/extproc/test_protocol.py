"""The picker protocol message by message, for what a plain Envoy does not send."""

import asyncio
import json

import grpc
import pytest
import trustme
import yaml
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests import processes
from tests.harness import PROMPT, STREAM_HEAD, TOKEN, chunk, config, post, until
from warmroute.extproc.server import SERVICE

DESTINATION = "x-gateway-destination-endpoint"
BODY = json.dumps(PROMPT).encode()


def headers(side, given, end=False, metadata=None):
    listed = [{"key": key, "raw_value": value.encode()} for key, value in given.items()]
    message = ProcessingRequest(**{side: {"headers": {"headers": listed}, "end_of_stream": end}})
    for namespace, fields in (metadata or {}).items():
        message.metadata_context.filter_metadata[namespace].update(fields)
    return message


def added(mutation):
    return {each.header.key: each.header.raw_value.decode() for each in mutation.set_headers}


async def begin(lab, picker, body=BODY, subset=None, trailers=False):
    """Gives the stream and the first answer."""
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{picker.proxy.port}")
    stream = ExternalProcessorStub(await lab.stack.enter_async_context(channel)).Process(timeout=10)
    hint = {} if subset is None else {"envoy.lb.subset_hint": {DESTINATION + "-subset": subset}}
    head = {":method": "POST", ":path": "/v1/completions", "x-prefiller-host-port": "a:1"}
    await stream.write(headers("request_headers", head, metadata=hint))
    for start in range(0, len(body), 1 << 20):
        await stream.write(
            ProcessingRequest(request_body={"body": body[start : start + (1 << 20)]})
        )
    end = {"request_trailers": {}} if trailers else {"request_body": {"end_of_stream": True}}
    await stream.write(ProcessingRequest(**end))
    return stream, await stream.read()


def destination(answer):
    return added(answer.request_headers.response.header_mutation)[DESTINATION]


def addresses(servers):
    return [server.url.removeprefix("http://") for server in servers]


async def test_a_large_body_returns_in_small_pieces_and_only_the_last_ends(lab):
    picker = await lab.picker(server := await lab.scripted(), envoy=False)
    body = json.dumps({"prompt": "x" * 6_000_000}).encode()
    stream, answer = await begin(lab, picker, body)
    assert [destination(answer)] == addresses([server])
    assert answer.dynamic_metadata["envoy.lb"][DESTINATION] == destination(answer)
    assert answer.request_headers.response.header_mutation.remove_headers == [
        "x-prefiller-host-port"
    ]
    pieces = []
    while not (pieces and pieces[-1].end_of_stream):
        pieces.append((await stream.read()).request_body.response.body_mutation.streamed_response)
    assert b"".join(piece.body for piece in pieces) == body
    assert max(len(piece.body) for piece in pieces) == 62_000
    await stream.done_writing()
    await picker.settled()


async def test_trailers_end_the_request_and_the_reply(lab):
    picker = await lab.picker(await lab.scripted(), envoy=False)
    stream, _ = await begin(lab, picker, trailers=True)
    await stream.write(headers("response_headers", {":status": "200"}))
    await stream.write(
        ProcessingRequest(response_body={"body": b'{"usage":{"completion_tokens":3}}'})
    )
    await stream.write(ProcessingRequest(response_trailers={}))
    answers = [await stream.read() for _ in range(5)]
    kinds = "request_body request_trailers response_headers response_body response_trailers"
    assert [answer.WhichOneof("response") for answer in answers] == kinds.split()
    assert "end_of_stream" not in "".join(map(str, answers))
    assert await picker.metric("llm_d_epp_request_output_tokens_sum") == 3


async def test_a_subset_hint_narrows_the_choice_by_address_and_port(lab):
    servers = [await lab.scripted() for _ in range(3)]
    picker, wanted = await lab.picker(*servers, envoy=False), addresses(servers)[1:2]
    assert {destination((await begin(lab, picker, subset=wanted))[1]) for _ in range(6)} == {
        *wanted
    }
    for nobody in ([], ["127.0.0.1:1"]):
        assert (await begin(lab, picker, subset=nobody))[1].immediate_response.status.code == 503
    deaf = await lab.picker(*servers, envoy=False, grpc={"disable_endpoint_subset_filter": True})
    assert destination((await begin(lab, deaf, subset=[]))[1]) in addresses(servers)


async def test_the_load_moves_to_the_fallback_that_served(lab):
    servers = [await lab.scripted() for _ in range(3)]
    text = config(("random-picker", {"maxNumOfEndpoints": 2}))
    picker = await lab.picker(*servers, envoy=False, config=text)
    stream, answer = await begin(lab, picker)
    _, fallback = destination(answer).split(",")
    served = {"envoy.lb": {DESTINATION + "-served": fallback}}
    await stream.write(headers("response_headers", {":status": "200"}, metadata=served))
    await stream.read(), await stream.read()
    assert [e.address for e in picker.endpoints if e.in_flight] == [fallback]
    stream.cancel()
    await picker.settled()


async def test_a_split_is_named_for_the_sidecar_and_its_prefill_released_at_the_reply(lab):
    servers = [await lab.scripted() for _ in range(2)]
    picker = await lab.picker(*servers, envoy=False, config="pd-decode-first")
    picker.fleet.set_labels(picker.endpoints[0], {"llm-d.ai/role": "prefill"})
    stream, answer = await begin(lab, picker, json.dumps({"prompt": "x" * 50_000}).encode())
    put = added(answer.request_headers.response.header_mutation)
    assert [put["x-prefiller-host-port"], put[DESTINATION]] == addresses(servers)
    assert picker.in_flight == [1, 1]
    await stream.write(headers("response_headers", {":status": "200"}))
    await until(lambda: picker.in_flight == [0, 1])


async def test_without_reply_bodies_a_request_counts_until_its_reply_ends(lab):
    finish = asyncio.Event()

    async def script(request, reader, writer):
        writer.write(STREAM_HEAD + chunk(TOKEN))
        await finish.wait()
        writer.write(chunk(b""))

    picker = await lab.picker(await lab.scripted(script), reply_bodies=False)
    reader, writer = await picker.connect()
    writer.write(post(PROMPT | {"stream": True}))
    await asyncio.wait_for(reader.readuntil(b"hi"), 10)
    assert await picker.metric("llm_d_epp_inflight_requests") == 1
    finish.set()
    await picker.settled()
    assert await picker.metric("llm_d_epp_request_duration_seconds_count") == 1
    assert await picker.metric("llm_d_epp_response_size_bytes_sum") == 0


async def test_envoy_s_own_subset_hint_is_obeyed(lab):
    servers = [await lab.scripted() for _ in range(3)]
    picker = await lab.picker(*servers, envoy=False, config="round-robin")

    def with_hint(text):
        given = yaml.safe_load(text)
        (chain,) = given["static_resources"]["listeners"][0]["filter_chains"]
        filters, space = chain["filters"][0]["typed_config"]["http_filters"], "envoy.lb.subset_hint"
        filters[0]["typed_config"]["metadata_options"] = {
            "forwarding_namespaces": {"untyped": [space]}
        }
        hint = {
            "metadata_namespace": space,
            "value": {DESTINATION + "-subset": addresses(servers)[1:]},
        }
        kind = "type.googleapis.com/envoy.extensions.filters.http.set_metadata.v3.Config"
        filters.insert(0, {"name": "hint", "typed_config": {"@type": kind, "metadata": [hint]}})
        return yaml.safe_dump(given)

    envoy = processes.envoy(picker.port, edit=with_hint)
    picker.url = (await asyncio.to_thread(lab.stack.enter_context, envoy)).url
    assert {(await picker.post()).status for _ in range(6)} == {200}
    assert [len(server.requests) for server in servers] == [0, 3, 3]


async def test_another_body_mode_is_named_as_the_fault(lab):
    picker = await lab.picker(await lab.scripted(), envoy=False)
    buffered = processes.envoy(
        picker.port, edit=lambda text: text.replace("FULL_DUPLEX_STREAMED", "BUFFERED")
    )
    picker.url = (await asyncio.to_thread(lab.stack.enter_context, buffered)).url
    assert (await picker.post()).json["error"]["code"] == "wrong_processing_mode"


async def test_a_message_past_the_limit_or_an_unknown_method_gets_its_grpc_status(lab):
    small = {"grpc_max_recv_msg_size": 1000}
    picker = await lab.picker(await lab.scripted(), envoy=False, grpc=small)
    async with grpc.aio.insecure_channel(f"127.0.0.1:{picker.proxy.port}") as channel:
        for path, message, status in (
            (f"/{SERVICE}/Process", b"x" * 1001, "RESOURCE_EXHAUSTED"),
            (f"/{SERVICE}/Process", b"\xff", "INTERNAL"),
            ("/other.Service/Call", b"", "UNIMPLEMENTED"),
        ):
            with pytest.raises(grpc.RpcError, match=status):
                await channel.unary_unary(path)(message, timeout=10)
        assert await health(channel, "liveness") == 1


async def health(channel, service):
    return (await HealthStub(channel).Check(HealthCheckRequest(service=service), timeout=10)).status


async def test_health_fails_on_draining_while_an_open_stream_goes_on(lab):
    picker = await lab.picker(await lab.scripted(), envoy=False)
    names = ["liveness", "readiness", "", SERVICE, "inference-extension"]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{picker.proxy.health_port}") as channel:
        assert [await health(channel, name) for name in names] == [1] * 5
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            await health(channel, "other")
        with pytest.raises(grpc.RpcError, match="exceeds 1024 bytes"):
            await health(channel, "x" * 2000)
        stream, _ = await begin(lab, picker)
        draining = asyncio.create_task(picker.proxy.drain(0))
        assert [await health(channel, name) for name in names] == [1, 2, 2, 2, 2]
    await stream.write(headers("response_headers", {":status": "200"}, end=True))
    await stream.read()
    assert (await stream.read()).HasField("response_headers")
    await draining


async def test_tls_from_a_folder_is_renewed_without_a_restart(lab, tmp_path):
    def issue():
        (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca")
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_pem.write_to_path(tmp_path / "tls.key")
        certificate.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
        return grpc.ssl_channel_credentials(authority.cert_pem.bytes())

    trust = issue()
    options = {"secure_serving": True, "cert_path": tmp_path}
    picker = await lab.picker(await lab.scripted(), envoy=False, grpc=options)
    for _ in range(2):
        async with grpc.aio.secure_channel(f"127.0.0.1:{picker.port}", trust) as channel:
            assert await health(channel, SERVICE) == 1
        trust = issue()


def test_llm_d_s_chart_flags_and_self_signed_tls_through_envoy():
    flags = ["--zap-encoder", "json", "--tracing=false", "--metrics-endpoint-auth=false", "-v", 4]
    flags += ["--ha-enable-leader-election", "-secure-serving", "--v=2", "--drain-timeout", "30s"]
    flags += ["--enable-grpc-stream-metrics"]
    with (
        processes.fleet(1) as fleet,
        processes.router(fleet.urls, *flags, command="epp") as picker,
        processes.envoy(picker.port, edit=processes.with_tls_to_picker) as envoy,
    ):
        assert b" the sun" in processes.fetch(envoy.url + "/v1/completions", PROMPT)
        assert picker.output.count("has no effect") == 5


async def test_an_abort_is_an_error_behind_a_gateway_that_does_not_tell_its_modes(lab):
    picker = await lab.picker(await lab.scripted(), envoy=False)
    stream, _ = await begin(lab, picker)
    await stream.read()
    head = {":status": "200", "content-type": "application/json"}
    await stream.write(headers("response_headers", head))
    assert (await stream.read()).HasField("response_headers")
    body = b'{"choices":[{"text":"Par","finish_reason":"abort"}]}'
    await stream.write(ProcessingRequest(response_body={"body": body, "end_of_stream": True}))
    assert (await stream.read()).immediate_response.status.code == 502
    await picker.settled()
