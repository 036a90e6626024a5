"""The fleet alone decides which servers are interchangeable, and every part agrees with it."""

import re
from pathlib import Path

import pytest

import warmroute
from warmroute.config.loader import preset_text
from warmroute.core.fleet.pools import peers_of
from warmroute.observe.metrics.servers import ServerMetrics
from warmroute.observe.status.snapshot import survey
from warmroute.observe.status.window import Window
from warmroute.testing import Router, endpoint, request

SOURCE = Path(warmroute.__file__).parent


def use(router, model):
    call = router.send(request("Hi", model))
    call.finish()
    router.advance(1)
    router.dispatcher.demand.tick(router.now, 0, {})
    return call.legs[0]


def learned_pools(router):
    (groups,) = [p.groups for p in router.dispatcher.scheduler.plugins if hasattr(p, "groups")]
    return {name: len(group.servers) for name, group in groups.items() if group.servers}


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_every_part_reports_one_pool_for_a_model_that_one_server_gives_another_name(order):
    servers = {"a": endpoint("a", models=["chat", "llama"]), "b": endpoint("b", models=["llama"])}
    router = Router(preset_text("default"), [])
    for name in order:  # Each part has seen the first server alone.
        router.fleet.add(servers[name])
        leg = use(router, "llama")
    a, b = servers.values()

    assert a.pool is b.pool is router.fleet.pools.of(leg.cycle.request)
    assert leg.cycle.request.group == "llama"
    assert set(router.fleet.pools.healthy("llama")) == {a, b}
    assert (peers_of(a, [a, b]), peers_of(b, [a, b])) == ([b], [a])
    assert learned_pools(router) == {"llama": 2}
    assert router.dispatcher.demand.desired() == {("llama", "both"): 2}
    (model,) = survey(router.dispatcher, Window(), ServerMetrics(router.fleet), router.now).models
    assert (model.name, [pool.ready for pool in model.pools]) == ("llama", [2])

    assert use(router, "chat").cycle.candidates == [a]
    assert list(router.dispatcher.demand.report.counts) == ["llama"]


POOLS = {  # each server's list, and the pool that it counts in
    "the same names": {"llama chat": "chat", "chat llama": "chat"},
    "one name more": {"chat llama v3": "llama", "llama v3": "llama"},
    "two models share an alias": {"llama x": "llama", "qwen x": "qwen"},
    "a server has two models": {"a": "a", "b": "b", "a b": "a"},
    "no models": {"": "", "a": "a"},
}


@pytest.mark.parametrize("lists", POOLS.values(), ids=POOLS)
def test_a_server_counts_in_one_pool(lists):
    servers = [endpoint(names, models=names.split()) for names in lists]
    Router(preset_text("round-robin"), servers)
    assert {server.name: server.pool.name for server in servers} == lists


def test_a_server_changes_pool_with_its_list():
    server = endpoint("a", models=["llama"])
    router = Router(preset_text("default"), [server])
    use(router, "llama")
    router.fleet.set_models(server, {"qwen": {}, "sql": {"parent": "qwen"}})
    use(router, "sql")
    assert (server.base_models, learned_pools(router)) == (("qwen",), {"qwen": 1})


@pytest.mark.parametrize(
    ("reading", "also"),
    [
        (r'(get\(|\[)"parent"', ()),
        # llm-d's filters go by its exact list of roles.
        (r'(get\(|labels\[)(ROLE_LABEL|"llm-d.ai/role")', ("plugins/filters/role.py",)),
    ],
)
def test_only_the_fleet_reads_parents_and_roles(reading, also):
    readers = {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        if re.search(reading, path.read_text())
    }
    assert any(path.startswith("core/fleet/") for path in readers)
    allowed = ("core/fleet/", "loadgen/", "mock/", *also)
    assert [path for path in readers if not path.startswith(allowed)] == []
