"""The alert rules against the product and the manual. tests/real runs them under promtool."""

import re

import yaml

from tests.harness import PROMPT, until
from tests.processes import ROOT

RULES, CASES = ROOT / "deploy/chart/alerts.yaml", ROOT / "tests/alert_cases.yaml"
(GROUP,) = yaml.safe_load(RULES.read_text())["groups"]


def test_every_alert_has_a_promtool_case_that_fires_it():
    fired = set(re.findall(r'alertname="(\w+)"', CASES.read_text()))
    assert fired == {rule["alert"] for rule in GROUP["rules"]}


def test_every_alert_links_to_a_section_that_names_it():
    for rule in GROUP["rules"]:
        path, _, anchor = rule["annotations"]["runbook"].partition("#")
        sections = (each.partition("\n") for each in (ROOT / path).read_text().split("\n## "))
        by_anchor = {title.lower().replace(" ", "-"): text for title, _, text in sections}
        assert f"`{rule['alert']}`" in by_anchor[anchor]


async def exported(lab):
    """The names on the page of a router that has met with a little of everything."""
    router = await lab.router(*await lab.vllm(2), ttft_target_ms=60_000)
    telemetry = router.runtime.telemetry
    telemetry.sources.reloads["refused"], telemetry.sources.store_connected = 1, lambda: True
    telemetry.sources.refused_files = {"teams.yaml": ("teams", "is empty")}
    await router.post(PROMPT | {"model": "unknown"})
    stream = {"max_tokens": 4, "stream": True, "stream_options": {"include_usage": True}}
    for server in router.endpoints:  # Each answers enough to have a speed.
        router.fleet.drain(server)
        for _ in range(3):
            await router.post(PROMPT | stream)
        router.fleet.drain(server, on=False)
    await until(lambda: telemetry.servers.speeds and router.runtime.dispatcher.demand.desired())
    page = (await router.get("/metrics", admin=True)).body.decode()
    return set(re.findall(r"^\w+", page, re.MULTILINE))


async def test_the_rules_ask_only_for_metrics_that_are_exported(lab):
    asked = set(re.findall(r"(?:llm_d_epp|warmroute)_\w+", str(GROUP)))
    assert len(asked) > 10 and asked <= await exported(lab)
