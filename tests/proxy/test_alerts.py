"""What is wrong, in words: from plain data, and then from a running router."""

import asyncio
import re
from collections import Counter

import pytest

from tests.adapter_files import CONFIG, write
from tests.harness import PROMPT, answers, config, hang, reply, until
from warmroute.core.api.health_state import State
from warmroute.observe.status import window
from warmroute.observe.status.alerts import find, told
from warmroute.observe.status.onsets import RETURN_SECONDS, Onsets
from warmroute.observe.status.snapshot import Model, Pool, Server, Sessions, Snapshot
from warmroute.observe.status.tally import Tally

WELL = Server("well", "base", answers=100, speed=1.0)


def fleet(*servers, **more):
    return Snapshot(servers=[WELL, *servers], **more)


def model(desired=2, ready=2, mode="predictive", **counts):
    pools = [Pool("both", desired, ready, 2)]
    return fleet(models=[Model("base", pools, Tally(**counts), mode)])


def agents(*counts, stuck=0):
    return fleet(models=[Model("base", tally=Tally(stuck=stuck), sessions=Sessions(*counts))])


CASES = {
    "a few sessions lose their cache": (agents(20, 0, 50, 10, 600_000), []),
    "paused turns are not stuck": (
        agents(20, 12, 50, 5, 300_000, stuck=12),
        [
            "warning: Model base has more sessions than its caches hold. About 20 warm, and 12"
            " paused. 5 of 50 turns lost their cache in the last 60 s, and about 300,000 tokens"
            " were computed again."
        ],
    ),
    "all is well": (model(ended=100, met=100), []),
    "two misses wake nobody": (model(ended=4, met=2, missed=2, failed=2), []),
    "a somewhat slower GPU": (fleet(Server("a", speed=0.5)), []),
    "a few failures in many": (fleet(Server("a", answers=997, failures=3)), []),
    "an idle model's old distrust": (model(mode="simple"), []),
    "ejected": (
        fleet(Server("a", state=State.EJECTED, reason="5 requests in a row failed", failures=5)),
        ["warning: Server a is ejected. 5 requests in a row failed."],
    ),
    "draining": (
        fleet(Server("a", state=State.DRAINING, in_flight=1)),
        ["notice: Server a is draining. It has 1 request left."],
    ),
    "slow": (
        fleet(Server("a", speed=0.1, share=0.02)),
        [
            "warning: Server a is slow. It takes 10.0 times as long for each token as its peers."
            " It got 2% of the requests in the last 60 s."
        ],
    ),
    "failing": (
        fleet(Server("a", answers=30, failures=10)),
        ["warning: Server a is failing requests. It failed 10 of 40 requests in the last 60 s."],
    ),
    "no server": (
        model(ready=0, ended=7, failed=7, failures=Counter(model_unavailable=7)),
        [
            "critical: Model base has no server. 0 of 2 servers in service. 7 of 7 requests failed"
            " in the last 60 s (no server in service had the model)."
        ],
    ),
    "missing targets for want of servers": (
        model(desired=5, ended=100, met=90, missed=10),
        [
            "warning: Model base is missing targets."
            " 90% of its requests were on target in the last 60 s.",
            "warning: Model base is short of servers. The demand needs 5 and has 2 in service.",
        ],
    ),
    "stuck without targets": (
        model(stuck=4),
        ["warning: Model base has stuck requests. 4 open requests are already late."],
    ),
    "distrust": (
        model(mode="simple", ended=1),
        [
            "notice: The policy distrusts its predictions for base."
            " They have been wrong, so it routes all requests by prefix and load alone."
        ],
    ),
    "a team over its rate": (
        fleet(teams={"ads": Tally(20, rejections=Counter({"rate_limit_exceeded": 9, "400": 5}))}),
        [
            "warning: Team ads is being refused. 9 of 20 requests in the last 60 s"
            " (rate limit exceeded)."
        ],
    ),
    "a team that is shed": (
        fleet(teams={"ads": Tally(9, failures=Counter(saturated=9))}),
        [
            "warning: Team ads is being refused. 9 of 9 requests in the last 60 s"
            " (the servers were full)."
        ],
    ),
    "a team over its rate does not hide a model's failures": (
        model(ended=1010, failed=5, failures=Counter({"500": 5}), rejections=Counter(limit=1000)),
        [
            "critical: Model base is failing requests. 5 of 1,010 requests failed in the last 60 s"
            " (status 500 from a server)."
        ],
    ),
    "some wrong keys": (
        fleet(total=Tally(100, rejections=Counter(invalid_api_key=30))),
        [
            "warning: Requests have a wrong key."
            " The router refused 30 of 100 requests for it in the last 60 s."
        ],
    ),
    "wrong keys beside many streams": (
        fleet(total=Tally(3, running=100, rejections=Counter(invalid_api_key=3))),
        [],
    ),
    "a wrong backend key": (
        fleet(total=Tally(9, rejections=Counter({"401": 9}))),
        [
            "critical: Every request has a wrong key."
            " Servers refused 9 of 9 requests for it in the last 60 s."
        ],
    ),
    "a wrong model for all": (
        fleet(total=Tally(9, rejections=Counter(model_not_found=9))),
        [
            "warning: Every request is being refused."
            " 9 of 9 requests in the last 60 s (model not found)."
        ],
    ),
    "draining router": (
        fleet(is_draining=True, total=Tally(running=2)),
        ["warning: The router is draining. It was told to stop, and has 2 open requests left."],
    ),
    "a silent worker": (
        fleet(silent_workers=1),
        ["warning: 1 worker did not answer. The figures here are too low."],
    ),
}


