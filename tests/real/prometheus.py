"""Runs real Prometheus from .real/, on loopback."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from tests import processes
from tests.real.servers import REAL

PROMETHEUS = REAL / "prometheus/usr/bin/prometheus"
PROMTOOL = REAL / "prometheus/usr/bin/promtool"


@contextmanager
def prometheus(urls, labels=None, rule_files=(), interval="500ms"):
    """Scrapes /metrics at each URL. Its `query` gives the labels and the value of each series.

    `labels` are added to every series, as a ServiceMonitor adds `namespace` and `service`.
    """
    targets = {"targets": [urlsplit(url).netloc for url in urls], "labels": labels or {}}
    config = {
        "global": {"scrape_interval": interval, "evaluation_interval": interval},
        "rule_files": [str(path) for path in rule_files],
        "scrape_configs": [{"job_name": "warmroute", "static_configs": [targets]}],
    }
    address = f"127.0.0.1:{processes.free_port()}"

    def query(expression):
        url = f"http://{address}/api/v1/query?" + urlencode({"query": expression})
        found = json.loads(processes.fetch(url))["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "prometheus.yaml")).write_text(json.dumps(config))
        command = [PROMETHEUS, f"--config.file={path}", f"--storage.tsdb.path={folder}/data"]
        with processes.running([*command, f"--web.listen-address={address}"]) as program:
            program.url, program.query = f"http://{address}", query
            yield program.wait_until(lambda: len(query("up == 1")) == len(urls))
