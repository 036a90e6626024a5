"""Streams that are cut, through the proxy, against servers that behave as vLLM does."""

import asyncio
import json
import tracemalloc
from pathlib import Path

import pytest

import warmroute
from tests.harness import STREAM_HEAD, chunk, post, reply, until
from tests.proxy.test_disaggregation import ALWAYS
from tests.wire.reciter import QUESTION, Reciter, heard
from warmroute.core import Parameters, Plugin
from warmroute.sim.faults import MIDWAY, InjectedFault

ROUTE = "/v1/chat/completions"
CHAT = {
    "model": "base",
    "messages": [{"role": "user", "content": QUESTION}],
    "stream": True,
    "stream_options": {"include_usage": True},
    "max_tokens": 20,
}
ENGINE = Reciter()
WHOLE = heard(ENGINE.stream(CHAT))
ABORT = b'data: {"choices":[{"index":0,"delta":{"content":""},"finish_reason":"abort"}]}\n\n'
ERROR = b'data: {"error":{"message":"EngineCore died","code":500}}\n\n'
DONE = b"data: [DONE]\n\n"
END = chunk(b"")


def events(stream, count):
    return b"".join(stream.splitlines(keepends=True)[: 2 * count])


def cut(keep, then=b""):
    """`keep` gives the part of the stream that is sent. The connection is closed after `then`."""

    async def fail(stream, reader, writer):
        writer.write(STREAM_HEAD + chunk(keep(stream)) + then)
        writer.close()

    return fail


def after(count, then=b""):
    return cut(lambda stream: events(stream, count), then)


async def start(lab, *failures, servers=3, tokenize=None, metrics=b"vllm", **options):
    """The first streams meet `failures` in turn, whichever server they go to."""
    failures, asked = list(failures), []

    async def script(request, reader, writer):
        if "/tokenize" in request.start:
            if not (tokenize and await tokenize(reader, writer)):
                writer.write(reply(200, json.dumps(ENGINE.tokenize(request.json)).encode()))
            return
        if refusal := ENGINE.refusal(request.json):
            writer.write(reply(400, refusal))
            return
        asked.append(request)
        if not request.json["stream"]:  # A prefill.
            handoff = {"kv_transfer_params": {"remote_block_ids": [len(asked)]}}
            writer.write(reply(200, json.dumps(handoff).encode()))
            return
        stream = ENGINE.stream(request.json)
        if failures:
            await failures.pop(0)(stream, reader, writer)
        else:
            writer.write(STREAM_HEAD + chunk(stream) + END)

    started = [await lab.scripted(script) for _ in range(servers)]
    for server in started:
        page = b"vllm:num_requests_running 0\n" if metrics == b"vllm" else metrics
        server.pages["/metrics"] = reply(200, page)
    router = await lab.router(*started, **options)
    await until(lambda: all(endpoint.metrics.engine for endpoint in router.endpoints))
    router.asked, router.servers = asked, started
    return router


async def outcomes(router):
    """Of the only request, once it has given back all that it held."""
    await router.settled()
    assert router.proxy.replay_memory.free == router.runtime.settings.max_continuation_bytes
    (record,) = router.runtime.request_log.recent(2)
    found = record.get("continuations", [])
    for each in found:
        assert await router.metric("warmroute_continuations_total", outcome=each) == found.count(
            each
        )
    return found


def error_of(answer):
    return json.loads(answer.body.split(b"\n\n")[-2].removeprefix(b"data: "))["error"]["message"]


CUTS = {
    "between events": after(4),
    "inside an event": cut(lambda stream: stream[: len(events(stream, 4)) + 30]),
    "inside a character": cut(lambda stream: stream[: stream.index("日".encode()) + 1]),
    "an abort": after(4, chunk(ABORT + DONE) + END),
    "an error event": after(4, chunk(ERROR + DONE) + END),
    "an abort in one piece with the first text": cut(lambda s: events(s, 4) + ABORT + DONE, END),
    "a tidy end in mid-event": cut(lambda stream: stream[: len(events(stream, 4)) + 30], END),
}


