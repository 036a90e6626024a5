import asyncio
import ssl

import pytest
import trustme

from tests import processes
from tests.harness import PROMPT, reply, until
from tests.proxy.test_disaggregation import ALWAYS, prefills
from warmroute.config.tracing import Tracing, read
from warmroute.observe.requests import spans as exporter

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
# Only parsed, never contacted.
URL = "http://127.0.0.1:4318"


def parent(flags):
    return {"traceparent": f"00-{'a' * 32}-{'b' * 16}-{flags}"}


async def spans_at(collector):
    await until(lambda: collector.requests)
    sent = collector.requests[0].json["resourceSpans"][0]["scopeSpans"][0]["spans"]
    return {span["name"]: span for span in sent}


def header_of(span):
    return f"00-{span['traceId']}-{span['spanId']}-01"


@pytest.mark.parametrize("front", ["router", "picker"])
@pytest.mark.parametrize("given", [{}, parent("01")], ids=["new trace", "caller's trace"])
async def test_the_server_s_span_becomes_a_child_of_the_leg_s(lab, front, given):
    collector, server = await lab.scripted(), await lab.scripted()
    router = await getattr(lab, front)(server, otlp_endpoint=collector.url)
    await router.post(headers=given)
    leg = (await spans_at(collector))["warmroute.decode"]
    assert server.requests[0].headers["traceparent"] == header_of(leg)
    assert (leg["traceId"] == "a" * 32) == bool(given)


async def test_each_leg_of_a_split_has_its_own_span(lab):
    collector = await lab.scripted()
    servers = {role: await lab.scripted(prefills) for role in ("decode", "prefill")}
    router = await lab.router(*servers.values(), config=ALWAYS, otlp_endpoint=collector.url)
    for endpoint, role in zip(router.endpoints, servers, strict=True):
        router.fleet.set_labels(endpoint, {"llm-d.ai/role": role})
    await router.post()
    spans = await spans_at(collector)
    for role, server in servers.items():
        assert server.requests[0].headers["traceparent"] == header_of(spans[f"warmroute.{role}"])


@pytest.mark.parametrize(
    ("tracing", "given", "flags"),
    [
        (Tracing(sampled_share=0), {}, "00"),
        (Tracing(sampled_share=0), parent("01"), "01"),
        (Tracing(), parent("00"), "00"),
        (Tracing(follows_parent=False), parent("00"), "01"),
        # The id's random part is two thirds of the way up.
        (Tracing(sampled_share=0.6, follows_parent=False), parent("01"), "00"),
        (Tracing(sampled_share=0.7, follows_parent=False), parent("01"), "01"),
    ],
)
async def test_the_server_hears_the_sampler_s_decision(lab, tracing, given, flags):
    collector, server = await lab.scripted(), await lab.scripted()
    router = await lab.router(server, otlp_endpoint=collector.url, tracing=tracing)
    await router.post(headers=given)
    assert server.requests[0].headers["traceparent"].endswith(f"-{flags}")


async def test_without_a_collector_the_caller_s_header_passes_unchanged(lab):
    await (await lab.router(server := await lab.scripted())).post(headers=parent("01"))
    assert server.requests[0].headers["traceparent"] == parent("01")["traceparent"]


async def test_the_variables_name_the_collector_the_service_and_its_attributes(lab):
    collector = await lab.scripted()
    variables = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.url + "/in",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=a%20b",
        "OTEL_SERVICE_NAME": "picker",
        "OTEL_RESOURCE_ATTRIBUTES": "k8s.pod.name=p, service.name=loses",
    }
    fleet = lab.stack.enter_context(processes.fleet(1))
    router = lab.stack.enter_context(processes.router(fleet.urls, env=variables))
    processes.fetch(router.url + "/v1/completions", PROMPT)
    await until(lambda: collector.requests)
    (sent,) = collector.requests
    assert (sent.start, sent.headers["x-key"]) == ("POST /in HTTP/1.1", "a b")
    attributes = sent.json["resourceSpans"][0]["resource"]["attributes"]
    named = {each["key"]: each["value"]["stringValue"] for each in attributes}
    assert named == {"service.name": "picker", "k8s.pod.name": "p"}


