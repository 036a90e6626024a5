"""Replies that are no answer, as vLLM, SGLang and llama.cpp write them."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import PROMPT, STREAM_HEAD, TOKEN, answers, chunk, post, reply, until
from warmroute.wire import verdicts

DONE = b"data: [DONE]\n\n"
ROLE = b'data: {"choices":[{"delta":{"role":"assistant","content":""},"finish_reason":null}]}\n\n'
ERROR = (
    b'data: {"error": {"message": "engine died", "type": "InternalServerError", "code": 500}}\n\n'
)
STREAM = PROMPT | {"stream": True}


def stream(*events):
    return answers(STREAM_HEAD + b"".join(map(chunk, events)) + chunk(b""))


NON_ANSWERS = {
    "an error event": stream(ERROR, DONE),
    "an error after the role": stream(ROLE, ERROR, DONE),
    "a full queue as an event": stream(b'data: {"object": "error", "code": 503}\n\n', DONE),
    "an error line": stream(b'error: {"code":500,"message":"no slot"}\n\n'),
    "a named error event": stream(b'event: error\ndata: {"type":"error","error":{}}\n\n'),
    "an abort": stream(b'data: {"choices":[{"text":"","finish_reason":"abort"}]}\n\n', DONE),
    "no text and no finish reason": stream(ROLE, DONE),
    "comments and a cut": answers(STREAM_HEAD + chunk(b": keep-alive\n\n"), close=True),
    "half an event and a cut": answers(STREAM_HEAD + chunk(TOKEN[:-4]), close=True),
    "an aborted body": answers(reply(body=b'{"choices":[{"text":"","finish_reason":"abort"}]}')),
    "an error body": answers(reply(body=b'{"error":{"message":"no"}}')),
    "an empty body": answers(reply(body=b"")),
    "a web page": answers(reply(body=b"<html>", lines=b"content-type: text/html\r\n")),
    "half a body": answers(reply(body=b'{"choices": []}')[:-3], close=True),
}


@pytest.mark.parametrize("script", NON_ANSWERS.values(), ids=NON_ANSWERS)
async def test_the_client_sees_only_the_next_server_s_answer(lab, script):
    bad, good = await lab.scripted(script), await lab.scripted(stream(ROLE, TOKEN, DONE))
    router = await lab.router(bad, good, config="round-robin")
    assert (await router.post(STREAM)).body == ROLE + TOKEN + DONE
    assert len(bad.requests) == 1 == router.endpoints[0].health.faults.total()
    await router.settled()


ANSWERS = {
    "no text, but a reason": [ROLE, b'data: {"choices":[{"finish_reason":"stop"}]}\n\n', DONE],
    "the client's mistake": [ERROR.replace(b"500", b"400"), DONE],
}


@pytest.mark.parametrize("events", ANSWERS.values(), ids=ANSWERS)
async def test_what_another_server_would_repeat_is_relayed(lab, events):
    first, second = await lab.scripted(stream(*events)), await lab.scripted()
    router = await lab.router(first, second, config="round-robin")
    assert (await router.post(STREAM)).body == b"".join(events)
    assert not second.requests and not router.endpoints[0].health.faults


async def test_the_last_error_of_an_engine_outlives_a_later_broken_connection(lab):
    first = await lab.scripted(answers(reply(500, b'{"error": "mine"}')))
    second = await lab.scripted(answers(b"", close=True))
    response = await (await lab.router(first, second, config="round-robin")).post()
    assert (response.status, response.json) == (500, {"error": "mine"})


async def test_comments_keep_a_long_wait_alive_and_it_can_still_be_retried(lab):
    async def queued(request, reader, writer):
        writer.write(STREAM_HEAD + chunk(b": ping\n\n"))
        await heard.wait()
        writer.close()

    heard, good = asyncio.Event(), await lab.scripted(stream(TOKEN, DONE))
    router = await lab.router(
        await lab.scripted(queued), good, config="round-robin", keep_alive_interval=0.05
    )
    reader, writer = await router.connect()
    writer.write(post(STREAM))
    await asyncio.wait_for(reader.readuntil(b": keep-alive"), 10)
    heard.set()
    rest = await asyncio.wait_for(reader.readuntil(b"0\r\n\r\n"), 10)
    assert TOKEN in rest and b"HTTP/1.1" not in rest
    await until(lambda: not any(router.in_flight))


@given(st.lists(st.sampled_from(['"error":{', "\nerror:", '"finish_reason":"abort"', "\n\n", "a"])))
def test_generated_text_cannot_pass_for_a_failure(pieces):
    body = json.dumps({"choices": [{"text": "".join(pieces)}]}).encode()
    assert verdicts.in_events(b"data: %b\n\n" % body) is None
    assert verdicts.in_body(body, b"application/json") is None


async def test_a_fault_in_keeping_records_does_not_cost_the_client_its_reply(lab):
    router = await lab.router(await lab.scripted(stream(TOKEN, DONE)))
    router.runtime.request_log.on_end.append(lambda flight: 1 / 0)
    assert (await router.post(STREAM)).body == TOKEN + DONE
