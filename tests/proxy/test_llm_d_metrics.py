"""The metrics that llm-d's autoscalers, panels and alerts select by their labels."""

import asyncio

from prometheus_client.parser import text_string_to_metric_families

from tests.harness import config, hang, post, reply, until
from warmroute.observe.metrics import flow, scheduling
from warmroute.observe.metrics.series import Layout, Table
from warmroute.plugins.latency.model import Latency, LatencyModel

P = "llm_d_epp_"
TENANT = "x-gateway-inference-fairness-id"
GATED = config(
    ("concurrency-detector", {"maxConcurrency": 1}),
    "inflight-load-producer",
    featureGates=["flowControl"],
    flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}, "maxRequests": 2},
)


async def by(router, name, *labels):
    """The value of each series, by these labels, which must tell them apart."""
    page = (await router.get("/metrics", admin=True)).body.decode()
    samples = [s for f in text_string_to_metric_families(page) for s in f.samples if s.name == name]
    found = {" ".join(s.labels[label] for label in labels): s.value for s in samples}
    assert len(found) == len(samples)
    return found


async def send(router, tenant):
    """Leaves it open. Gives its connection's writer."""
    _, writer = await router.connect()
    router.writers = [*getattr(router, "writers", ()), writer]  # A collected writer closes.
    count = len(router.runtime.request_log.recent(100))
    writer.write(post(lines=f"{TENANT}: {tenant}\r\n".encode()))
    await until(lambda: len(router.runtime.request_log.recent(100)) > count)
    return writer


async def test_an_empty_pool_shows_its_models_queue_so_that_it_can_be_scaled_from_zero(lab):
    (server,) = await lab.vllm()
    router = await lab.router(server, config=GATED)
    labels = ("target_model_name", "inference_pool")
    assert await by(router, P + "flow_control_queue_size", *labels) == {"base warmroute": 0}
    router.runtime.connections.stop()
    router.fleet.remove(router.endpoints[0])
    assert await by(router, P + "flow_control_queue_size", *labels) == {"base warmroute": 0}
    await send(router, "default-flow")
    for prefix in (P, "inference_extension_"):
        name = prefix + "flow_control_queue_"
        assert await by(router, name + "size", *labels) == {"base warmroute": 1}
        assert await router.metric(name + "bytes", model_name="base") == len(
            post().split(b"\n")[-1]
        )


async def test_load_and_waits_are_counted_by_flow(lab):
    router = await lab.router(await lab.scripted(hang), config=GATED)
    writers = [await send(router, tenant) for tenant in ("a", "b", "b", "c")]
    flow, zero = ("fairness_id", "priority"), {"default-flow 0": 0}
    assert await router.metric(P + "request_running", fairness_id="a", priority="0") == 1
    assert await router.metric(P + "request_running", model_name="base") == 3
    assert await router.metric(P + "flow_control_queue_size", fairness_id="b") == 2
    assert await by(router, P + "inflight_tokens", *flow) == zero | {"a 0": 4}  # 14 bytes
    arrivals = P + "flow_control_request_enqueue_duration_seconds_count"
    assert await by(router, arrivals, "fairness_id", "outcome") == {
        "a NotYetFinalized": 1,
        "b NotYetFinalized": 2,
        "c RejectedCapacity": 1,
    }
    for writer in writers[1:3]:
        writer.close()
    await until(lambda: not router.runtime.dispatcher.admission.waiting)
    waits = P + "flow_control_request_queue_duration_seconds_count"
    assert await by(router, waits, "fairness_id", "outcome") == {
        "a Dispatched": 1,
        "b EvictedContextCancelled": 2,
        "c RejectedCapacity": 1,
    }
    assert await router.metric(P + "flow_control_dispatch_cycle_duration_seconds_count") >= 4
    writers[0].close()
    await router.settled()
    assert await by(router, P + "inflight_tokens", *flow) == zero
    assert await router.metric(P + "request_running") == 0


