"""llm-d's latency types: first on given predictions, and then on learned ones."""

from collections import Counter

import pytest

from tests.harness import config
from warmroute.config import load_text
from warmroute.core import Usage
from warmroute.plugins.latency.model import Latency, LatencyModel
from warmroute.testing import Router, endpoint, request

PRODUCER = "predicted-latency-producer"
STREAMING = (PRODUCER, {"streamingMode": True})
TARGETS = {"ttft_target": 1.0, "tpot_target": 0.05}
BETWEEN = {"ttft_target": 60, "tpot_target": 0.03}


@pytest.fixture
def predicting(monkeypatch):
    """A router of busy servers, whose TTFT and TPOT are given by name."""

    def build(latencies, *plugins, idle="", **fields):
        def predict(model, cycle):
            pairs = ((e, latencies[e.name]) for e in cycle.candidates)
            return {e: Latency(ttft, tpot, ttft + 100 * tpot) for e, (ttft, tpot) in pairs}

        monkeypatch.setattr(LatencyModel, "predict", predict)
        fleet = [endpoint(name, in_flight=name not in idle, **fields) for name in latencies]
        return Router(config(*plugins), fleet)

    return build


def totals(router, prompt="", **fields):
    call = router.send(request(prompt, **fields))
    call.flight.cancel(router.now)
    return call.record["profiles"]["default"]["totals"]


FITS = {"roomy": (0.2, 0.01), "tight": (0.9, 0.04), "late": (2, 0.01)}
MISSES = {"tpot": (0.1, 0.9), "ttft": (1.1, 0.01), "both": (1.01, 0.051)}
SCORES = {  # predictions, parameters, idle servers, scores in 101ths
    "the tightest fit wins": (FITS, {}, "", {"roomy": 1, "tight": 101, "late": 0}),
    "or the roomiest": (
        FITS,
        {"headroomSelectionStrategy": "most"},
        "",
        {"roomy": 101, "tight": 1, "late": 0},
    ),
    "an idle server that misses does not beat a fit": (
        FITS,
        {},
        "late",
        {"roomy": 1, "tight": 101, "late": 0},
    ),
    "missing only TPOT is best": (MISSES, {}, "", {"tpot": 51, "ttft": 0, "both": 0}),
    "an idle server comes before that": (MISSES, {}, "both", {"tpot": 0, "ttft": 0, "both": 51}),
    "the smallest miss wins under either strategy": (
        {"near": (1.1, 0.01), "far": (3, 0.01), "both": (1.01, 0.051)},
        {"headroomSelectionStrategy": "most"},
        "",
        {"near": 101, "far": 1, "both": 0},
    ),
    "the weights blend the two": (
        {"a": (0.9, 0.01), "b": (0.1, 0.04)},
        {"ttftWeight": 3, "tpotWeight": 1},
        "",
        {"a": 76, "b": 26},
    ),
    "a weight of 0 never counts": (
        {"a": (0.9, 0.01), "b": (0.1, 0.01)},
        {"ttftWeight": 0, "tpotWeight": 1},
        "",
        {"a": 51, "b": 51},
    ),
}


@pytest.mark.parametrize(("latencies", "parameters", "idle", "want"), SCORES.values(), ids=SCORES)
def test_scores(predicting, latencies, parameters, idle, want):
    router = predicting(latencies, STREAMING, ("latency-scorer", parameters), idle=idle)
    assert {name: round(s * 101) for name, s in totals(router, **TARGETS).items()} == want


def test_without_predictions_the_score_is_from_kv_use_queue_and_prefix():
    fleet = [endpoint("a", kv_usage=0.5, waiting=4), endpoint("b", kv_usage=0.2, waiting=1)]
    router = Router(config(("latency-scorer", {"compositeQueueWeight": 2})), fleet)
    assert totals(router, "x" * 999) == pytest.approx({"a": 0.5 / 4, "b": 2.3 / 4})
    assert totals(router, "x" * 999)["b"] == pytest.approx(3.3 / 4)


def tier(epsilon=0):
    return "slo-headroom-tier-filter", {"epsilonExploreNeg": epsilon}


def test_the_tier_filter_keeps_those_on_target_and_never_nobody(predicting):
    assert [*totals(predicting(FITS, STREAMING, tier()), **TARGETS)] == ["roomy", "tight"]
    assert [*totals(predicting(MISSES, STREAMING, tier()), **TARGETS)] == [*MISSES]
    router = predicting(FITS, STREAMING, tier(0.2))
    seen = Counter(tuple(totals(router, **TARGETS)) for _ in range(300))
    assert len(seen) == 2
    assert seen["late",] == pytest.approx(60, abs=20)


