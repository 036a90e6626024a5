"""A real kube-apiserver with etcd, and Valkey, on loopback. Pods are only records."""

import json
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trustme
import yaml

from tests import processes
from tests.real.servers import REAL

BIN = REAL / "k8s/bin"
CHART = processes.ROOT / "deploy/chart"
EVERY_OPTION = yaml.safe_load(Path(__file__).with_name("every_option.yaml").read_text())


@contextmanager
def valkey(port=None):
    port = port or processes.free_port()
    command = [BIN / "valkey-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with processes.running(command) as program:
        program.port, program.url = port, f"valkey://127.0.0.1:{port}"
        yield program.wait_until(lambda: processes.listens(port))


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._port = folder, processes.free_port()
        self._etcd, peer = (f"http://127.0.0.1:{processes.free_port()}" for _ in range(2))
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.crt")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            folder / "tls.pem"
        )
        authority.private_key_pem.write_to_path(folder / "accounts.key")
        (folder / "tokens.csv").write_text("admin-token,admin,1,system:masters\n")
        self._admin = self.kubeconfig("admin-token", "admin")
        trust = urllib.request.HTTPSHandler(
            context=ssl.create_default_context(cafile=folder / "ca.crt")
        )
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)
        flags = f"--listen-client-urls {self._etcd} --advertise-client-urls {self._etcd}"
        command = [BIN / "etcd", "--data-dir", folder / "etcd", "--listen-peer-urls", peer]
        self.enter_context(processes.running([*command, *flags.split()]))

    def start_api(self):
        folder = self._folder
        flags = f"""
            --etcd-servers {self._etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1
            --secure-port {self._port} --endpoint-reconciler-type none --authorization-mode RBAC
            --tls-cert-file {folder}/tls.pem --tls-private-key-file {folder}/tls.pem
            --token-auth-file {folder}/tokens.csv --service-account-issuer test
            --service-account-key-file {folder}/accounts.key
            --service-account-signing-key-file {folder}/accounts.key
            --service-cluster-ip-range 127.1.0.0/24 --disable-admission-plugins ServiceAccount
            --min-request-timeout 5 --feature-gates WatchList=false
        """
        self.api = self.enter_context(processes.running([BIN / "kube-apiserver", *flags.split()]))
        self.api.wait_until(lambda: self.kubectl("get", "--raw", "/readyz", check=False), 120)

    def start_controllers(self):
        """Kubernetes' own, which then make and replace the pods of each Deployment."""
        flags = f"""
            --kubeconfig {self._admin} --leader-elect=false --secure-port 0
            --controllers deployment,replicaset,garbagecollector
        """
        self.enter_context(processes.running([BIN / "kube-controller-manager", *flags.split()]))

    def call(self, path, body=None, method=None):
        """For loops, where starting kubectl each time would take too much CPU."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"authorization": "Bearer admin-token", "content-type": f"application/{kind}"}
        url = f"https://127.0.0.1:{self._port}/api/v1/namespaces/default/{path}"
        data = None if body is None else json.dumps(body).encode()
        with self._opener.open(urllib.request.Request(url, data, headers, method=method)) as reply:
            return json.load(reply)

    def install(self, values, chart=CHART):
        """Or upgrades."""
        return self.helm("upgrade", "--install", "router", chart, "-f-", given=values)

    def helm(self, *arguments, given=None):
        return _helm(*arguments, "--kubeconfig", self._admin, given=given)

    def kubeconfig(self, token, name):
        server = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": "ca.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": server}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        }
        (path := self._folder / f"{name}.kubeconfig").write_text(yaml.safe_dump(config))
        return str(path)

    def kubectl(self, *arguments, given=None, check=True):
        text = given if isinstance(given, str | None) else json.dumps(given)
        command = [BIN / "kubectl", "--kubeconfig", self._admin, "--cache-dir", self._folder]
        command += arguments
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
        assert not (check and (done.returncode or "Warning" in done.stderr)), done.stderr
        return done.stdout

    def apply(self, given, *flags):
        return self.kubectl(
            "apply", "--server-side", "--validate=strict", "-f-", *flags, given=given
        )

    def add_pod(self, name, address, **meta):
        meta = {"name": name, "labels": {"app": "vllm"}} | meta
        spec = {"containers": [{"name": "vllm", "image": "none"}]}
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec})
        self.set_status(name, podIP=address, podIPs=[{"ip": address}], ready=True)

    def set_status(self, name, ready, **status):
        status["conditions"] = [{"type": "Ready", "status": str(ready)}]
        self.call(f"pods/{name}/status", {"status": status}, "PATCH")


def render(values):
    return _helm("template", "router", CHART, "-f-", "--kube-version", "1.34.3", given=values)


def rendered(values):
    """By kind and name."""
    found = filter(None, yaml.safe_load_all(render(values)))
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


def guide_blocks(page):
    """The YAML examples of a guide."""
    text = (processes.ROOT / "docs/guides" / page).read_text()
    return [yaml.safe_load(part.split("```")[0]) for part in text.split("```yaml")[1:]]


def _helm(*arguments, given):
    command = [BIN / "helm", *arguments]
    done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)
    # The API server's warnings, such as those of a Pod Security Standard, come this way.
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return done.stdout
