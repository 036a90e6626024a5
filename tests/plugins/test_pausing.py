"""The default policy on agents that are a tenth of the real size, on servers to match."""

from dataclasses import dataclass, replace
from functools import cache
from random import Random
from statistics import fmean

import pytest

from warmroute.config.loader import load_text, preset_text
from warmroute.core import Metrics, Usage
from warmroute.core.sync.state_sync import StateSync
from warmroute.sim.closed_loop import ClosedLoop, Crowd
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.testing import Router, endpoint, request
from warmroute.workload.agents import FIRST_OWN_RUN, Agents, Session, Turn
from warmroute.workload.item import Item

# Five sessions fit. A cold turn takes 5 s of prefill.
SPEC = EngineSpec(
    cache_tokens=44_000, block_tokens=128, prefill_token_seconds=6e-4, decode_context_seconds=4e-7
)
SECONDS = 600


def agents(speed):
    rng, sessions = Random(1), []
    for _ in range(20):
        history, turns = [(0, 1500), (FIRST_OWN_RUN, rng.randint(3000, 8000))], []
        for turn in range(1, rng.randint(15, 40)):
            turns.append(Turn(rng.uniform(5, 10) / speed, Item(0, history, rng.randint(200, 500))))
            history = [*history, (FIRST_OWN_RUN + turn, 100)]
        sessions.append(Session(turns))
    return Agents(sessions)


@dataclass
class Run:
    loop: ClosedLoop
    turns: list

    @property
    def cached_share(self):
        return sum(t.cached_tokens for t in self.turns) / sum(t.prompt_tokens for t in self.turns)


@cache
def run(
    sessions, max_pause=240.0, speed=1, roles=("", ""), adapters=(), usage=True, tier=(), **crowd
):
    """`tier` is its size in GPU caches, whether it is listed, and whether replies count hits."""
    caches, is_listed, counts = tier or (0, False, True)
    spec = replace(SPEC, host_cache_tokens=caches * SPEC.cache_tokens, lists_host_cache=is_listed)
    labels = [{"llm-d.ai/role": role} if role else {} for role in roles]
    servers = [SimulatedServer(replace(spec, speed=speed), each) for each in labels]
    clients = Clients(max_pause=max_pause, usage=usage, cached_tokens=counts)
    simulation = Simulation(load_text(preset_text("default")), servers, clients, 1)
    replays = agents(speed).replays(1, dict.fromkeys(adapters, 1.0))
    seconds = 60 + SECONDS / speed
    loop = ClosedLoop(simulation, replays, Crowd(sessions, seconds, **crowd), 1)
    loop.run(adapters)
    return Run(loop, [t for t in loop.turns if t.finished_at and t.arrived_at > seconds / 2])


SETUPS = {
    "plain": {},
    "twenty times faster": {"speed": 20},
    "with no ids and no usage": {"sends_ids": False, "usage": False},
    "with adapters": {"adapters": ("a", "b", "c")},
    "with split servers": {"roles": ("prefill", "decode", "decode")},
}


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_taking_turns_cures_the_collapse(setup):
    # The split fleet has a third server, so it takes more sessions to collapse.
    sessions = 22 if "roles" in setup else 18
    cured, collapsed = run(sessions, **setup), run(sessions, 0.0, **setup)
    assert cured.cached_share > 0.75 and collapsed.cached_share < 0.5
    assert len(cured.turns) > 1.5 * len(collapsed.turns)


def test_sessions_that_fit_spread_out_and_none_waits():
    turns = run(6).turns
    # Sessions differ in size, so four may share a server beside two. Five could not.
    assert 1.5 / 6 < fmean(turn.endpoint == "server-0" for turn in turns) < 4.5 / 6
    assert max(turn.ttft for turn in turns) < 12


def test_no_turn_is_paused_for_longer_than_the_limit():
    limited = run(18, 60.0)
    assert 60 < max(turn.ttft for turn in run(30).turns) < 240 + 30
    assert max(turn.ttft for turn in limited.turns) < 60 + 30 and limited.cached_share > 0.6


def test_clients_that_hang_up_sooner_are_paused_for_less():
    turns = run(24, patience=90.0).loop.turns
    hang_ups = [turn.ended_at for turn in turns if turn.has_failed]
    assert hang_ups and max(hang_ups) < 0.6 * SECONDS


def test_in_overload_too_deep_for_the_limit_pausing_does_no_harm():
    paused, unpaused = run(60, 20.0), run(60, 0.0)
    assert len(paused.turns) > 0.95 * len(unpaused.turns)
    assert not any(turn.has_failed for turn in paused.loop.turns)


