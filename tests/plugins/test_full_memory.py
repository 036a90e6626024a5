"""What the default policy expects of a cache match on a server whose KV memory is in use."""

import pytest

from warmroute.config.loader import preset_text
from warmroute.core import Metrics, Usage
from warmroute.testing import Router, endpoint

# 20,000 tokens.
PROMPT = "Fix it. " * 10_000

CASES = {  # the share of its server's memory in use, whether the turn before still runs, the server
    "with room, it is trusted": (0.5, False, "home"),
    "an idle prefix is given to the queue": (1.0, False, "other"),
    "a prefix in use stays": (1.0, True, "home"),
}


@pytest.mark.parametrize(("usage", "still_runs", "want"), CASES.values(), ids=CASES)
def test_where_the_next_turn_goes(usage, still_runs, want):
    home, other = (endpoint(name, models=["base"]) for name in ("home", "other"))
    router = Router(preset_text("default"), [home])
    first = router.send(PROMPT)
    if not still_runs:
        first.finish(Usage(20_000, 100))
    router.send("Another task. " * 3000)
    router.fleet.add(other)
    router.advance(1.0)
    router.fleet.observe(home, Metrics(0, home.in_flight, usage, cache_tokens=100_000), 1.0)
    router.fleet.observe(other, Metrics(0, 0, 0.0, cache_tokens=100_000), 1.0)
    assert router.send(PROMPT + "Go on.").endpoint == want


def test_turns_that_overlap_are_not_taken_for_signs_of_a_cpu_tier():
    server = endpoint("a", models=["base"])
    router = Router(preset_text("default"), [server])
    prompts = {name: f"Task {name}. " * 5000 for name in "xy"}
    tiered_tokens = set()
    # Both sessions fit, but not if each of a burst's turns is counted. The first rounds have no
    # counts of cached tokens, so only the later ones could show a tier.
    for counts in [False] * 4 + [True] * 6:
        for name in prompts:
            router.fleet.observe(server, Metrics(0, 0, 0.0, cache_tokens=30_000), router.now)
            calls = []
            for _ in range(4):
                prompts[name] += "Go on. " * 250
                calls.append((router.send(prompts[name]), len(prompts[name]) // 4))
            router.advance(1.0)
            for call, tokens in reversed(calls):
                call.finish(Usage(tokens, 10, tokens - 500 if counts else None))
            tiered_tokens.add(server.kv.tiered_tokens)
    assert tiered_tokens == {0}
