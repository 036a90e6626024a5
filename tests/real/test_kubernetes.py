"""The chart and pool discovery against a real API server. The router has only the chart's role."""

import json
import os
import signal
import subprocess
import urllib.error
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests import processes
from tests.harness import PROMPT, config
from tests.real.cluster import EVERY_OPTION, Cluster, guide_blocks, render
from tests.real.test_replicas import PREVIOUS_RELEASE
from tests.real.traffic import failures, next_servers, steady
from warmroute.config.settings import Settings

CRDS = Path(__file__).parents[3] / "shared/data/crds"
PORT = processes.free_port()
POOL = {"name": "pool", "create": True, "selector": {"app": "vllm"}, "targetPorts": [PORT]}
VALUES = {
    "standalone": {"pool": POOL, "workers": 2, "ttftTargetMs": 2000, "tpotTargetMs": 50},
    "by selector": {"pool": POOL | {"name": "", "create": False}, "config": config("risk-picker")},
    "for a gateway": {
        "pool": POOL,
        "mode": "picker",
        "replicas": 2,
        "store": {"secret": "s", "keysSecret": "k"},
    },
    "with Istio and Prometheus": {
        "pool": POOL,
        "mode": "picker",
        "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "destinationRule": {"enabled": True},
    },
    "with Envoy": {
        "pool": POOL,
        "mode": "picker",
        "envoy": {"enabled": True, "replyBodies": False},
    },
}


