"""Explaining, logging, reloading and access, for the proxy and the picker alike."""

import asyncio
import json
import os
import ssl
from functools import partial

import pytest
import trustme
from click.testing import CliRunner
from google.protobuf import json_format
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.harness import PROMPT, STREAM_HEAD, TOKEN, answers, chunk, config, post, reply, until
from warmroute.app import fronts
from warmroute.cli import main
from warmroute.cli.options import serving
from warmroute.config.loader import preset_text
from warmroute.observe.requests.recorder import new_recording
from warmroute.workload import traces
from warmroute.workload.rows import TraceError

SECRET = {
    "prompt": "The launch code. " * 300,
    "stream": True,
    "stream_options": {"include_usage": True},
}


@pytest.fixture(params=["proxy", "envoy"])
def start(request, lab):
    return lab.router if request.param == "proxy" else lab.picker


async def decision(router, name):
    return (await router.get(f"/debug/decisions/{name}", admin=True)).json


async def explain(router, name):
    return await asyncio.to_thread(
        CliRunner().invoke, main, ["explain", name, "--url", router.admin_url]
    )


async def test_a_decision_has_predicted_and_actual_figures_and_no_text(lab, start):
    router = await start(*await lab.vllm(2))
    await router.post(PROMPT | SECRET, headers={"authorization": "Bearer launch"})
    answer = await router.post(PROMPT | SECRET)
    found = await decision(router, answer.headers["x-request-id"])
    assert (found["outcome"], found["endpoint"]) == ("done", answer.headers["x-warmroute-endpoint"])
    assert (
        abs(found["predicted_cached_tokens"] - found["cached_tokens"])
        < 128
        < found["cached_tokens"]
    )
    assert found["predicted_ttft_ms"] > 0 < found["ttft_ms"]
    listed = (await router.get("/debug/requests", admin=True)).json
    assert len(listed["requests"]) == 2 and "launch" not in json.dumps([found, listed])


async def test_explain_shows_filters_scorers_and_retries(lab):
    bad, good, other = [await lab.scripted(answers(reply(status))) for status in (503, 200, 200)]
    router = await lab.router(
        bad, good, other, config=config("decode-filter", "active-request-scorer")
    )
    router.fleet.set_labels(router.endpoints[2], {"llm-d.ai/role": "prefill"})
    while not bad.requests:
        await router.post(headers={"x-request-id": "a/b [c]"})
    shown = await explain(router, "a/b [c]")
    assert shown.exit_code == 0 and "a/b [c]: base on 127" in shown.output
    why, how = shown.output.splitlines()[:2]
    assert why.endswith("won because decode-filter ruled out the other candidates.")
    assert how == f"On the way, 127.0.0.1:{bad.port} said that it was full."
    for part in ("decode-filter", "active-request-scorer x 1", "rejected", "Attempt 2, legs"):
        assert part in shown.output


async def test_a_refusal_is_explained_and_the_ring_is_bounded(lab):
    router = await lab.router(await lab.scripted(), config=config("prefill-filter"), decisions=2)
    for name in "abc":
        await router.post(headers={"x-request-id": name})
    found = await decision(router, "b")
    (row,) = found["attempts"][0]["profiles"]["default"]["servers"].values()
    assert (found["outcome"], row) == ("no_eligible_endpoint", {"dropped by": "prefill-filter"})
    missing = await explain(router, "a")
    assert missing.exit_code == 2 and "not among the last 2" in missing.output


async def test_the_access_log_and_spans(lab, tmp_path):
    collector, log = await lab.scripted(), os.open(tmp_path / "log", os.O_WRONLY | os.O_CREAT)
    lab.stack.callback(os.close, log)
    router = await lab.router(*await lab.vllm(), access_log=log, otlp_endpoint=collector.url)
    for flags, model in (("00", "a\n\x1b\ud800"), ("01", "base")):
        parent = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-{flags}"}
        await router.post(PROMPT | SECRET | {"model": model}, headers=parent)
    await until(lambda: collector.requests and (tmp_path / "log").read_text().count("\n") == 2)
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [(line["model"], line["outcome"]) for line in lines] == [
        ("a\n\x1b?", "404"),
        ("base", "done"),
    ]
    (sent,) = collector.requests
    whole, leg = sent.json["resourceSpans"][0]["scopeSpans"][0]["spans"]
    json_format.ParseDict(whole, Span())  # Every field is one of OTLP's.
    assert (whole["traceId"], whole["parentSpanId"]) == ("a" * 32, "b" * 16)
    assert leg["parentSpanId"] == whole["spanId"] and b"launch" not in sent.body


async def test_a_recording_has_no_text_is_bounded_and_survives_a_crash(lab, tmp_path, caplog):
    texts = []
    for name in "ab":
        recording = lab.stack.enter_context(new_recording(tmp_path / name, 1000))
        router = await lab.router(*await lab.vllm(adapters=["x"]), recording=recording)
        for model in ["base", "x", "base"] * 2:
            await router.post(PROMPT | SECRET | {"model": model})
        await until(lambda: caplog.text.count("the recording ends here") > len(texts))
        texts.append((tmp_path / name).read_text())
    assert len(texts[0]) <= 1000 and "launch" not in texts[0]
    assert len({json.loads(text.splitlines()[1])["hash_ids"][0] for text in texts}) == 2
    one, adapter, again = traces.parse(texts[0] + '{"timestamp": 12')[:3]
    assert (one.prompt_tokens, one.output_tokens, adapter.adapter) == (1275, 2, "x")
    assert one.segments == again.segments != adapter.segments
    assert 0 < one.duration < again.at
    with pytest.raises(TraceError, match="is not a JSON object"):
        traces.parse(texts[0] + '{"timestamp": 12,}')  # Whole, so its damage is not a crash's.
    with pytest.raises(TraceError, match="from a newer warmroute"):
        traces.parse(texts[0].replace('"version":3', '"version":4'))