@pytest.mark.parametrize(("snapshot", "said"), CASES.values(), ids=CASES)
def test_trouble_is_put_into_words(snapshot, said):
    found = told(find(snapshot, 1000.0))
    assert [f"{each.severity}: {each.title}. {each.detail}" for each in found] == said


@pytest.mark.parametrize("snapshot", [snapshot for snapshot, _ in CASES.values()], ids=CASES)
def test_a_problem_that_has_ended_is_told_in_the_past(snapshot):
    onsets, found = Onsets(), find(snapshot, 1000.0)
    for now, alerts in [(1000.0, found), (1020.0, found), (1022.0, [])]:
        onsets.update(alerts, now)
    assert len(onsets.ended()) == sum(each.severity != "notice" for each in found)
    for each in onsets.ended():
        said = f"{each.title} {each.detail}"
        assert not re.search(r"\b(is|are|has|have|takes|needs|hold|the last)\b", said), said


def test_a_problem_that_fades_to_a_notice_is_still_remembered():
    onsets = Onsets()
    grave, mild = (find(model(desired=5, ended=9, missed=missed), 0.0) for missed in (9, 0))
    for now, alerts in [(100.0, grave), (120.0, mild), (122.0, [])]:
        onsets.update(alerts, now)
    assert "Model base was short of servers" in [each.title for each in onsets.ended()]


def test_many_of_a_kind_are_one_line_and_the_gravest_comes_first():
    down = [Server(f"s{n}", state=State.DOWN, reason="gone", state_seconds=n) for n in range(5, 12)]
    snapshot = fleet(*down, models=model(ready=0).models)
    first, second = told(find(snapshot, 1000.0))
    assert (first.kind, second.title, second.since) == ("no_server", "7 servers are down", 989.0)
    assert second.detail.startswith("s5, s6, s7, s8 and 3 more.") and len(second.names) == 7


def test_a_trouble_keeps_its_start_through_a_short_recovery_and_is_remembered():
    onsets, slow = Onsets(), find(fleet(Server("a", speed=0.1)), 0.0)
    onsets.update(slow, 100.0)
    assert onsets.update([], 102.0) == []
    assert onsets.update(slow, 110.0)[0].since == 100.0 and not onsets.ended()
    onsets.update([], 112.0)
    assert onsets.update(slow, 111.0 + RETURN_SECONDS)[0].since == 111.0 + RETURN_SECONDS
    assert [(each.since, each.until) for each in onsets.ended()] == [(100.0, 110.0)]


def test_a_store_that_is_lost_for_a_moment_is_never_told():
    onsets, lost = Onsets(), find(fleet(store_lost=True), 0.0)
    for now, troubles in [(1.0, lost), (3.0, []), (5.0, lost), (7.0, lost)]:
        assert not onsets.update(troubles, now) and not onsets.ended()
    assert [(each.kind, each.since) for each in onsets.update(lost, 9.0)] == [("store", 5.0)]


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(window, "STEP_SECONDS", 0.1)


