"""Stands in for a kubelet and kube-proxy: it runs the chart's pods as processes on loopback.

Each pod gets its rendered command, environment, files, readiness probe and grace period. Only paths
and addresses change, since there are no containers.
"""

import itertools
import re
import secrets
import signal
import threading
import time
from base64 import b64decode
from contextlib import ExitStack, suppress
from pathlib import Path

from tests import processes
from tests.real.cluster import BIN

POLL_SECONDS = 0.5
# A Service goes on sending connections to a pod for a moment after it has been told to stop.
SERVICE_LAG_SECONDS = 1.0


class Pod:
    def __init__(self, record, address):
        self.name, self.spec, self.address = record["metadata"]["name"], record["spec"], address
        (self.container,) = self.spec["containers"]
        self.is_router = self.container["name"] == "warmroute"
        self.is_ready, self.stopped_at = False, None
        # For each path in the container, the folder that stands for it.
        self.mounts = {}

    @property
    def is_in_service(self):
        lag = time.monotonic() - self.stopped_at if self.stopped_at else 0
        return self.is_router and self.is_ready and lag < SERVICE_LAG_SECONDS

    def passes_probe(self):
        probe = self.container["readinessProbe"]
        ports = {each["name"]: each["containerPort"] for each in self.container["ports"]}
        with suppress(OSError):
            if get := probe.get("httpGet"):
                url = f"http://{self.address}:{ports[get['port']]}{get['path']}"
                return bool(processes.fetch(url))
            return processes.listens(ports[probe["tcpSocket"]["port"]], self.address)
        return False


class Node(ExitStack):
    def __init__(self, cluster, folder):
        super().__init__()
        self.pods, self._cluster, self._folder = {}, cluster, folder
        self._failure, self._done = None, threading.Event()
        # The chart's ports are fixed, so runs at the same time need addresses of their own.
        network = f"127.{2 + secrets.randbelow(250)}.{secrets.randbelow(250)}"
        self._addresses = (f"{network}.{number}" for number in itertools.count(1))
        self._valkey_address = next(self._addresses)
        self._programs = self.enter_context(ExitStack())
        (thread := threading.Thread(target=self._run)).start()
        self.callback(thread.join)
        self.callback(self._done.set)

    def in_service(self):
        return [pod for pod in list(self.pods.values()) if pod.is_in_service]

    def wait_until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            if self._failure:
                raise self._failure
            logs = (f"{p.name}:\n{p.program.output[-1500:]}" for p in list(self.pods.values()))
            assert time.monotonic() < deadline, "\n".join(logs)
            time.sleep(0.1)
        return found

    def _run(self):
        try:
            while not self._done.wait(POLL_SECONDS):
                listed = self._cluster.call("pods?labelSelector=app.kubernetes.io/instance")
                records = {each["metadata"]["name"]: each for each in listed["items"]}
                for name in records.keys() - self.pods.keys():
                    self.pods[name] = self._start(records[name])
                for name, pod in self.pods.items():
                    self._follow(pod, is_wanted=name in records)
        except Exception as error:
            self._failure = error

    def _follow(self, pod, is_wanted):
        now, process = time.monotonic(), pod.program.process
        if pod.stopped_at:
            is_late = now - pod.stopped_at > pod.spec["terminationGracePeriodSeconds"]
            if is_late and process.poll() is None:
                pod.program.kill()
        elif not is_wanted:
            pod.stopped_at = now
            process.send_signal(signal.SIGTERM)
        elif process.poll() is not None:
            raise RuntimeError(f"{pod.name} ended by itself:\n{pod.program.output}")
        elif not pod.is_ready and pod.passes_probe():
            pod.is_ready = True
            condition = {"type": "Ready", "status": "True", "lastTransitionTime": _timestamp()}
            status = {"phase": "Running", "podIP": pod.address, "conditions": [condition]}
            self._cluster.call(f"pods/{pod.name}/status", {"status": status}, "PATCH")

    def _start(self, record):
        pod = Pod(record, next(self._addresses))
        self._mount(pod)
        env = self._environment(pod)
        (program,), words = pod.container["command"], pod.container["args"]
        words = [_in_folders(_expanded(word, env), pod.mounts) for word in words]
        if program == "warmroute":
            account = pod.spec["serviceAccountName"]
            token = self._cluster.call(f"serviceaccounts/{account}/token", {})["status"]["token"]
            env["KUBECONFIG"] = self._cluster.kubeconfig(token, pod.name)
            env["WARMROUTE_HOST"] = env["WARMROUTE_METRICS_HOST"] = pod.address
            if store := env.get("WARMROUTE_STORE"):
                assert "@router-valkey:" in store
                env["WARMROUTE_STORE"] = store.replace("router-valkey", self._valkey_address)
            command = [*processes.WARMROUTE, *words]
        else:
            pod.address = self._valkey_address
            command = [BIN / program, *words, "--bind", pod.address]
        pod.program = self._programs.enter_context(processes.running(command, env))
        return pod

    def _mount(self, pod):
        volumes = {each["name"]: each for each in pod.spec.get("volumes", ())}
        for mount in pod.container.get("volumeMounts", ()):
            volume, files = volumes[mount["name"]], {}
            if "configMap" in volume:
                files = self._cluster.call(f"configmaps/{volume['configMap']['name']}")["data"]
            elif "secret" in volume:
                files = self.secret(volume["secret"]["secretName"])
            pod.mounts[mount["mountPath"]] = folder = self._folder / pod.name / mount["name"]
            folder.mkdir(parents=True)
            for name, text in files.items():
                (folder / name).write_text(text)

    def _environment(self, pod):
        env = {}
        for source in pod.container.get("envFrom", ()):
            env |= self.secret(source["secretRef"]["name"])
        for each in pod.container["env"]:
            if place := each.get("valueFrom", {}).get("secretKeyRef"):
                env[each["name"]] = self.secret(place["name"])[place["key"]]
            else:
                env[each["name"]] = _expanded(each["value"], env)
        return env

    def secret(self, name):
        data = self._cluster.call(f"secrets/{name}")["data"]
        return {key: b64decode(value).decode() for key, value in data.items()}


def _timestamp():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _expanded(text, env):
    return re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], text)


def _in_folders(word, mounts):
    flag, _, value = word.partition("=")
    for path, folder in mounts.items():
        if Path(value).is_relative_to(path):
            return f"{flag}={folder / Path(value).relative_to(path)}"
    return word