TIERS = {
    "listed": (6, True, False),
    "shown by cached counts": (6, False, True),
    "shown only by first tokens' times": (6, False, False),
}


@pytest.mark.parametrize("tier", TIERS.values(), ids=TIERS)
def test_sessions_that_a_cpu_tier_holds_stay_where_they_are_and_are_not_paused(tier):
    tiered = run(24, tier=tier)
    assert tiered.cached_share > 0.9 and len(tiered.turns) > len(run(18).turns)
    assert max(turn.ttft for turn in tiered.turns) < 45


def test_sessions_beyond_a_tier_that_is_not_listed_take_turns():
    assert run(40, tier=(2, False, True)).cached_share > 0.7


# Recognising sessions

SYSTEM = "You are a coding agent. " * 1500


def replica(name="1"):
    router = Router(preset_text("default"), [endpoint(n, models=["base"]) for n in "ab"])
    for each in router.fleet.endpoints.values():
        router.fleet.observe(each, Metrics(0, 0, 0.0, cache_tokens=60_000), 0.0)
    router.sharing = StateSync(name, router.dispatcher, lambda: None)
    return router


def session_of(router, prompt, name, **fields):
    call = router.send(request(prompt, id=name, **fields)).finish(Usage(len(prompt) // 4, 100))
    return call.flight.request.session


def test_a_turn_continues_the_session_whose_prompt_it_begins_with():
    router, first, second = replica(), SYSTEM + "Fix it. " * 900, SYSTEM + "Test it. " * 900
    assert [session_of(router, first, "1"), session_of(router, second, "2")] == ["1", "2"]
    assert session_of(router, first + "Go on. " * 300, "3") == "1"
    assert session_of(router, first + "A fork. " * 300, "4") == "4"
    assert session_of(router, SYSTEM + "A summary. " * 300, "5") == "5"
    assert session_of(router, second + "Go on.", "6", team="other") == "6"
    assert session_of(router, "Hi", "7") == ""


def test_a_peer_s_sessions_are_known_here():
    one, two = replica("1"), replica("2")
    call = one.send(request(SYSTEM + "Fix it. " * 900, id="first"))
    two.sharing.receive(one.sharing.take(), 0.0)
    call.finish()
    two.sharing.receive(one.sharing.take(), 0.0)
    assert session_of(two, SYSTEM + "Fix it. " * 900 + "Go on.", "second") == "first"


def test_a_turn_says_how_much_of_its_cache_was_evicted():
    router, prompt = replica(), "Fix it. " * 10_000
    session_of(router, prompt, "first")
    for number in range(8):
        session_of(router, f"Task {number}." * 15_000, "other")
    assert router.send(prompt + "Go on.").flight.request.recomputed_tokens == 20_000


def test_a_fork_whose_turns_add_little_is_recognised():
    router, parent = replica(), SYSTEM + "Fix it. " * 900
    session_of(router, parent, "parent")
    session_of(router, parent + "Go on. " * 300, "next")
    # Each turn adds a little under one block.
    names = [session_of(router, parent + "A fork. " * 60 * n, str(n)) for n in range(1, 7)]
    assert names[-3:] == [names[2]] * 3


def late_share(items, rate):
    """On four servers with room to spare, in which a prompt of 2,400 tokens is a session."""
    spec = EngineSpec(cache_tokens=120_000, block_tokens=128, prefill_token_seconds=2e-4)
    config, clients = load_text(preset_text("default")), Clients(wait_for_answers=True)
    records = Simulation(config, [SimulatedServer(spec)] * 4, clients, 1).run(items, rate)
    later = records[len(records) // 3 :]
    return fmean(each.ttft > 2 for each in later)


def test_prompts_that_come_again_unchanged_are_not_paused():
    """As inference-perf sends its shared prefixes."""
    prompts = [[(n % 30, 3000), (100 + n, 3000)] for n in range(120)]
    items = [Item(n, each, 100) for n, each in enumerate(Random(1).choices(prompts, k=600))]
    assert late_share(items, 2) < 0.01


def test_chats_behind_many_long_system_prompts_are_not_paused():
    rng, chats, items = Random(1), {}, []
    for n in range(900):
        user, question, answer = rng.randrange(120), (1000 + 2 * n, 100), (1001 + 2 * n, 100)
        history, chat = chats.pop(user, ([(user % 60, 4000)], n))
        items.append(Item(n, [*history, question], 100, conversation=chat, answer=answer[0]))
        if rng.random() < 0.8:
            chats[user] = [*history, question, answer], chat
    assert late_share(items, 10) < 0.01