@pytest.mark.parametrize("failure", CUTS.values(), ids=CUTS)
async def test_the_client_does_not_hear_a_cut(lab, failure):
    router = await start(lab, failure)
    assert heard((await router.post(CHAT, ROUTE)).body) == WHOLE
    await router.settled()
    assert len(router.asked) == 2


async def test_a_continued_stream_has_one_ttft_and_its_finished_legs_stay_as_they_were(lab):
    router = await start(lab, after(3), after(5))
    as_finished = {}

    class Witness(Plugin):
        def on_finish(self, leg):
            as_finished[leg] = leg.first_token_at, leg.finished_at, leg.usage

    router.runtime.dispatcher.ledger.listen(Witness("witness", Parameters()))
    await router.post(CHAT, ROUTE)
    assert await outcomes(router) == ["continued", "continued"]
    first, _, last = as_finished
    assert last.first_token_at > first.finished_at
    for leg, facts in as_finished.items():
        assert (leg.first_token_at, leg.finished_at, leg.usage) == facts

    ttft = first.first_token_at - first.cycle.request.arrived_at
    (logged,) = router.runtime.request_log.recent(1)
    await router.runtime.views.take_reports()
    shown = router.runtime.views.everything()["now"]["ttft_ms"]["p50"]
    assert logged["ttft_ms"] == shown == round(ttft * 1000, 1)
    assert await router.metric("llm_d_epp_request_ttft_seconds_sum") == pytest.approx(ttft)


async def test_a_stream_that_the_router_completes_counts_as_answered(lab):
    router = await start(lab, cut(lambda stream: stream.removesuffix(DONE)), ttft_target_ms=60_000)
    await router.post(CHAT, ROUTE)
    assert await outcomes(router) == ["completed"]
    assert await router.metric("llm_d_epp_request_ttft_seconds_count") == 1
    assert await router.metric("warmroute_targets_total", outcome="met") == 1


async def test_a_completion_is_continued_twice_and_logged_as_one_answer(lab):
    fields = {k: v for k, v in CHAT.items() if k != "messages"} | {"prompt": QUESTION}
    router = await start(lab, after(3), after(5))
    whole = heard(ENGINE.stream(fields))
    assert heard((await router.post(fields)).body) == whole
    assert [request.json["max_tokens"] for request in router.asked] == [20, 17, 12]
    assert await outcomes(router) == ["continued", "continued"]
    (record,) = router.runtime.request_log.recent(1)
    assert (record["outcome"], record["output_tokens"]) == ("done", 20)
    assert record["prompt_tokens"] == whole["usage"][0]["prompt_tokens"]


async def test_a_continuation_that_fails_before_its_text_is_sent_again(lab):
    router = await start(lab, after(4), after(1))
    assert heard((await router.post(CHAT, ROUTE)).body) == WHOLE
    assert router.asked[1].body == router.asked[2].body
    assert await outcomes(router) == ["continued"]


async def test_a_silent_stream_is_continued(lab):
    async def stall(stream, reader, writer):
        writer.write(STREAM_HEAD + chunk(events(stream, 4)))
        await reader.read()

    router = await start(lab, stall, response_timeout=0.3)
    assert heard((await router.post(CHAT, ROUTE)).body) == WHOLE
    assert await outcomes(router) == ["continued"]


@pytest.mark.parametrize(("missing", "servers"), [(1, 1), (2, 2)], ids=["[DONE]", "usage too"])
async def test_a_missing_end_is_written_without_generating(lab, missing, servers):
    failure = cut(lambda stream: events(stream, stream.count(b"\n\n") - missing))
    router = await start(lab, failure, servers=servers)
    assert heard((await router.post(CHAT, ROUTE)).body) == WHOLE
    assert (len(router.asked), await outcomes(router)) == (1, ["completed"])