def schemaless(group, version, kind):
    served = {"name": version, "served": True, "storage": True}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    notes = {"api-approved.kubernetes.io": "unapproved"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{group}", "annotations": notes},
        "spec": {
            "group": group,
            "names": names,
            "scope": "Namespaced",
            "versions": [served | {"schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_api()
        if CRDS.is_dir():
            cluster.kubectl("apply", "--server-side", "-f", CRDS, check=False)
        else:  # Then the chart's InferencePool is not checked against its schema.
            cluster.apply(schemaless("inference.networking.k8s.io", "v1", "InferencePool"))
            for kind in ("InferenceObjective", "InferenceModelRewrite"):
                cluster.apply(schemaless("llm-d.ai", "v1alpha2", kind))
        cluster.apply(schemaless("monitoring.coreos.com", "v1", "ServiceMonitor"))
        cluster.apply(schemaless("monitoring.coreos.com", "v1", "PrometheusRule"))
        cluster.apply(schemaless("keda.sh", "v1alpha1", "ScaledObject"))
        cluster.apply(schemaless("networking.istio.io", "v1", "DestinationRule"))
        cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")
        with ExitStack() as stack:
            for number in range(2, 7):
                flags = ["--host", f"127.0.0.{number}", "--port", PORT, "--adapters", "v2"]
                stack.enter_context(processes.fleet(1, *flags))
            yield cluster


@pytest.fixture
def install(cluster):
    """Applies the chart, and runs its container's command with its service account's token."""

    def start(name):
        cluster.apply(text := render(VALUES[name]))
        stack.callback(cluster.kubectl, "delete", "-f-", given=text)
        objects = by_kind(text)
        command, *flags = objects["Deployment"]["spec"]["template"]["spec"]["containers"][0]["args"]
        flags = [flag for flag in flags if not flag.startswith("--config-file")]
        if text := objects["ConfigMap"]["data"]["config.yaml"]:
            flags += ["--config-text", text]
        token = cluster.kubectl("create", "token", "router").strip()
        env = {"KUBECONFIG": cluster.kubeconfig(token, "router")}
        router = processes.router([], *flags, "--name-endpoint", command=command, env=env)
        program = stack.enter_context(router)
        program.env = env
        return program

    with ExitStack() as stack:
        yield start
    cluster.kubectl("delete", "pods", "--all", "--force", "--wait=false", check=False)


def by_kind(text):
    """The router's own objects, without Valkey's."""
    found = yaml.safe_load_all(text)
    return {each["kind"]: each for each in found if each["metadata"]["name"] != "router-valkey"}


def has(router, *pods):
    names = [f"{pod}-rank-0" for pod in pods]
    router.wait_until(
        lambda: sorted(e["name"] for e in router.endpoints() if e["healthy"]) == names
    )
    return set(names)


@pytest.fixture
def restricted(cluster):
    """The API server then warns of any pod that falls short of that Pod Security Standard."""
    level = "pod-security.kubernetes.io/warn"
    cluster.kubectl("label", "--overwrite", "namespace", "default", f"{level}=restricted")
    yield cluster
    cluster.helm("uninstall", "router", "--ignore-not-found")
    cluster.kubectl("label", "namespace", "default", f"{level}-")


INSTALLS = VALUES | {
    "defaults": {"pool": {"selector": {"app": "vllm"}}},
    "every option": EVERY_OPTION,
    "every option, standalone": EVERY_OPTION | {"mode": "standalone", "envoy": {}},
    "every option, for a gateway": EVERY_OPTION
    | {
        "envoy": {},
        "service": {"type": "NodePort"},
        "destinationRule": {"enabled": True, "clusterDomain": "example", "tls": {"sni": "picker"}},
        "networkPolicy": {"gateways": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
    },
}


@pytest.mark.parametrize("name", INSTALLS)
def test_the_chart_installs_under_the_restricted_standard(restricted, name):
    assert "STATUS: deployed" in restricted.install(INSTALLS[name])
    assert "deployment.apps/router\n" in restricted.kubectl("get", "deployments", "-oname")


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"podAnotations": {}}, "podAnotations"),
        ({"tolerations": [{"efect": "NoExecute"}]}, "efect"),
    ],
)
def test_a_misspelt_key_fails_the_install(restricted, values, key):
    with pytest.raises(AssertionError, match=key):
        restricted.install(INSTALLS["defaults"] | values)


def test_the_previous_release_upgrades_with_its_values_and_secrets_then_stay(restricted, tmp_path):
    archive = ["git", "archive", f"{PREVIOUS_RELEASE}:deploy/chart"]
    tar = subprocess.run(archive, cwd=processes.ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x"], input=tar, cwd=tmp_path, check=True)
    values = yaml.safe_load((tmp_path / "values.yaml").read_text())
    values |= {"pool": POOL, "teams": {"secret": "teams"}}

    def generated():
        found = restricted.call("secrets?labelSelector=app.kubernetes.io/instance")["items"]
        return {key: value for each in found for key, value in each["data"].items()}

    restricted.install(values, tmp_path)
    restricted.install(values)
    assert (first := generated()).keys() == {"keys", "password", "token"}
    restricted.install(values | {"image": "warmroute:next"})
    assert generated() == first


def test_the_guide_s_servers_get_time_to_finish_their_streams(cluster):
    found = {each.get("kind"): each for each in guide_blocks("autoscaling.md")}
    for kind in ("Deployment", "HorizontalPodAutoscaler"):
        cluster.apply(found[kind], "--dry-run=server")
    pod = found["Deployment"]["spec"]["template"]["spec"]
    (vllm,) = pod["containers"]
    finishing = int(dict(arg.partition("=")[::2] for arg in vllm["args"])["--shutdown-timeout"])
    noticing = vllm["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert finishing >= Settings.drain_timeout and noticing > 0
    assert pod["terminationGracePeriodSeconds"] > noticing + finishing


def test_pods_come_and_go_and_the_api_restarts_with_no_failed_request(cluster, install):
    cluster.add_pod("a", "127.0.0.2")
    cluster.add_pod("other", "127.0.0.6", labels={"app": "other"})
    router = install("standalone")
    has(router, "a")
    with steady(router.url) as results:
        cluster.add_pod("b", "127.0.0.3")
        cluster.add_pod("c", "127.0.0.4", finalizers=["example.com/hold"])
        cluster.add_pod("d", "127.0.0.5")
        assert has(router, "a", "b", "c", "d") == next_servers(router, results)
        cluster.set_status("a", ready=False)
        assert has(router, "b", "c", "d") == next_servers(router, results)
        cluster.set_status("a", ready=True)
        cluster.kubectl("delete", "pod", "c", "--wait=false")  # Terminating, yet ready.
        cluster.set_status("d", ready=True, podIP=None, podIPs=None)
        assert has(router, "a", "b") == next_servers(router, results)

        cluster.api.kill()
        router.wait_until(lambda: "so keeping those known" in router.output)
        assert has(router, "a", "b") == next_servers(router, results)
        cluster.start_api()
        cluster.add_pod("e", "127.0.0.5")
        assert has(router, "a", "b", "e") == next_servers(router, results)
        cluster.set_status("e", ready=False)
        assert has(router, "a", "b") == next_servers(router, results)
    assert not failures(results)
    # A pod is deleted while the watch is down. The leader is paused so that it cannot see it go.
    cluster.api.kill()
    leader = int(Path(f"/proc/{router.pid}/task/{router.pid}/children").read_text().split()[0])
    os.kill(leader, signal.SIGSTOP)
    cluster.start_api()
    cluster.kubectl("delete", "pod", "b", "--force", check=False)
    cluster.kubectl("patch", "pod", "c", "--type=merge", "-p", '{"metadata":{"finalizers":null}}')
    os.kill(leader, signal.SIGCONT)
    with steady(router.url) as results:
        assert has(router, "a") == next_servers(router, results)
    assert not failures(results) and "does not allow" not in router.output


def test_the_picker_follows_objectives_rewrites_and_a_changed_pool(cluster, install):
    cluster.add_pod("a", "127.0.0.2")
    cluster.add_pod("b", "127.0.0.3", labels={"app": "next"})
    picker = install("with Envoy")
    has(picker, "a")
    head = {"apiVersion": "llm-d.ai/v1alpha2", "metadata": {"name": "one"}}
    rules = [{"matches": [{"model": {"value": "sql"}}], "targets": [{"modelRewrite": "v2"}]}]
    for kind, spec in (("Objective", {"priority": 5}), ("ModelRewrite", {"rules": rules})):
        cluster.apply(
            head | {"kind": f"Inference{kind}", "spec": spec | {"poolRef": {"name": "pool"}}}
        )
    with processes.envoy(picker.port) as envoy:
        url, ask = envoy.url + "/v1/completions", PROMPT | {"model": "sql"}
        picker.wait_until(lambda: json.loads(processes.fetch(url, ask))["model"] == "sql")
        assert picker.metric("llm_d_epp_request_total", target_model_name="v2")
        assert "the highest priority of the objectives is" in picker.output
        patch = '{"spec":{"selector":{"matchLabels":{"app":"next"}}}}'
        with steady(envoy.url) as results:
            cluster.add_pod("c", "127.0.0.4")
            has(picker, "a", "c")
            cluster.set_status("a", ready=False)
            assert has(picker, "c") == next_servers(picker, results)
        assert not failures(results)
        cluster.kubectl("patch", "inferencepool", "pool", "--type=merge", "-p", patch)
        has(picker, "b")


def test_v1_objectives_are_followed_as_the_pool_s_labels_change(cluster, install):
    crd = schemaless("llm-d.ai", "v1", "InferenceObjective")
    version = crd["spec"]["versions"][0] | {"storage": False}
    patch = [{"op": "add", "path": "/spec/versions/-", "value": version}]
    # The version that is stored must keep the new fields.
    patch += [{"op": "replace", "path": "/spec/versions/0/schema", "value": version["schema"]}]
    cluster.kubectl("patch", "crd", crd["metadata"]["name"], "--type=json", "-p", json.dumps(patch))
    cluster.kubectl("delete", "inferenceobjectives", "--all")
    spec = {"priority": 5, "poolSelector": {"matchLabels": {"tier": "gold"}}}
    given = {"apiVersion": "llm-d.ai/v1", "kind": "InferenceObjective", "metadata": {"name": "v1"}}
    path = "/apis/llm-d.ai/v1/namespaces/default/inferenceobjectives"  # Past kubectl's cache.
    cluster.kubectl("create", "--raw", path, "-f-", given=given | {"spec": spec})
    cluster.add_pod("a", "127.0.0.2")
    has(router := install("standalone"), "a")
    applied = "the highest priority of the objectives is"
    assert applied not in router.output
    cluster.kubectl("label", "inferencepool", "pool", "tier=gold")
    router.wait_until(lambda: applied in router.output)


def test_pods_by_selector_need_no_pool(cluster, install):
    cluster.add_pod("a", "127.0.0.2")
    has(install("by selector"), "a")


def test_the_sidecar_s_allow_list_is_the_pool(cluster, install):
    cluster.add_pod("a", "127.0.0.2")
    env, port = install("standalone").env, processes.free_port()
    with processes.fleet(1) as decoder:
        flags = ["--port", port, "--model-server-port", decoder.urls[0].rpartition(":")[2]]
        command = [*processes.WARMROUTE, "sidecar", *flags, "--inference-pool", "default/pool"]
        with processes.running(command, env) as sidecar:

            def ask(host):
                peer = {"x-prefiller-host-port": f"{host}:{PORT}"}
                return processes.fetch(
                    f"http://127.0.0.1:{port}/v1/completions", PROMPT, headers=peer
                )

            sidecar.wait_until(lambda: ask("127.0.0.2"))
            with pytest.raises(urllib.error.HTTPError, match="403"):
                ask("127.0.0.3")


def rendered(name):
    return by_kind(render(VALUES[name]))


@pytest.mark.parametrize("name", ["standalone", "for a gateway", "with Envoy"])
def test_a_created_pool_always_names_its_picker_and_fails_closed(name):
    ref = rendered(name)["InferencePool"]["spec"]["endpointPickerRef"]
    assert ref == {"name": "router", "port": {"number": 9002}, "failureMode": "FailClose"}


def test_the_monitor_and_the_destination_rule_lead_to_the_service_s_ports():
    objects = rendered("with Istio and Prometheus")
    service, monitor = objects["Service"], objects["ServiceMonitor"]
    ports = {port["name"]: port["port"] for port in service["spec"]["ports"]}
    assert monitor["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert ports[monitor["spec"]["endpoints"][0]["port"]] == 9090
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    rule = objects["DestinationRule"]["spec"]
    (policy,) = rule["trafficPolicy"]["portLevelSettings"]
    assert rule["host"] == "router.default.svc.cluster.local"
    assert (policy["port"]["number"], policy["tls"]["mode"]) == (ports["grpc"], "SIMPLE")
    assert not {"ServiceMonitor", "DestinationRule"} & rendered("for a gateway").keys()


def test_the_chart_listens_on_ipv4_and_ipv6():
    (container,) = rendered("standalone")["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert {each["value"] for each in container["env"] if each["name"].endswith("_HOST")} == {"*"}
    text = rendered("with Envoy")["ConfigMap"]["data"]["envoy.yaml"]
    (listener,) = yaml.safe_load(text)["static_resources"]["listeners"]
    both = {"address": "::", "ipv4_compat": True, "port_value": 8081}
    assert listener["address"]["socket_address"] == both
    subprocess.run([processes.ENVOY, "--mode", "validate", "--config-yaml", text], check=True)
