import asyncio
import json
from collections import Counter
from time import monotonic

import pytest

from tests.harness import PROMPT, config, hang, post, reply, until
from warmroute.observe.requests.request_log import summary

API = "apiVersion: llm-d.ai/v1alpha2\n"
OBJECTIVES = f"""{API}kind: InferenceObjective
metadata: {{name: gold}}
spec: {{priority: 10, poolRef: {{name: pool}}}}
---
{API}kind: InferenceObjective
metadata: {{name: batch}}
spec: {{priority: -1}}
---
{API}kind: InferenceModelRewrite
spec:
  rules:
  - matches: [{{model: {{value: 'sql "é"'}}}}]
    targets: [{{modelRewrite: v1, weight: 3}}, {{modelRewrite: v2, weight: 1}}]
"""
ALIAS = PROMPT | {"model": 'sql "é"'}
REASON = "x-llm-d-request-dropped-reason"


@pytest.fixture
def objectives(tmp_path):
    (path := tmp_path / "objectives.yaml").write_text(OBJECTIVES)
    return path


def gated(**section):
    section["saturationDetector"] = {"pluginRef": "concurrency-detector"}
    detector = ("concurrency-detector", {"maxConcurrency": 1})
    return config(detector, featureGates=["flowControl"], flowControl=section)


async def test_priorities_bounds_and_leaving_over_http(lab, objectives):
    server = await lab.scripted(hang)
    router = await lab.router(server, config=gated(maxRequests=2), objectives_file=objectives)
    flow_control, calls = router.runtime.dispatcher.admission.flow_control, {}
    for name in ("busy", "batch", "usual", "gold"):
        headers = {"x-gateway-inference-objective": name}
        calls[name] = asyncio.create_task(router.post(PROMPT | {"user": name}, headers=headers))
        await until(lambda: flow_control.outcomes.total() + len(flow_control.waiting) == len(calls))
    shed = await calls["batch"]
    assert (shed.status, shed.headers[REASON]) == (429, "rejected-saturated")
    assert shed.headers["retry-after"] == "1"
    assert await router.metric("llm_d_epp_flow_control_queue_size") == 2
    assert await router.metric("llm_d_epp_flow_control_pool_saturation") == 1
    calls["busy"].cancel()
    await until(lambda: len(server.requests) == 2)
    calls["usual"].cancel()
    await until(lambda: not flow_control.waiting)
    calls["gold"].cancel()
    await router.settled()
    assert [request.json["user"] for request in server.requests] == ["busy", "gold"]


async def test_background_work_waits_with_no_config_and_shows_in_metrics_and_log(lab, objectives):
    server = await lab.scripted(hang)
    router = await lab.router(server, objectives_file=objectives)
    admission = router.runtime.dispatcher.admission
    assert admission.top_priority == 10

    def send(objective):
        body = PROMPT | {"stream": True, "prompt": "word " * 200_000}
        headers = {"x-llm-d-inference-objective": objective}
        return asyncio.create_task(router.post(body, headers=headers))

    # The first prompt is expected to take most of a minute, which keeps the others out.
    calls = [send("batch") for _ in range(4)]
    await until(lambda: (len(server.requests), admission.waiting) == (1, 3))
    assert await router.metric("warmroute_background_running") == 1
    assert await router.metric("warmroute_background_waiting") == 3
    assert await router.metric("warmroute_background_gave_way_total") == 0
    calls.append(send("gold"))
    await until(lambda: len(server.requests) == 2)
    results = [each.result(monotonic()) for each in router.runtime.request_log.open]
    assert Counter(summary(result).get("background") for result in results) == {True: 4, None: 1}
    for call in calls:
        call.cancel()
    await until(lambda: not admission.waiting)
    await router.settled()


