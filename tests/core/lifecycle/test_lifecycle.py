from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import HEAD
from warmroute.core import Metrics, Plugin, ProfileHandler, Refusal, Scorer
from warmroute.core.api.faults import Fault
from warmroute.testing import Router, endpoint, request

BROKE = Refusal(502, "backend_failed", "broke")


class Tally(Plugin, type="test-tally"):
    def setup(self, wiring):
        self.sent, self.finished = Counter(), Counter()

    def on_send(self, leg):
        self.sent[leg] += 1

    def on_finish(self, leg):
        self.finished[leg] += 1


class FaultyHook(Plugin, type="test-faulty-hook"):
    def on_finish(self, leg):
        raise RuntimeError


class Wild(Scorer, type="test-wild-scorer"):
    def score(self, cycle, endpoints):
        return [float(e.labels["score"]) for e in endpoints]


class Rounds(ProfileHandler, type="test-rounds-handler"):
    """Tries the fast tier, and the rest only if that has nobody."""

    def next_profiles(self, cycle):
        if not cycle.results:
            return ["fast"]
        return [] if cycle.results["fast"].picks or "any" in cycle.results else ["any"]

    def primary(self, cycle):
        return list(cycle.results)[-1]


ACTIONS = ["send"] * 3 + ["token", "finish", "cancel", "break", "unsent", "503", "rejoin", "eject"]


@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 20)), max_size=60))
def test_the_ledger_balances_whatever_happens(steps):
    types = ["test-faulty-hook", "test-tally", "token-load-scorer", "prefix-cache-scorer"]
    plugins = [{"type": name} for name in (*types, "lora-placement-producer")]
    everyone = [endpoint(name, adapters=["lora"]) for name in "abc"]
    router, calls = Router(plugins, everyone), []
    for action, number in steps:
        target = list(router.fleet.endpoints.values())[number % 3]
        live = [c for c in calls if c.legs and c.legs[-1].outcome is None]
        if action == "send":
            calls.append(router.send(request(str(number) * 300, "lora")))
        elif action == "rejoin":
            everyone.append(endpoint(target.name, adapters=["lora"]))
            router.fleet.add(everyone[-1])
        elif action == "eject":
            router.fleet.eject(target, "test", cache_lost=True)
        elif action == "cancel" and calls:
            calls[number % len(calls)].flight.cancel(0)
        elif live:
            call = live[number % len(live)]
            if action in ("break", "unsent"):
                call.flight.fault(
                    Fault.BROKEN if action == "break" else Fault.UNREACHABLE, BROKE, 0
                )
            elif action == "503":
                call.flight.respond(503, 0)
            else:
                call.first_token() if action == "token" else call.finish()
        open_legs = Counter(leg.endpoint for c in calls for leg in c.legs if leg.outcome is None)
        assert [e.in_flight for e in everyone] == [open_legs[e] for e in everyone]
    for call in calls:
        call.flight.cancel(0)
        assert len({leg.endpoint for leg in call.legs}) == len(call.legs) <= 3
    by_name = {plugin.name: plugin for plugin in router.dispatcher.scheduler.plugins}
    tally = by_name["test-tally"]
    assert tally.sent == tally.finished and set(tally.sent.values()) <= {1}
    assert not by_name["inflight-load-producer"].produce(None)
    assert not any(p.active for p in by_name["lora-placement-producer"].placements.values())


def test_old_requests_never_lower_the_count_of_a_rejoined_endpoint():
    router = Router([], [endpoint("a")])
    old = [router.send() for _ in range(5)]
    router.fleet.add(new := endpoint("a"))
    router.send()
    for call in old:
        call.finish()
    assert new.in_flight == 1


def test_no_retry_once_the_reply_has_begun():
    call = Router([], [endpoint("a"), endpoint("b")]).send().first_token()
    call.flight.fault(Fault.BROKEN, BROKE, 0)
    assert (len(call.legs), call.refusal) == (1, BROKE)


