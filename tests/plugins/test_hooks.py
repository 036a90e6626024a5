"""A plugin from outside the package shows its figures just as the built-in ones do."""

import inspect
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import config
from warmroute.config import ConfigError, load_text
from warmroute.core import Cycle, Endpoint, Leg, Metrics, Plugin, PluginMetric, Request
from warmroute.observe.metrics import plugins
from warmroute.plugins.prefix.source import index_size
from warmroute.testing import Router, endpoint

PAGE = (Path(__file__).parents[2] / "docs/develop/adding-a-plugin.md").read_text()


class Tally(Plugin, type="test-counter"):
    more = ()

    def on_send(self, leg):
        leg.endpoint.state[self] = leg.endpoint.state.get(self, 0) + 1

    def metrics(self, endpoints):
        sent = {(e.name,): e.state.get(self, 0) for e in endpoints}
        yield PluginMetric("acme_sent", "counter", "Sent.", sent, ["server"])
        yield from self.more
        yield PluginMetric("acme_on", "gauge", "On.", {(): 1}, differs_by_worker=False)

    def describe(self, endpoint):
        return {"sent": endpoint.state.get(self, 0)}


class Faulty(Plugin, type="test-faulty"):
    def metrics(self, endpoints):
        raise RuntimeError("no metrics today")

    def describe(self, endpoint):
        return {"not JSON": object()}


async def serving(lab, *plugins):
    router = await lab.router(await lab.scripted(), config=config(*plugins))
    assert (await router.post()).status == 200
    return router


async def test_a_plugin_adds_metrics_and_facts_and_a_faulty_one_is_left_out(lab, caplog):
    router = await serving(lab, "test-faulty", "test-counter")
    name = router.endpoints[0].name
    assert await router.metric("acme_sent_total", plugin_name="test-counter", server=name) == 1
    assert await router.metric("acme_on") == 1
    (server,) = (await router.get("/debug/endpoints", admin=True)).json["endpoints"]
    assert server["plugins"] == {"test-counter": {"sent": 1}}
    assert caplog.text.count("no metrics today") == 1
    assert '"test-faulty" gave from describe()' in caplog.text


BAD = {
    "name": PluginMetric("two words", "gauge", "", {(): 7}),
    "the router's name": PluginMetric("warmroute_retries", "counter", "", {(): 7}),
    "given twice": PluginMetric("acme_sent_total", "gauge", "", {(): 7}),
    "kind": PluginMetric("x", "histogram", "", {(): 7}),
    "the router's label": PluginMetric("x", "gauge", "", {("a",): 7}, ["worker"]),
    "missing label": PluginMetric("x", "gauge", "", {(): 7}, ["a"]),
    "label value": PluginMetric("x", "gauge", "", {(1,): 7}, ["a"]),
    "unencodable": PluginMetric("x", "gauge", "", {("\ud800",): 7}, ["a"]),
    "value": PluginMetric("x", "gauge", "", {(): "many"}),
    "type": {"x": 7},
}


@pytest.mark.parametrize("bad", BAD.values(), ids=BAD)
async def test_a_bad_metric_is_left_out_and_the_rest_are_shown(lab, monkeypatch, caplog, bad):
    router = await serving(lab, "test-counter")

    async def names():
        page = (await router.get("/metrics", admin=True)).body.decode()
        return [family.name for family in text_string_to_metric_families(page)]

    before = await names()
    monkeypatch.setattr(Tally, "more", [bad])
    assert await names() == before
    assert "acme_on" in before
    assert '"test-counter" gave from metrics()' in caplog.text


def test_a_metric_is_each_workers_or_common_and_plugins_can_share_a_name(monkeypatch):
    monkeypatch.setattr(Tally, "more", [index_size(3)])
    router = Router(config("test-counter", "prefix-cache-scorer"), [endpoint("a")])
    own = {family.name for family in plugins.own(router.dispatcher)}
    common = {family.name: family for family in plugins.common(router.dispatcher)}
    assert "acme_sent" in own - common.keys()
    assert "acme_on" in common.keys() - own
    sizes = common["llm_d_epp_prefix_indexer_size"].samples
    assert {each.labels["plugin_name"]: each.value for each in sizes} == {
        "test-counter": 3,
        "approx-prefix-cache-producer": 0,
    }


def test_a_config_says_what_it_needs():
    plain = load_text(config("prefix-cache-scorer")).needs
    assert not (plain.kv_events or plain.tokenizer or plain.extras)
    precise = load_text(config("precise-prefix-cache-producer")).needs
    assert precise.tokenizer
    assert precise.extras == {"zmq": "events"}
    assert precise.restart_for(plain) == ["the precise index"]


def test_a_nested_tree_in_snake_case_is_told_its_yaml_name():
    tree = {"current": {"decision_tree": {"current": {"pluginRef": "least-queue-filter"}}}}
    with pytest.raises(ConfigError, match='Did you mean "decisionTree"'):
        load_text(config("least-queue-filter", ("decision-tree-filter", tree)))


async def test_the_manuals_example_shows_its_count_on_both_pages(lab):
    exec(PAGE.split("```python\n")[3].split("```")[0], {"__name__": "acme"})
    router = await serving(lab, "sent-counter")
    assert await router.metric("acme_sent_total", plugin_name="sent-counter") == 1
    assert router.runtime.views.endpoints()[0]["plugins"] == {"sent-counter": {"sent": 1}}


@pytest.mark.parametrize("record", [Request, Endpoint, Metrics, Cycle, Leg])
def test_the_manual_lists_every_field_that_a_plugin_may_read(record):
    section = PAGE.split(f"### {record.__name__}\n")[1].split("\n#")[0]
    members = inspect.getmembers(record, inspect.isdatadescriptor)  # Slots and properties.
    public = [name for name, _ in members if not name.startswith("_")]
    assert sorted(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == public
