"""The ways in which real servers and clients differ from one token an event, sent at once."""

import json
from collections import defaultdict
from itertools import pairwise

import aiohttp
import click
import pytest

from tests.harness import HEAD
from warmroute.cli.options import scenario, scenario_flags
from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.core import Scorer
from warmroute.mock.server import MockServer
from warmroute.sim import faults
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.workload import catalog
from warmroute.workload.item import Item


class Witness(Scorer, type="test-witness-scorer"):
    def setup(self, wiring):
        self.legs = []

    def score(self, cycle, endpoints):
        return [0] * len(endpoints)

    def on_finish(self, leg):
        self.legs.append(leg)


def simulate(items, clients=None, **spec):
    config = load_text(HEAD + "plugins: [{type: test-witness-scorer}]")
    servers = [SimulatedServer(EngineSpec(**spec))]
    records = Simulation(config, servers, clients or Clients(), 0).run(items, 1)
    (witness,) = (plugin for plugin in config.scheduler.plugins if isinstance(plugin, Witness))
    return records, witness.legs


# An engine, and the tokens in each event of an answer of 11.
EVENTS = [
    ({}, [1] * 11),
    ({"stream_interval": 4}, [1, 4, 4, 2]),
    ({"stream_interval": 48}, [1, 10]),
    ({"tokens_per_step": 2.5}, [1, 2, 3, 2, 3]),
    ({"tokens_per_step": 2.5, "stream_interval": 4}, [1, 5, 5]),
]


@pytest.mark.parametrize(("spec", "sizes"), EVENTS)
def test_the_router_counts_events_and_not_tokens(spec, sizes):
    _, (leg,) = simulate([Item(0, [(1, 8)], 11)], **spec)
    assert leg.progress.events == len(sizes)


@pytest.mark.parametrize(("spec", "sizes"), EVENTS)
async def test_the_mock_sends_the_same_events(spec, sizes):
    server = MockServer(EngineSpec(speed=20, **spec))
    await server.start()
    body = {"prompt": "hello", "max_tokens": 11, "stream": True}
    async with aiohttp.request("POST", f"{server.url}/v1/completions", json=body) as response:
        lines = (await response.text()).split("\n\n")
    await server.stop()
    texts = [json.loads(line[6:])["choices"][0]["text"] for line in lines if "{" in line]
    assert [len(text) // 4 for text in texts if text] == sizes


@pytest.mark.parametrize(("stream", "counted"), [(True, None), (False, 11)])
def test_usage_that_was_not_asked_for_comes_only_with_a_whole_reply(stream, counted):
    _, (leg,) = simulate([Item(0, [(1, 8)], 11)], Clients(stream=stream, usage=False))
    assert leg.usage.output_tokens == counted


def test_latency_delays_the_first_token_and_not_the_pace():
    items = [Item(0, [(1, 8)], 11)]
    (near,), (far,) = simulate(items)[0], simulate(items, latency_seconds=0.2)[0]
    assert (far.ttft, far.tpot) == pytest.approx((near.ttft + 0.2, near.tpot))


@pytest.mark.parametrize(("kept", "cached"), [(False, 96), (True, 192)])
def test_a_next_turn_finds_the_answer_cached(kept, cached):
    turns = [Item(0, [(1, 100)], 100, answer=2), Item(9, [(1, 100), (2, 100), (3, 50)], 5)]
    records, _ = simulate(turns, block_tokens=16, cache_answers=kept)
    assert records[1].cached_tokens == cached


@pytest.mark.parametrize(("kept", "cached"), [(False, 96), (True, 0)])
def test_cached_answers_push_old_prompts_out(kept, cached):
    items = [Item(9 * n, [(n % 4, 100 if n % 4 == 0 else 4)], 150) for n in range(5)]
    records, _ = simulate(items, block_tokens=16, cache_tokens=400, cache_answers=kept)
    assert records[-1].cached_tokens == cached


@pytest.mark.parametrize("fault", ["", "500,share=0.5", "cut,share=0.5", "hang,share=0.2"])
def test_a_turn_waits_for_the_answer_before_it_however_that_ends(fault):
    items = catalog.BUILT_IN["chat"].items(250, 0)
    config, clients = (
        load_text(preset_text("round-robin")),
        Clients(timeout=9, wait_for_answers=True),
    )
    injected = [faults.parse(fault)] if fault else []
    records = Simulation(config, [SimulatedServer()], clients, 0, faults=injected).run(items, 40)
    chats = defaultdict(list)
    for item, record in zip(items, records, strict=True):
        assert record.arrived_at >= item.at / 40
        chats[item.conversation].append(record)
    pairs = [pair for turns in chats.values() for pair in pairwise(turns)]
    assert all(later.arrived_at >= (turn.finished_at or 0) for turn, later in pairs)
    assert fault or any(later.arrived_at == turn.finished_at for turn, later in pairs)


def test_a_trace_s_conversations_are_found_from_its_blocks():
    prompts = [[0, 1, 2], [0, 5, 6], [0, 1, 3, 4], [0, 7], [0, 8, 9], [0, 1, 3, 10, 11]]
    trace = [Item(0, [(name, 512) for name in names], 1) for names in prompts]
    assert [i.conversation for i in catalog.with_conversations(trace)] == [0, 1, 0, 3, 4, 0]


def experiment(flags):
    command = click.command()(scenario_flags.options(lambda **given: scenario.experiment(given)))
    return command.main(flags.split(), standalone_mode=False)


def test_servers_take_the_engines_in_turn_and_flags_change_them_all():
    built = experiment(
        "--servers 3 --engine llama70b-h100x4 --engine llama8b-a100 --batch-tokens 1024"
        " --tokens-per-event 4 --speculate 2 --latency-ms 200 --adapter-cost 0.5 --late-gauges"
        " --no-cache-answers --no-usage --wait-for-answers --workload chat"
    )
    specs = [server.spec for server in built.servers]
    assert [spec.gpus for spec in specs] == [4, 1, 4]
    for s in specs:
        assert (s.batch_tokens, s.stream_interval, s.tokens_per_step) == (1024, 4, 2)
        assert (s.latency_seconds, s.adapter_cost) == (0.2, 0.5)
        assert s.late_gauges and not s.cache_answers
    assert built.wait_for_answers and not built.usage


def test_a_named_engine_caches_answers_and_the_built_in_one_does_not():
    assert experiment("--engine llama8b-h100").servers[0].spec.cache_answers
    assert experiment("").servers[0].spec == EngineSpec(noise=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--engine llama8b-h10", 'Did you mean "llama8b-h100"'),
        ("--batch-tokens 64", "at least 256"),
        ("--servers 1 --engine llama8b-h100 --engine llama8b-a100", "more often than"),
    ],
)
def test_engine_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(click.ClickException, match=message):
        experiment(flags)


def test_the_ceiling_follows_each_server_s_engine():
    def ceiling(flags):
        return experiment(f"--workload uniform --requests 100 --servers 2 {flags}").ceiling()

    fast, slow = "--engine llama8b-h100", "--engine llama8b-a100"
    assert ceiling(f"{fast} {slow}") == pytest.approx((ceiling(fast) + ceiling(slow)) / 2)
    assert ceiling("--speculate 3") > ceiling("")
