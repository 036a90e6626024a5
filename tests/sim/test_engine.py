import math
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmroute.sim.engine import Engine, Job
from warmroute.sim.spec import EngineSpec


def job(name, prompt, output=1, adapter="", prefix=None, block=512):
    blocks = [hash((prefix or name, adapter, n)) for n in range(prompt // block)]
    return Job(name, adapter, blocks, prompt, output)


def run(engine, arrivals, aborts=()):
    """First and last token times by name."""
    first, last = {}, {}
    actions = [(at, engine.submit, j) for at, j in arrivals]
    actions += [(at, engine.abort, j) for at, j in aborts]
    for at, act, each in [*sorted(actions, key=lambda a: a[0]), (1e9, None, None)]:
        while (now := engine.ends_at) <= at:
            for times, jobs in zip((first, last), engine.complete(), strict=True):
                times.update({j.owner: now for j in jobs})
        if act:
            act(each, at)
    return first, last


def engine(**spec):
    return Engine(EngineSpec(**spec), Random(0))


def test_one_request_takes_the_sum_of_its_steps():
    first, last = run(engine(), [(0, job("a", 10_000, 100))])
    assert first["a"] == pytest.approx(
        2 * 6.5e-3 + sum(26e-6 + 1e-9 * n for n in range(10_000)), 1e-4
    )
    steps = sum(6.5e-3 + 30e-6 + 44e-9 * (10_000 + n) for n in range(1, 100))
    assert last["a"] - first["a"] == pytest.approx(steps)


def test_a_prefill_stalls_the_streams_beside_it():
    alone = run(engine(), [(0, job("a", 100, 200))])[1]["a"]
    beside = run(engine(), [(0, job("a", 100, 200)), (0.5, job("b", 8000))])[1]["a"]
    assert beside - alone == pytest.approx(EngineSpec().prefill_seconds(0, 8000))


def test_prefixes_are_cached_per_adapter_and_tails_go_first():
    jobs = [job("a", 2049), job("b", 2049, prefix="a"), job("c", 1025, prefix="a", adapter="x")]
    jobs.append(job("d", 2049, prefix="a"))
    run(engine(cache_tokens=2560 + 100), list(enumerate(jobs)))
    assert [j.cached_tokens for j in jobs] == [0, 2048, 0, 1536]


def test_an_adapter_without_a_slot_waits_unreported_while_others_pass():
    server = engine(adapter_slots=1)
    jobs = [job("a", 10, 100, "x"), job("b", 10, 1, "y"), job("c", 10, 1, "x")]
    first, last = run(server, [(0, j) for j in jobs])
    assert first["c"] < last["a"] < first["b"] - 0.1
    assert server.adapter_loads == 2
    for each in (job("a", 10, 9, "x"), job("b", 10, 1, "y")):
        server.submit(each, 10)
    assert (server.metrics().waiting, server.metrics().waiting_adapters) == (1, {"x"})


def test_running_out_of_memory_preempts_the_newest():
    server = engine(cache_tokens=1000)
    _, last = run(server, [(0, job("old", 300, 400)), (0, job("new", 300, 400))])
    assert server.preemptions == 1 and last["old"] < last["new"]


def test_progress_is_visible_within_a_run():
    server, one = engine(), job("a", 10, 1000)
    server.submit(one, 0)
    server.complete()
    now = 0.007
    for made in range(2, 50):
        server.sync(now := server.next_step_at(now))
        assert one.tokens == made


def seconds_to_answer(one, **spec):
    return run(engine(**spec), [(0, one)])[1][one.owner]


@pytest.mark.parametrize(("tokens", "added"), [(5, 0.01), (10, 0.01), (55, 0.005), (400, 0)])
def test_a_bend_is_interpolated_by_the_tokens_in_the_step(tokens, added):
    bent = seconds_to_answer(job("a", tokens), bend=((10, 0.01), (100, 0.0)))
    assert bent - seconds_to_answer(job("a", tokens)) == pytest.approx(added)


def test_speculation_takes_fewer_steps_and_pays_to_check_its_drafts():
    first, last = run(
        engine(tokens_per_step=2.5, decode_context_seconds=0), [(0, job("a", 9, 101))]
    )
    assert last["a"] - first["a"] == pytest.approx(40 * (6.5e-3 + 30e-6 + 3 * 26e-6))


@pytest.mark.parametrize(("adapter", "factor"), [("x", 1.5), ("", 1)])
def test_only_steps_with_an_adapter_pay_its_cost(adapter, factor):
    costly = seconds_to_answer(job("a", 900, 50, adapter), adapter_cost=0.5, adapter_load_seconds=0)
    assert costly == pytest.approx(factor * seconds_to_answer(job("a", 900, 50)))


@pytest.mark.parametrize(("late", "during"), [(False, (1, 1)), (True, (0, 0))])
def test_late_gauges_show_nothing_of_a_step_until_it_ends(late, during):
    server = engine(late_gauges=late)
    server.submit(job("a", 8000, 9), 0)
    server.submit(job("b", 8000, 9), 0.1)
    assert (server.metrics().waiting, server.metrics().running) == during
    server.complete()
    server.complete()
    assert (server.metrics().waiting, server.metrics().running) == (0, 2)


REQUEST = st.tuples(
    st.floats(0, 1), st.integers(1, 150), st.integers(1, 100), st.sampled_from(["", *"xyz"]),
    st.sampled_from("pq"), st.none() | st.floats(0, 1),
)  # fmt: skip


@given(st.lists(REQUEST, max_size=15), st.just(1.0) | st.floats(1, 6))
def test_everything_ends_and_gives_its_memory_back(requests, tokens_per_step):
    sizes = {"cache_tokens": 260, "block_tokens": 16, "batch_tokens": 64, "adapter_slots": 2}
    server = engine(**sizes, noise=0.1, tokens_per_step=tokens_per_step)
    jobs = [job(n, *r[1:5], block=16) for n, r in enumerate(requests)]
    for each in jobs:
        each.answer_blocks = [hash((each.owner, n)) for n in range(8)]
    pairs = list(zip(requests, jobs, strict=True))
    aborts = [(r[0] + r[5], j) for r, j in pairs if r[5] is not None]
    first, last = run(server, [(r[0], j) for r, j in pairs], aborts)
    assert {j.owner for r, j in pairs if r[5] is None} <= last.keys()
    assert all(jobs[n].tokens == jobs[n].output_tokens and first[n] <= last[n] for n in last)
    assert (server.cache.room, server.waiting, server.ends_at) == (260, 0, math.inf)
    assert server.generated_tokens == sum(each.tokens for each in jobs)
