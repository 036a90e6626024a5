import pytest

from tests.core.adapters.adapter_fleet import Engine, Managed, entry
from tests.harness import HEAD
from warmroute.core import Outcome, Picker
from warmroute.core.adapters import Entry, Result
from warmroute.core.api.faults import Fault
from warmroute.core.lifecycle.phases import WAITING
from warmroute.testing import endpoint

V1, V2 = entry(), entry(version="v2")
SPLIT = (
    HEAD
    + """
plugins:
- {type: prefill-filter}
- {type: decode-filter}
- {type: always-disagg-pd-decider}
- {type: disagg-profile-handler, parameters: {deciders: {prefill: always-disagg-pd-decider}}}
schedulingProfiles:
- {name: prefill, plugins: [{pluginRef: prefill-filter}]}
- {name: decode, plugins: [{pluginRef: decode-filter}]}
"""
)


def faults(router):
    return sum(e.health.faults.total() for e in router.fleet.endpoints.values())


def test_a_burst_waits_for_one_load_and_leaves_under_the_name_of_its_version():
    router = Managed("abc", [V1])
    calls = [router.ask() for _ in range(20)]
    assert {call.flight.phase for call in calls} == {WAITING}
    router.advance(0.5)
    router.settle()
    assert len(router.log) == 1
    assert {call.endpoint for call in calls} == set(router.holders(V1))
    sent = calls[0].flight.request
    assert (sent.model, sent.adapter) == (V1.engine_name, V1.engine_name)
    assert (sent.client_model, sent.base_model) == ("sql", "base")
    counters = router.adapters.counters
    assert (counters.load_seconds, counters.load_waits, counters.load_wait_seconds) == (0.5, 20, 10)


def test_engine_names_stay_the_same_from_release_to_release():
    assert Entry("sql", "/lora/sql", fingerprint="abc").engine_name == "sql--wr3b5a6e0c1b74"


def test_clients_see_catalog_names_and_cannot_reach_versions():
    router = Managed("a", [V1, entry("cold")])
    router.served().finish()
    router.poll()
    assert {m.get("id", "base") for m in router.fleet.models()} == {"base", "sql", "cold"}
    assert len(router.fleet.models()) == 3
    for name in (V1.engine_name, f"base:{V1.engine_name}"):
        assert router.ask(name).refusal.status == 404
    assert router.served("base:sql").flight.request.model == V1.engine_name


def test_a_split_request_waits_for_both_of_its_servers():
    roles = {"p": "prefill", "q": "prefill", "d": "decode", "e": "decode"}
    router = Managed({n: Engine(**{"llm-d.ai/role": r}) for n, r in roles.items()}, [V1], SPLIT)
    calls = [router.ask(prompt="x" * 100) for _ in range(5)]
    assert len(router.pending) == 2
    router.run_command()
    assert all(call.held for call in calls)
    router.settle()
    for call in calls:
        assert [leg.endpoint.name for leg in call.finish().legs] == router.holders(V1)


@pytest.mark.parametrize(("dropped", "goes_to"), [(False, "a"), (True, "b")])
def test_a_copy_that_left_host_memory_does_not_bind_requests(monkeypatch, dropped, goes_to):
    router = Managed("ab", [V1])
    router.engines["a"].paths[V1.engine_name] = V1.path
    router.poll()
    assert router.served().endpoint == "a"
    monkeypatch.setattr(Picker, "has_dropped", lambda *_: dropped)
    assert router.served().endpoint == goes_to


def test_a_prefill_server_that_has_lost_the_adapter_loads_it_again():
    roles = {"p": "prefill", "d": "decode"}
    router = Managed({n: Engine(**{"llm-d.ai/role": r}) for n, r in roles.items()}, [V1], SPLIT)
    call = router.served()
    call.legs[0].fault = Fault.NOT_FOUND
    call.flight.helped(call.legs[0], Outcome.UNSENT, router.now)
    router.settle()
    assert [leg.endpoint.name for leg in call.legs] == ["p", "p"]
    assert router.log[-1] == ("load", "sql", "p") and faults(router) == 0


