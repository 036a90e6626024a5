"""Several data-parallel ranks behind one URL."""

import asyncio
import json
import pickle
from itertools import count

import pytest

from tests.harness import ok, reply, until
from tests.processes import free_port
from tests.proxy.test_disaggregation import ALWAYS, ASK, CHAT, meeting_pair
from tests.proxy.test_kv_events import caches, precise
from warmroute.config.endpoints import from_urls
from warmroute.config.loader import preset_text
from warmroute.core import Endpoint
from warmroute.core.adapters import Action, Controller, Entry, Result
from warmroute.core.api.health_state import State
from warmroute.core.api.records import Server
from warmroute.core.fleet.ranks import with_ranks
from warmroute.plugins.prefix.source import PrefixSource
from warmroute.testing import Router, request
from warmroute.wire import engine_metrics

RANK = "x-data-parallel-rank"
PAGE = b"""process_start_time_seconds 7.0
vllm:num_requests_running{engine="0",model_name="base"} 3.0
vllm:num_requests_running{engine="1",model_name="base"} 5.0
vllm:kv_cache_usage_perc{engine="0",model_name="base"} 0.25
vllm:kv_cache_usage_perc{engine="1",model_name="base"} 0.5
"""


def ranks_at(url, count):
    return Server([Endpoint(f"gpu.{n}", url, rank=n) for n in range(count)], "gpu").endpoints


def page_of(ranks, engine="vllm"):
    line = {"vllm": 'vllm:num_requests_running{engine="%d"} 0\n'}.get(
        engine, 'sglang:num_running_reqs{dp_rank="%d",tp_rank="0"} 0\n'
    )
    return reply(body="".join(line % rank for rank in ranks).encode())


def show_ranks(server, ranks=(0, 1), engine="vllm"):
    server.pages["/metrics"] = page_of(ranks, engine)
    if engine == "sglang":
        server.pages["/server_info"] = reply(body=b'{"dp_size": 1, "attn_dp_size": 2}')
    return server


async def has_endpoints(router, count):
    await until(lambda: sum(e.healthy and bool(e.scraped_at) for e in router.endpoints) == count)
    assert len(router.endpoints) == count
    return router


def ranks_asked(server):
    return [seen.headers.get(RANK) for seen in server.requests]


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


def test_a_rank_has_its_share_of_the_blocks_even_before_any_load_is_shown():
    line = 'vllm:cache_config_info{block_size="16",engine="%d",num_gpu_blocks="200"%s} 1\n'
    older = engine_metrics.Page("".join(line % (n, "") for n in (0, 1)).encode())
    assert (older.ranks, older.whole().cache_tokens) == ((0, 1), 3200)
    assert (older.of_rank(1).cache_tokens, older.of_rank(1).running) == (1600, 0)
    newer = "".join(line % (n, ',kv_cache_size_tokens="1500"') for n in (0, 1))
    assert engine_metrics.Page(newer.encode()).of_rank(1).cache_tokens == 1500


async def test_ranks_are_found_and_followed_while_the_server_stays_in_service(lab):
    engine = show_ranks(await lab.scripted())
    router = await has_endpoints(await lab.router(engine, refresh_metrics_interval=0.02), 2)
    name = router.endpoints[0].server.name
    assert [e.name for e in router.endpoints] == [f"{name}-dp0", f"{name}-dp1"]
    assert await router.metric("llm_d_epp_ready_endpoints") == 1
    (row,) = (await router.get("/debug/status", admin=True)).json["servers"]
    assert (row["name"], row["state"]) == (name, "in_service")

    before = router.endpoints
    router.runtime.set_endpoints(from_urls([engine.url]))  # As discovery repeats its list.
    assert router.endpoints == before
    engine.pages["/health"] = reply(500)  # Three in a row would take it out.
    router.runtime.connections._found_ranks(before[0].server, (0, 1, 2))
    assert [e.healthy for e in router.endpoints] == [True] * 3
    engine.pages["/health"] = reply()
    show_ranks(engine, [0])
    await has_endpoints(router, 1)
    assert router.endpoints[0].name == name
    await router.post()
    assert ranks_asked(engine) == [None]


@pytest.mark.parametrize("front", ["router", "picker"])
async def test_a_rank_is_asked_for_by_its_place_whatever_the_client_names(lab, front):
    # A node's port shows global numbers, and takes local ones.
    engine = show_ranks(await lab.scripted(), (4, 5))
    router = await has_endpoints(await getattr(lab, front)(engine, config="round-robin"), 2)
    for _ in range(2):
        await router.post(headers={RANK: "7"})
    await router.post({"model": "m", "input": "Hi"}, "/v1/responses", {RANK: "7"})
    *chosen, ignored = ranks_asked(engine)
    assert (sorted(chosen), ignored) == (["0", "1"], None)