async def test_fairness_ids_past_the_cap_share_one_label(lab, monkeypatch):
    monkeypatch.setattr(flow, "MAX_TENANTS", 3)
    router = await lab.router(await lab.scripted(), config=GATED)
    for tenant in ('"a\\', "x" * 201, "b", "c", "d", "b"):
        await router.post(headers={TENANT: tenant})
    name = P + "flow_control_request_queue_duration_seconds_count"
    assert await by(router, name, "fairness_id") == {'"a\\': 1, "b": 2, "other": 3}


def test_series_past_a_tables_cap_keep_only_their_bounded_label():
    table = Table(Layout(), ("model", "outcome"), most=1, kept=1)
    for model in "abc":
        table.of((model, "done"))
    assert [row.labels for row in table.rows()] == [
        b'model="a",outcome="done"',
        b'model="other",outcome="done"',
    ]


async def test_each_stage_of_a_split_fleet_has_its_own_saturation(lab):
    router = await lab.router(await lab.scripted(hang), config=GATED)
    await send(router, "a")
    name = P + "flow_control_pool_saturation"
    assert await by(router, name, "stage") == {"effective": 1}
    router = await lab.router(await lab.scripted(hang), await lab.scripted(hang), config=GATED)
    await send(router, "a")
    for each in router.endpoints:
        router.fleet.set_labels(each, {"llm-d.ai/role": "prefill" if each.in_flight else "decode"})
    found = await by(router, name, "stage")
    assert (found["prefill"], found["decode"]) == (1, 0)


async def test_placements_are_counted_by_server_and_failures_without_one(lab):
    router = await lab.router(server := await lab.scripted())
    await router.post()
    server.stop()
    await until(lambda: not router.fleet.healthy)
    await router.post()
    labels = ("status", "target_model_name", "namespace", "port")
    assert await by(router, P + "scheduler_attempts_total", *labels) == {
        f"success base default {server.port}": 1,
        "failure base  ": 1,
    }


async def test_plugins_are_timed_in_a_sample_of_decisions(lab, monkeypatch):
    monkeypatch.setattr(scheduling, "SAMPLE_SECONDS", 3600)
    plugins = config("least-queue-filter", "queue-scorer", "max-score-picker")
    router = await lab.router(await lab.scripted(), config=plugins)
    await asyncio.gather(*(router.post() for _ in range(5)))
    found = await by(router, P + "plugin_duration_seconds_count", "extension_point", "plugin_type")
    wanted = {
        "Filter least-queue-filter": 1,
        "Scorer queue-scorer": 1,
        "Picker max-score-picker": 1,
    }
    assert found.items() >= wanted.items()


async def test_the_picks_predicted_latency_is_shown_even_if_no_plugin_reads_it(lab, monkeypatch):
    def predict(model, cycle):
        return dict.fromkeys(cycle.candidates, Latency(0.5, 0.02, 9))

    monkeypatch.setattr(LatencyModel, "predict", predict)
    plugins = config(("predicted-latency-producer", {"streamingMode": True}))
    router = await lab.router(await lab.scripted(), config=plugins)
    await router.post()
    for figure, seconds in (("ttft", 0.5), ("tpot", 0.02)):
        name = f"{P}request_predicted_{figure}_seconds_sum"
        assert await by(router, name, "model_name") == {"base": seconds}


async def test_pages_that_fail_are_counted_apart_from_those_not_understood(lab):
    server = await lab.scripted()
    server.pages["/metrics"] = reply(body=b"<html>")
    router = await lab.router(server)
    await until(lambda: router.runtime.connections.read_errors.extracts.total())
    polls = await by(router, P + "datalayer_poll_errors_total", "source_type")
    extracts = await by(router, P + "datalayer_extract_errors_total", "extractor_type")
    assert polls["models-data-source"] > 0 == polls["metrics-data-source"]
    assert extracts["core-metrics-extractor"] > 0 == extracts["models-data-extractor"]


async def test_a_gateways_calls_are_counted_by_how_they_ended(lab):
    router = await lab.picker(await lab.scripted())
    await router.post()
    await until(lambda: router.proxy.streams.total())
    codes = await by(router, P + "extproc_streams_total", "code")
    assert (codes["OK"] + codes["Canceled"], codes["Internal"]) == (1, 0)
