"""Each request's tokens, and refusals before routing, in the access log and the metrics."""

import asyncio
import json
import os

import pytest

from tests.harness import FIXTURES, PROMPT, STREAM_HEAD, answers, chunk, post, reply, until
from tests.proxy import test_continuation as cuts
from tests.proxy.test_disaggregation import ALWAYS
from tests.wire.reciter import heard
from warmroute.observe.requests import early_refusals

STREAM = PROMPT | {"stream": True, "max_tokens": 7}
ASKING = STREAM | {"stream_options": {"include_usage": True}}
UNASKED_CHAT = {name: value for name, value in cuts.CHAT.items() if name != "stream_options"}


class Log:
    def __init__(self, path):
        self.path, self.descriptor = path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    async def lines(self, count):
        await until(lambda: self.path.read_bytes().count(b"\n") >= count)
        return [json.loads(line) for line in self.path.read_bytes().splitlines()]

    async def tokens(self, count=1):
        keys = ("prompt_tokens", "output_tokens", "tokens_estimated")
        return [tuple(line[key] for key in keys) for line in await self.lines(count)]


@pytest.fixture
def log(tmp_path):
    log = Log(tmp_path / "access.jsonl")
    yield log
    os.close(log.descriptor)


@pytest.mark.parametrize("front", ["router", "picker"])
async def test_a_stream_is_counted_unseen_as_if_it_had_asked(log, lab, front):
    router = await getattr(lab, front)(*await lab.vllm(), access_log=log.descriptor)
    unasked, asked = await router.post(STREAM), await router.post(ASKING)
    prompt = (await router.post(STREAM | {"stream": False})).json["usage"]["prompt_tokens"]
    assert b"usage" not in unasked.body and b"usage" in asked.body
    assert unasked.body.count(b"data:") == asked.body.count(b"data:") - 1
    assert await log.tokens(3) == [(prompt, 7, False)] * 3
    labels = {"team": "", "model_name": "base", "estimated": "false"}
    assert await router.metric("warmroute_tokens_total", kind="prompt", **labels) == 3 * prompt
    assert await router.metric("warmroute_tokens_total", kind="output", **labels) == 21
    assert await router.metric("warmroute_team_requests_total", outcome="done") == 3

    await router.post(STREAM, "/nowhere")
    assert (await log.lines(4))[3]["outcome"] == "unknown_route"


async def test_a_gateway_that_shows_no_reply_gets_an_unchanged_body_and_an_estimate(log, lab):
    router = await lab.picker(*await lab.vllm(), reply_bodies=False, access_log=log.descriptor)
    assert b"usage" not in (await router.post(STREAM)).body
    assert await log.tokens() == [(4, 7, True)]


async def test_a_body_is_left_alone_if_nothing_needs_the_counts(lab):
    server = await lab.scripted()
    await (await lab.router(server)).raw(post(STREAM))
    assert server.requests[0].body == json.dumps(STREAM).encode()


@pytest.mark.parametrize(
    ("path", "fixture"),
    [("/v1/messages", "vllm-messages-stream"), ("/v1/responses", "vllm-responses-stream")],
)
async def test_routes_that_always_tell_their_usage_are_not_asked(log, lab, path, fixture):
    lines = (FIXTURES / f"{fixture}.http").read_bytes().splitlines()
    events = b"".join(line + b"\n\n" for line in lines if line.startswith(b"data:"))
    server = await lab.scripted(answers(STREAM_HEAD + chunk(events) + cuts.END))
    router = await lab.router(server, access_log=log.descriptor)
    assert (await router.post(STREAM, path)).body == events
    sent = server.requests[0].json
    if path == "/v1/responses":
        del sent["request_id"]  # The id under which it is stored.
    assert sent == STREAM
    (line,) = await log.lines(1)
    assert (await log.tokens(), line["cached_tokens"]) == ([(37, 8, False)], 32)