def test_without_streaming_mode_the_ttft_target_is_for_the_whole_reply(predicting):
    router = predicting(FITS, PRODUCER, tier())
    assert [*totals(router, ttft_target=3.5, tpot_target=1e-6)] == ["roomy", "late"]


def test_the_buffer_factor_tightens_the_tpot_target(predicting):
    producer = PRODUCER, {"streamingMode": True, "sloBufferFactor": 0.5}
    assert [*totals(predicting(FITS, producer, tier()), **TARGETS)] == ["roomy"]


def test_the_strictest_tpot_target_on_a_server_holds_for_newcomers(predicting):
    router = predicting({"a": (0.1, 0.04), "b": (0.1, 0.04)}, STREAMING, tier())
    strict = router.send(request(ttft_target=1, tpot_target=0.02)).endpoint
    assert set(totals(router, **TARGETS)) == {"a", "b"} - {strict}


def test_a_prefill_server_is_not_judged_by_tpot(predicting):
    producer = PRODUCER, {"streamingMode": True, "endpointRoleLabel": "role"}
    router = predicting(MISSES, producer, tier(), labels={"role": "prefill"})
    assert [*totals(router, **TARGETS)] == ["tpot"]


def test_a_producer_that_only_learns_filters_nothing(predicting):
    producer = PRODUCER, {"streamingMode": True, "predictInProduce": False}
    assert [*totals(predicting(FITS, producer, tier()), **TARGETS)] == [*FITS]


SHEDDABLE = {"priority": -1, **TARGETS}
ADMISSIONS = {  # predictions, the servers, the request, whether it is let in
    "nobody can meet the targets": (MISSES, {}, SHEDDABLE, False),
    "one server can": (FITS, {}, SHEDDABLE, True),
    "one is idle": (MISSES, {"idle": "both"}, SHEDDABLE, True),
    "their caches are nearly empty": (MISSES, {"kv_usage": 0.01}, SHEDDABLE, True),
    "it is not sheddable": (MISSES, {}, TARGETS, True),
    "it has no targets": (MISSES, {}, {"priority": -1}, True),
}


@pytest.mark.parametrize(("given", "fleet", "fields", "want"), ADMISSIONS.values(), ids=ADMISSIONS)
def test_admission(predicting, given, fleet, fields, want):
    fleet = {"kv_usage": 0.5, "waiting": 0, **fleet}
    router = predicting(given, STREAMING, "latency-slo-admitter", **fleet)
    refusal = router.send(request(**fields)).refusal
    assert (refusal is None) == want
    assert want or "latency targets" in refusal.message


@pytest.mark.parametrize(("warm_ttft", "sticks"), [(0.55, True), (0.65, False)])
def test_affinity_is_dropped_when_the_warm_server_is_predicted_late(predicting, warm_ttft, sticks):
    latencies = {"a": (0.1, 0.01), "b": (0.1, 0.01)}
    parameters = {"ttftSource": "latencyPredictor", "maxTTFTPenaltyMs": 500}
    router = predicting(latencies, STREAMING, ("prefix-cache-affinity-filter", parameters))
    warm = router.send("x" * 999).finish().endpoint
    latencies[warm] = warm_ttft, 0.01
    assert [*totals(router, "x" * 999)] == ([warm] if sticks else ["a", "b"])


def test_naming_predictions_that_the_affinity_filter_will_not_read_gives_a_warning():
    text = config(("prefix-cache-affinity-filter", {"latencyPredictionInfoProducerName": "x"}))
    assert "has no effect" in str(*load_text(text).warnings)


@pytest.fixture
def trained():
    """It has seen the replies of a server with a TPOT of 20 ms, and of one with 80 ms."""
    router = Router(config(STREAMING, tier(), "random-picker"), map(endpoint, ("fast", "slow")))
    assert [*totals(router, "x" * 4000, **BETWEEN)] == ["fast", "slow"]
    for number in range(200):
        call = router.send(request(f"{number:04}" * 1000, stream=True))
        pace = 4 if call.endpoint == "slow" else 1
        router.advance(0.1 * pace)
        call.first_token()
        router.advance(99 * 0.02 * pace)
        call.finish(Usage(1000, 100))
    return router


def test_it_learns_from_replies_which_server_is_slow(trained):
    assert [*totals(trained, "y" * 4000, **BETWEEN)] == ["fast"]


def test_a_server_that_keeps_prefilling_is_predicted_to_stream_slowly_until_it_stops(trained):
    for number in range(40):
        call = trained.send(request(f"n{number:03}" * 1000, stream=True, **BETWEEN))
        trained.advance(0.1)
        call.first_token().flight.cancel(trained.now)
    assert [*totals(trained, "y" * 4000, **BETWEEN)] == ["fast", "slow"]
    trained.advance(30)
    assert [*totals(trained, "y" * 4000, **BETWEEN)] == ["fast"]
