"""What a client of a simulated server sees: its text, and each injected fault."""

import asyncio
import json

import aiohttp
import pytest

from tests.processes import metric
from warmroute.mock.server import MockServer
from warmroute.sim import faults
from warmroute.sim.spec import EngineSpec

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hello"}]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


@pytest.fixture
async def mock():
    server = MockServer(EngineSpec(speed=100), adapters=["sql"])
    await server.start()
    async with aiohttp.ClientSession(server.url) as server.client:
        yield server
    await server.stop()


async def ask(mock, path, **body):
    async with mock.client.post(path, json=body) as response:
        return await response.json()


async def observe(mock, stream, patience=0.3):
    """The status, the body, and how the reply ended."""
    status, data, body = None, b"", {"prompt": "hello", "max_tokens": 4, "stream": stream}
    try:
        async with asyncio.timeout(patience), mock.client.post(COMPLETIONS, json=body) as response:
            status = response.status
            async for part in response.content.iter_any():
                data += part
    except TimeoutError:
        return status, data, "silence"
    except aiohttp.ClientError:
        return status, data, "broken"
    return status, data, "end"


async def page(mock):
    async with mock.client.get("/metrics") as response:
        return await response.read()


@pytest.mark.parametrize("cut", [1, 8, 21])
@pytest.mark.parametrize("model", ["base", "sql"])
async def test_an_answer_sent_back_continues_exactly(mock, model, cut):
    async def chat(messages, **more):
        reply = await ask(mock, CHAT, model=model, messages=messages, **more)
        counted = await ask(mock, "/tokenize", messages=messages, **more)
        assert counted["count"] == reply["usage"]["prompt_tokens"]
        return reply["choices"][0]["message"]["content"], counted["tokens"]

    async def complete(prompt, tokens):
        reply = await ask(mock, COMPLETIONS, model=model, prompt=prompt, max_tokens=tokens)
        return reply["choices"][0]["text"], reply["usage"]["total_tokens"]

    whole, prompt = await chat(HELLO, max_tokens=40)
    begun = [*HELLO, {"role": "assistant", "content": whole[: 4 * cut]}]
    rest, longer = await chat(begun, max_tokens=40 - cut, **CONTINUE)
    assert (rest, longer[:-cut]) == (whole[4 * cut :], prompt)
    assert (await complete(longer, 40 - cut))[0] == rest
    assert (await chat(begun, max_tokens=2))[0] == " the sun"

    whole, total = await complete("hello", 40)
    assert await complete("hello" + whole[: 4 * cut], 40 - cut) == (whole[4 * cut :], total)
    assert (await complete("hullo", 40))[0] != whole


async def test_a_chat_without_a_limit_ends_in_the_same_place_when_continued(mock):
    whole = (await ask(mock, CHAT, messages=HELLO))["choices"][0]["message"]["content"]
    for cut in (20, len(whole)):
        begun = [*HELLO, {"role": "assistant", "content": whole[:cut]}]
        rest = await ask(mock, CHAT, messages=begun, **CONTINUE)
        assert rest["choices"][0]["message"]["content"] == whole[cut:]


async def test_token_limits_are_honoured_or_refused(mock):
    assert (await ask(mock, CHAT, messages=HELLO, min_tokens=30))["usage"]["total_tokens"] == 33
    assert metric(await page(mock), "vllm:generation_tokens_total") == 30
    for wrong in (
        {"min_tokens": 5, "max_tokens": 4},
        {"max_tokens": 0},
        {"continue_final_message": True},
    ):
        assert (await ask(mock, CHAT, messages=HELLO, **wrong))["error"]["code"] == 400