WHOLE_REPLIES = {
    "embeddings": ("/v1/embeddings", 200, {"prompt_tokens": 9}, (9, 0, False)),
    "rerank": ("/v1/rerank", 200, {"prompt_tokens": 30, "total_tokens": 30}, (30, 0, False)),
    "audio in tokens": (
        "/v1/audio/transcriptions",
        200,
        {"input_tokens": 14, "output_tokens": 5},
        (14, 5, False),
    ),
    "audio in seconds": ("/v1/audio/transcriptions", 200, {"seconds": 3}, (15, 0, True)),
    "no model is run": ("/tokenize", 200, {"prompt_tokens": 9}, (0, 0, False)),
    "the server refuses": ("/v1/completions", 400, None, (0, 0, False)),
    "the server gives no usage": ("/v1/completions", 200, None, (4, 2, True)),
}


@pytest.mark.parametrize("case", WHOLE_REPLIES.values(), ids=WHOLE_REPLIES)
async def test_a_whole_reply_s_tokens(log, lab, case):
    path, status, usage, tokens = case
    server = await lab.scripted(answers(reply(status, json.dumps({"usage": usage}).encode())))
    await (await lab.router(server, access_log=log.descriptor)).post(PROMPT, path)
    assert await log.tokens() == [tokens]


async def test_a_cancelled_stream_is_estimated_beyond_max_tokens_for_several_answers(log, lab):
    tokens = b'data: {"choices":[{"text":"a"}]}\n\n' * 12
    server = await lab.scripted(answers(STREAM_HEAD + chunk(tokens)))
    router = await lab.router(server, access_log=log.descriptor)
    reader, writer = await router.connect()
    writer.write(post(STREAM | {"prompt": "four" * 50, "n": 2}))
    await reader.readuntil(tokens)
    writer.close()
    assert await log.tokens() == [(50, 12, True)]
    assert await router.metric("warmroute_tokens_total", kind="output", estimated="true") == 12


async def refuse(stream, reader, writer):
    writer.write(reply(503))


JOURNEYS = {
    "retried": ([refuse], {}),
    "continued": ([cuts.after(4)], {}),
    "continued twice": ([cuts.after(4), cuts.after(5)], {}),
    "split": ([], {"config": ALWAYS}),
    "split and continued": ([cuts.after(4)], {"config": ALWAYS}),
}


def uncut_tokens():
    usage = json.loads(cuts.ENGINE.stream(cuts.CHAT).split(b"data: ")[-2])["usage"]
    return usage["prompt_tokens"], usage["completion_tokens"], False


@pytest.mark.parametrize(("failures", "options"), JOURNEYS.values(), ids=JOURNEYS)
async def test_a_request_counts_once_however_many_servers_it_meets(log, lab, failures, options):
    router = await cuts.start(lab, *failures, access_log=log.descriptor, **options)
    for endpoint, role in zip(router.endpoints, ("prefill", "decode", "decode"), strict=True):
        router.fleet.set_labels(endpoint, {"llm-d.ai/role": role} if options else {})
    body = (await router.post(UNASKED_CHAT, cuts.ROUTE)).body
    assert heard(body) == heard(cuts.ENGINE.stream(UNASKED_CHAT)) and b"usage" not in body
    assert len(router.asked) == (1 + len(failures)) * (2 if options else 1)
    assert await log.tokens() == [uncut_tokens()]


def without_last(count):
    return cuts.cut(lambda stream: cuts.events(stream, stream.count(b"\n\n") - count))


@pytest.mark.parametrize(("lost", "estimated"), [(1, False), (2, True)])
async def test_a_whole_answer_needs_no_other_server_for_the_router_s_sake(
    log, lab, lost, estimated
):
    router = await cuts.start(lab, without_last(lost), servers=1, access_log=log.descriptor)
    body = (await router.post(UNASKED_CHAT, cuts.ROUTE)).body
    assert heard(body) == heard(cuts.ENGINE.stream(UNASKED_CHAT)) and b"usage" not in body
    assert (await log.tokens())[0][2] is estimated


