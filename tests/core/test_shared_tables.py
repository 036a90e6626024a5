"""A flood from one team pushes nothing of another's out of the tables that they share."""

import json

from tests.harness import config
from warmroute.config.loader import preset_text
from warmroute.core.api.faults import Fault
from warmroute.core.fleet import failed_turns
from warmroute.core.lifecycle import quarantine
from warmroute.core.lifecycle.lifecycle import refusal_for
from warmroute.core.lifecycle.result import RequestResult
from warmroute.core.scheduling import name_search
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