def test_further_picks_are_the_first_fallbacks():
    fleet = [endpoint(name) for name in "abc"]
    picker = {"type": "random-picker", "parameters": {"maxNumOfEndpoints": 2}}
    for seed in range(10):
        call = Router([picker], fleet, seed=seed).send()
        picks = call.record["profiles"]["default"]["picks"]
        call.flight.fault(Fault.UNREACHABLE, BROKE, 0)
        assert [leg.endpoint.name for leg in call.legs] == picks


def test_scores_are_clamped_weighted_and_recorded():
    config = f"""{HEAD}
plugins: [{{type: test-wild-scorer}}, {{type: decode-filter}}, {{type: queue-scorer}}]
schedulingProfiles:
- name: p
  plugins:
  - {{pluginRef: test-wild-scorer, weight: 2}}
  - {{pluginRef: queue-scorer, weight: 0.5}}
  - {{pluginRef: decode-filter}}
"""
    given = {"high": "7", "low": "-1", "nan": "nan", "mid": "0.25"}
    fleet = [endpoint(name, labels={"score": score}) for name, score in given.items()]
    fleet.append(endpoint("prefiller", labels={"llm-d.ai/role": "prefill"}))
    record = Router(config, fleet).send("a secret").record
    assert record["profiles"]["p"]["totals"] == {"high": 2.5, "low": 0.5, "nan": 0.5, "mid": 1.0}
    assert record["profiles"]["p"]["filters"] == [
        {"name": "decode-filter", "dropped": ["prefiller"]}
    ]
    assert record["profiles"]["p"]["picks"] == ["high"]
    assert "secret" not in str(record)


def test_a_failing_plugin_is_named():
    refusal = Router([{"type": "test-wild-scorer", "name": "mine"}], [endpoint("a")]).send().refusal
    assert (refusal.status, '"mine"' in refusal.message) == (500, True)


@pytest.mark.parametrize(("tier", "ran"), [("fast", ["fast"]), ("slow", ["fast", "any"])])
def test_a_handler_picks_profiles_round_by_round(tier, ran):
    config = f"""{HEAD}
plugins:
- type: test-rounds-handler
- {{type: by-label, parameters: {{label: tier, validValues: [fast]}}}}
schedulingProfiles: [{{name: fast, plugins: [{{pluginRef: by-label}}]}}, {{name: any}}]
"""
    record = Router(config, [endpoint("a", labels={"tier": tier})]).send().record
    assert (list(record["profiles"]), record["primary"]) == (ran, ran[-1])


SERVING = {
    "a listed model": ("m", ["lists", "unread"]),
    "an adapter": ("lora", ["other", "unread"]),
    "SGLang's spelling": ("n:lora", ["other", "unread"]),
    "a name that nobody lists": ("?", ["lists", "other", "unread"]),
}


@pytest.mark.parametrize(("model", "want"), SERVING.values(), ids=SERVING)
def test_model_lists_decide_who_may_serve(model, want):
    fleet = [
        endpoint("lists", models=["m"]),
        endpoint("other", adapters=["lora"]),
        endpoint("unread"),
    ]
    assert Router([], fleet).send(request(model=model)).record["candidates"] == want


@pytest.mark.parametrize(
    ("after", "reset"), [((100, 9), False), ((100.5, 9), False), ((200, 9), True), ((100, 1), True)]
)
def test_a_restart_shows_in_the_start_time_or_a_counter(after, reset):
    a = endpoint("a", started_at=100, work_done=5)
    a.state["warm"] = True
    Router([], [a]).fleet.observe(a, Metrics(started_at=after[0], work_done=after[1]), 0)
    assert (not a.state) == reset


def test_repeat_offenders_stay_out_longer():
    bad = endpoint("bad")
    router, bans = Router([], [bad, endpoint("good")]), []
    for _ in range(7):
        while bad.healthy:
            router.fleet.health.blame(bad, Fault.SERVER_ERROR, True, router.now)
        ejected_at = router.now
        while not bad.healthy:
            router.now += 1
            router.fleet.passed_check(bad, router.now)
        bans.append(router.now - ejected_at)
    assert bans == [1, 4, 16, 30, 30, 30, 30]
