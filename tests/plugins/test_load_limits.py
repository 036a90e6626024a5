import pytest

from tests.harness import config
from warmroute.testing import Router, endpoint, kept, request, scores

PREFILL, ENCODE = ({"llm-d.ai/role": role} for role in ("prefill", "encode"))
UTILIZATION, CONCURRENCY = "utilization-detector", "concurrency-detector"
BY_TOKENS = {"concurrencyMode": "tokens", "maxTokenConcurrency": 100}
SATURATIONS = {
    "mean of the larger ratio": (UTILIZATION, {}, [(10, 0.0), (0, 0.4)], {}, 1.25),
    "unknown is full": (UTILIZATION, {}, [(None, None), (0, 0.0)], {}, 0.5),
    "the fuller role": (UTILIZATION, {}, [(4, 0.0), (0, 0.0)], PREFILL, 0.8),
    "encoders do not count": (UTILIZATION, {}, [(50, 0.0), (1, 0.0)], ENCODE, 0.2),
    "requests": (CONCURRENCY, {"maxConcurrency": 2}, [(0, 0)] * 2, {}, 0.25),
    "tokens": (CONCURRENCY, BY_TOKENS, [(0, 0)] * 2, {}, 0.5),
    "hybrid": (
        CONCURRENCY, {"concurrencyMode": "hybrid", "maxConcurrency": 1}, [(0, 0)] * 2, {}, 0.5
    ),
}  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "parameters", "loads", "first_labels", "want"), SATURATIONS.values(), ids=SATURATIONS
)
def test_saturation(kind, parameters, loads, first_labels, want):
    fleet = [endpoint(f"s{n}", waiting=q, kv_usage=kv) for n, (q, kv) in enumerate(loads)]
    fleet[0].labels = first_labels
    text = config((kind, parameters), flowControl={"saturationDetector": {"pluginRef": kind}})
    router = Router(text, fleet)
    router.send("word" * 100)
    assert router.dispatcher.saturation(0) == pytest.approx(want)


def test_an_overdue_scrape_counts_as_full():
    router = Router(config(), [server := endpoint("a", waiting=0, kv_usage=0)])
    server.scrape_due_at = 1.0
    assert [router.dispatcher.saturation(now) for now in (1.1, 1.3)] == [0, 1]


def limit(metric, most, **more):
    return {"conditions": [{"metric": metric, "maxValue": most}], **more}


FILTERS = {
    "under both thresholds": (UTILIZATION, {}, "a"),
    "with headroom": (UTILIZATION, {"headroom": 0.1}, "ab"),
    "all if none": (UTILIZATION, {"queueDepthThreshold": 1}, "abc"),
    "under the limit": (CONCURRENCY, {"maxConcurrency": 5}, "a"),
    "none at the limit": (CONCURRENCY, {"maxConcurrency": 1}, ""),
    "queue": ("utilization-filter", limit("waiting-queue", 5), "abc"),
    "KV": ("utilization-filter", limit("kv-cache-utilization", 0.5), "ab"),
    "in flight": ("utilization-filter", limit("active-requests", 1), "a"),
    "nobody": ("utilization-filter", limit("active-requests", 0), ""),
    "fallback": ("utilization-filter", limit("active-requests", 0, fallbackOnEmpty=True), "abc"),
}


@pytest.mark.parametrize(("kind", "parameters", "want"), FILTERS.values(), ids=FILTERS)
def test_filters(kind, parameters, want):
    loads = {"a": (1, 0.1), "b": (5, 0.1), "c": (5, 0.9)}
    fleet = [endpoint(n, waiting=q, in_flight=q, kv_usage=kv) for n, (q, kv) in loads.items()]
    assert kept(kind, parameters, fleet) == list(want)


@pytest.mark.parametrize(
    ("priority", "waiting", "want"), [(-1, 0, 0), (-1, 1, 0.096), (-1, 2, 1), (0, 9, 0)]
)
def test_the_probabilistic_admitter(priority, waiting, want):
    router = Router(config("probabilistic-admitter"), [endpoint("a", waiting=waiting)])
    refused = [bool(router.send(request(priority=priority)).refusal) for _ in range(1000)]
    assert sum(refused) / 1000 == pytest.approx(want, rel=0.25)


def test_context_length():
    ranges = {"inside": "0-10000", "exact": "1000-1000", "outside": "2000-3000", "bad": "9-1"}
    fleet = [endpoint(n, labels={"llm-d.ai/context-length-range": r}) for n, r in ranges.items()]
    fleet.append(endpoint("unlabelled"))
    want = {"inside": 0.734, "exact": 1, "outside": 0.15, "bad": 0, "unlabelled": 0.5}
    assert scores("context-length-aware", {}, fleet, "word" * 1000) == pytest.approx(want)
    left = kept("context-length-aware", {"enableFiltering": True}, fleet, "word" * 1000)
    assert left == ["inside", "exact", "unlabelled"]
