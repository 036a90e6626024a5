import json
from random import Random

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sim.test_engine import engine, job, run
from tests.sim.test_planner import ONE_DESIGN, described, invoke, planned
from warmroute.mock.server import MockServer
from warmroute.report.plan import sentences
from warmroute.sim.engine import Engine
from warmroute.sim.spec import EngineSpec
from warmroute.wire import engine_metrics

PROMPT = 20 * 512 + 100
RESTORE_SECONDS = 20 * 512 * (128 << 10) / 21e9


def comes_back(others, **spec):
    """The engine and the second turn, after that many other prompts of the same size."""
    server, again = engine(cache_tokens=21 * 512, **spec), job("again", PROMPT, prefix="a")
    between = [(10 + at, job(f"other {at}", PROMPT)) for at in range(others)]
    first, _ = run(server, [(0, job("a", PROMPT)), *between, (100, again)])
    return server, again, first["again"] - 100


def test_an_evicted_prompt_is_restored_and_counts_as_cached():
    server, again, ttft = comes_back(2, host_cache_tokens=60 * 512)
    assert again.cached_tokens == 20 * 512
    rest = 6.5e-3 + server.spec.prefill_seconds(20 * 512, 100)
    assert ttft == pytest.approx(RESTORE_SECONDS + rest)


def test_the_tier_duplicates_the_gpu_so_capacities_do_not_add():
    assert comes_back(2, host_cache_tokens=40 * 512)[1].cached_tokens == 0


def test_the_tier_evicts_tails_first():
    assert comes_back(2, host_cache_tokens=45 * 512)[1].cached_tokens == 5 * 512


def test_metrics_show_the_tier_only_if_it_is_listed():
    listed = comes_back(2, host_cache_tokens=60 * 512)[0].metrics()
    assert (listed.host_cache_tokens, listed.restored_tokens) == (60 * 512, 20 * 512)
    assert listed.restore_seconds == pytest.approx(RESTORE_SECONDS)
    unlisted = comes_back(2, host_cache_tokens=60 * 512, lists_host_cache=False)[0].metrics()
    assert (unlisted.host_cache_tokens, unlisted.restored_tokens) == (0, None)


def test_a_restore_does_not_stall_the_streams_beside_it():
    def times(bytes_per_second):
        server = engine(host_cache_tokens=1 << 20, restore_bytes_per_second=bytes_per_second)
        again = job("again", PROMPT, prefix="a")
        server.host_cache.store(again.blocks)
        return run(server, [(0, job("stream", 100, 1000)), (1, again)])

    (fast_first, fast_last), (slow_first, slow_last) = times(21e9), times(1e9)
    assert slow_first["again"] - fast_first["again"] == pytest.approx(20 * RESTORE_SECONDS, 0.01)
    assert slow_last["stream"] == pytest.approx(fast_last["stream"])


@given(st.integers(0, 1 << 32))
def test_with_aborts_and_preemptions_every_job_ends_and_memory_is_freed(seed):
    rng = Random(seed)
    spec = EngineSpec(cache_tokens=8192, host_cache_tokens=20_000, restore_bytes_per_second=1e9)
    server = Engine(spec, rng)
    jobs = [
        job(n, rng.randint(1, 4000), rng.randint(1, 900), prefix=rng.randint(1, 6))
        for n in range(16)
    ]
    arrivals = [(rng.uniform(0, 8), each) for each in jobs]
    aborts = [(at + rng.uniform(0, 3), each) for at, each in arrivals[:4]]
    assert set(run(server, arrivals, aborts)[1]) >= set(range(4, 16))
    assert (server.cache.room, server.metrics().waiting, len(server.running)) == (8192, 0, 0)


def test_an_engine_file_gives_the_tier_and_flags_override_it(tmp_path):
    fields = {"host_cache_tokens": 900_000, "restore_bytes_per_second": 5e9}
    (path := tmp_path / "engine.json").write_text(json.dumps({"version": 2, "engine": fields}))
    assert described("--engine", path).servers[0].spec == EngineSpec(**fields, noise=0.05)
    flags = "--host-cache-tokens 800000 --restore-gbps 80 --hide-host-cache --no-cached-tokens"
    base = described("--engine", path, *flags.split())
    spec = base.servers[0].spec
    assert (spec.host_cache_tokens, spec.restore_bytes_per_second) == (800_000, 1e10)
    assert not (spec.lists_host_cache or base.cached_tokens)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--restore-gbps 80", "--restore-gbps has no effect"),
        ("--host-cache-tokens 1000", "no larger than the GPU's"),
    ],
)
def test_a_tier_that_cannot_help_is_warned_of(flags, warning):
    words = f"compare round-robin --workload uniform --rate 1 --requests 100 --jobs 1 {flags}"
    assert warning in invoke(*words.split()).stderr


async def test_a_mock_shows_its_tier_as_vllm_does():
    spec = EngineSpec(speed=100, block_tokens=64, cache_tokens=1100, host_cache_tokens=4096)
    mock = MockServer(spec)
    await mock.start()
    async with aiohttp.ClientSession(mock.url) as client:

        async def details(letter):
            body = {"prompt": letter * 4100, "max_tokens": 1}
            async with client.post("/v1/completions", json=body) as reply:
                return (await reply.json())["usage"]["prompt_tokens_details"]

        async def scrape():
            async with client.get("/metrics") as reply:
                return engine_metrics.read(await reply.read())

        assert [await details("a"), await details("b")] == [{"cached_tokens": 0}] * 2
        assert (await scrape()).host_cache_tokens == 0
        assert await details("a") == {"cached_tokens": 1024}
        metrics = await scrape()
        mock.gives_cached_tokens = False
        assert await details("a") is None
    await mock.stop()
    assert (metrics.host_cache_tokens, metrics.restored_tokens) == (4096, 960)
    assert metrics.restore_seconds == pytest.approx(960 * (128 << 10) / 21e9 / 100)


def test_plan_says_how_many_servers_a_tier_would_save(tmp_path):
    """Twelve conversations come round in turn, and a GPU's cache holds three of them."""
    rows = [
        {
            "timestamp": 200 * n,
            "input_length": 2048,
            "output_length": 5,
            "hash_ids": [n % 12 * 4 + block for block in range(4)],
        }
        for n in range(400)
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ("--workload", path, "--cache-tokens", 7000, "--requests", 400, "--jobs", 1)
    report = planned("llm-d", *flags, *ONE_DESIGN, "--rate", 25)
    saved = report["servers"] - 1
    assert report["with_host_cache"]["servers"] == 1 <= saved
    tier = "a CPU tier of 28,000 tokens (3.67 GB) on each server"
    assert f"With {tier}, it would need 1 server: {saved} fewer." in sentences(report)
