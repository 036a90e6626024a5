"""What the chart closes or keeps apart unless told otherwise, as real Helm renders it."""

from base64 import b64decode

import pytest

from tests.real import cluster
from warmroute.config import store_keys
from warmroute.config.settings import Settings

STORE, TEAMS = {"store": {"url": "redis://valkey"}}, {"teams": {"secret": "teams"}}


def rendered(**values):
    return cluster.rendered({"pool": {"name": "pool"}} | values)


def pod(objects):
    return objects["Deployment", "router"]["spec"]["template"]["spec"]


def secret_in(objects, variable):
    (entry,) = (e for e in pod(objects)["containers"][0]["env"] if e["name"] == variable)
    where = entry["valueFrom"]["secretKeyRef"]
    return where, b64decode(objects["Secret", where["name"]]["data"][where["key"]]).decode()


def test_a_store_gets_a_random_key_and_the_releases_own_channel():
    objects = rendered(**STORE, **TEAMS)
    _, key = secret_in(objects, store_keys.VARIABLE)
    assert store_keys.from_lines([key]) == (key,)
    assert key != secret_in(rendered(**STORE), store_keys.VARIABLE)[1]
    assert "--store-channel=warmroute:default/router" in pod(objects)["containers"][0]["args"]


def test_teams_get_a_metrics_token_that_prometheus_sends():
    objects = rendered(**TEAMS, serviceMonitor={"enabled": True})
    where, token = secret_in(objects, "WARMROUTE_METRICS_TOKEN")
    (scrape,) = objects["ServiceMonitor", "router"]["spec"]["endpoints"]
    assert len(token) >= 32 and scrape["authorization"] == {"credentials": where}


def test_no_secret_is_made_where_the_user_gives_one():
    store = STORE["store"] | {"keysSecret": "mine"}
    objects = rendered(**TEAMS, store=store, metricsToken={"secret": "mine"})
    assert "Secret" not in {kind for kind, _ in objects}


@pytest.mark.parametrize("values", [TEAMS, {"adapters": {"list": [{"name": "a", "path": "/a"}]}}])
def test_replicas_with_teams_or_adapters_need_a_store(values):
    assert rendered(replicas=2, **values)
    with pytest.raises(AssertionError, match="need a store"):
        rendered(replicas=2, **values, valkey={"enabled": False})


def test_only_gateways_reach_the_picker():
    gateways, anyone = rendered(mode="picker")["NetworkPolicy", "router"]["spec"]["ingress"]
    assert gateways["from"] and gateways["ports"] == [{"port": 9002}]
    open_ports = {n for each in anyone["ports"] for n in range(each["port"], each["endPort"] + 1)}
    assert 9002 not in open_ports and {9003, 9090} <= open_ports


def test_only_the_routers_reach_valkey_and_no_policy_admits_everyone():
    objects = rendered()
    assert ("NetworkPolicy", "router") not in objects
    policy = objects["NetworkPolicy", "router-valkey"]["spec"]
    routers, valkey = (
        objects["Deployment", name]["spec"]["selector"] for name in ("router", "router-valkey")
    )
    assert policy["podSelector"] == valkey != routers
    assert policy["ingress"] == [{"from": [{"podSelector": routers}], "ports": [{"port": 6379}]}]


@pytest.mark.parametrize(
    ("values", "port"), [({}, 8080), ({"mode": "picker", "envoy": {"enabled": True}}, 8081)]
)
def test_listed_clients_alone_reach_the_pod_s_own_port(values, port):
    clients = [{"podSelector": {"matchLabels": {"app": "agent"}}}]
    policy = rendered(**values, networkPolicy={"clients": clients})["NetworkPolicy", "router"]
    callers, anyone = policy["spec"]["ingress"]
    assert callers == {"from": clients, "ports": [{"port": port}]}
    assert not any(each["port"] <= port <= each["endPort"] for each in anyone["ports"])


@pytest.mark.parametrize("store", [{"url": "redis://mine"}, {"secret": "mine"}])
def test_the_user_s_store_takes_the_place_of_the_chart_s(store):
    assert "router-valkey" in str(rendered()) and "router-valkey" not in str(rendered(store=store))


def test_a_load_balancer_does_not_publish_the_metrics_port():
    objects = rendered(service={"type": "LoadBalancer"}, serviceMonitor={"enabled": True})
    outer, inner = (objects["Service", name]["spec"] for name in ("router", "router-metrics"))
    assert [each["port"] for each in outer["ports"]] == [8080] and "type" not in inner
    (scrape,) = objects["ServiceMonitor", "router"]["spec"]["endpoints"]
    assert scrape["port"] == inner["ports"][0]["name"]
    # The autoscaler's query goes by this label.
    assert {"targetLabel": "service", "replacement": "router"} in scrape["relabelings"]


def test_a_pod_outlasts_the_longest_answer():
    longest = Settings.drain_delay + Settings.response_timeout
    assert pod(rendered())["terminationGracePeriodSeconds"] > longest