def test_llm_d_s_chart_gives_a_sampler_and_a_grpc_collector_of_which_we_warn():
    sampler = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.1"}
    _, tracing, (warning,) = read("", {ENDPOINT: "http://127.0.0.1:4317"} | sampler)
    assert (tracing.sampled_share, tracing.follows_parent) == (0.1, True)
    assert "gRPC" in warning
    assert read("", {ENDPOINT: URL, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})[2] == [warning]


@pytest.mark.parametrize("off", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_the_variables_can_turn_spans_off_but_the_flag_wins(off):
    assert read("", {ENDPOINT: URL} | off)[0] == ""
    assert read(URL + "/v1/traces", {ENDPOINT: "http://127.0.0.1:1"} | off)[0] == URL


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_TRACES_SAMPLER", "parentbased_jaeger_remote"),
        ("OTEL_TRACES_SAMPLER", "xray"),
        ("OTEL_RESOURCE_ATTRIBUTES", "a=b,secret"),
        ("OTEL_TRACES_SAMPLER_ARG", "1.5"),
        ("OTEL_TRACES_SAMPLER_ARG", "nan"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "secret"),
    ],
)
def test_a_bad_variable_is_ignored_with_a_warning(name, value):
    sampler = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio"}
    url, tracing, (warning,) = read(URL, sampler | {name: value})
    assert (url, tracing) == (URL, Tracing())
    assert warning.startswith(f"{name} should") and "secret" not in warning


@pytest.mark.parametrize("url", ["unix:///run/otel.sock", "http://:4318", "http://127.0.0.1:port"])
def test_a_collector_that_is_no_http_url_only_turns_spans_off(url):
    found, _, (warning,) = read("", {ENDPOINT: url})
    assert found == "" and ENDPOINT in warning


@pytest.mark.parametrize(("status", "is_repeated"), [(429, True), (503, True), (400, False)])
async def test_a_busy_collector_gets_the_same_spans_again(lab, monkeypatch, status, is_repeated):
    monkeypatch.setattr(exporter, "SEND_SECONDS", 0.01)
    monkeypatch.setattr(exporter, "RETRY_SECONDS", (0.01,), raising=False)
    statuses = [status]

    async def answer(request, reader, writer):
        writer.write(reply(statuses.pop() if statuses else 200, b"{}"))

    collector = await lab.scripted(answer)
    router = await lab.router(await lab.scripted(), otlp_endpoint=collector.url)
    await router.post()
    await until(lambda: collector.requests)
    await router.post()
    await until(lambda: len(collector.requests) >= 2)
    assert (collector.requests[0].body == collector.requests[1].body) == is_repeated


@pytest.mark.parametrize("trusted_by", ["SSL_CERT_FILE", "OTEL_EXPORTER_OTLP_CERTIFICATE"])
async def test_the_collector_is_not_held_to_the_servers_authority(
    lab, tmp_path, monkeypatch, trusted_by
):
    monkeypatch.setattr(exporter, "SEND_SECONDS", 0.01)
    trustme.CA().cert_pem.write_to_path(servers_ca := tmp_path / "servers.pem")
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("router").private_key_and_cert_chain_pem.write_to_path(tmp_path / "us.pem")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    heard = []

    async def collect(reader, writer):
        heard.append(await reader.readline())
        writer.close()

    monkeypatch.setenv(trusted_by, str(tmp_path / "ca.pem"))
    variables = {
        trusted_by: str(tmp_path / "ca.pem"),
        "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": str(tmp_path / "us.pem"),
    }
    async with await asyncio.start_server(collect, "127.0.0.1", 0, ssl=tls) as collector:
        url, tracing, _ = read(
            f"https://127.0.0.1:{collector.sockets[0].getsockname()[1]}", variables
        )
        settings = {"otlp_endpoint": url, "tracing": tracing, "backend_ca_file": servers_ca}
        await (await lab.router(await lab.scripted(), **settings)).post()
        await until(lambda: heard)
    assert heard[0].startswith(b"POST /v1/traces")
