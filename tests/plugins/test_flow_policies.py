"""Program-aware fairness, agent sessions, the reflective ceiling, and a band's own TTL."""

import pytest

from tests.harness import config
from warmroute.core import Usage
from warmroute.testing import Router, endpoint, request


def gated(*plugins, slots=1, **section):
    section["saturationDetector"] = {"pluginRef": "concurrency-detector"}
    detector = "concurrency-detector", {"maxConcurrency": slots}
    text = config(detector, *plugins, featureGates=["flowControl"], flowControl=section)
    return Router(text, [endpoint("a")])


def next_tenant(history, **parameters):
    """Each of `history` is a tenant, its usage, and the pause after it. Then x and y queue."""
    band = {"fairnessPolicyRef": "program-aware-fairness"}
    router = gated(("program-aware-fairness", parameters), defaultPriorityBand=band)
    for tenant, usage, pause in history:
        router.send(request("word" * 500, tenant=tenant)).finish(usage)
        router.advance(pause)
    blocker, waiting = router.send(), {}
    for tenant in "xy":
        waiting[tenant] = router.send(request(tenant=tenant))
        router.advance(0.01)
    blocker.finish()
    router.advance(0.01)
    (sent,) = (tenant for tenant, call in waiting.items() if not call.held)
    return sent


LONG_AGO = [("x", Usage(1000, 0), 120), ("y", Usage(300, 0), 0)]
WHOLE = {"lasHalfLifeSeconds": 0}
TURNS = {
    "at first the longest wait goes": ([], {}, "x"),
    "the least served goes": ([("x", Usage(100, 0), 0)], {}, "y"),
    "output counts twice": ([("x", Usage(1, 60), 0), ("y", Usage(100, 0), 0)], {}, "y"),
    "without usage the prompt is estimated": ([("x", Usage(), 0), ("y", Usage(9, 9), 0)], {}, "y"),
    "waiting can outweigh service": ([("x", Usage(100, 0), 0)], {"lasWeightHeadWait": 1}, "x"),
    "service fades": (LONG_AGO, {}, "x"),
    "unless told not to": (LONG_AGO, WHOLE, "y"),
    "an idle tenant is forgotten": (
        LONG_AGO,
        WHOLE | {"evictionTtlSeconds": 100, "evictionSweepSeconds": 10},
        "x",
    ),
}


@pytest.mark.parametrize(("history", "parameters", "want"), TURNS.values(), ids=TURNS)
def test_program_aware_fairness(history, parameters, want):
    assert next_tenant(history, **parameters) == want


IDENTITIES = {
    "no session": ({}, {}, "default-flow"),
    "an agent's header": ({"session_id": "s"}, {}, "s"),
    "in llm-d's order": ({"session-id": "late", "x-claude-code-session-id": "s"}, {}, "s"),
    "an added header first": ({"x-session-affinity": "late", "x-mine": "s"}, {}, "s"),
    "a named tenant wins": ({"session-id": "s"}, {"tenant": "team"}, "team"),
    "a long id is cut": ({"session-id": "s" * 999}, {}, "s" * 256),
}


@pytest.mark.parametrize(("headers", "fields", "want"), IDENTITIES.values(), ids=IDENTITIES)
def test_a_request_waits_in_the_flow_of_its_agent_session(headers, fields, want):
    router = gated(("agent-identity", {"additionalSessionHeaders": ["X-Mine"]}))
    router.send()
    router.send(request(headers=headers, **fields))
    queues = router.dispatcher.admission.flow_control.queues.values()
    assert [flow for queue in queues if queue.bands for flow in queue.bands[0].flows] == [want]


@pytest.mark.parametrize(
    ("priority", "busy", "want"),
    [(1, 9, 8), (0, 6, 8), (0, 8, 2), (-1, 4, 8), (-1, 8, 2), (-1, 10, 0)],
)
def test_the_reflective_ceiling_slows_low_priorities_as_servers_fill(priority, busy, want):
    policy = "soft-reflective-ceiling-policy"
    bands = [{"priority": each} for each in (1, 0, -1)]
    router = gated(policy, slots=10, usageLimitPolicyPluginRef=policy, priorityBands=bands)
    for _ in range(busy):
        router.send(request(priority=1))
    at_once = 0
    for _ in range(8):
        call = router.send(request(priority=priority))
        at_once += not call.held
        call.flight.cancel(0)
    assert at_once == want


def test_a_band_s_own_ttl_replaces_the_usual_one():
    bands = [{"priority": n, "defaultRequestTTL": ttl} for n, ttl in ((1, "1s"), (2, "0s"))]
    router = gated(defaultRequestTTL="2s", priorityBands=bands)
    router.send()
    calls = [router.send(request(priority=priority)) for priority in (0, 1, 2)]
    router.advance(1.1)
    assert [call.held for call in calls] == [True, False, True]
    router.advance(1)
    assert [call.held for call in calls] == [False, False, True]