async def test_a_stream_that_another_server_only_counts_has_an_uncut_one_s_tokens(log, lab):
    router = await cuts.start(lab, without_last(2), access_log=log.descriptor)
    await router.post(cuts.CHAT, cuts.ROUTE)
    assert await log.tokens() == [uncut_tokens()]


async def test_a_stream_that_fails_after_its_last_text_still_delivers_that(log, lab):
    last = b'data: {"choices":[{"text":"end","finish_reason":"stop"}]}\n\n'
    server = await lab.scripted(answers(STREAM_HEAD + chunk(last), close=True))
    router = await lab.router(server, access_log=log.descriptor)
    assert (await router.post(STREAM)).body.startswith(last + b'data: {"error"')
    assert await log.tokens() == [(4, 1, True)]


KEY = b"authorization: Bearer right-secret\r\n"
REFUSED = {
    "invalid_api_key": (401, b"secret", b"authorization: Bearer secret\r\n", "/v1/completions"),
    "invalid_json": (400, b'{"prompt": "secret', KEY, "/v1/completions"),
    "unknown_route": (404, b"secret", KEY, "/nowhere"),
    "body_too_large": (413, b"secret" * 200, KEY, "/v1/completions"),
}


async def test_refusals_before_routing_are_logged_and_listed_without_key_or_prompt(log, lab):
    options = {"api_keys": frozenset({b"right-secret"}), "max_body_bytes": 1000}
    router = await lab.router(await lab.scripted(), access_log=log.descriptor, **options)
    for count, (code, (status, body, key, path)) in enumerate(REFUSED.items(), 1):
        lines = key + b"x-request-id: %b\r\n" % code.encode()
        await router.raw(post(body, lines, path.encode() + b"?key=secret"))
        line = (await log.lines(count))[-1]
        assert (line["outcome"], line["status"], line["path"]) == (code, status, path)
        assert (await router.get(f"/debug/decisions/{code}", admin=True)).json["outcome"] == code
    assert b"secret" not in log.path.read_bytes()


async def test_a_teams_file_alone_turns_counting_on_and_names_the_team(lab, tmp_path):
    teams = tmp_path / "teams.yaml"
    teams.write_text("{version: 1, teams: [{name: search, keys: [right-secret]}]}")
    router = await lab.router(*await lab.vllm(), teams_file=teams)
    await router.raw(post(STREAM, KEY))
    await router.raw(post(b"{", KEY))
    assert [each["team"] for each in router.runtime.request_log.recent(2)] == ["search"] * 2
    labels = {"team": "search", "kind": "output", "estimated": "false"}
    assert await router.metric("warmroute_tokens_total", **labels) == 7
    for outcome in ("done", "invalid_json"):
        labels = {"team": "search", "outcome": outcome}
        assert await router.metric("warmroute_team_requests_total", **labels) == 1


async def test_a_flood_of_refusals_is_counted_but_pushes_out_nothing(log, lab, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(early_refusals, "monotonic", lambda: now[0])
    router = await lab.router(await lab.scripted(), access_log=log.descriptor, decisions=20)
    await router.post(headers={"x-request-id": "real"})
    await asyncio.gather(*(router.post(path="/nowhere") for _ in range(130)))
    await router.raw(post(b"{"))
    now[0] += 0.1
    await router.post(path="/nowhere")
    lines = await log.lines(103)
    assert len(lines) == 103 and lines[-1]["skipped"] == 30
    assert lines[-2]["outcome"] == "invalid_json"
    assert await router.metric("warmroute_team_requests_total", outcome="unknown_route") == 131
    assert (
        router.runtime.request_log.find("real") and len(router.runtime.request_log.recent(20)) == 3
    )
