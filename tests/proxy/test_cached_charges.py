"""Every API's usage is read, and a team's limit weighs cached tokens less."""

import json

import pytest

from tests.harness import hang, post, reply, until
from tests.proxy.test_teams import key, teams  # noqa: F401
from warmroute.config import ConfigError
from warmroute.config import teams as teams_file
from warmroute.core import Refusal, Usage
from warmroute.core.admission.team_limits import TeamLimits
from warmroute.core.api.team import Team
from warmroute.front import charges
from warmroute.testing import Router, endpoint, request
from warmroute.wire.replies import BodyWatcher

# ruff: noqa: F811

READ, CREATED = "cache_read_input_tokens", "cache_creation_input_tokens"
USAGES = [
    ({"input_tokens": 5, READ: 90, CREATED: 7, "output_tokens": 2}, (102, 2, 90)),
    ({"input_tokens": 5, CREATED: 7}, (12, None, None)),
    ({"input_tokens": 5, READ: None, CREATED: 7}, (12, None, None)),
    ({"input_tokens": 0, READ: 90}, (90, None, 90)),
    ({READ: 90, "output_tokens": 0}, (None, 0, 90)),
    ({"input_tokens": 95, "input_tokens_details": {"cached_tokens": 90}}, (95, None, 90)),
    ({"prompt_tokens": 95, READ: 90, "completion_tokens": 2}, (95, 2, 90)),
    ({"prompt_tokens": 95, "prompt_tokens_details": None}, (95, None, None)),
    ({"total_tokens": 9}, (9, None, None)),
]


def usage_of(*pieces):
    watcher = BodyWatcher()
    for piece in pieces:
        watcher.feed(piece)
    return watcher.usage


@pytest.mark.parametrize(("usage", "read"), USAGES)
def test_each_usage_field_is_optional_on_its_own(usage, read):
    assert usage_of(json.dumps({"usage": usage}).encode()) == read


def test_ollama_s_counts_are_read_whole_and_streamed():
    last = b'{"response":"","done":true,"prompt_eval_count":9,"eval_count":2}'
    assert usage_of(last) == usage_of(b'{"response":"a"}\n', last + b"\n") == (9, 2, None)


@pytest.mark.parametrize(("weight", "turns"), [({}, 20), ({"cached_token_weight": 1}, 1)])
@pytest.mark.parametrize("is_counted", [True, False])
def test_an_agent_of_100k_tokens_fits_under_600k_a_minute(weight, turns, is_counted):
    limits, done = TeamLimits(), 0
    limits.use([Team("a", tokens_per_minute=600_000, **weight)], 0)
    try:
        # Its first turn takes 6 s, and each later one 2 s.
        for now in (0, *range(6, 44, 2)):
            reservation, cached = limits.admit("a", 100_000, 32_000, now), 99_700 if now else 0
            limits.placed(reservation, cached / 100_000, now)
            limits.settle(reservation, 100_000, 200, now + 1, True, cached if is_counted else None)
            done += 1
    except Refusal:
        done -= 1
    assert done == turns


@pytest.mark.parametrize(("weight", "share"), [({}, 0.1), ({"cachedTokenWeight": 0.5}, 0.5)])
@pytest.mark.parametrize("told", [{READ: 100_000, "input_tokens": 0}, {}])
async def test_a_warm_turn_is_charged_less_before_and_after_its_reply(
    lab, teams, weight, share, told, monkeypatch
):
    async def script(request, reader, writer):
        usage = {"input_tokens": 100_000, "output_tokens": 1} | (told if turn else {})
        writer.write(reply(body=json.dumps({"usage": usage}).encode()))

    async def charged_for(sending):
        charges.clear()
        await sending
        return sum(charges)

    async def answered():
        assert (await router.post(ask, "/v1/messages", key("a"))).status == 200
        await until(lambda: not account.open_here)

    async def sent():
        _, writer = await router.connect()
        lab.stack.callback(writer.close)  # Which keeps it open until then.
        writer.write(post(ask, b"x-api-key: a-key\r\n", b"/v1/messages"))
        await until(lambda: server.open_requests)

    server, charges = await lab.scripted(script), []
    router = await lab.router(server, teams_file=teams(a={"tokensPerMinute": 600_000, **weight}))
    account = router.runtime.dispatcher.team_limits._accounts["a"]
    monkeypatch.setattr(account, "charge", lambda tokens, now: charges.append(tokens))
    ask = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "a" * 400_000}]}
    for turn, cost in enumerate((100_000, share * 100_000)):  # noqa: B007
        assert await charged_for(answered()) == pytest.approx(cost, rel=0.03)
    assert await router.metric("llm_d_epp_request_input_tokens_sum") == 200_000
    server.script = hang
    assert await charged_for(sent()) == pytest.approx(share * 100_000, rel=0.03)


@pytest.mark.parametrize(("gave_way", "cost"), [(0, 101), (1, 551)])
@pytest.mark.parametrize("reported", [1000, None])
def test_a_request_that_gave_way_gets_no_discount_for_what_it_cached_itself(
    gave_way, cost, reported, monkeypatch
):
    """Half of its prompt was cached when it first came, and all of it at its second attempt."""
    predictions = iter((500, 1000))
    monkeypatch.setattr(charges, "predicted_cached_tokens", lambda *_: {"a": next(predictions)})
    monkeypatch.setattr(charges, "monotonic", lambda: 0.0)
    limits = TeamLimits()
    limits.use([Team("t", tokens_per_minute=600_000)], 0)
    teller = charges.Charges(limits)
    call = Router([], [endpoint("a")]).send(asked := request("a" * 4000, team="t"))
    asked.prompt_estimate = 1000
    teller.admit(call.flight, 0)
    teller.placed(call.legs[0])
    asked.gave_way = gave_way
    teller.placed(call.legs[0])
    teller.settle(call.finish(Usage(1000, 1, reported)).flight.result(0))
    use = limits.take()["t"]
    assert use.admitted + use.corrected == pytest.approx(cost)


@pytest.mark.parametrize("value", ["", "-0.1", "2", "10%", "true", ".nan"])
def test_a_weight_is_a_number_from_0_to_1(value):
    text = f"version: 1\nteams:\n- name: a\n  keys: []\n  cachedTokenWeight: {value}\n"
    with pytest.raises(ConfigError, match="cachedTokenWeight"):
        teams_file.from_text(text, "teams.yaml")
