"""Sessions in the log, the explanation, the metrics and the dashboard's data."""

import asyncio
import json

import pytest

from tests.harness import PROMPT, until
from warmroute import testing
from warmroute.config.loader import preset_text
from warmroute.core import Cycle, Endpoint, Leg, Outcome, Request, Usage
from warmroute.core.admission.admission import Wait
from warmroute.core.api.hold import PAUSED, Hold
from warmroute.core.api.request import History
from warmroute.core.lifecycle.result import RequestResult
from warmroute.core.prediction.session_census import warm_sessions
from warmroute.observe.status import window
from warmroute.plugins.default_policy.pausing import Pausing

NAME = 'a "<b>" session'


def turn(cached, counted=50_000, estimated_loss=20_000, outcome=Outcome.DONE):
    """Its history is 40,000 tokens by the router's estimate, and takes 4 s to compute."""
    request = Request(recomputed_tokens=estimated_loss, history=History("a", 40_000, counted, 4.0))
    leg = Leg(Cycle(request, (), 0.0, None), "", Endpoint("a"))
    leg.outcome, leg.usage = outcome, Usage(52_000, 10, cached)
    return RequestResult(request, 1.0, attempts=[[leg]])


LOSSES = {
    "the engine's count outranks the estimate": (turn(12_500), (37_500, 3.0, False)),
    "a part of a block is no loss": (turn(49_984), (0, 0.0, False)),
    "nor is a cached answer a gain": (turn(50_500), (0, 0.0, False)),
    "the engine gives no count": (turn(None), (20_000, 2.0, True)),
    "it gave none for the turn before": (turn(10_000, counted=0), (30_000, 3.0, True)),
    "the server refused it": (turn(None, outcome=Outcome.REJECTED), None),
}


@pytest.mark.parametrize(("result", "want"), LOSSES.values(), ids=LOSSES)
def test_what_a_turn_computed_again(result, want):
    assert result.recomputed() == want


def test_a_pause_is_a_stage_of_its_own_and_not_the_servers_fault():
    request = Request(stream=True, arrived_at=10.0, ttft_target=5.0)
    attempts = [[Leg(Cycle(request, (), 101.0, None), "", Endpoint("a"))]]
    waits = [Wait(PAUSED, 11.0, 250.0, 101.0)]
    soon, later = (
        RequestResult(request, at, True, attempts=attempts, waits=waits) for at in (103, 110)
    )
    assert soon.spent_ms() == {"router": 1000, "paused": 90_000, "prefill": 2000}
    assert (soon.grade, soon.is_late_on_server, later.is_late_on_server) == ("stuck", False, True)


def test_no_more_sessions_count_as_warm_than_the_cache_holds():
    server = testing.endpoint("a", models=["base"], cache_tokens=30_000)
    router = testing.Router(preset_text("default"), [server])
    for letter in "abcdef":
        router.send(letter * 40_000)
    assert warm_sessions(router.dispatcher.scheduler.plugins, 0.0) == {"base": 3}


async def send(router, request_id, session, lines):
    prompt = "".join(f"{session} said line {number}. " for number in range(lines))
    headers = {"x-request-id": request_id, "x-session-id": session}
    await router.post(PROMPT | {"prompt": prompt, "max_tokens": 1}, headers=headers)


async def sentences(router, request_id):
    found = await router.get(f"/debug/decisions/{request_id}", True)
    return found.json["explanation"]["sentences"]


async def metrics(router):
    page = (await router.get("/metrics", True)).body.decode()
    assert NAME[3:6] not in page
    return dict(line.rsplit(" ", 1) for line in page.splitlines() if line.startswith("warmroute"))


async def router_of_small_caches(lab, servers, **options):
    router = await lab.router(*await lab.vllm(servers, cache_tokens=4096), **options)
    await until(lambda: all(each.metrics.cache_tokens and each.models for each in router.endpoints))
    return router, router.endpoints[0].pool.name


async def test_a_turn_that_finds_its_cache_is_explained_by_it(lab):
    router, model = await router_of_small_caches(lab, 2)
    await send(router, "first", NAME, 200)
    await send(router, "second", NAME, 210)
    why, session = await sentences(router, "second")
    assert "won because it had the session's cache: " in why
    assert session == f'It belongs to the session "{NAME}".'
    found = await metrics(router)
    assert found[f'warmroute_warm_sessions{{model_name="{model}"}}'] == "1.0"
    assert found[f'warmroute_session_turns_total{{cache="kept",model_name="{model}"}}'] == "1.0"


async def test_a_lost_cache_is_told_with_the_engines_count(lab, tmp_path):
    log = tmp_path / "access.jsonl"
    file = lab.stack.enter_context(log.open("ab"))
    router, model = await router_of_small_caches(lab, 1, access_log=file.fileno())
    await send(router, "first", NAME, 200)
    for other in ("one", "two", "three"):
        await send(router, other, other, 400)
    await send(router, "second", NAME, 210)
    await until(lambda: log.read_text().count("\n") == 5)
    first, *_, second = map(json.loads, log.read_text().splitlines())
    lost = first["prompt_tokens"]
    assert (second["session"], second["cached_tokens"]) == (NAME, 0)
    assert (second["recomputed_tokens"], second["recomputed_estimated"]) == (lost, False)
    assert "recomputed_tokens" not in first
    assert f": {lost:,} tokens were computed again, which" in (await sentences(router, "second"))[2]
    found = await metrics(router)
    assert float(found[f'warmroute_recomputed_tokens_total{{model_name="{model}"}}']) == lost


async def test_a_paused_turn_shows_while_it_waits(lab, monkeypatch):
    holds = []

    def pause_once(self, cycle, turn, estimator, servers):
        if cycle.first:
            cycle.hold = Hold(cycle.now + 30, PAUSED)
            holds.append(cycle.hold)
        return servers

    monkeypatch.setattr(Pausing, "hosts", pause_once)
    monkeypatch.setattr(window, "STEP_SECONDS", 0.02)
    router, model = await router_of_small_caches(lab, 1)
    sending = asyncio.create_task(send(router, "this", NAME, 200))
    await until(lambda: any(each.paused for each in router.runtime.status.window.reports))
    assert (await sentences(router, "this"))[2].startswith("It has been paused for ")
    assert (await metrics(router))[f'warmroute_paused_sessions{{model_name="{model}"}}'] == "1.0"
    (shown,) = (await router.get("/debug/status", True)).json["models"]
    assert shown["sessions"]["paused"] == 1
    holds[0].wake()
    await sending
    assert (await sentences(router, "this"))[2].startswith("It was paused for ")
    found = await metrics(router)
    assert found[f'warmroute_paused_sessions{{model_name="{model}"}}'] == "0.0"
    assert float(found[f'warmroute_paused_seconds_total{{model_name="{model}"}}']) > 0