@pytest.mark.parametrize("named", ["small", "org/small"])
def test_it_loads_only_on_servers_of_its_base_model(named):
    engines = {"a": Engine("big"), "b": Engine("small"), "c": Engine("big")}
    router = Managed(engines, [Entry("sql", "/sql", named, min_copies=3), entry("vague")])
    assert router.served().endpoint == "b"
    router.live(5)
    assert router.log == [("load", "sql", "b")]
    assert "names no base model" in router.ask("vague").refusal.message


def test_an_adapter_that_cannot_load_fails_at_once_backs_off_and_blames_no_server():
    router = Managed("ab", [bad := entry(version="bad")])
    calls = [router.ask(), router.ask()]
    router.settle()
    message = 'The adapter "sql" cannot be loaded: sql at its folder is corrupt'
    assert [call.refusal.message for call in (*calls, router.ask())] == [message] * 3
    assert router.status().state == "failed" and bad.path in router.status().last_error
    for _ in range(160):
        router.live(0.25)
        router.ask()
    assert len(router.log) == 12  # On each server, at 0, 1, 3, 7, 15 and 31 seconds.
    assert faults(router) == 0


def test_one_server_that_cannot_read_the_files_costs_no_request():
    router = Managed("abcd", [entry(f"n{i}") for i in range(24)])
    router.engines["a"].result = Result.BAD_ADAPTER
    assert "a" not in {router.served(f"n{i}").endpoint for i in range(24)}
    assert "a" in {server for _, _, server in router.log} and faults(router) == 0


CACHED = "/root/.cache/huggingface/hub/models--meta--Llama-8B/snapshots/0e9e"
BASES = {  # the config's name, each server's name and root, and the servers that may load it
    "another repository": ("mistral/Mistral-7B", [("meta/Llama-8B", "meta/Llama-8B")], ""),
    "another owner's": ("other/Llama-8B", [("llama", "meta/Llama-8B")], ""),
    "the untuned model": ("meta/Llama-8B", [("llama", "meta/Llama-8B-Instruct")], ""),
    "a bare repository": ("gpt2", [("llama", "meta/Llama-8B")], ""),
    "behind an alias": ("meta/llama-8b", [("x", "q/Qwen"), ("prod", "meta/Llama-8B")], "b"),
    "an alias that misleads": ("meta/Llama-8B", [("meta/Llama-8B", "q/Qwen")], ""),
    "one alias for two": ("meta/Llama-8B", [("prod", "q/Qwen"), ("prod", "meta/Llama-8B")], "b"),
    "served as its source": ("meta/Llama-8B", [("meta/Llama-8B", "red/Llama-8B-FP8")], "a"),
    "served from a path": ("meta/Llama-8B", [("prod", "/models/llama-8b/")], "a"),
    "a path that tells nothing": ("meta/Llama-8B", [("prod", "/mnt/models")], ""),
    "served from the cache": ("meta/Llama-8B", [("prod", CACHED)], "a"),
    "trained from the cache": (CACHED, [("prod", "q/Qwen")], ""),
    "trained from a path": ("/data/run-7", [("prod", "q/Qwen")], "a"),
    "a path, among several": ("/data/run-7", [("x", "q/Qwen"), ("y", "meta/Llama-8B")], ""),
    "a quantised base": ("u/Wren-3B-bnb-4bit", [("w", "acme/Wren-3B"), ("x", "q/Qwen")], ""),
}


@pytest.mark.parametrize(("trained_on", "served", "homes"), BASES.values(), ids=BASES)
def test_an_adapter_is_loaded_only_on_the_base_model_in_its_config(trained_on, served, homes):
    engines = {}
    for server, (name, root) in zip("ab", served, strict=False):
        engines[server] = Engine(name)
        engines[server].root = root
    router = Managed(engines, [sql := entry(trained_on=trained_on, min_copies=2)])
    call = router.ask()
    router.live(5)
    assert router.holders(sql) == list(homes)
    assert call.endpoint == homes if homes else "set baseModel" in call.refusal.message


def test_a_copy_that_an_earlier_run_left_on_the_wrong_base_model_gets_no_request():
    first = Managed("a", [V1])
    first.served().finish()
    second = Managed(first.engines, [entry(trained_on="mistral/Mistral-7B")])
    assert second.holders(V1) == ["a"] and second.ask().refusal.status == 503