STREAMS = {  # status, words, how the body ends, how the reply ends
    "429": (429, 0, b"429}}", "end"),
    "404": (404, 0, b'"Not Found"}', "end"),
    "500": (500, 0, b"500}}", "end"),
    "503": (503, 0, b"503}}", "end"),
    "503,places=1": (200, 4, b"[DONE]\n\n", "end"),
    "error-event": (200, 0, b'"code":500}}\n\ndata: [DONE]\n\n', "end"),
    "abort": (200, 0, b"data: [DONE]\n\n", "end"),
    "empty": (200, 0, b"", "end"),
    "keep-alive": (200, 0, b": keep-alive\n\n", "silence"),
    "hang": (None, 0, b"", "silence"),
    "asleep": (200, 0, b"", "silence"),
    "stall": (200, 1, b"}\n\n", "silence"),
    "cut": (200, 2, b"}\n\n", "broken"),
    "cut,after=3": (200, 3, b"}\n\n", "broken"),
    "late-error": (200, 2, b'"code":500}}\n\ndata: [DONE]\n\n', "end"),
    "late-abort": (200, 2, b'"abort","token_ids":null}]}\n\ndata: [DONE]\n\n', "end"),
    "death": (None, 0, b"", "broken"),
}


@pytest.mark.parametrize("fault", STREAMS)
async def test_a_fault_shows_in_a_stream_and_can_be_lifted(mock, fault):
    want_status, words, tail, want_end = STREAMS[fault]
    mock.fault = faults.parse(fault)
    status, data, end = await observe(mock, True, 0.3 if want_end == "silence" else 10)
    assert (status, data.count(b'"text":" '), end) == (want_status, words, want_end)
    assert data.endswith(tail) and bool(data) == bool(tail)
    assert (b'"length"' in data) == (words == 4)
    mock.fault = None
    await asyncio.sleep(0.02)
    assert b" the sun set and" in (await observe(mock, False, 10))[1]


async def test_a_stream_can_be_cut_inside_an_event(mock):
    mock.fault = faults.parse("cut-event")
    _, data, end = await observe(mock, True, 10)
    assert end == "broken" and data.count(b"data: ") == data.count(b"\n\n") + 1 == 3


async def test_an_aborted_whole_reply_is_a_200_with_no_text(mock):
    mock.fault = faults.parse("abort")
    status, data, _ = await observe(mock, False, 10)
    (choice,) = json.loads(data)["choices"]
    assert (status, choice["text"], choice["finish_reason"]) == (200, "", "abort")


async def test_a_share_of_the_requests_fail(mock):
    mock.fault = faults.parse("500,share=0.5")
    statuses = [(await observe(mock, False, 10))[0] for _ in range(60)]
    assert 20 < statuses.count(500) < 40 and set(statuses) == {200, 500}


async def test_a_sleeping_server_says_so_and_runs_its_requests_when_it_wakes(mock):
    mock.fault = faults.parse("asleep")
    waiting = asyncio.create_task(observe(mock, False, 10))
    assert metric(await page(mock), "vllm:engine_sleep_state", sleep_state="awake") == 0
    mock.fault = None
    assert (await waiting)[0] == 200
    assert metric(await page(mock), "vllm:engine_sleep_state", sleep_state="awake") == 1


async def test_a_slow_health_check_delays_nothing_else(mock):
    mock.fault = faults.parse("slow-health")
    assert (await observe(mock, False, 10))[0] == 200
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(mock.client.get("/health"), 0.1)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["hung"], "kind of fault"),
        (["hang,sever=1"], "one of server"),
        (["hang,server=x"], "whole number"),
        (["hang,from=nan"], "number, 0 or more"),
        (["500,share=2"], "at most 1"),
        (["death,share=0.5"], "takes no share"),
        (["hang,from=2,until=1"], "later than"),
        (["hang,after=1"], "only for cut"),
        (["hang,places=1"], "only for 503"),
        (["hang,server=4"], "from 0 to 3"),
        (["hang,until=5", "500,from=4"], "overlap on server 0"),
    ],
)
def test_a_fault_that_cannot_take_effect_is_refused(texts, cause):
    with pytest.raises(ValueError, match=cause):
        faults.check_schedule([faults.parse(text) for text in texts], 4)
