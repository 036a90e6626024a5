"""The sentences that open an explanation."""

import re

import pytest

from tests.adapter_files import write
from tests.harness import PROMPT, config
from warmroute.config.loader import preset_text
from warmroute.core import Cycle, Endpoint, Leg, Outcome, Request, Usage
from warmroute.core.admission.admission import Wait
from warmroute.core.api.faults import Fault
from warmroute.core.api.hold import ADAPTER_LOAD
from warmroute.core.lifecycle.result import RequestResult
from warmroute.observe.requests import explanation
from warmroute.observe.requests.request_log import explain
from warmroute.testing import Router, endpoint


def result(sent=(), first_token_at=None, loads=(), ended_at=20.0, stream=True):
    """It arrived at 10 s."""
    request = Request(stream=stream, arrived_at=10.0)
    attempts = [[Leg(Cycle(request, (), at, None), "", Endpoint("a"))] for at in sent]
    for (leg,) in attempts:
        if first_token_at and leg.sent_at == max(at for at in sent if at < first_token_at):
            leg.first_token_at = first_token_at
    waits = [Wait(ADAPTER_LOAD, began_at, 99.0, until) for began_at, until in loads]
    is_open = ended_at is None
    return RequestResult(request, ended_at or 30.0, is_open, attempts=attempts, waits=waits)


TIMES = {
    "held": (result([12], 13), {"router": 2, "prefill": 1, "decode": 7}),
    "refused after a wait": (result(), {"router": 10}),
    "retried": (result([10, 14], 15), {"retries": 4, "prefill": 1, "decode": 5}),
    "loaded": (result([10], 14, [(10, 13)]), {"adapter": 3, "prefill": 1, "decode": 6}),
    "still loading": (result([], None, [(11, None)], None), {"router": 1, "adapter": 19}),
    "continued elsewhere": (result([10, 15], 11), {"prefill": 1, "decode": 9}),
    "not streamed": (result([11], stream=False), {"router": 1, "server": 9}),
}


@pytest.mark.parametrize(("given", "seconds"), TIMES.values(), ids=TIMES)
def test_the_stages_add_up_to_the_whole_time(given, seconds):
    assert given.spent_ms() == {stage: 1000 * each for stage, each in seconds.items()}


MISSES = {
    "late first token": (
        {"spent_ms": {"router": 40, "adapter": 2400, "prefill": 560, "decode": 9000}},
        "The first token took 3.0 s, against a target of 1.0 s: it spent 2.4 s waiting for the"
        " adapter to load and 560 ms in the server's queue and prefill.",
    ),
    "slow decode": (
        {"spent_ms": {"prefill": 100, "decode": 8000}, "tpot_ms": 80},
        "Decode took 80 ms a token, against a target of 50 ms: it spent 8.0 s in decode.",
    ),
    "abandoned": (
        {"spent_ms": {"retries": 1500, "prefill": 500}, "grade": "abandoned"},
        "It was late when the client gave up, after 2.0 s: it spent 1.5 s on attempts that failed"
        " and 500 ms in the server's queue and prefill.",
    ),
}


@pytest.mark.parametrize(("facts", "said"), MISSES.values(), ids=MISSES)
def test_a_miss_says_where_the_time_went(facts, said):
    record = {"attempts": [], "outcome": "done", "grade": "slow", "verdict": "missed"}
    record |= {"ttft_target_ms": 1000, "tpot_target_ms": 50}
    assert explanation.of(record | facts).sentences[-1] == said


async def explained(router, body=PROMPT):
    await router.post(body, headers={"x-request-id": "this"})
    return (await router.get("/debug/decisions/this", True)).json


async def test_with_scorers_it_names_the_one_that_decided(lab):
    router = await lab.router(
        *await lab.vllm(2), config=config("queue-scorer", "prefix-cache-scorer")
    )
    body = PROMPT | {"prompt": "word " * 2000}
    assert "tied with" in (await explained(router, body))["explanation"]["sentences"][0]
    found = await explained(router, body)
    (why,), (ranking,) = found["explanation"]["sentences"], found["explanation"]["rankings"]
    assert why.startswith(found["endpoint"]) and why.endswith("mostly from prefix-cache-scorer.")
    assert ranking["rule"] == "The highest total wins. Cached tokens are estimates."
    assert ranking["rows"][0][:2] == [found["endpoint"], "chosen"]


async def test_a_refusal_names_the_filter(lab):
    router = await lab.router(await lab.scripted(), config=config("prefill-filter"))
    why = (await explained(router))["explanation"]["sentences"][0]
    assert why == "It reached no server, because prefill-filter ruled them out."


async def test_a_split_request_names_both_servers(lab):
    router = await lab.router(*await lab.vllm(2), connector="sglang")
    for server, role in zip(router.endpoints, ("prefill", "decode"), strict=True):
        router.fleet.set_labels(server, {"llm-d.ai/role": role})
    prefill, decode = (each.name for each in router.endpoints)
    found = (await explained(router))["explanation"]
    assert found["sentences"][0] == (
        f"{decode}, with {prefill} for the prefill,"
        " won because no other server could take the request."
    )
    assert [row[:2] for row in found["rankings"][0]["rows"]] == [
        [f"{prefill} > {decode}", "chosen"]
    ]


@pytest.mark.parametrize(
    "roles", ["prefill decode decode", "prefill both both", "prefill prefill decode decode"]
)
def test_a_split_request_that_is_retried_has_no_rival_among_its_own_servers(roles):
    labels = [{"llm-d.ai/role": role} for role in roles.split()]
    servers = [endpoint(f"s{n}", labels=each) for n, each in enumerate(labels)]
    router = Router(preset_text("default"), servers)
    for number in range(6):  # Running streams make a split worth while.
        router.send(f"{number} word" * 300).first_token()
    call = router.send("word " * 20_000)
    call.flight.helped(call.legs[0], Outcome.DONE, 0.0)
    assert call.flight.retry(Fault.BROKEN, 0.0)
    why = explanation.of(explain(call.flight.result(0.0))).sentences[0]
    chosen, others = (set(re.findall(r"s\d", half)) for half in why.split(" won because "))
    assert len(chosen) == 2 and not chosen & others, why


def test_an_estimate_of_cached_tokens_is_marked_and_never_above_the_servers_count():
    router = Router(preset_text("default"), [endpoint("a"), endpoint("b")])
    # An engine has one token for a run of spaces, where the estimate has many.
    *_, call = (router.send(" " * 40_000).finish(Usage(700, 1)) for _ in range(2))
    record = explain(call.flight.result(0.0))
    assert record["predicted_cached_tokens"] == 700
    assert "an estimated 700 tokens" in explanation.of(record).sentences[0]


async def test_the_wait_for_an_adapter_is_a_stage_of_its_own(lab, tmp_path):
    write(tmp_path / "sql")
    router = await lab.router(*await lab.vllm(), adapters_dir=tmp_path)
    body = PROMPT | {"model": "sql"}
    assert ["adapter" in (await explained(router, body))["spent_ms"] for _ in "12"] == [True, False]