async def test_sglang_s_generate_takes_the_rank_in_its_body(lab):
    engine = show_ranks(await lab.scripted(), engine="sglang")
    router = await has_endpoints(await lab.router(engine, config="round-robin"), 2)
    for _ in range(2):
        await router.post({"text": "Hi", "routed_dp_rank": 7}, "/generate")
    assert {seen.json["routed_dp_rank"] for seen in engine.requests} == {0, 1}


async def test_a_server_that_shows_only_one_node_s_ranks_stays_whole(lab, caplog):
    engine = show_ranks(await lab.scripted(), engine="sglang")
    engine.pages["/server_info"] = reply(body=b'{"dp_size": 4}')
    await has_endpoints(await lab.router(engine), 1)
    assert "show 2 ranks of 4" in caplog.text


async def test_a_retry_goes_to_another_server_before_another_rank(lab):
    engines = [show_ranks(await lab.scripted(), range(4)) for _ in range(2)]
    router = await has_endpoints(await lab.router(*engines, config="round-robin", retries=2), 8)
    first = engines[0]
    order = []
    for engine in engines:

        async def fail(request, reader, writer, engine=engine):
            order.append((engine is first, request.headers[RANK]))
            writer.write(reply(503))

        engine.script = fail
    await router.post()
    assert order[0][0] != order[1][0] and len(set(order)) == 3


async def test_a_stored_response_finds_its_server_after_its_ranks_have_changed(lab):
    async def store(request, reader, writer):
        writer.write(reply(body=json.dumps({"id": request.json["request_id"]}).encode()))

    engines = [show_ranks(await lab.scripted(store), [0]) for _ in range(2)]
    router = await lab.router(*engines, config="round-robin", refresh_metrics_interval=0.02)
    ask = {"model": "m", "input": "Hi"}
    name = (await router.post(ask, "/v1/responses")).json["id"]
    for engine in engines:
        show_ranks(engine)
    await has_endpoints(router, 4)
    for _ in range(4):
        await router.post(ask | {"previous_response_id": name}, "/v1/responses")
    assert sorted(len(engine.requests) for engine in engines) == [0, 5]


@pytest.mark.parametrize("events", ["none", "dialled", "pushed"])
async def test_chats_keep_their_rank_and_their_cache(lab, events):
    listener = f"tcp://127.0.0.1:{free_port()}"
    sent_to, text = {
        "none": (None, "default"),
        "dialled": ("", precise()),
        "pushed": (listener, precise(zmqEndpoint=listener, discoverPods=False)),
    }[events]
    (server,) = await lab.vllm(ranks=3, kv_events=sent_to, speed=50)
    router = await has_endpoints(await lab.router(server, config=text), 3)

    others = count()

    async def hear_all_events():
        """They lag replies. A publisher also drops them until it has connected, and the router
        asks for those again only when a later one shows the gap."""
        for _ in range(200):
            await asyncio.sleep(0.02)
            held = sum(len(each.cache._users) + len(each.cache._unused) for each in server.engines)
            if caches(router).index.blocks == held:
                return
            asks = [{"model": "base", "prompt": f"{next(others)} other. " * 20} for _ in range(6)]
            await asyncio.gather(*(router.post(ask | {"max_tokens": 1}) for ask in asks))
        pytest.fail("the index never caught up with the engines")

    async def cached_share(number, turn):
        messages = [{"role": "user", "content": f"{number} is my number. " * 200}] * turn
        ask = {"model": "base", "max_tokens": 2, "messages": messages}
        usage = (await router.post(ask, CHAT)).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]

    for turn, least in enumerate((-1, 0.45, 0.6), 1):
        assert min(await asyncio.gather(*(cached_share(n, turn) for n in range(6)))) > least
        if events != "none":
            await hear_all_events()
    # Only the chats repeat themselves.
    assert all(engine.cached_tokens for engine in server.engines)
    assert {e.metrics.cache_tokens for e in router.endpoints} == {
        server.engine.metrics().cache_tokens
    }
    if events != "none":
        await until(lambda: caches(router).servers.keys() == set(router.endpoints))
        await router.post({"model": "base", "prompt": "Once more. " * 100, "max_tokens": 1})
        assert not caches(router).counts["unknown_sender"] + caches(router).counts["restart"]


async def split_between(lab, prefill, decode, **options):
    router = await lab.router(config=ALWAYS, **options)
    listed = from_urls([prefill.url, decode.url])
    for endpoint, role in zip(listed, ("prefill", "decode"), strict=True):
        endpoint.labels = {"llm-d.ai/role": role}
    router.runtime.set_endpoints(listed)
    return router


