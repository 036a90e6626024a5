"""The manual's examples and links, and the Grafana dashboard, against the product."""

import json
import re
import shlex

import click
import pytest
from click.testing import CliRunner

from tests.processes import ROOT
from tests.test_alerts import GROUP, exported
from warmroute.cli import main
from warmroute.cli.reference import reference
from warmroute.config import endpoints, load_text, objectives
from warmroute.observe.metrics.servers import SLOW_BELOW

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(language, pages=PAGES):
    pattern = re.compile(f"```{language}\n(.*?)```", re.DOTALL)
    return [block for page in sorted(pages) for block in pattern.findall(page.read_text())]


def commands(pages):
    """The words after `warmroute`, for each such command."""
    return [
        shlex.split(line, comments=True)[1:]
        for block in blocks("sh", pages)
        for line in block.replace("\\\n", " ").splitlines()
        if line.lstrip().startswith("warmroute ")
    ]


@pytest.mark.parametrize("words", commands(PAGES), ids=" ".join)
def test_a_command_s_flags_and_values_are_accepted(words, tmp_path, monkeypatch):
    """tests/test_walkthrough.py and tests/real/test_manual.py run them."""
    monkeypatch.chdir(tmp_path)
    for word in words:
        if re.fullmatch(r"[\w-]+\.(yaml|yml|jsonl?|key)", word):
            (tmp_path / word).touch()
    command = main.get_command(click.Context(main), words[0])
    assert command.make_context(words[0], words[1:]).params


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/reference/flags.md").read_text() == reference(), "run make docs"


@pytest.mark.parametrize("name", main.list_commands(click.Context(main)))
def test_the_flag_reference_has_each_flag_of_a_command_s_help(name):
    section = reference().partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    shown = CliRunner().invoke(main, [name, "--help"]).output
    flags = re.findall(r"^  (?:-\w, )?(--[\w-]+)", shown, re.MULTILINE)
    assert {flag for flag in flags if f"`{flag}`" not in section} == {"--help"}


def test_every_yaml_example_loads_without_a_warning():
    loaded = 0
    for text in blocks("yaml"):
        if "EndpointPickerConfig" in text:
            assert not load_text(text).warnings
        elif "InferenceObjective" in text:
            assert not objectives.from_text(text, "docs")[1].warnings
        elif "endpoints:" in text:
            assert not endpoints.from_text(text, "docs")[1]
        else:
            continue
        loaded += 1
    assert loaded >= 6


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert heading in {re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles}, heading


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    linked = set(re.findall(r"\]\(([\w/-]+\.md)\)", readme.read_text()))
    assert linked == {str(page.relative_to(ROOT)) for page in others}


def test_the_architecture_page_names_every_package():
    page = (ROOT / "docs/develop/architecture.md").read_text()
    named = set(re.findall(r"^(\w+) [ *]", page.split("```")[1], re.MULTILINE))
    packages = {path.parent.name for path in (ROOT / "src/warmroute").glob("*/__init__.py")}
    modules = {path.stem for path in (ROOT / "src/warmroute").glob("[!_]*.py")}
    assert named == packages | modules


def test_the_alert_calls_a_server_slow_at_the_same_speed_as_the_log_and_the_dashboard():
    (rule,) = (rule for rule in GROUP["rules"] if rule["alert"] == "WarmrouteServerSlow")
    assert float(rule["expr"].rpartition("<")[2]) == SLOW_BELOW


async def test_grafana_asks_only_for_metrics_that_are_exported(lab):
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    asked = set(re.findall(r"(?:llm_d_epp|warmroute)_\w+", json.dumps(panels)))
    assert len(asked) > 10 and asked <= await exported(lab)