async def test_a_request_waits_for_the_pool_to_scale_up(lab, tmp_path):
    (listing := tmp_path / "endpoints.yaml").write_text("endpoints: []")
    text = config(featureGates=["flowControl"])
    router = await lab.router(config=text, endpoints_file=listing)
    call = asyncio.create_task(router.post())
    await until(lambda: router.runtime.dispatcher.admission.waiting)
    assert (await router.get("/readyz", admin=True)).status == 200
    (server,) = await lab.vllm()
    listing.write_text(json.dumps({"endpoints": [{"address": "127.0.0.1", "port": server.port}]}))
    assert (await call).status == 200


async def test_a_canary_gets_its_share_and_clients_see_the_name_they_asked_for(lab, objectives):
    router = await lab.router(*await lab.vllm(adapters=["v1", "v2"]), objectives_file=objectives)
    answers = await asyncio.gather(*(router.post(ALIAS | {"prompt": f"q{n}"}) for n in range(200)))
    assert {answer.json["model"] for answer in answers} == {ALIAS["model"]}
    labels = {"model_name": ALIAS["model"], "target_model_name": "v2"}
    assert 30 <= await router.metric("llm_d_epp_request_total", **labels) <= 70
    stream = await router.post(ALIAS | {"stream": True})
    events = [json.loads(line[5:]) for line in stream.body.split(b"\n") if b"{" in line]
    assert Counter(event["model"] for event in events) == {ALIAS["model"]: 3}


async def test_a_rewrite_keeps_the_rest_of_the_body_and_a_rule_beats_the_header(lab, objectives):
    server = await lab.scripted()
    router = await lab.router(server, objectives_file=objectives)
    header = b"x-llm-d-model-name-rewrite: other\r\n"
    await router.raw(post(b'{"t":1.10,"model":"m","prompt":"\\u00e9"}', header))
    await router.raw(post(ALIAS, header))
    assert server.requests[0].body == b'{"t":1.10,"model":"other","prompt":"\\u00e9"}'
    assert server.requests[1].json["model"] in ("v1", "v2")
    assert (await router.raw(post(lines=header[:-2] + b"x" * 300 + b"\r\n"))).status == 400


async def test_the_objectives_file_is_watched_and_a_bad_one_changes_nothing(
    lab, objectives, caplog
):
    router = await lab.router(await lab.scripted(), objectives_file=objectives)
    dispatcher = router.runtime.dispatcher
    objectives.write_text(OBJECTIVES.replace("10", "ten"))
    await until(lambda: "keeping the current objectives" in caplog.text)
    assert dispatcher.objectives.priorities["gold"] == 10
    objectives.write_text(OBJECTIVES.replace("10", "11"))
    await until(lambda: dispatcher.objectives.priorities["gold"] == 11)


async def test_the_models_source_names_the_list_to_read(lab):
    server = await lab.scripted()
    server.pages["/list"] = reply(body=b'{"data":[{"id":"listed"}]}')
    router = await lab.router(server, config=config(("models-data-source", {"path": "/list"})))
    assert [model["id"] for model in (await router.get("/v1/models")).json["data"]] == ["listed"]


async def test_the_waiting_bodies_of_one_model_leave_room_for_another(lab):
    servers = {"frozen": await lab.scripted(hang), "sound": await lab.scripted()}
    for model, server in servers.items():
        server.pages["/v1/models"] = reply(body=b'{"data": [{"id": "%b"}]}' % model.encode())
    router = await lab.router(*servers.values(), max_buffered_bytes=10_500, max_body_bytes=2000)
    await until(lambda: len(router.fleet.pools.by_name) == 2)
    frozen, sound = ({"model": model, "prompt": "x" * 1000} for model in servers)
    clients = [await router.connect() for _ in range(8)]
    for count, (_, writer) in enumerate(clients, 1):
        writer.write(post(frozen))
        await until(lambda count=count: servers["frozen"].open_requests == count)
    assert (await router.post(frozen)).json["error"]["code"] == "router_busy"
    assert (await router.post(sound)).status == 200