def test_no_base_model_is_guessed_while_another_is_scaled_to_zero():
    router = Managed({"a": Engine("small"), "b": Engine("big")}, [V1])
    router.fleet.remove(router.server("b"))
    assert "set baseModel" in router.ask().refusal.message


@pytest.mark.parametrize("result", [Result.UNSUPPORTED, Result.UNREACHABLE])
def test_a_server_that_cannot_load_is_passed_over(result):
    router = Managed("abc", [entry(f"n{i}") for i in range(12)])
    router.engines["a"].result = router.engines["b"].result = result
    assert {router.served(f"n{i}").finish().endpoint for i in range(12)} == {"c"}
    assert len(router.log) == 14 and faults(router) == 0


def test_a_fleet_without_run_time_loading_says_so():
    router = Managed("a", [V1])
    router.engines["a"].result = Result.UNSUPPORTED
    call = router.ask()
    router.settle()
    assert "no server takes adapters at run time" in call.refusal.message


def test_requests_move_on_when_the_loading_server_goes_down():
    router = Managed("ab", [V1])
    call = router.ask()
    dead = router.pending.pop().endpoint
    router.fleet.eject(dead, "refused")
    router.live(0.25)
    assert call.endpoint != dead.name


def test_a_request_uses_the_copy_at_hand_when_a_second_one_is_slow_to_load():
    router = Managed("ab", [V1])
    home = router.served().endpoint
    calls = [router.ask() for _ in range(12)]
    assert any(call.held for call in calls)
    router.advance(2)
    assert {call.endpoint for call in calls} == {home}


def test_a_request_keeps_its_place_in_the_ledger_while_it_waits_and_frees_it_if_it_leaves():
    router = Managed("a", [V1])
    call = router.ask()
    assert router.server("a").in_flight == 1
    call.flight.cancel(router.now)
    router.settle()
    assert router.server("a").in_flight == 0 and not call.legs and not call.dropped


def test_a_second_copy_is_loaded_for_want_of_a_slot_only_where_slots_are_to_spare():
    router = Managed("ab", [V1])
    home = router.served().finish().endpoint
    for server in router.fleet.healthy:
        router.engines[server.name].paths[f"on-{server.name}"] = "/theirs"
    router.poll()
    for server in router.fleet.healthy:
        server.metrics.max_adapters = 1
    busy = {name: router.ask(f"on-{name}") for name in "ab"}
    assert router.served().finish().endpoint == home
    other = "a" if home == "b" else "b"
    busy[other].finish()
    assert router.served().endpoint == other


def test_a_restart_that_nobody_has_noticed_costs_a_load_and_no_error():
    router = Managed("a", [V1])
    router.served().finish()
    router.engines["a"].restart()
    call = router.ask()
    assert call.flight.respond(404, router.now) is None
    router.settle()
    assert len(call.legs) == 2 and router.holders(V1) == ["a"] and faults(router) == 0
    assert call.flight.respond(404, router.now) is not None


def test_minimum_copies_are_refilled_after_a_restart_and_on_a_new_server():
    router = Managed("ab", [kept := entry(min_copies=3)])
    router.live(3)
    router.engines["a"].restart()
    router.engines["c"] = Engine()
    router.fleet.add(endpoint("c"))
    router.live(1000, step=5)
    assert router.holders(kept) == ["a", "b", "c"] and len(router.log) == 4


def test_loads_ahead_of_need_come_one_a_second_on_a_server():
    router = Managed("a", [entry(f"n{i}", min_copies=1) for i in range(50)])
    router.live(10)
    assert len(router.log) == 10


def test_a_hot_adapter_spreads_then_contracts_then_goes():
    router = Managed("abcd", [V1])
    calls = [router.ask() for _ in range(40)]
    router.live(5)
    assert len(router.holders(V1)) == 4
    for call in calls:
        call.finish()
    router.live(200, step=5)
    assert len(router.holders(V1)) == 1
    router.live(600, step=5)
    assert router.holders(V1) == [] and router.status().state == "idle"


