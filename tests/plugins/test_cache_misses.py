"""Prompts that defeat an engine's cache, and the cached tokens predicted for agents' turns."""

import json

import pytest

from warmroute.config.loader import preset_text
from warmroute.core import Request, Usage
from warmroute.observe.requests.explanation import _its_session
from warmroute.observe.requests.request_log import explain
from warmroute.observe.status import alerts
from warmroute.observe.status.snapshot import Model, Sessions, Snapshot
from warmroute.testing import Router, endpoint
from warmroute.wire import apis, body

# Each is 10,000 tokens by the router's estimate.
OPENING, OTHER = ("".join(f"{word} {n:04}." for n in range(4000)) for word in ("line", "page"))
RESULT = "r" * 8000


def fleet(engine="vllm", cache_tokens=1_000_000):
    server = endpoint("a", models=["base"], engine=engine, cache_tokens=cache_tokens)
    return Router(preset_text("default"), [server])


def parsed(api, fields):
    request = Request(route=api.path)
    body.read(json.dumps(fields | {"model": "base"}).encode(), api, request, 128)
    return request


def ask(router, request, prompt_tokens, cached):
    call = router.send(request).first_token().finish(Usage(prompt_tokens, 1, cached))
    router.advance(1)
    return explain(call.flight.result(router.now))


def turn(router, number, cached, reminds=False, billing="same"):
    added = [{"role": "user", "content": RESULT}, *[{"role": "system", "content": "!"}] * reminds]
    texts = [f"x-anthropic-billing-header: {billing}", OPENING]
    system = [{"type": "text", "text": text} for text in texts]
    request = parsed(apis.MESSAGES, {"system": system, "messages": added * (number + 1)})
    return ask(router, request, 12_000 + 2000 * number, cached)


def causes(records):
    return [record.get("miss_cause") for record in records]


@pytest.mark.parametrize(
    ("engine", "reminds", "cause"),
    [("vllm", True, "system_messages"), ("vllm", False, "unknown"), ("sglang", True, "unknown")],
)
def test_the_second_miss_in_a_row_names_its_cause(engine, reminds, cause):
    router = fleet(engine)
    cached = [0, 10_000, 10_000, 10_000, 18_000, 10_000]
    records = [turn(router, number, each, reminds) for number, each in enumerate(cached)]
    assert causes(records) == [None, None, cause, cause, None, None]
    is_offered = "--inline-system-messages" in list(_its_session(records[2]))[-1]
    assert is_offered == (cause == "system_messages")


def test_a_server_that_gives_no_counts_is_not_accused():
    router = fleet()
    assert causes([turn(router, number, None, True) for number in range(4)]) == [None] * 4


def test_evictions_are_not_blamed_on_the_prompt():
    router, records = fleet(cache_tokens=30_000), []
    for number in range(4):
        request = parsed(apis.COMPLETIONS, {"prompt": f"{number}{OTHER * 3}"})
        request.max_pause_seconds = 0
        ask(router, request, 30_000, 0)
        records.append(turn(router, number, 0, True))
    assert records[-1]["recomputed_tokens"] > 0
    assert causes(records) == [None] * 4


@pytest.mark.parametrize(
    ("engine", "bills", "hits"),
    [("vllm", "abc", True), ("sglang", "aaa", True), ("sglang", "abc", False)],
)
def test_a_billing_block_counts_only_where_it_is_rendered(engine, bills, hits):
    router = fleet(engine)
    # SGLang leaves out a count of 0.
    *_, last = [turn(router, number, None, billing=bill) for number, bill in enumerate(bills)]
    assert last["predicted_cached_tokens"] == pytest.approx(14_000 * hits, abs=64)
    assert last.get("miss_cause") == (None if hits else "billing_block")


def chain_turn(router, number, instructions, cached):
    fields = {"instructions": instructions, "input": RESULT, "session_id": "chain"}
    request = parsed(apis.RESPONSES, fields | {"previous_response_id": "resp_1" * (number > 0)})
    return ask(router, request, 15_000 + 2500 * number, cached), request


def test_a_stored_chain_is_predicted_whole_and_its_instructions_count_once():
    router = fleet()
    turns = [chain_turn(router, number, OPENING, None) for number in range(4)]
    assert [record["predicted_cached_tokens"] for record, _ in turns] == [0, 15_000, 17_500, 20_000]
    assert turns[-1][1].history.tokens == pytest.approx(16_000, abs=64)


def test_a_stored_chain_whose_instructions_change_has_nothing_cached():
    router = fleet()
    *_, (last, _) = [chain_turn(router, number, f"{number}{OPENING}", 0) for number in range(3)]
    assert (last["predicted_cached_tokens"], last["miss_cause"]) == (0, "instructions")


def test_the_dashboard_names_the_commonest_cause():
    sessions = Sessions(turns=9, missed_turns={"unknown": 1, "system_messages": 6})
    found = alerts.find(Snapshot(models=[Model("m", sessions=sessions)]), 0.0)
    (alert,) = (each for each in found if each.subject == "model")
    assert alert.title == "Model m has sessions that keep missing their cache"
    assert alert.detail.startswith("7 of 9 turns missed it in the last 60 s")
    assert "--inline-system-messages" in alert.detail


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
@pytest.mark.parametrize("is_on", [False, True])
async def test_system_messages_are_inlined_only_on_request(lab, path, is_on):
    server = await lab.scripted()
    router = await lab.router(server, **({"inline_system_messages": True} if is_on else {}))
    given = [{"role": "user", "content": "hi"}, {"role": "system", "content": "note"}]
    await router.post({"model": "base", "messages": given}, path)
    inlined = [{"role": "user", "content": "hi\n\n<system>note</system>"}]
    assert server.requests[0].json == {"model": "base", "messages": inlined if is_on else given}
