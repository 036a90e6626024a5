"""Other routers' rules, which `compare` must reproduce faithfully."""

import pytest

from warmroute.config import ConfigError
from warmroute.config.loader import preset_text
from warmroute.testing import Router, endpoint, kept, request

WARM = "x" * 2560  # 640 tokens


def warmed(plugin, busy):
    """`a` has the prompt cached and `busy` requests in flight; `b` has neither."""
    router = Router([plugin], [a := endpoint("a")])
    router.send(WARM).finish()
    a.in_flight = busy
    router.fleet.add(endpoint("b"))
    return router


CASES = {  # type, requests on the warm server, the prompt, the pick
    "cache-aware follows a match": ("cache-aware-scorer", 64, WARM, "a"),
    "cache-aware balances": ("cache-aware-scorer", 65, WARM, "b"),
    "cache-aware ignores a short match": ("cache-aware-scorer", 1, WARM + "y" * 7680, "b"),
    "lmetric: 64 x 10 is under 704": ("lmetric-scorer", 9, WARM + "y" * 256, "a"),
    "lmetric: 64 x 12 is not": ("lmetric-scorer", 11, WARM + "y" * 256, "b"),
}


@pytest.mark.parametrize(("kind", "busy", "prompt", "want"), CASES.values(), ids=CASES)
def test_formula(kind, busy, prompt, want):
    assert warmed({"type": kind}, busy).send(prompt).endpoint == want


@pytest.mark.parametrize(("weight", "picks"), [(1.5, "aab"), (2.5, "aaa")])
def test_dynamo_trades_prefill_against_prompts_in_flight(weight, picks):
    router = warmed({"type": "dynamo-scorer", "parameters": {"overlapScoreWeight": weight}}, 0)
    assert "".join(router.send(WARM).endpoint for _ in range(3)) == picks


def test_the_old_filters():
    states = {"a": (0, 0.5), "b": (3, 0.1), "c": (4, 0.3), "d": (15, 0.6)}
    fleet = [endpoint(name, waiting=q, kv_usage=kv) for name, (q, kv) in states.items()]
    assert kept("least-queue-filter", {}, fleet) == ["a", "b"]
    assert kept("least-kv-cache-filter", {}, fleet) == ["b"]
    assert kept("low-queue-filter", {"threshold": 4}, fleet) == ["a", "b", "c"]


@pytest.mark.parametrize(("queue", "want"), [(100, "has-adapter"), (200, "shorter-queue")])
def test_the_decision_tree_puts_adapters_first_until_queues_are_long(queue, want):
    common = {"kv_usage": 0, "max_adapters": 2}
    fleet = [
        endpoint("has-adapter", waiting=queue + 20, running_adapters="x", **common),
        endpoint("shorter-queue", waiting=queue, **common),
    ]
    assert Router(preset_text("llm-d-tree"), fleet).send(request(model="x")).endpoint == want


def test_a_tree_cannot_contain_itself():
    tree = {
        "type": "decision-tree-filter",
        "name": "t",
        "parameters": {"current": {"pluginRef": "t"}},
    }
    with pytest.raises(ConfigError, match="depends on itself: t -> t"):
        Router([tree], [])
