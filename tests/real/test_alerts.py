"""The alert rules under real promtool, and as real Helm renders them."""

import subprocess

import yaml

from tests.real.cluster import render
from tests.real.prometheus import PROMTOOL
from tests.test_alerts import CASES, RULES


def test_each_alert_fires_on_its_fault_and_none_on_a_healthy_router():
    for words in (["check", "rules", RULES], ["test", "rules", CASES]):
        done = subprocess.run([PROMTOOL, *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_chart_ships_the_same_rules_when_asked():
    def rules(**values):
        objects = yaml.safe_load_all(render({"pool": {"name": "pool"}, **values}))
        return [each for each in objects if each and each["kind"] == "PrometheusRule"]

    assert not rules()
    (rule,) = rules(prometheusRule={"enabled": True, "labels": {"release": "prometheus"}})
    assert rule["spec"] == yaml.safe_load(RULES.read_text())
    assert rule["metadata"]["labels"]["release"] == "prometheus"
