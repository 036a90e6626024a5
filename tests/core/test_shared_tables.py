"""A flood from one team pushes nothing of another's out of the tables that they share."""

import json
import os

from tests.core.admission.test_waits import PAUSE
from tests.harness import config
from warmroute.config.loader import preset_text
from warmroute.config.tracing import Tracing
from warmroute.core import Usage
from warmroute.core.admission import admission
from warmroute.core.api.faults import Fault
from warmroute.core.fleet import failed_turns
from warmroute.core.lifecycle import quarantine
from warmroute.core.lifecycle.lifecycle import refusal_for
from warmroute.core.lifecycle.result import RequestResult
from warmroute.core.scheduling import name_search
from warmroute.net.client import Origin
from warmroute.observe import logs
from warmroute.observe.metrics import requests, series, usage
from warmroute.observe.requests import spans
from warmroute.observe.requests.recorder import Recorder, new_recording
from warmroute.plugins.default_policy import sessions
from warmroute.testing import Router, endpoint, request
from warmroute.wire.token_cache import Subject, TokenCache


def test_the_servers_that_failed_a_turn_are_remembered(monkeypatch):
    monkeypatch.setattr(failed_turns, "MAX_REMEMBERED", 4)
    turns, bad = failed_turns.FailedTurns(), frozenset({"bad"})
    turns.add([("quiet", 1), *(("flood", n) for n in range(10))], bad, 0, is_certain=True)
    assert len(turns.recent) == 4 and turns.take([("quiet", 1)], 1) == bad


def test_a_prompt_stays_under_suspicion(monkeypatch):
    monkeypatch.setattr(quarantine, "MAX_QUARANTINED", 4)
    router = Router([], [endpoint("a")])
    for number, team in enumerate(["quiet"] + ["flood"] * 6):
        call = router.send(request(str(number), team=team))
        call.flight.fault(Fault.BROKEN, refusal_for(Fault.BROKEN), router.now)
    assert [team for team, _ in router.dispatcher.quarantine.suspects] == ["quiet"] + ["flood"] * 3


def test_tokens_stay_cached():
    cache, quiet = TokenCache(5000), Subject("m", "quiet", {}, team="quiet")
    cache.add(quiet, bytes(1000))
    for number in range(10):
        cache.add(Subject("m", str(number), {}, team="flood"), bytes(1000))
    assert cache.find(quiet) and not cache.find(Subject("m", "0", {}, team="flood"))


def test_a_session_stays_pinned():
    by_id = {"strategy": "session_id", "sessionIdConfig": {"maxSessions": 4}}
    router = Router(config(("session-affinity-scorer", by_id)), map(endpoint, "abcd"))
    met = set()
    for turn in range(6):
        met.add(router.send(request(team="quiet", session="s")).finish().endpoint)
        for number in range(5):
            router.send(request(team="flood", session=f"{turn} {number}")).finish()
    assert len(met) == 1


def test_a_session_is_still_recognised(monkeypatch):
    monkeypatch.setattr(sessions, "MOST_KEYS", 4)
    router = Router(preset_text("default"), [endpoint("a", models=["base"])])
    history = "quiet " * 8000
    router.send(request(history, team="quiet")).first_token().finish()
    for number in range(6):
        router.send(request(f"flood {number}" * 8000, team="flood")).first_token().finish()
    assert router.send(request(history + "more " * 500, team="quiet")).flight.request.history


def test_mistyped_names_do_not_end_the_search_for_another_team_s_adapter():
    search, flood = name_search.NameSearch(), request(model="typo", team="flood")
    assert sum(search.may_try_another(flood, 0) for _ in range(100)) == name_search.BURST_TRIES
    assert search.may_try_another(request(model="new", team="quiet"), 0)


def test_a_request_can_still_wait_in_the_router(monkeypatch):
    monkeypatch.setattr(admission, "MAX_HELD", 4)
    router = Router(config(PAUSE), [endpoint("a")])
    calls = [router.send(request(tenant="cooling", team=team)) for team in "fffffqqq"]
    assert [call.held for call in calls] == [True] * 4 + [False, True, True, False]
    calls[5].flight.cancel(router.now)
    assert router.send(request(tenant="cooling", team="q")).held


def test_lines_still_reach_a_slow_log(monkeypatch):
    monkeypatch.setattr(logs, "MAX_WAITING", 4)
    reading, writing = os.pipe()
    lines = logs.LineFile(writing, "log")
    for _ in range(20):
        lines.write_line(b"x" * 100_000, "flood")  # More than a pipe holds.
    lines.write_line(b"quiet", "quiet")
    with open(reading, "rb") as pipe:
        written = [pipe.readline() for _ in range(21 - lines.dropped)]
    lines.close()
    os.close(writing)
    assert len(written) <= 6 and written[-1] == b"quiet\n"


async def test_spans_stay_queued_for_a_slow_collector(monkeypatch):
    async def collect(origin, path, lines, seconds, body):
        sent.extend(json.loads(body)["resourceSpans"][0]["scopeSpans"][0]["spans"])
        return 200, b""

    monkeypatch.setattr(spans, "MAX_WAITING", 4)
    monkeypatch.setattr(spans, "fetch", collect)
    tracer, sent = spans.Spans(Origin("http://127.0.0.1", None, 1, None), Tracing()), []
    for team in ["quiet"] + ["flood"] * 9:
        tracer.started(asked := request(team=team))
        tracer.ended(RequestResult(asked, 1.0))
    await tracer._send()
    tracer.stop()
    assert ["quiet" in str(span) for span in sent] == [True, False, False, False]


def test_models_still_get_labels_of_their_own(monkeypatch):
    for cap in ("MAX_SERIES", "MAX_UNKNOWN_SERIES"):
        monkeypatch.setattr(requests, cap, 4)
    monkeypatch.setattr(usage, "MAX_SERIES", 4)
    teams = dict.fromkeys("abcdef", "flood") | {"z": "quiet"}
    router = Router([], [endpoint("a", models=list(teams))])
    models, tokens = requests.RequestMetrics(router.dispatcher), usage.UsageMetrics()
    table = series.Table(series.Layout(), ("model", "outcome"), most=4, kept=1)
    labels = [*"abcd", "other", "z"]
    for unlisted in ("", "?"):
        targets = [models.of(name + unlisted, "", team).target for name, team in teams.items()]
        assert [each.rstrip("?") for each in dict.fromkeys(targets)] == labels
    for name, team in teams.items():
        table.of((name, "done"), team)
        tokens.ended(router.send(request("", name, team=team)).finish(Usage(1, 1)).flight.result(0))
    assert [row.labels.decode().split('"')[1] for row in table.rows()] == labels
    *_, counts = tokens.families()
    assert list(dict.fromkeys(each.labels["model_name"] for each in counts.samples)) == labels


def test_a_recording_has_room_left(tmp_path, caplog):
    with new_recording(tmp_path / "trace", 10_000) as recording:
        recorder = Recorder(recording, Router([], []).dispatcher)
        for team in ["flood"] * 200 + ["quiet"] * 10:
            sent = request("hello", team=team, adapter=team)
            recorder.started(sent)
            recorder.ended(RequestResult(sent, 1.0))
        recorder.close()
    rows = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    adapters = [row.get("adapter") for row in rows]
    assert adapters.count("quiet") == 10 and adapters.count("flood") > 50
    assert "leaves out team flood" in caplog.text
