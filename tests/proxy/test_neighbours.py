"""What one team's requests can take from the router, over HTTP."""

import asyncio
import gc
import json
from types import FunctionType, ModuleType

import pytest

from tests.harness import PROMPT, STREAM_HEAD, chunk, hang, post, read_message, reply, until
from tests.proxy import test_continuation as cuts
from tests.proxy.test_teams import teams  # noqa: F401
from tests.wire.reciter import heard
from warmroute.core import Refusal
from warmroute.front import kept_streams
from warmroute.front.budget import Budget, HeldBody
from warmroute.front.kept_streams import MemoryBudget, NotKept, ReplayBuffer
from warmroute.front.pacing import Pacer
from warmroute.proxy import plain_relay
from warmroute.wire import transcript

FLOOD, QUIET = (b"authorization: Bearer %b-key\r\n" % name for name in (b"flood", b"quiet"))
LARGE = PROMPT | {"prompt": "x" * 900}


@pytest.fixture
def two_teams(teams):  # noqa: F811
    return {"teams_file": teams(flood={"shareCache": True}, quiet={"shareCache": True})}


async def test_unfinished_uploads_give_way_to_another_team(lab, two_teams):
    size = len(json.dumps(LARGE))
    router = await lab.router(await lab.scripted(), max_buffered_bytes=4 * size, **two_teams)
    uploads, budget = [await router.connect() for _ in range(4)], router.runtime.handler.budget
    for count, (_, writer) in enumerate(uploads, 1):
        writer.write(post(LARGE, FLOOD)[:-1])
        await until(lambda count=count: budget.used == count * (size - 1))
    assert (await router.raw(post(LARGE, FLOOD))).status == 429
    assert (await router.raw(post(LARGE, QUIET))).status == 200
    for _, writer in uploads:
        writer.write(b"}")
    assert [(await read_message(reader)).status for reader, _ in uploads] == [200, 200, 200, 429]
    await router.settled()


async def test_requests_that_await_replies_give_way_only_down_to_an_equal_part(lab, two_teams):
    server = await lab.scripted(hang)
    router = await lab.router(server, max_buffered_bytes=4 * len(json.dumps(LARGE)), **two_teams)
    clients = [await router.connect() for _ in range(6)]
    for count, (_, writer) in enumerate(clients, 1):
        writer.write(post(LARGE, FLOOD if count <= 4 else QUIET))
        await until(lambda count=count: len(server.requests) == count)
    assert [(await read_message(reader)).status for reader, _ in clients[2:4]] == [429, 429]
    assert (await router.raw(post(LARGE, QUIET))).status == 429
    assert router.in_flight == [4] and not router.endpoints[0].health.faults


def holding(budget, team, size):
    held = HeldBody(budget)
    held.team = team
    held.add(bytes(size))
    return held


def test_a_full_buffer_neither_closes_a_model_nor_ends_pauses_for_another_team():
    budget = Budget(100, 100)
    assert holding(budget, "flood", 80).charge_to("base")
    assert not holding(budget, "flood", 5).charge_to("base")
    assert holding(budget, "quiet", 5).charge_to("base")
    assert budget.has_room_to_pause("quiet") and not budget.has_room_to_pause("flood")


def test_a_whole_body_that_gave_way_before_its_turn_is_refused():
    budget = Budget(100, 100)
    pipelined = holding(budget, "flood", 100)
    holding(budget, "quiet", 5)
    with pytest.raises(Refusal, match="too many request bodies"):
        pipelined.check_kept()


def test_a_team_s_newest_streams_give_way_to_another_s():
    memory = MemoryBudget(4 * kept_streams.BLOCK_BYTES)
    streams = [ReplayBuffer(memory, b"", team=team) for team in ["flood"] * 4 + ["quiet"] * 3]
    for kept in (*streams[:2], *streams[4:6]):
        assert kept.ending() == b""
    for lost in (*streams[2:4], streams[6]):
        with pytest.raises(NotKept, match="no room"):
            lost.ending()


def longest_text(root, apart_from):
    """Of the strings with the mark that can be reached from `root`, without going through code."""
    seen, level, longest = {id(apart_from)}, [root], 0
    while level:
        for each in level:
            if isinstance(each, str | bytes | bytearray) and len(each) > longest:
                longest = (
                    len(each) if ("QQQ" if isinstance(each, str) else b"QQQ") in each else longest
                )
        found = {id(each): each for each in gc.get_referents(*level) if id(each) not in seen}
        seen.update(found)
        skipped = type | ModuleType | FunctionType | asyncio.AbstractEventLoop
        level = [each for each in found.values() if not isinstance(each, skipped)]
        level += [key for each in level if type(each) is dict for key in each]
    return longest