async def titled(router, title, key="troubles"):
    async with asyncio.timeout(10):
        while True:
            for each in (await router.get("/debug/troubles", True)).json[key]:
                if each["title"] == title:
                    return each
            await asyncio.sleep(0.02)


async def test_a_file_that_is_refused_is_told_until_it_is_mended(lab, tmp_path, quick):
    (path := tmp_path / "config.yaml").write_text(text := config("queue-scorer"))
    router = await lab.router(await lab.scripted(), config=text, config_file=path)
    path.write_text(config("queue-scorr"))
    assert "queue-scorr" in (await titled(router, "The config file was not reloaded"))["detail"]
    path.write_text(text)
    await titled(router, "The config file was not reloaded", "ended")


async def test_an_adapter_that_cannot_load_is_told_and_listed(lab, tmp_path, quick):
    write(tmp_path / "good")
    (write(tmp_path / "bad") / CONFIG).write_text("{")
    router = await lab.router(*await lab.vllm(), adapters_dir=tmp_path)
    assert CONFIG in (await titled(router, "Adapter bad cannot be loaded"))["detail"]
    await router.post(PROMPT | {"model": "good"})
    rows = (await router.get("/debug/status", True)).json["adapters"]
    found = {row["name"]: (row["state"], row["servers"]) for row in rows}
    assert found == {"good": ("ready", [router.endpoints[0].name]), "bad": ("failed", [])}


async def test_a_server_ten_times_slower_is_told_with_any_policy(lab, quick):
    (slow,), fast = await lab.vllm(speed=0.2), await lab.vllm(2)
    router = await lab.router(slow, *fast, config="round-robin")
    await asyncio.gather(
        *(router.post(PROMPT | {"stream": True, "max_tokens": 8}) for _ in range(12))
    )
    await titled(router, f"Server 127.0.0.1:{slow.port} is slow")


async def listed(router, query=""):
    return [
        row["id"] for row in (await router.get(f"/debug/requests?{query}", True)).json["requests"]
    ]


async def test_open_failed_and_slow_requests_outlast_good_ones_within_a_bound(lab):
    server = await lab.scripted(hang)
    router = await lab.router(server, decisions=2, retries=0)
    waiting = asyncio.create_task(router.post(headers={"x-request-id": "open"}))
    lab.stack.callback(waiting.cancel)
    await until(lambda: server.requests)
    for status, name, count, target in [
        (500, "bad", 3, "0"),
        (200, "late", 1, "0.001"),
        (200, "ok", 9, "0"),
    ]:
        server.script = answers(reply(status))
        for number in range(count):
            headers = {
                "x-request-id": f"{name}{number}",
                "x-slo-ttft-ms": target,
                "x-slo-tpot-ms": target,
            }
            await router.post({"model": "base", "input": name}, "/v1/embeddings", headers)
    assert await listed(router) == ["ok8", "ok7", "late0", "bad2", "bad1", "open"]
    assert await listed(router, "show=failed&limit=1") == ["bad2"]
    assert await listed(router, "show=slow") == ["late0"]
    assert (await router.get("/debug/decisions/bad1", True)).json["grade"] == "failed"


@pytest.mark.parametrize("query", ["limit=0", "limit=501", "limit=x", "show=good", "sever=a"])
async def test_a_bad_search_is_refused_by_name(lab, query):
    answer = await (await lab.router()).get(f"/debug/requests?{query}", True)
    assert answer.status == 400 and query.split("=")[0] in answer.json["error"]["message"]


async def test_a_model_with_two_names_is_one_row(lab, quick):
    server = await lab.scripted()
    server.pages["/v1/models"] = reply(body=b'{"data": [{"id": "base"}, {"id": "second"}]}')
    router = await lab.router(server)
    await until(lambda: router.endpoints[0].models)
    for name in ("base", "second"):
        await router.post(PROMPT | {"model": name})
    await router.runtime.views.take_reports()
    rows = (await router.get("/debug/status", True)).json["models"]
    assert [(row["name"], row["ended"]) for row in rows if row["name"]] == [("base", 2)]
