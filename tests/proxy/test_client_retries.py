"""A stream that cannot be continued ends so that its client retries, and the retry moves."""

import asyncio
import json

import anthropic
import openai
import pytest

from tests.harness import STREAM_HEAD, answers, chunk, until
from tests.proxy.test_keep_alives import END, MESSAGES, RESPONSES, answer, text_by_sdk, typed
from warmroute.core import Refusal
from warmroute.core.fleet import failed_turns
from warmroute.core.fleet.failed_turns import FailedTurns
from warmroute.wire import apis, stream_errors

# What vLLM 0.32 sends on Messages when its engine dies.
DIED = typed("error", error={"type": "internal_error", "message": "EngineCore died."})
ENDINGS = {
    "a broken connection": (b"", True),
    "an early end": (END, False),
    "an end inside an event": (chunk(b'event: ping\ndata: {"ty') + END, False),
    "the engine's error": (chunk(DIED) + chunk(typed("message_stop")) + END, False),
}
CASES = [
    (front, ending)
    for front in ("router", "picker")
    for ending in ENDINGS
    if (front, ending) != ("picker", "a broken connection")  # Envoy resets it by itself.
]


def turn(text, path=MESSAGES):
    messages = [{"role": "user", "content": text}]
    field = "messages" if path == MESSAGES else "input"
    return {"model": "base", "stream": True, "max_tokens": 2, field: messages}


def last_event(body):
    name, data = body.removesuffix(b"\n\n").rpartition(b"\n\n")[2].split(b"\n")
    return name.removeprefix(b"event: "), data.removeprefix(b"data: ")


@pytest.mark.parametrize(("front", "ending"), CASES)
async def test_a_cut_stream_ends_with_the_event_that_its_clients_retry(lab, front, ending):
    async def cut(request, reader, writer):
        last, close = ENDINGS[ending]
        data = STREAM_HEAD + chunk(answer(request.start.split()[1])[0]) + last
        await answers(data, close)(request, reader, writer)

    router = await getattr(lab, front)(await lab.scripted(cut))
    name, data = last_event((await router.post(turn("Hi"), MESSAGES)).body)
    # Claude Code looks for these very bytes.
    assert name == b"error" and b'"type":"overloaded_error"' in data
    name, data = last_event((await router.post(turn("Hi", RESPONSES), RESPONSES)).body)
    event = json.loads(data)
    assert (name, event["type"]) == (b"response.failed", "response.failed")
    response = event["response"]
    assert (response["id"], response["status"], event["sequence_number"]) == ("r", "failed", 1)
    assert response["error"]["code"] == "server_error"
    for path, error in ((MESSAGES, anthropic.APIError), (RESPONSES, openai.APIError)):
        with pytest.raises(error, match=r"model server|EngineCore"):
            await text_by_sdk(router, path)
    await router.settled()


@pytest.mark.parametrize(
    ("status", "message", "anthropic_type", "code"),
    [
        (504, "Silent.", "overloaded_error", "server_error"),
        (429, "Full.", "overloaded_error", "rate_limit_exceeded"),
        (400, "Bad tool.", "invalid_request_error", "invalid_prompt"),
        (400, "The maximum context length", "invalid_request_error", "context_length_exceeded"),
    ],
)
def test_only_a_failure_that_may_pass_asks_for_a_retry(status, message, anthropic_type, code):
    def told(api):
        return json.loads(last_event(stream_errors.event(Refusal(status, "a", message), api))[1])

    assert told(apis.MESSAGES)["error"]["type"] == anthropic_type
    assert told(apis.RESPONSES)["response"]["error"] == {"code": code, "message": message}


@pytest.mark.parametrize("front", ["router", "picker"])
@pytest.mark.parametrize("grows", [False, True], ids=["the same prompt", "a longer one"])
async def test_the_retry_leaves_the_server_that_has_its_cache(lab, front, grows):
    async def script(request, reader, writer):
        first, rest = answer(MESSAGES)
        writer.write(STREAM_HEAD + chunk(first))
        if "x-cut" not in request.headers:
            writer.write(chunk(rest) + END)
            return
        await until(lambda: any(leg.first_token_at for e in router.endpoints for leg in e.legs))
        if grows:
            writer.write(chunk(DIED) + END)
        else:
            writer.close()

    servers = [await lab.scripted(script) for _ in range(3)]
    router = await getattr(lab, front)(*servers)

    async def server_of(text, **headers):
        before = [len(server.requests) for server in servers]
        await asyncio.gather(router.post(turn(text), MESSAGES, headers), return_exceptions=True)
        await router.settled()
        return next(s for s, had in zip(servers, before, strict=True) if len(s.requests) > had)

    history, named = "A long history. " * 4000, {"session-id": "s"} if grows else {}
    home = await server_of(history, **named)
    assert await server_of(history + "Go on.", **named, **{"x-cut": "1"}) is home
    # Other traffic uses up the few turns for which any server that fails is passed by.
    for number in range(6):
        await server_of(f"Chat {number}")
    retry = history + "Go on." + "What I got. " * grows
    assert await server_of(retry, **named) is not home


def test_failures_are_remembered_briefly_once_and_within_a_cap():
    turns, prompt, session, bad = FailedTurns(), ("a", 1), ("a", "s"), frozenset({"bad"})
    turns.add([prompt, session], bad, 0, is_certain=False)
    assert not turns.take([session, ("b", 1)], 1)
    assert (turns.take([prompt], 1), turns.take([prompt], 1)) == (bad, frozenset())
    turns.add([prompt], bad, 0, is_certain=True)
    assert not turns.take([prompt], failed_turns.REMEMBER_SECONDS)
    turns.add([("a", n) for n in range(5000)], bad, 0, is_certain=True)
    assert len(turns.recent) == failed_turns.MAX_REMEMBERED