async def test_a_stop_string_across_the_cut_ends_the_stream(lab):
    fields = CHAT | {"stop": ["is in"], "include_stop_str_in_output": True}
    router = await start(lab, after(4))
    assert heard((await router.post(fields, ROUTE)).body) == heard(ENGINE.stream(fields))
    assert await outcomes(router) == ["continued"]


async def test_a_rewritten_model_and_the_client_s_key_carry_over(lab):
    router = await start(lab, after(4))
    given = {"x-llm-d-model-name-rewrite": "lora", "authorization": "Bearer k"}
    assert heard((await router.post(CHAT, ROUTE, given)).body) == WHOLE
    assert [(r.json["model"], r.headers["authorization"]) for r in router.asked] == [
        ("lora", "Bearer k")
    ] * 2


def answering(*statuses):
    statuses = list(statuses)

    async def tokenize(reader, writer):
        if not statuses:
            return False
        writer.write(reply(statuses.pop()))
        return True

    return tokenize


@pytest.mark.parametrize("status", [500, 404])
async def test_a_server_that_fails_to_count_is_passed_over(lab, status):
    router = await start(lab, after(4), tokenize=answering(status))
    assert heard((await router.post(CHAT, ROUTE)).body) == WHOLE
    assert await outcomes(router) == ["continued"]


async def reject(stream, reader, writer):
    writer.write(reply(400, json.dumps({"error": {"message": QUESTION}}).encode()))


ENDS = {
    "several choices": ({"n": 2}, [], {}, "unsupported"),
    "engine is not known": ({}, [], {"metrics": b"sglang:num_running_reqs 0\n"}, "unsupported"),
    "no room": ({}, [], {"max_continuation_bytes": 1000}, "not_kept"),
    "no other server": ({}, [], {"servers": 1}, "failed"),
    "/tokenize gave no tokens": ({}, [], {"tokenize": answering(*[404] * 9)}, "failed"),
    "status 400": ({}, [reject, reject], {}, "failed"),
}


@pytest.mark.parametrize("reason", ENDS)
async def test_a_stream_that_cannot_go_on_ends_with_the_reason(lab, reason):
    more, failures, options, outcome = ENDS[reason]
    router = await start(lab, after(4), *failures, **options)
    answer = await router.post(CHAT | more, ROUTE)
    assert "cannot be continued" in error_of(answer)
    assert reason in error_of(answer)
    assert answer.body.count(b"data:") == 5
    assert b"Where" not in answer.body
    assert await outcomes(router) == [outcome]


@pytest.mark.parametrize(("room", "copies"), [(4 << 20, 1), (1000, 0)], ids=["kept", "no room"])
async def test_an_open_stream_holds_no_more_of_its_prompt_than_is_counted(lab, room, copies):
    size = 1 << 20
    ours = tracemalloc.Filter(True, f"{Path(warmroute.__file__).parent}/*")
    held = []

    async def pause(stream, reader, writer):
        writer.write(STREAM_HEAD + chunk(events(stream, 4)))
        (flight,) = router.runtime.request_log.open
        await until(lambda: flight.leg.first_token_at)
        traces = tracemalloc.take_snapshot().filter_traces([ours]).traces
        held.append(sum(trace.size for trace in traces))
        writer.write(chunk(stream.removeprefix(events(stream, 4))) + END)

    router = await start(lab, pause, max_continuation_bytes=room)
    tracemalloc.start()
    try:
        await router.post(CHAT | {"messages": [{"role": "user", "content": "x" * size}]}, ROUTE)
    finally:
        tracemalloc.stop()
    assert [round(each / size) for each in held] == [copies]


