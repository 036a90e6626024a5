"""One catalog in several workers and replicas."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests import processes
from tests.adapter_files import link, write
from tests.harness import PROMPT


def texts(router, count=12):
    """Each on a new connection, so the kernel deals them to the workers."""

    def ask(_):
        body = PROMPT | {"model": "sql", "max_tokens": 16}
        return json.loads(processes.fetch(router.url + "/v1/completions", body))

    with ThreadPoolExecutor(2) as pool:
        return {reply["choices"][0]["text"] for reply in pool.map(ask, range(count))}


def shown(router):
    return json.loads(processes.fetch(router.admin_url + "/admin/adapters"))["adapters"][0]


def test_workers_and_replicas_share_each_version_also_after_the_leader_dies(tmp_path):
    link(tmp_path / "sql", write(tmp_path / ".v" / "1"))
    flags = ["--adapters-dir", tmp_path, "--health-interval", "100ms"]
    with (
        processes.fleet(1) as fleet,
        processes.router(fleet.urls, *flags, "--workers", 2) as router,
        processes.router(fleet.urls, *flags) as replica,
    ):
        router.wait_until(lambda: router.metric("warmroute_peers") == 2)
        (before,) = texts(router, 24) | texts(replica, 2)
        answers = [router.metric("warmroute_adapter_answers_total", worker=n) for n in "01"]
        assert min(answers) > 0
        command = [*processes.WARMROUTE, "adapters", "--url", router.admin_url]
        table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        assert table.splitlines()[1].split()[:4] == [
            "sql",
            "ready",
            shown(replica)["version"],
            "24",
        ]
        assert len(json.loads(processes.fetch(fleet.urls[0] + "/v1/models"))["data"]) == 2

        min(psutil.Process(router.pid).children(), key=lambda child: child.pid).kill()
        link(tmp_path / "sql", new := write(tmp_path / ".v" / "2", fill=2))
        router.wait_until(lambda: shown(router)["path"] == str(new))
        router.wait_until(lambda: before not in texts(router))
        assert len(texts(router) | texts(replica, 2)) == 1
