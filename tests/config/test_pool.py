import pytest

from warmroute.config.pool import Pool, endpoints_of, objectives_of, selection_of


def pod(meta=None, **status):
    ready = {"podIP": "fd00::1", "conditions": [{"type": "Ready", "status": "True"}]}
    metadata = {"name": "p", "namespace": "n", "labels": {"app": "vllm"}} | (meta or {})
    return {"metadata": metadata, "spec": {"nodeName": "node"}, "status": ready | status}


def test_each_target_port_is_an_endpoint():
    found = endpoints_of(pod(), [8000, 8001])
    assert {e.id: e.url for e in found} == {
        "n/p-rank-0": "http://[fd00::1]:8000",
        "n/p-rank-1": "http://[fd00::1]:8001",
    }
    assert found[0].labels == {"app": "vllm", "kubernetes.io/hostname": "node"}
    narrowed = pod({"annotations": {"llm-d.ai/active-ports": "1, 8001"}})
    assert [(e.name, e.rank) for e in endpoints_of(narrowed, [8000, 8001])] == [("p-rank-1", 1)]


def test_a_pod_s_only_port_stands_for_all_its_ranks():
    assert [e.rank for e in endpoints_of(pod(), [8000])] == [None]


UNFIT = {
    "unready": pod(conditions=[{"type": "Ready", "status": "False"}]),
    "pending": {"metadata": {"name": "p"}, "status": None},
    "no address": pod(podIP=""),
    "terminating yet ready": pod({"deletionTimestamp": "2026-01-01T00:00:00Z"}),
}


@pytest.mark.parametrize("unfit", UNFIT.values(), ids=UNFIT)
def test_pods_that_get_no_requests(unfit):
    assert endpoints_of(unfit, [8000]) == []


def test_both_versions_of_a_pool():
    new = {"selector": {"matchLabels": {"a": "b", "c": "d"}}, "targetPorts": [{"number": 1}]}
    old = {"selector": {"a": "b", "c": "d"}, "targetPortNumber": 1}
    assert selection_of({"spec": new}) == selection_of({"spec": old}) == ("a=b,c=d", (1,))


def test_the_oldest_rewrite_of_our_pool_wins_and_a_bad_one_is_skipped(caplog):
    def rewrite(year, target, pool="ours"):
        spec = {"poolRef": {"name": pool}, "rules": [{"targets": [{"modelRewrite": target}]}]}
        metadata = {"name": f"r{year}", "creationTimestamp": f"{year}-01-01T00:00:00Z"}
        head = {"apiVersion": "llm-d.ai/v1alpha2", "kind": "InferenceModelRewrite"}
        return head | {"metadata": metadata, "spec": spec}

    objects = [
        rewrite(2026, "new"),
        rewrite(2025, "old"),
        rewrite(2024, "x", "other"),
        rewrite(2023, ""),
    ]
    assert objectives_of(objects, Pool("n", "ours")).rewrites[""].models == ["old"]
    assert "skipping the InferenceModelRewrite r2023" in caplog.text


def requires(operator, *values):
    terms = [{"key": "tier", "operator": operator, "values": list(values)}]
    return {"poolSelector": {"matchExpressions": terms}}


@pytest.mark.parametrize(
    ("spec", "applies"),
    [
        ({"poolRefs": [{"name": "other"}, {"name": "ours"}]}, True),
        ({"poolRefs": [{"name": "ours", "group": "example.com"}]}, False),
        ({"poolRefs": [{"name": "other"}], "poolSelector": {}}, True),
        ({"poolRefs": [{"name": "ours"}], "poolSelector": {"matchLabels": {"a": "b"}}}, True),
        ({"poolSelector": {"matchLabels": {"tier": "gold"}}}, True),
        ({"poolSelector": {"matchLabels": {"tier": "gold", "a": "b"}}}, False),
        (requires("In", "gold", "silver"), True),
        (requires("NotIn", "gold"), False),
        (requires("Exists"), True),
        (requires("DoesNotExist"), False),
        (requires("Resembles"), False),
        ({}, False),
    ],
)
def test_an_objective_applies_by_any_of_its_references_or_by_its_selector(spec, applies):
    head = {"apiVersion": "llm-d.ai/v1", "kind": "InferenceObjective", "metadata": {"name": "o"}}
    objects = [head | {"spec": spec | {"priority": 5}}]
    found = objectives_of(objects, Pool("n", "ours"), {"tier": "gold"})
    assert found.priorities == ({"o": 5} if applies else {})
