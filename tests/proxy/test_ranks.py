"""Several data-parallel ranks behind one URL."""

import asyncio
import pickle

import pytest

from tests.harness import ok, reply, until
from warmroute.core import Endpoint
from warmroute.core.api.health_state import State
from warmroute.core.api.records import Server
from warmroute.wire import engine_metrics

PAGE = b"""process_start_time_seconds 7.0
vllm:num_requests_running{engine="0",model_name="base"} 3.0
vllm:num_requests_running{engine="1",model_name="base"} 5.0
vllm:kv_cache_usage_perc{engine="0",model_name="base"} 0.25
vllm:kv_cache_usage_perc{engine="1",model_name="base"} 0.5
"""


def ranks_at(url, count):
    return Server([Endpoint(f"gpu.{n}", url, rank=n) for n in range(count)], "gpu").endpoints


async def two_ranks(lab, script=ok, **options):
    engine = await lab.scripted(script)
    engine.pages["/metrics"] = reply(body=PAGE)
    router = await lab.router(**options)
    ranks = ranks_at(engine.url, 2)
    router.runtime.set_endpoints(ranks)
    await until(lambda: all(rank.healthy and rank.scraped_at for rank in ranks))
    return engine, router, ranks


async def test_two_ranks_have_one_health_check_and_two_loads(lab):
    release = asyncio.Event()

    async def slow(*args):
        await release.wait()
        await ok(*args)

    engine, router, ranks = await two_ranks(lab, slow, config="round-robin", health_interval=60)
    assert sum(check.start.split()[1] == "/health" for check in engine.checks) == 1
    assert [(e.rank, e.metrics.running, e.metrics.kv_usage) for e in ranks] == [
        (0, 3, 0.25),
        (1, 5, 0.5),
    ]
    calls = asyncio.gather(*(router.post() for _ in range(3)))
    await until(lambda: engine.open_requests == 3)
    assert sorted(rank.in_flight for rank in ranks) == [1, 2]
    release.set()
    assert [answer.status for answer in await calls] == [200] * 3


async def test_ranks_are_drained_and_go_down_together(lab):
    engine, router, ranks = await two_ranks(lab)
    draining = router.runtime.views.draining
    said = draining.order("gpu", drained=True)
    assert (said["in_engine"], len(said["warnings"]), draining.absent()) == (8, 1, [])
    assert [rank.health.state for rank in ranks] == [State.DRAINING] * 2
    draining.order("gpu", drained=False)
    assert all(rank.healthy for rank in ranks)
    engine.stop()
    await until(lambda: all(rank.health.state is State.DOWN for rank in ranks))


async def test_a_server_keeps_its_state_until_its_ranks_change(lab):
    engine, router, ranks = await two_ranks(lab)
    # As another worker hears of it.
    router.runtime.set_endpoints(pickle.loads(pickle.dumps(ranks[0].server.anew().endpoints)))
    assert list(router.runtime.fleet.endpoints.values()) == ranks
    more = ranks_at(engine.url, 3)
    router.runtime.set_endpoints(more)
    assert list(router.runtime.fleet.endpoints.values()) == more


@pytest.mark.parametrize(("engine", "label"), [("vllm", "engine"), ("sglang", "dp_rank")])
def test_a_rank_s_series_are_told_from_those_of_a_longer_number(engine, label):
    name = {"vllm": "vllm:num_requests_running", "sglang": "sglang:num_running_reqs"}[engine]
    page = "".join(f'{name}{{a="b",{label}="{rank}"}} {rank}\n' for rank in (1, 11, 2))
    assert engine_metrics.Page(page.encode()).of_rank(1).running == 1
