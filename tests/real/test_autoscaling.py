"""Real Helm renders the ScaledObjects, and real Prometheus answers their queries about a router."""

import asyncio

import pytest
import yaml

from benchmarks.scaling_fleet import CHART_WINDOW_SECONDS
from tests import processes
from tests.harness import PROMPT, config
from tests.real.cluster import guide_blocks, render
from tests.real.prometheus import prometheus

# What a ServiceMonitor adds to the series of the release that `render` makes.
LABELS = {"namespace": "default", "service": "router"}
TARGET = {"name": "vllm", "model": "base", "maxReplicas": 8}
RELEASE = 'namespace="default",service="router"'
# The selections of llm-d's KEDA triggers: on queues, on saturation and on tokens.
LLM_D = [
    f'sum(llm_d_epp_flow_control_queue_size{{{RELEASE},model_name="base"}})',
    f'sum(llm_d_epp_request_running{{{RELEASE},model_name="base"}})',
    'max(llm_d_epp_flow_control_pool_saturation{inference_pool=~".+",namespace="default"})',
    'sum(llm_d_epp_inflight_tokens{producer_name="inflight-load-producer",endpoint_name=~".+"})',
]


def rendered(*targets, more=None, **autoscaling):
    values = {"pool": {"name": "pool"}, "serviceMonitor": {"enabled": True}} | (more or {})
    values["autoscaling"] = {
        "prometheus": "http://prometheus:9090",
        "targets": targets,
    } | autoscaling
    return [each for each in yaml.safe_load_all(render(values)) if each]


def scaled(*targets, **more):
    return [each["spec"] for each in rendered(*targets, **more) if each["kind"] == "ScaledObject"]


def queries(*targets, **more):
    return [spec["triggers"][0]["metadata"]["query"] for spec in scaled(*targets, **more)]


def values(server, query):
    return [value for _, value in server.query(query)]


def test_the_settings_reach_keda_and_the_router():
    (spec,) = scaled(TARGET | {"minReplicas": 0}, authModes="bearer", authenticationRef="token")
    assert (spec["minReplicaCount"], spec["maxReplicaCount"]) == (0, 8)
    assert spec["scaleTargetRef"] == {"apiVersion": "apps/v1", "kind": "Deployment", "name": "vllm"}
    assert spec["triggers"][0]["authenticationRef"] == {"name": "token"}
    behavior = spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]
    assert behavior["scaleDown"]["stabilizationWindowSeconds"] == CHART_WINDOW_SECONDS
    assert "--server-startup-time=300s" in str(rendered(TARGET, startupSeconds=300))
    assert not scaled()


def test_the_guide_s_values_make_a_scaled_object():
    assert "kind: ScaledObject" in render(guide_blocks("autoscaling.md")[0])


@pytest.mark.parametrize(
    ("target", "more", "message"),
    [
        (TARGET, {"prometheus": ""}, "needs autoscaling.prometheus"),
        (TARGET, {"more": {"replicas": 2, "valkey": {"enabled": False}}}, "needs a store"),
        (TARGET, {"more": {"serviceMonitor": {"enabled": False}}}, "seriesLabels"),
        (TARGET | {"model": ""}, {}, "targets/0/model"),
        (TARGET | {"minReplica": 0}, {}, "'minReplica' not allowed"),
        (TARGET | {"minReplicas": 9}, {}, "above maxReplicas"),
    ],
)
def test_a_mistake_is_named(target, more, message):
    with pytest.raises(AssertionError, match=message):
        rendered(target, **more)


def test_a_query_gives_one_number_for_its_own_model_role_and_release():
    others = TARGET | {"model": 'a"b\\.*'}, TARGET | {"role": "prefill"}
    ours, *wrong = queries(TARGET, *others) + queries(TARGET, seriesLabels={"service": "other"})
    with (
        processes.fleet(3) as fleet,
        processes.router(fleet.urls, "--workers", 2) as one,
        processes.router(fleet.urls) as two,
        prometheus([one.admin_url, two.admin_url], LABELS) as server,
    ):
        server.wait_until(lambda: values(server, "warmroute_desired_replicas") == [3, 3])
        assert values(server, ours) == [3]
        assert [values(server, query) for query in wrong] == [[], [], []]


async def test_a_request_wakes_a_fleet_of_none(lab):
    (query,) = queries(TARGET | {"minReplicas": 0})
    router = await lab.router(server_startup_time=0)
    server = await asyncio.to_thread(
        lab.stack.enter_context, prometheus([router.admin_url], LABELS)
    )
    await asyncio.to_thread(server.wait_until, lambda: values(server, query) == [0])
    assert (await router.post(PROMPT)).status == 503
    await asyncio.to_thread(server.wait_until, lambda: values(server, query) == [1])


async def test_llm_d_s_triggers_find_their_series(lab):
    text = config("inflight-load-producer", "queue-scorer", featureGates=["flowControl"])
    router = await lab.router(*await lab.vllm(2), config=text)
    server = await asyncio.to_thread(
        lab.stack.enter_context, prometheus([router.admin_url], LABELS)
    )
    await router.post(PROMPT)
    await asyncio.to_thread(server.wait_until, lambda: all(values(server, each) for each in LLM_D))
