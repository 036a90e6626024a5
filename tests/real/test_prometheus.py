"""Real Prometheus scrapes a router behind real Envoy, and answers what dashboards ask of it."""

import asyncio
import json
import math
import re
import subprocess

from tests import processes
from tests.harness import PROMPT, config
from tests.real.prometheus import PROMTOOL, prometheus

MODEL = ("model_name", "target_model_name")
FLOW = ("fairness_id", "priority")
QUEUE = (*MODEL, *FLOW, "inference_pool")
PLUGIN = ("plugin_name", "plugin_type")
# What llm-d's panels, alerts and autoscalers query, with the labels that they use.
LLM_D = {
    "llm_d_epp_flow_control_queue_size": QUEUE,
    "llm_d_epp_flow_control_queue_bytes": QUEUE,
    "inference_extension_flow_control_queue_size": QUEUE,
    "inference_extension_flow_control_queue_bytes": QUEUE,
    "llm_d_epp_flow_control_pool_saturation": ("inference_pool", "stage"),
    "llm_d_epp_request_running": (*MODEL, *FLOW),
    "llm_d_epp_inflight_tokens": ("endpoint_name", "producer_name", "namespace", *FLOW),
    'llm_d_epp_scheduler_attempts_total{status="success"}': (
        *("target_model_name", "endpoint_name", "namespace", "port"),
    ),
    "llm_d_epp_request_predicted_ttft_seconds_bucket": (*MODEL, *PLUGIN),
    "llm_d_epp_request_predicted_tpot_seconds_bucket": (*MODEL, *PLUGIN),
    'llm_d_epp_flow_control_request_queue_duration_seconds_bucket{outcome="Dispatched"}': QUEUE,
    "llm_d_epp_flow_control_request_enqueue_duration_seconds_bucket": (*FLOW, "outcome"),
    "llm_d_epp_flow_control_dispatch_cycle_duration_seconds_bucket": (),
    "llm_d_epp_plugin_duration_seconds_bucket": (*PLUGIN, "extension_point"),
    "llm_d_epp_datalayer_poll_errors_total": ("source_type",),
    "llm_d_epp_datalayer_extract_errors_total": ("source_type", "extractor_type"),
    "llm_d_epp_extproc_streams_total": ("code",),
}
CONFIG = config(
    "prefix-cache-scorer",
    "inflight-load-producer",
    ("predicted-latency-producer", {"streamingMode": True}),
    featureGates=["flowControl"],
)
STREAM = PROMPT | {"prompt": "Say something. " * 60, "max_tokens": 24, "stream": True}
STREAM |= {"stream_options": {"include_usage": True}}
# Each round takes some 0.3 s. Rates need two scrapes, and predictions some timed replies.
MOST_ROUNDS = 100


def grafana_queries():
    panels = json.loads((processes.ROOT / "deploy/grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [query.replace("$__rate_interval", "1m") for query in queries]


def unanswered(server, wanted):
    return {
        query: labels
        for query, labels in wanted.items()
        if not any(
            math.isfinite(value) and found.keys() >= set(labels)
            for found, value in server.query(query)
        )
    }


async def test_every_query_of_our_dashboard_and_of_llm_d_returns_data(lab):
    router = await lab.picker(*await lab.vllm(2), config=CONFIG, ttft_target_ms=1000)
    server = await asyncio.to_thread(lab.stack.enter_context, prometheus([router.admin_url]))
    wanted = LLM_D | dict.fromkeys(grafana_queries(), ())
    assert await asyncio.to_thread(unanswered, server, wanted), "there has been no request yet"
    for number in range(MOST_ROUNDS):
        # New prompts reach both servers, whose speeds can then be compared.
        bodies = [STREAM | {"prompt": f"Say {number} and {n}. " * 60} for n in range(3)]
        bodies += [STREAM] * 2 + [PROMPT | {"model": "unknown"}]
        await asyncio.gather(*map(router.post, bodies))
        if not (wanted := await asyncio.to_thread(unanswered, server, wanted)):
            break
        await asyncio.sleep(0.2)
    assert not wanted

    page = (await router.get("/metrics", admin=True)).body
    lint = await asyncio.to_thread(
        subprocess.run, [PROMTOOL, "check", "metrics"], input=page, capture_output=True
    )
    # It takes the "d" of llm_d for days.
    lines = filter(None, lint.stderr.decode().splitlines())
    assert not [line for line in lines if not re.match("llm_d_.* abbreviated units$", line)]