TEXT = "Q" * 900
HEADERS = ["x-request-id", "x-session-id", "user-agent", "traceparent", "x-unknown"]
FIELDS = ["model", "prompt", "lora_path", "cache_salt", "session_id", "previous_response_id"]
BODIES = [
    *({field: TEXT} for field in FIELDS),
    {"model": f"base:{TEXT}"},
    {"model": f"{TEXT}:sql"},
    {"lora_path": [TEXT, "sql"]},
    {"lora_request": {"lora_name": TEXT}},
    {"stream": True, "stream_options": {TEXT: True}},
    {TEXT: 1},
]


@pytest.mark.parametrize(("status", "config"), [(200, "default"), (500, "llm-d")])
async def test_no_ended_request_keeps_a_client_s_text(lab, status, config):
    async def forget_and_answer(request, reader, writer):
        server.requests.clear()
        writer.write(reply(status))

    server = await lab.scripted(forget_and_answer)
    models = [{"id": "base", "owned_by": "sglang"}, {"id": "sql", "parent": "base"}]
    server.pages["/v1/models"] = reply(body=json.dumps({"data": models}).encode())
    router = await lab.router(server, config=config)
    await until(lambda: router.fleet.lists("sql"))
    lines = "".join(f"{name}: {TEXT}\r\n" for name in HEADERS).encode()
    for fields in BODIES:
        path = b"/v1/responses" if "previous_response_id" in fields else b"/v1/completions"
        await router.raw(post(PROMPT | fields, lines, b"%b?%b" % (path, TEXT.encode())))
    await until(lambda: not router.runtime.request_log.open)
    # The request log shows the start of a model's and a session's name.
    # The one buffer for all reads has a fixed size, and is overwritten as the event loop's own is.
    assert 0 < longest_text(router.proxy, apart_from=router.proxy._read_buffer) <= 256


async def test_a_flood_of_requests_pushes_no_other_team_s_out_of_the_log(lab, two_teams):
    server = await lab.scripted(lambda _, __, writer: _answer(writer, 500))
    router = await lab.router(server, decisions=4, **two_teams)
    await router.raw(post(lines=QUIET + b"x-request-id: rare\r\n"))
    for _ in range(6):
        await router.raw(post(lines=FLOOD))
    assert [each["team"] for each in router.runtime.request_log.recent(9)] == ["flood"] * 3 + [
        "quiet"
    ]


async def _answer(writer, status):
    writer.write(reply(status))


def test_paced_work_goes_in_order_and_teams_take_turns():
    pacer, order = Pacer(1), []
    tickets = [pacer.join(team) for team in ["flood"] * 4 + ["quiet"]]
    waiting = dict(enumerate(tickets))
    pacer.leave(waiting.pop(2))  # Its client has left.
    while waiting:
        (number,) = (number for number, each in waiting.items() if each.admitted.is_set())
        pacer.leave(waiting.pop(number))
        order.append(number)
    assert order == [0, 4, 1, 3]


async def test_streams_that_are_cut_together_are_continued_in_turn(lab, monkeypatch):
    monkeypatch.setattr(kept_streams, "BLOCK_BYTES", 100)
    monkeypatch.setattr(plain_relay, "MOST_EVENTS", 1)  # Or one backlog would fill many blocks.
    monkeypatch.setattr(kept_streams, "CONTINUED_BODY_BYTES", 1)
    together, parsed, copied, read = asyncio.Barrier(3), [], [], transcript.read
    monkeypatch.setattr(transcript, "read", lambda events: parsed.append(events) or read(events))

    async def cut_with_the_others(stream, reader, writer):
        writer.write(STREAM_HEAD)
        for count in range(1, 7):
            writer.write(
                chunk(cuts.events(stream, count).removeprefix(cuts.events(stream, count - 1)))
            )
            await until(lambda count=count: count < 2 or heard_events() >= 3 * count)
        await together.wait()
        writer.close()

    def heard_events():
        return sum(leg.progress.events for each in router.endpoints for leg in each.legs)

    async def count_those_under_way(reader, writer):
        legs = [leg for each in router.endpoints for leg in each.legs]
        copied.append(sum(not leg.paused and leg.first_token_at is None for leg in legs))

    failures = [cut_with_the_others] * 3
    router = await cuts.start(lab, *failures, tokenize=count_those_under_way)
    answers = await asyncio.gather(*(router.post(cuts.CHAT, cuts.ROUTE) for _ in failures))
    assert [heard(answer.body) for answer in answers] == [cuts.WHOLE] * 3
    assert max(copied) == 1
    assert max(events.count(b"data:") for events in parsed) <= 2


@pytest.mark.parametrize("parts", [[b'{"a":1}'], [b'{"a"', b":1}"]])
def test_what_is_added_to_a_body_is_there_once_however_it_is_read(parts):
    held = HeldBody(Budget(100, 100))
    for part in parts:
        held.add(part)
    held.extend(b'"salt":"x"')
    assert b"".join(held.pieces()) == held.data == b'{"a":1,"salt":"x"}'
    held.extend(b'"b":2')
    held.data = b'{"model":"other"}'
    assert b"".join(held.pieces()) == held.data == b'{"model":"other","b":2}'