async def test_a_cut_stream_is_placed_by_its_prompt_each_time(lab):
    placed_by = []

    async def note_and_cut(stream, reader, writer):
        (flight,) = router.runtime.request_log.open
        if not placed_by:  # As if it had been tokenised.
            flight.request.token_ids = [b"abcd"]
        placed_by.append((flight.request.prompts, flight.request.token_ids))
        await after(3)(stream, reader, writer)

    router = await start(lab, *[note_and_cut] * 3, servers=4, retries=3)
    await router.post(CHAT, ROUTE)
    assert QUESTION.encode() in b"".join(placed_by[0][0][0])
    assert placed_by == [placed_by[0]] * 3


async def test_cuts_use_up_the_retries(lab):
    router = await start(lab, after(3), after(3), after(3), retries=1)
    assert "no other server" in error_of(await router.post(CHAT, ROUTE))
    assert await outcomes(router) == ["continued", "failed"]


async def test_it_can_be_turned_off(lab):
    router = await start(lab, after(4), continue_streams=False)
    assert error_of(await router.post(CHAT, ROUTE)) == "The model server broke the connection."
    assert len(router.asked) == 1


async def test_a_client_that_leaves_during_the_pause_leaves_nothing_behind(lab):
    counting, hung_up = asyncio.Event(), asyncio.Event()

    async def tokenize(reader, writer):
        counting.set()
        await reader.read()
        hung_up.set()
        return True

    router = await start(lab, after(4), tokenize=tokenize)
    _, writer = await router.connect()
    writer.write(post(CHAT, path=ROUTE.encode()))
    await until(counting.is_set)
    writer.transport.abort()
    await until(hung_up.is_set)
    assert await outcomes(router) == ["client_closed"]


async def test_a_split_request_is_prefilled_again_with_the_answer_so_far(lab):
    router = await start(lab, after(4), config=ALWAYS)
    for endpoint, role in zip(router.endpoints, ("prefill", "decode", "decode"), strict=True):
        router.fleet.set_labels(endpoint, {"llm-d.ai/role": role})
    assert heard((await router.post(CHAT, ROUTE)).body) == WHOLE
    _, _, prefill, decode = (request.json for request in router.asked)
    assert prefill["messages"] == decode["messages"]
    assert decode["messages"][-1] == {"role": "assistant", "content": "\nIt is"}
    assert (prefill["max_tokens"], decode["max_tokens"]) == (1, 17)
    assert decode["kv_transfer_params"] == {"remote_block_ids": [3]}
    assert await outcomes(router) == ["continued"]


async def test_a_stream_on_a_frozen_server_moves_long_before_the_response_timeout(lab):
    async def freeze(stream, reader, writer):
        writer.write(STREAM_HEAD + chunk(events(stream, 4)))
        next(server for server in router.servers if server.requests).frozen = True
        await reader.read()

    router = await start(lab, freeze, health_timeout=0.2)
    async with asyncio.timeout(20):
        assert heard((await router.post(CHAT, ROUTE)).body) == WHOLE
    assert await outcomes(router) == ["continued"]


@pytest.mark.parametrize("kind", sorted(MIDWAY))
@pytest.mark.parametrize("route", [ROUTE, "/v1/completions"])
async def test_the_faults_that_fleet_injects_midway_are_not_heard(lab, kind, route):
    servers = await lab.vllm(2)
    router = await lab.router(*servers, config="round-robin", response_timeout=0.3)
    await until(lambda: all(endpoint.metrics.engine for endpoint in router.endpoints))
    fields = dict(CHAT)
    if route != ROUTE:
        fields["prompt"] = fields.pop("messages")[0]["content"]
    whole = heard((await router.post(fields, route)).body)
    servers[0].fault = InjectedFault(kind, after_tokens=5)
    for _ in servers:
        assert heard((await router.post(fields, route)).body) == whole
    await router.settled()
    # An error or an abort that arrives in one piece with the first text is simply retried.
    counter = "retries" if kind.startswith("late-") else "continuations"
    assert await router.metric(f"warmroute_{counter}_total") > 0
