from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import config
from warmroute.config import ConfigError
from warmroute.core import Outcome
from warmroute.plugins.filters.label_selector import parse_selector
from warmroute.testing import Router, endpoint, request

SET = "disaggregatedset.x-k8s.io/"
HEADER = "x-llm-d-disagg-revision"
ROLES = ["prefill", "decode"]


def pods(revision, prefill, decode, app="llm"):
    for number, role in enumerate(["prefill"] * prefill + ["decode"] * decode):
        labels = {SET + "revision": revision, SET + "role": role, "llm-d.ai/role": role}
        yield endpoint(f"{revision}-{number}", labels=labels | {"app": app, "n": str(number)})


def rollout(*fleets, selector="app=llm", headers=(), **gating):
    gating = gating or {"mode": "sum", "requiredRoles": ROLES}
    parameters = {"scope": {"labelSelector": selector}, "revisionGating": gating}
    text = config(
        ("disaggregatedset-rollout-screener", parameters | {"headerSelectors": list(headers)}),
        ("disagg-profile-handler", {"deciders": {"prefill": "always-disagg-pd-decider"}}),
        "always-disagg-pd-decider",
        "prefill-filter",
        "decode-filter",
        schedulingProfiles=[{"name": r, "plugins": [{"pluginRef": f"{r}-filter"}]} for r in ROLES],
    )
    return Router(text, [pod for fleet in fleets for pod in fleet])


def revisions(router, count, headers=None):
    found = Counter()
    for _ in range(count):
        call = router.send(request(headers=headers)).finish()
        assert len(call.legs) == 2
        (revision,) = {leg.endpoint.labels[SET + "revision"] for leg in call.legs}
        assert call.headers[HEADER] == revision
        found[revision] += 1
    return found


@pytest.mark.parametrize(
    ("gating", "share"),
    [
        ({"mode": "sum", "requireRoles": {"values": ROLES}}, 4 / 14),
        ({"mode": "max-role", "requiredRoles": ROLES}, 1 / 10),
    ],
)
def test_stages_never_mix_revisions_and_traffic_follows_the_weights(gating, share):
    router = rollout(pods("old", 1, 9), pods("new", 3, 1), **gating)
    assert revisions(router, 500)["new"] / 500 == pytest.approx(share, abs=0.05)


def test_a_revision_needs_every_role_within_the_scope():
    router = rollout(pods("old", 1, 1), pods("new", 0, 5), pods("other", 2, 2, app="x"))
    assert revisions(router, 20) == {"old": 20}
    assert rollout(pods("new", 0, 5), pods("old", 5, 0)).send().refusal.status == 503


def test_the_header_pins_a_revision_or_fails():
    router = rollout(pods("old", 5, 5), pods("new", 1, 1), pods("half", 0, 1))
    assert revisions(router, 20, {HEADER: "new"}) == {"new": 20}
    for revision in ("half", "unknown"):
        assert router.send(request(headers={HEADER: revision})).refusal.status == 503


@pytest.mark.parametrize(("mode", "want"), [("strict", {"2"}), ("prefer", {"1", "2"})])
def test_a_header_selector_names_the_label_and_a_strict_one_pins_it(mode, want):
    selector = {"name": "n", "headerName": "x-n", "labelKey": "n", "mode": mode}
    router = rollout(pods("old", 1, 2), headers=[selector], mode="disabled")
    calls = [router.send(request(headers={"x-n": "2"})).finish() for _ in range(20)]
    assert {call.headers["x-n"] for call in calls} == want


def test_a_request_whose_only_prefill_server_fails_is_served_whole():
    call = rollout(pods("old", 1, 1)).send()
    call.flight.helped(call.legs[0], Outcome.UNSENT, 0)
    assert call.finish().endpoint == "old-1"


def test_bad_parameters_are_refused():
    with pytest.raises(ConfigError, match="labelSelector: should be a label selector"):
        rollout(selector="app in llm")
    with pytest.raises(ConfigError, match="needs requiredRoles"):
        rollout(mode="sum")


SELECTORS = {
    "a=1": True,
    "a == 1, b/c.d in (2, 3)": True,
    "a,!z,z!=1,a notin (2)": True,
    "a=": False,
    "a!=1": False,
    "a=1,b/c.d notin (2,3)": False,
    "!a": False,
}


@pytest.mark.parametrize(("text", "want"), SELECTORS.items())
def test_label_selectors(text, want):
    assert all(test.holds({"a": "1", "b/c.d": "2"}) for test in parse_selector(text)) == want


@given(st.text("a!=(), in", max_size=12))
def test_any_selector_parses_or_gets_the_one_message(text):
    try:
        outcome = all(test.key for test in parse_selector(text))
    except ValueError as error:
        outcome = str(error).startswith("should be a label selector")
    assert outcome