def test_what_someone_else_loaded_is_used_and_never_unloaded():
    router = Managed("ab", [V1])
    theirs = {"chat": "/chat", "sql": V1.path, entry("other").engine_name: "/other"}
    router.engines["b"].paths.update(theirs)
    router.poll()
    assert router.ask("chat").finish().endpoint == "b"
    router.set_catalog()
    router.live(1000, step=5)
    assert router.engines["b"].paths == theirs
    assert not router.status().safe_to_delete


def test_an_update_moves_traffic_once_loaded_and_a_cut_stream_keeps_its_version():
    router = Managed("ab", [V1])
    stream = router.served()
    stream.flight.can_resume = lambda: True
    stream.first_token()
    router.set_catalog(V2)
    assert router.served().finish().flight.request.model == V1.engine_name
    assert router.status().state == "updating"
    router.live(30)
    assert router.served().finish().flight.request.model == V2.engine_name
    assert stream.flight.resume(Fault.BROKEN, router.now)
    router.settle()
    assert stream.legs[1].cycle.request.model == V1.engine_name
    assert router.holders(V1) == ["a", "b"]
    stream.flight.cancel(router.now)
    router.live(10)
    assert router.holders(V1) == []
    assert [(v.role, v.safe_to_delete) for v in router.status().versions] == [
        ("old", True),
        ("serving", False),
    ]


def test_the_old_version_serves_on_while_the_new_one_cannot_load():
    router = Managed("ab", [V1])
    router.served().finish()
    router.set_catalog(entry(version="bad"))
    router.live(30)
    assert router.served().flight.request.model == V1.engine_name
    assert router.status().version == "v1" and "corrupt" in router.status().last_error


def test_a_version_whose_files_were_overwritten_is_never_loaded_again():
    router = Managed("ab", [V1])
    stream = router.served()
    stream.flight.can_resume = lambda: True
    stream.first_token()
    router.set_catalog(entry(version="v2", path=V1.path))
    assert not stream.flight.resume(Fault.BROKEN, router.now)
    assert not router.pending


def test_retirement_refuses_at_once_and_frees_the_files_after_the_last_request():
    router = Managed("ab", [V1])
    call = router.served()
    router.set_catalog()
    assert router.ask().refusal.status == 404
    assert len(router.fleet.models()) == 1
    router.live(30)
    assert router.status().state == "retiring" and router.holders(V1)
    call.finish()
    router.live(10)
    assert router.status().safe_to_delete and not router.holders(V1)


def test_files_are_not_safe_while_a_server_that_has_them_cannot_be_told():
    router = Managed("a", [V1])
    router.served().finish()
    router.engines["a"].result = Result.UNREACHABLE
    router.set_catalog()
    router.live(30)
    assert not router.status().safe_to_delete
    router.engines["a"].result = Result.DONE
    router.live(5)
    assert router.status().safe_to_delete


def test_a_restarted_router_knows_its_loads_and_clears_versions_that_it_missed():
    first = Managed("ab", [V1, chat := entry("chat")])
    first.served().finish(), first.served("chat").finish()
    second = Managed(first.engines, [V2, chat])
    assert second.ask("chat").endpoint == first.holders(chat)[0]
    second.live(70, step=1)
    assert [step[:2] for step in second.log] == [("load", "sql"), ("unload", "sql")]
    assert second.holders(V1) == [] and second.ask().flight.request.model == V2.engine_name


def test_a_restarted_router_serves_the_old_version_while_the_new_one_cannot_load():
    first = Managed("ab", [V1])
    first.served().finish()
    second = Managed(first.engines, [entry(version="bad")])
    second.live(1000, step=5)
    assert second.served().flight.request.model == V1.engine_name


def test_two_routers_choose_the_same_homes():
    entries = [entry(f"n{i}", min_copies=2) for i in range(4)]
    first = Managed("abcdef", entries)
    second = Managed(first.engines, entries)
    for _ in range(200):
        first.live(2, step=2), second.live(2, step=2)
    assert [len(first.holders(each)) for each in entries] == [2] * 4
    assert {action for action, _, _ in first.log + second.log} == {"load"}