async def reloadable(lab, tmp_path, *servers):
    (path := tmp_path / "config.yaml").write_text(preset_text("default"))
    router = await lab.router(*servers, config_file=path)

    async def change(text):
        before = router.runtime.reloading.outcomes.total()
        path.write_text(text)
        await until(lambda: router.runtime.reloading.outcomes.total() > before)

    return router, change


def plugin(router, kind):
    return next(p for p in router.runtime.config.scheduler.plugins if p.type == kind)


def timings(router):
    return sum(group.timing.samples for group in plugin(router, "speed-producer").groups.values())


async def test_a_reload_keeps_the_index_the_speeds_and_open_streams(lab, tmp_path):
    finish = asyncio.Event()

    async def slow(request, reader, writer):
        writer.write(STREAM_HEAD + chunk(TOKEN))
        await finish.wait()
        writer.write(chunk(b"data: [DONE]\n\n") + chunk(b""))

    router, change = await reloadable(lab, tmp_path, *[await lab.scripted(slow) for _ in range(4)])
    asks = [PROMPT | SECRET | {"cache_salt": str(number)} for number in range(8)]
    calls = [asyncio.create_task(router.post(ask)) for ask in asks]
    await until(lambda: timings(router) and sum(router.in_flight) == 8)
    learned = timings(router)
    await change(
        preset_text("default").replace("risk-picker", "risk-picker\n  parameters: {miss: 9}")
    )
    assert plugin(router, "risk-picker").params.miss == 9
    assert timings(router) >= learned
    finish.set()
    for ask, call in zip(asks, calls, strict=True):
        first, again = await call, await router.post(ask)
        assert first.body.endswith(b"[DONE]\n\n")
        assert first.headers["x-warmroute-endpoint"] == again.headers["x-warmroute-endpoint"]
    await router.settled()
    assert not any(server.placed for server in plugin(router, "speed-producer").servers.values())


BAD = {
    "a typo": (config("queue-scorrer"), "config.yaml:5: plugins[0].type: unknown plugin type"),
    "sockets": (config("precise-prefix-cache-producer"), "the precise index needs a restart"),
}


@pytest.mark.parametrize(("text", "why"), BAD.values(), ids=BAD)
async def test_a_bad_config_leaves_the_old_one_running_and_says_why(
    lab, tmp_path, caplog, text, why
):
    router, change = await reloadable(lab, tmp_path, await lab.scripted())
    await change(text)
    assert why in caplog.text and (await router.post()).status == 200
    await change(config("prefill-filter"))
    assert (await router.post()).status == 429
    assert await router.metric("warmroute_reloads_total", outcome="refused") == 1


async def test_api_keys_are_checked_and_never_reach_the_server(lab, start):
    server, keys = await lab.scripted(), frozenset([b"one", b"two"])
    router = await start(server, api_keys=keys, backend_key="backend")
    offers = [
        {},
        {"authorization": "Bearer on"},
        {"authorization": "bearer one"},
        {"x-api-key": "two"},
    ]
    assert [(await router.post(headers=offer)).status for offer in offers] == [401, 401, 200, 200]
    assert [(await router.get(path)).status for path in ("/v1/models", "/health")] == [401, 200]
    seen = [(r.headers["authorization"], r.headers.get("x-api-key")) for r in server.requests]
    assert seen == [("Bearer backend", None)] * 2
    await (await start(server, api_keys=keys)).raw(post(lines=b"authorization: Bearer one\r\n"))
    assert "authorization" not in server.requests[2].headers


async def test_tls_on_the_serving_port(lab, tmp_path):
    certificate = (authority := trustme.CA()).issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(tmp_path / "tls.key")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    authority.configure_trust(trust := ssl.create_default_context())
    router = await lab.router(
        *await lab.vllm(), front=partial(fronts.proxy, tls=serving.tls(tmp_path))
    )
    url = router.url.replace("http:", "https:") + "/v1/completions"
    async with router.session.post(url, json=PROMPT | {"stream": True}, ssl=trust) as answer:
        assert (await answer.read()).endswith(b"[DONE]\n\n")


async def test_debug_routes_need_a_token_beyond_loopback(lab):
    async def statuses(router, **options):
        paths = ("/", "/debug/endpoints", "/debug/status", "/metrics")
        return [(await router.session.get(router.admin_url + p, **options)).status for p in paths]

    server = await lab.scripted()
    local, guarded = await lab.router(server), await lab.router(server, debug_token="t")
    assert await statuses(local) == [200] * 4
    assert await statuses(local, headers={"host": "rebound.example"}) == [403, 403, 403, 200]
    object.__setattr__(local.runtime.settings, "metrics_host", "0.0.0.0")  # It stays on loopback.
    assert await statuses(local) == [403, 403, 403, 200]
    assert await statuses(guarded, headers={"authorization": "Bearer x"}) == [401, 401, 401, 200]
    for right in ("Bearer t", "Basic YW55OnQ="):
        assert await statuses(guarded, headers={"authorization": right}) == [200] * 4


async def test_a_route_that_the_engine_s_key_does_not_guard_needs_that_key_here(lab):
    router = await lab.router(server := await lab.scripted(), backend_key="k")
    assert (await router.post(path="/invocations")).status == 401 and not server.requests
    keyed = await router.post(path="/invocations", headers={"authorization": "Bearer k"})
    assert keyed.status == 200