@pytest.mark.parametrize("connector", ["sglang", "mooncake"])
async def test_a_decode_leg_is_told_the_rank_that_was_chosen_to_prefill(lab, connector):
    engine, bootstrap = "sglang" if connector == "sglang" else "vllm", await lab.scripted()
    bootstrap.pages["/query"] = reply(body=b'{"0": {"engine_id": "0"}, "1": {"engine_id": "1"}}')
    prefill, decode = (show_ranks(each, engine=engine) for each in await meeting_pair(lab))
    options = {"connector": connector, "bootstrap_port": bootstrap.port}
    router = await has_endpoints(await split_between(lab, prefill, decode, **options), 4)
    results = []
    router.runtime.request_log.on_end.append(results.append)
    for _ in range(6):
        assert (await router.post(ASK, CHAT)).status == 200
    await until(lambda: len(results) == 6)
    chosen = [[str(leg.endpoint.rank) for leg in each.attempts[0]] for each in results]
    assert [*map(list, zip(ranks_asked(decode), ranks_asked(prefill), strict=True))] == chosen
    if connector == "sglang":
        told = [str(seen.json["disagg_prefill_dp_rank"]) for seen in decode.requests]
    else:
        told = [seen.json["kv_transfer_params"]["remote_engine_id"] for seen in decode.requests]
    assert told == ranks_asked(prefill)


async def test_servers_stay_whole_where_sidecars_send_the_prefill(lab):
    prefill, decode = [show_ranks(await lab.scripted()) for _ in range(2)]
    await has_endpoints(await split_between(lab, prefill, decode, connector="sidecar"), 2)


def default_policy_over(servers):
    wholes = [Endpoint(f"gpu{n}", f"http://gpu{n}:1").server for n in range(servers)]
    ranks = [rank for whole in wholes for rank in with_ranks(whole, range(2)).endpoints]
    for rank in ranks:
        rank.healthy = True
    router = Router(preset_text("default"), ranks)
    router.fleet.can_choose_rank = lambda _, route: route != "/v1/responses"
    return router


def turn(router, prompt, route="", session=""):
    """The leg that it had, the ranks on which a hit was expected, and what peers were told."""
    asked = request(prompt)
    asked.id, asked.route, asked.session = "id", route, session
    call = router.send(asked)
    leg = call.flight.leg
    index = next(p for p in router.dispatcher.scheduler.plugins if isinstance(p, PrefixSource))
    found = {rank.name for rank in index.of(leg.cycle).blocks}
    shared = index.share(leg)
    call.finish()
    return leg, found, shared


def test_no_cache_is_expected_or_recorded_where_the_rank_cannot_be_chosen():
    router, prompt = default_policy_over(1), "A long story. " * 4000
    leg, _, shared = turn(router, prompt, "/v1/responses")
    assert (shared, leg.cycle.request.session) == ([], "")
    leg, found, shared = turn(router, prompt)
    assert not found and shared and leg.cycle.request.session
    assert turn(router, prompt)[1] == {leg.endpoint.name}
    assert not turn(router, prompt, "/v1/responses")[1]


def test_a_named_session_keeps_its_server_where_it_cannot_keep_its_rank():
    router = default_policy_over(3)
    homes = [
        {turn(router, "Hi", "/v1/responses", f"s{n}")[0].endpoint.server for _ in range(8)}
        for n in range(12)
    ]
    assert {len(each) for each in homes} == {1} and len(set().union(*homes)) == 3


def test_an_adapter_is_loaded_once_for_all_ranks_and_kept_while_any_uses_it():
    ranks = with_ranks(Endpoint("gpu", "http://gpu:1").server, range(3)).endpoints
    for rank in ranks:
        rank.healthy, rank.models = True, {"base": {}}
    router, commands = Router([{"type": "active-request-scorer"}], ranks), []
    adapters = Controller(router.fleet, router.dispatcher.admission, commands.append)
    router.dispatcher.adapters = adapters
    adapters.set_catalog([Entry("sql", "/lora/sql", None, "v1")], 0.0)
    calls = [router.send(request("Hi", "sql")) for _ in range(3)]
    adapters.finished(commands[0], Result.DONE, router.now)
    router.advance(0)
    assert {call.endpoint for call in calls} == {rank.name for rank in ranks}
    assert adapters.status(router.now)[0].servers == ["gpu"]
    next(call for call in calls if call.endpoint == ranks[0].name).finish()
    adapters.tick(1000.0)
    assert [command.action for command in commands] == [Action.LOAD]
